"""Steering a run whose job has changed, or whose folder has moved."""

import shutil

import pytest
import steering_support
from steering_support import saved_steps, stop_after, windows_of
from support import assert_same_run, command, series, snapshot

import anygauge
from anygauge import InputError

corpora, make_run = steering_support.corpora, steering_support.make_run

SAVES = ("checkpoint.every=2", "checkpoint.keep=all")


def train(job, **options):
    return anygauge.train(job, quiet=True, **options).output


def said(*arguments):
    done = command(*arguments)
    assert done.exit_code == 0, done.output
    return " ".join(done.output.split())


@pytest.mark.parametrize("change", ["data.weights=1,3", "train.batch_size=2"])
def test_a_rewind_to_before_an_accepted_change_leaves_it_at_its_step(make_run, tmp_path, change):
    stop_after(make_run(*SAVES), 6)
    run = train(make_run(*SAVES, change), accept_changes=True)
    first, windows = shutil.copytree(run, tmp_path / "first"), windows_of(run, range(1, 9))
    anygauge.rewind(run, to=2, quiet=True)
    assert windows_of(run, range(1, 9)) == windows
    stop_after(make_run(*SAVES, change), 4)
    assert_same_run(train(make_run(*SAVES, change)), first)


def test_a_rewind_to_before_other_sources_says_that_they_come_earlier(make_run, corpora):
    stop_after(make_run(*SAVES), 4)
    run = train(make_run(*SAVES, f"data.train=[{corpora[0]}, {corpora[2]}]"), accept_changes=True)
    assert "Its data changed after step 4" in said("rewind", run, "--to", 2)
    assert "began after step 4 now applies after step 2" in said("train", run / "job.yaml")


def test_a_branch_from_before_a_change_tells_the_parents_rate_and_the_new_mixture(make_run, tmp_path):
    stop_after(make_run(*SAVES), 4)
    run = train(make_run(*SAVES, "optimizer.lr=1e-4", "data.weights=0,1"), accept_changes=True)
    report = said("branch", run, tmp_path / "child", "--step", 2)
    assert "the parent's was 0.003" in report and "began after step 4 now applies after step 2" in report
    assert {name for name, _ in windows_of(tmp_path / "child", [3, 4])} == {"b.idx"}


@pytest.mark.parametrize(
    "freezing",
    [
        ("model.init=random", "lora.rank=2"),
        ("model.init=random", "optimizer.param_groups=[{match: '*.mlp.*', frozen: true}]"),
    ],
)
def test_the_seed_of_frozen_weights_cannot_change(make_run, tmp_path, freezing):
    run = stop_after(make_run(*freezing), 2)
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=r"Keep train\.seed=0"):
        train(make_run(*freezing, "train.seed=1"), accept_changes=True)
    with pytest.raises(InputError, match=r"Keep train\.seed=0"):
        anygauge.branch(run, tmp_path / "child", ["train.seed=1"], quiet=True)
    assert snapshot(tmp_path) == before


def test_new_weights_replace_a_begun_phase_in_a_branch_and_get_a_warning_in_a_resume(make_run, tmp_path):
    phases = "data.phases=[{after_step: 2, weights: [0, 1]}, {after_step: 6, weights: [0, 1]}]"
    run = stop_after(make_run(phases), 4)
    report = said("branch", run, tmp_path / "child", "data.weights=1,0")
    assert "now [{'after_step': 6, 'weights': [0.0, 1.0]}]" in report and "Warning" not in report
    assert [name for name, _ in windows_of(tmp_path / "child", [4, 5, 6, 7])[::4]] == [f"{each}.idx" for each in "baab"]
    assert "data.weights has no effect" in said("train", run / "job.yaml", "data.weights=1,0", "--accept-changes")


def test_a_steered_runs_job_file_trains_the_folder_that_it_lies_in(make_run, tmp_path):
    def output(folder, *settings):
        return anygauge.load_job(folder / "job.yaml", settings).output

    run = train(make_run(*SAVES))
    assert output(shutil.copytree(run, tmp_path / "ordinary")) == str(run)
    anygauge.branch(run, tmp_path / "child", step=4, quiet=True)
    child = (tmp_path / "child").rename(tmp_path / "moved-child")
    assert_same_run(train(child / "job.yaml"), run)
    assert output(child, "output=other") == "other" and not (tmp_path / "child").exists()
    (child / "job.yaml").write_text((child / "job.yaml").read_text().replace("moved-child", "edited"))
    assert output(child) == str(tmp_path / "edited")

    moved = run.rename(tmp_path / "moved")
    anygauge.rewind(moved, to=4, quiet=True)
    assert f"output: {moved}\n" in (moved / "job.yaml").read_text()
    aside = moved / "checkpoints/rewound/1"
    assert output(aside) == str(aside)
    aside = aside.rename(tmp_path / "aside")
    said("train", aside / "job.yaml", "train.steps=10")
    assert (saved_steps(aside), saved_steps(moved)) == ([6, 8, 10], [2, 4])


def test_what_a_rewind_sets_aside_keeps_the_model_that_it_started_from(make_run, tmp_path):
    start = stop_after(make_run(output="start"), 2) / "checkpoints/step-000002"
    run = train(make_run(*SAVES, f"model.source={start}", "lora.rank=2"))
    losses = series(run)
    anygauge.rewind(run, to=4, quiet=True)
    aside = (run / "checkpoints/rewound/1").rename(tmp_path / "aside")
    shutil.rmtree(run)
    said("export", aside / "checkpoints/step-000006", tmp_path / "exported")
    anygauge.branch(aside, tmp_path / "child", step=6, quiet=True)
    shutil.rmtree(aside)
    assert series(train((tmp_path / "child").rename(tmp_path / "moved") / "job.yaml")) == losses


def test_tokens_on_the_command_line_replace_a_files_steps(tmp_path):
    (file := tmp_path / "base.yaml").write_text("model: {source: tiny_llama}\ndata: {train: mock}\ntrain: {steps: 30}")
    given = [], ["train.tokens=1K"], ["train.tokens=1K", "train.steps=5"]
    assert [anygauge.load_job(file, each).train.steps for each in given] == [30, None, 5]
