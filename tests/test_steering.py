"""Branching, rewinding, skipping, milestones and averaging."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import steering_support
import support
import torch
from steering_support import saved_steps, stop_after
from support import assert_same_run, command, metrics, saved_tensors, series, snapshot

import anygauge
from anygauge import InputError, RunError
from anygauge.checkpoint import store
from anygauge.job import places

corpora, make_run = steering_support.corpora, steering_support.make_run

SAVES = ("checkpoint.every=2", "checkpoint.keep=all")
WATCHES = ("train.steps=30", "data.shuffle=false", "train.spike_sigmas=3", "train.spike_skip=3", "checkpoint.every=2")


def train(job, **options):
    return anygauge.train(job, quiet=True, **options).output


def record_of(run):
    return json.loads((run / "run.json").read_text())


@pytest.fixture
def spiky(tmp_path):
    """In the order of the file, the given steps have tokens that no other has."""

    def setting(*steps):
        rng = np.random.default_rng(0)
        tokens = np.arange(60 * 32 + 1) % 5 + 3
        for step in steps:
            tokens[(step - 1) * 32 + 1 : step * 32] = rng.integers(100, 300, 31)
        prefix = support.write_documents(tmp_path / "spiky", [tokens])
        return f"data.train={prefix}", "data.weights=null", "optimizer.lr=3e-2", *WATCHES

    return setting


def test_a_branch_is_the_run_that_had_its_schedule_all_along_and_outlasts_its_parent(make_run, tmp_path):
    cooling = ["train.steps=7", "schedule.shape=linear", "schedule.decay_steps=3"]
    parent = train(make_run(*SAVES, "data.val_size=4", "train.eval_every=2", "train.keep_best=true"))
    before = snapshot(parent)
    done = command("branch", parent / "checkpoints/step-4", tmp_path / "child", *cooling, "train.keep_best=false")
    assert done.exit_code == 0 and "0.003 in its first step and 0.001 in its last" in done.output
    anygauge.branch(parent, tmp_path / "orphan", [*cooling, "train.keep_best=false"], step=4, quiet=True)
    child, whole = train(tmp_path / "child/job.yaml"), make_run(*cooling, "data.val_size=4", "train.eval_every=2")
    assert snapshot(parent) == before
    origin = record_of(child)["parent"]
    assert (origin["run"], origin["id"], origin["step"]) == (str(parent), record_of(parent)["id"], 4)
    assert "schedule.shape was constant, now linear" in origin["changes"] and record_of(child)["id"] != origin["id"]
    shutil.rmtree(parent)
    assert_same_run(child, train(whole))
    assert_same_run(train(tmp_path / "orphan/job.yaml"), child)


def test_a_branch_of_an_adapter_on_rows_from_python_keeps_its_own_copy_and_its_own_best(make_job, tmp_path):
    job = make_job(*SAVES, "lora.rank=2", "data.val_size=2", "train.eval_every=1", "train.keep_best=true")
    job.data.train, job.train.steps = support.chat_rows(10), 2
    parent = train(job)
    child = anygauge.branch(parent, tmp_path / "child", ["train.steps=4", "optimizer.lr=5"], quiet=True)
    shutil.rmtree(parent)
    assert anygauge.train(child, quiet=True).steps == 4 and anygauge.chat(tmp_path / "child", "red", max_tokens=2)


def test_an_impossible_branch_or_rewind_touches_nothing(make_run, tmp_path):
    run, child = train(make_run(*SAVES)), tmp_path / "deep/child"
    (run / "checkpoints/step-000002/exp_avg.safetensors").write_bytes(b"damaged")
    before, longer = snapshot(tmp_path), "train.steps=9"
    for message, *arguments in [
        ("no checkpoint of step 3. Its checkpoints are of the steps 2, 4, 6, 8", "branch", run, child, "--step", 3),
        ("is damaged", "branch", run, child, "--step", 2),
        ("its job has 8 steps", "branch", run, child),
        ("does not fit", "branch", run, child, longer, "lora.rank=2"),
        ("state of adamw", "branch", run, child, longer, "optimizer.kind=muon"),
        ("has trained on", "branch", run, child, longer, "train.skip_steps=8"),
        ("no file matches", "branch", run, child, longer, "data.train=./absent"),
        ("parallel.tensor", "branch", run, child, longer, "launch.procs=1", "parallel.tensor=2"),
        ("Unknown key", "branch", run, child, "train.stepz=9"),
        ("already holds a run", "branch", run, run, longer),
        ("parent's own files", "branch", run, run / "checkpoints/mine", longer),
        ("is not a run", "branch", tmp_path, child),
        ("is not a run", "rewind", child, "--to", 2),
        ("Give --to", "rewind", run),
        ("no checkpoint of step 5", "rewind", run, "--to", 5),
        ("is damaged", "rewind", run, "--skip", 3),
        ("no checkpoint before step 2", "rewind", run, "--skip", "2-3"),
        ("can't be skipped from step 6", "rewind", run, "--to", 6, "--skip", 6),
        ("has only 8 steps", "rewind", run, "--skip", "7-9"),
        ("neither a step", "rewind", run, "--skip", "soon"),
        ("nothing to go back over", "rewind", run, "--to", 8),
        ("no checkpoint of step 5", "export", run, child, "--average", "4,5"),
        ("two or more", "export", run, child, "--average", "7-100"),
        ("is damaged", "rewind", run, "--to", 2),
    ]:
        done = command(*arguments)
        assert done.exit_code == 2 and message in done.stderr, (arguments, done.output)
    with pytest.raises(InputError, match="anygauge rewind"):
        train(make_run(*SAVES, longer, "train.skip_steps=5"), accept_changes=True)
    assert snapshot(tmp_path) == before and not child.parent.exists()


def test_a_skipped_step_is_as_if_its_data_were_not_there(make_job, tmp_path):
    rows, same = support.chat_rows(20), ("data.shuffle=false", "schedule.shape=constant")
    every = support.write_rows(tmp_path / "all.jsonl", rows)
    fewer = support.write_rows(tmp_path / "fewer.jsonl", rows[:4] + rows[12:16])
    skipping = train(make_job(f"data.train={every}", *same, "train.skip_steps=2-3,5"))
    without = train(make_job(f"data.train={fewer}", *same, output="without"))
    assert series(skipping) == [(1, series(without)[0][1]), (4, series(without)[1][1])]
    assert [line["step"] for line in metrics(skipping, "data_skipped")] == [2, 3, 5]
    torch.testing.assert_close(saved_tensors(skipping / "model"), saved_tensors(without / "model"), rtol=0, atol=0)


def test_skipping_gets_past_data_that_cannot_be_read(make_run, tmp_path):
    prefix = support.write_documents(tmp_path / "bad", [np.where(np.arange(300) == 80, 9999, 5)])
    job = make_run(f"data.train={prefix}", "data.weights=null", "data.shuffle=false", "checkpoint.every=3")
    with pytest.raises(RunError, match="Can't read the data of step 3"):
        train(job)
    anygauge.rewind(job.output, skip=3, quiet=True)
    assert [step for step, _ in series(train(job))] == [1, 2, 4, 5, 6, 7, 8]


def test_a_rewind_keeps_all_that_came_after_and_the_old_command_goes_on_with_the_skip(make_run, tmp_path):
    run = train(make_run(*SAVES))
    first = shutil.copytree(run, tmp_path / "first")
    (run / "model/notes.txt").write_text("mine")
    assert command("rewind", run, "--skip", "5-6").exit_code == 0
    aside = run / "checkpoints/rewound/1"
    assert (saved_steps(run), saved_steps(aside), series(run)[-1][0]) == ([2, 4], [6, 8], 4)
    assert [path.name for path in (run / "model").iterdir()] == ["notes.txt"]
    assert_same_run(aside, first)
    assert_same_run(train(make_run(*SAVES)), train(make_run("train.skip_steps=5,6", output="whole")))
    assert_same_run(train(anygauge.load_job(run / "job.yaml", {"output": tmp_path / "again"})), run)
    assert [(each["from"], each["to"], each["skip"]) for each in record_of(run)["rewinds"]] == [(8, 4, ["5-6"])]

    regret = anygauge.branch(aside, tmp_path / "regret", step=6, quiet=True)
    assert_same_run(train(regret), first)
    assert anygauge.rewind(run, skip=3, quiet=True).train.skip_steps == [3, "5-6"]
    anygauge.rewind(run, to=2, skip="none", quiet=True)
    assert_same_run(train(make_run(*SAVES)), first)


def test_a_spike_is_rewound_as_if_its_steps_had_been_skipped_from_the_start(make_run, spiky, capsys):
    settings = (*spiky(22, 28), "checkpoint.every=1", "checkpoint.keep=1")
    run = anygauge.train(make_run(*settings)).output
    assert "in step 22. Going back to step 19, to skip 20-22." in capsys.readouterr().out
    assert [(each["from"], each["to"]) for each in record_of(run)["rewinds"]] == [(22, 19), (28, 25)]
    assert series(run / "checkpoints/rewound/1")[-1] == (22, record_of(run)["rewinds"][0]["spike"])
    known = ("train.spike_sigmas=null", "train.skip_steps=20-22,26-28")
    assert_same_run(run, train(make_run(*settings, *known, output="whole")))


def test_a_kill_at_any_point_of_a_rewind_after_a_spike_gives_the_same_run(make_run, spiky, monkeypatch, tmp_path):
    settings, whole, copies = (*spiky(21), "train.steps=23", "checkpoint.every=10"), tmp_path / "whole", []

    def copy_as_it_stands(real, at_least=0):
        def wrapper(path, *rest):
            result = real(path, *rest)
            if whole in path.parents and list(whole.glob("checkpoints/rewound/1")) and len(copies) < 6:
                copies.append(shutil.copytree(whole, tmp_path / f"killed-{len(copies)}"))
            return result

        return wrapper

    with monkeypatch.context() as patch:
        patch.setattr(places, "flush_to_disk", copy_as_it_stands(places.flush_to_disk))
        patch.setattr(Path, "rename", copy_as_it_stands(Path.rename))
        train(make_run(*settings, output="whole"))
    assert {len(record_of(copy)["rewinds"]) for copy in copies} == {0, 1}
    stop_after(make_run(*settings, output="stopped"), 19)  # its only late checkpoint is among the steps to skip
    for name in ("stopped", *(copy.name for copy in copies)):
        run = train(make_run(*settings, output=name))
        assert_same_run(run, whole)
        assert record_of(run)["skipped"] == ["19-21"]


def test_spikes_without_end_stop_the_run_and_a_planned_phase_is_none(make_run, spiky, corpora, tmp_path):
    with pytest.raises(RunError, match="spiked again in step 27, soon after each of 5 rewinds"):
        train(make_run(*spiky(*range(22, 40)), "train.spike_skip=1"))
    mixture = f"data.train=[{tmp_path / 'spiky'}, {corpora[0]}]", "data.weights=1,0"
    run = train(make_run(*spiky(), *mixture, "data.phases={after_step: 24, weights: [0, 1]}", output="phase"))
    losses = [loss for _, loss in series(run)]
    assert losses[24] > np.mean(losses[:24]) + 3 * np.std(losses[:24]) and not record_of(run)["rewinds"]


def test_a_finished_run_without_its_last_checkpoints_says_so_and_takes_changes(make_run, capsys):
    run = train(make_run(*SAVES))
    anygauge.train(make_run(*SAVES, "optimizer.lr=1e-4"), accept_changes=True)
    assert "No step is left for a change to act on: optimizer.lr was" in capsys.readouterr().out
    for step in (6, 8):
        shutil.rmtree(run / f"checkpoints/step-{step:06d}")
    before = snapshot(run)
    anygauge.train(make_run(*SAVES))
    assert f"anygauge rewind {run} --to 4" in capsys.readouterr().out and snapshot(run) == before
    train(make_run(*SAVES, "optimizer.lr=1e-4"), accept_changes=True)
    assert [rate for _, rate in series(run, "lr")] == [3e-3] * 4 + [1e-4] * 4
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(InputError, match="no whole checkpoint"):
        train(make_run(*SAVES), accept_changes=True)


def test_milestones_are_saved_and_outlive_keep_and_their_own_keys(make_run):
    pruning = ("checkpoint.every=2", "checkpoint.keep=1")
    run = train(make_run(*pruning, "checkpoint.milestones=1", "checkpoint.milestone_every=0.3"))
    assert saved_steps(run) == [1, 3, 6, 8]
    train(make_run(*pruning, "train.steps=12", "checkpoint.milestones=8"))
    assert saved_steps(run) == [1, 3, 6, 8, 12]
    assert store.Checkpoint(run / "checkpoints/step-000003").progress.step == 3


def test_an_average_is_the_mean_of_the_checkpoints_models(make_run, make_job, tmp_path):
    run = train(make_run(*SAVES, "data.val_size=4"))
    assert command("export", run, tmp_path / "mean", "--average", "2,5-8").exit_code == 0
    each = [saved_tensors(run / f"checkpoints/step-{step:06d}", "weights") for step in (2, 6, 8)]
    expected = {name: np.mean([one[name].double().numpy() for one in each], 0) for name in each[0]}
    for name, tensor in support.load_reference(tmp_path / "mean").state_dict().items():
        np.testing.assert_allclose(tensor.numpy(), expected[name], rtol=1e-7)
    card = (tmp_path / "mean/README.md").read_text()
    assert (
        "after the steps 2, 6, 8" in card and "scores" not in card and "scores" in (run / "model/README.md").read_text()
    )
    with pytest.raises(InputError, match="trained an adapter"):
        anygauge.export(train(make_job(*SAVES, "lora.rank=2", output="lora")), tmp_path / "no", average=[2, 3])
