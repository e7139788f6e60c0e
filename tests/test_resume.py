"""Stopping, being killed, going on, and not losing or overwriting anything."""

import json
import os
import shutil
import signal
import threading

import pytest
import support
import torch
from support import assert_same_run, series, snapshot

import anygauge
from anygauge import InputError, RunError
from anygauge.checkpoint import shards, store
from anygauge.checkpoint.run_folder import RunFolder
from anygauge.checkpoint.store import Checkpoint, Checkpoints, Progress, write_part
from anygauge.job import places
from anygauge.job.errors import Interrupted
from anygauge.parallel.placement import Piece
from anygauge.training import evaluation, learner, loop
from anygauge.training.run import loading

LONG = ["train.epochs=3", "schedule.warmup_steps=2", "data.val_size=1", "train.eval_every=2"]


@pytest.fixture(autouse=True)
def ctrl_c_is_heard():
    """A shell starts its background jobs with SIGINT ignored, and a run respects that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class Killed(BaseException):
    pass


def during_call(monkeypatch, module, name, number, action):
    real, calls = getattr(module, name), iter(range(1, 10_000))

    def wrapper(*arguments, **options):
        result = real(*arguments, **options)
        if next(calls) == number:
            action()
        return result

    monkeypatch.setattr(module, name, wrapper)


def die():
    raise Killed


def stop_at(monkeypatch, job, step, number=signal.SIGTERM):
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match=f"after step {step} "):
        during_call(patch, learner, "train_step", step, lambda: os.kill(os.getpid(), number))
        anygauge.train(job)


@pytest.mark.parametrize(
    "settings",
    [[], ["lora.dropout=0.2", "lora.extra_modules=lm_head", "train.keep_best=true"], ["train.precision=fp16"]],
    ids=["full", "lora", "fp16"],
)
@pytest.mark.parametrize(
    ("step", "number"), [(1, signal.SIGINT), (4, signal.SIGTERM), support.thorough(9, signal.SIGUSR1)]
)
def test_a_stopped_run_resumes_to_the_same_bits(make_job, monkeypatch, native_half_types, settings, step, number):
    monkeypatch.setattr(loop, "FIRST_LOSS_SCALE", 2.0**20)
    job, before = make_job(*LONG, *settings), signal.getsignal(number)
    stop_at(monkeypatch, job, step, number)
    assert signal.getsignal(number) == before and series(job.output)[-1][0] == step
    assert_same_run(anygauge.train(job).output, anygauge.train(make_job(*LONG, *settings, output="whole")).output)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek-v32", ["train.balance_bias_rate=0.02", "train.mtp_weight=0.3"]),
        ("deepseek-v32", ["train.indexer=warmup"]),
        ("qwen3-moe", ["lora.dropout=0.2"]),
        ("mamba2", []),
    ],
)
def test_the_other_architectures_resume_to_the_same_bits(make_job, monkeypatch, family, settings):
    job, whole = (make_job(*settings, family=family, output=name) for name in ("run", "whole"))
    stop_at(monkeypatch, job, 1)
    assert_same_run(anygauge.train(job).output, anygauge.train(whole).output)


def test_a_stop_during_an_evaluation_leaves_it_to_the_resume(make_job, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="after step 2 "):
        during_call(patch, evaluation, "_sums", 2, lambda: os.kill(os.getpid(), signal.SIGTERM))
        anygauge.train(make_job(*LONG))
    assert_same_run(anygauge.train(make_job(*LONG)).output, anygauge.train(make_job(*LONG, output="whole")).output)


def test_a_kill_after_any_file_write_loses_nothing(make_job, monkeypatch, tmp_path):
    settings = ["train.steps=4", "checkpoint.every=2", "checkpoint.keep=1", "lora.rank=2"]
    copies = []

    def copy_as_it_stands(path, real=places.flush_to_disk):
        real(path)
        if (tmp_path / "whole") in path.parents:
            copies.append(shutil.copytree(tmp_path / "whole", tmp_path / f"killed-{len(copies)}"))

    with monkeypatch.context() as patch:
        patch.setattr(places, "flush_to_disk", copy_as_it_stands)
        patch.setattr(store, "flush_to_disk", copy_as_it_stands)
        whole = anygauge.train(make_job(*settings, output="whole")).output
    assert len(copies) > 15
    for copy in copies:
        assert_same_run(anygauge.train(make_job(*settings, output=copy.name)).output, whole)
        assert [path.name for path in (copy / "checkpoints").iterdir()] == ["step-000004"]
        assert not list(copy.glob(f"{places.UNFINISHED}*"))


def test_steps_logged_after_the_last_checkpoint_appear_once(make_job, monkeypatch, tmp_path):
    job = make_job(*LONG, "checkpoint.every=epoch")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        during_call(patch, learner, "train_step", 6, die)
        anygauge.train(job)
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    assert_same_run(anygauge.train(job).output, anygauge.train(make_job(*LONG, output="whole")).output)


@pytest.mark.parametrize("file", ["weights.safetensors", "exp_avg_sq.safetensors", "index.json"])
def test_a_damaged_checkpoint_is_named_and_passed_over(make_job, monkeypatch, tmp_path, capsys, file):
    job = make_job(*LONG, "checkpoint.every=3")
    stop_at(monkeypatch, job, 5)
    path = tmp_path / "run/checkpoints/step-000005" / file
    content = path.read_bytes()
    path.write_bytes(
        content.replace(b'"updates": 5', b'"updates": 4')
        if file == "index.json"
        else content[:-1] + bytes([content[-1] ^ 1])
    )
    assert_same_run(anygauge.train(job).output, anygauge.train(make_job(*LONG, output="whole")).output)
    assert f"step-000005: {file} fails its checksum" in capsys.readouterr().out


def test_a_run_with_no_whole_checkpoint_is_not_started_over_unasked(make_job, tmp_path):
    anygauge.train(make_job("train.steps=1"))
    (tmp_path / "run/checkpoints/step-000001/exp_avg.safetensors").unlink()
    with pytest.raises(InputError, match="no whole checkpoint"):
        anygauge.train(make_job("train.steps=2"))


def test_a_full_disk_keeps_the_earlier_checkpoint(make_job, monkeypatch, tmp_path):
    def full():
        raise OSError(28, "No space left on device")

    during_call(monkeypatch, shards, "write_tensors", 5, full)
    with pytest.raises(RunError, match=r"Can't save step 2.*No space left"):
        anygauge.train(make_job("checkpoint.every=1", "checkpoint.keep=1"))
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000001"]


def test_training_goes_on_while_a_checkpoint_of_the_right_step_is_written(make_job, monkeypatch):
    settings, third_step = ["train.steps=4", "schedule.shape=constant", "checkpoint.every=2"], threading.Event()
    real, waits = shards.write_tensors, []
    with monkeypatch.context() as patch:
        patch.setattr(shards, "write_tensors", lambda *given: (waits.append(third_step.wait(60)), real(*given)))
        during_call(patch, learner, "train_step", 3, third_step.set)
        output = anygauge.train(make_job(*settings)).output
    short = anygauge.train(make_job(*settings, "train.steps=2", output="short")).output
    written, expected = (support.saved_tensors(run / "checkpoints/step-000002", "weights") for run in (output, short))
    assert all(waits)
    torch.testing.assert_close(written, expected, rtol=0, atol=0)


def test_a_template_that_prints_the_date_keeps_the_runs(make_job, model_folder, monkeypatch, tmp_path):
    base = shutil.copytree(model_folder(), tmp_path / "base")
    support.save_tokenizer(base, "{{ strftime_now('%d %b %Y') }}" + support.CHAT_TEMPLATE)
    stop_at(monkeypatch, make_job(*LONG, f"model.source={base}", "data.date=2001-02-03"), 2)
    result = anygauge.train(make_job(*LONG, f"model.source={base}"))
    assert anygauge.evaluate(result.output, ["launch.device=cpu"])["held-out split"].loss == pytest.approx(
        result.eval_loss
    )
    assert anygauge.load_job(result.output / "job.yaml").data.date.year == 2001


def test_a_finished_job_changes_nothing_and_a_longer_one_goes_on(make_job):
    first = anygauge.train(make_job("train.steps=4", "schedule.shape=constant"))
    before = snapshot(first.output)
    assert anygauge.train(make_job("train.steps=4", "schedule.shape=constant")) == first
    assert snapshot(first.output) == before
    longer = ["train.steps=7", "schedule.shape=constant"]
    assert_same_run(anygauge.train(make_job(*longer)).output, anygauge.train(make_job(*longer, output="whole")).output)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("optimizer.lr=1e-5", "optimizer.lr was 0.003, now 1e-05"),
        ("train.batch_size=2", "train.batch_size was 4, now 2"),
        ("train.seed=1", "train.seed was 0, now 1"),
        ("data.template=alpaca", "data.template was auto, now alpaca"),
        ("lora.rank=2", "the method was full fine-tuning, now LoRA"),
        ("train.steps=3", "the run had 9 steps, now 3"),
    ],
)
def test_a_changed_job_is_named_and_refused(make_job, monkeypatch, tmp_path, setting, message):
    stop_at(monkeypatch, make_job(*LONG), 2)
    before = snapshot(tmp_path / "run")
    with pytest.raises(InputError, match=f"(?s){message}.*--accept-changes.*--overwrite"):
        anygauge.train(make_job(*LONG, setting))
    assert snapshot(tmp_path / "run") == before


def test_changed_data_or_weights_are_refused_and_moved_ones_are_not(
    make_job, model_folder, monkeypatch, rows, tmp_path
):
    stop_at(monkeypatch, make_job(*LONG), 2)
    moved, base = tmp_path / "moved.json", shutil.copytree(model_folder(), tmp_path / "base")
    job = make_job(*LONG, f"data.train={moved}", f"model.source={base}")
    moved.write_text(json.dumps(support.chat_rows(10)[::-1]))
    with pytest.raises(InputError, match="the training data changed"):
        anygauge.train(job)
    moved.write_text(json.dumps(support.chat_rows(10), indent=2))
    weights = (base / "model.safetensors").read_bytes()
    (base / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
    with pytest.raises(InputError, match="the model's weights changed"):
        anygauge.train(job)
    (base / "model.safetensors").write_bytes(weights)
    assert anygauge.train(job).steps == 9


def test_an_edit_to_the_runs_own_job_file_is_noticed(make_job, monkeypatch, tmp_path):
    stop_at(monkeypatch, make_job(*LONG), 2)
    path = tmp_path / "run/job.yaml"
    path.write_text(path.read_text().replace("lr: 0.003", "lr: 0.5"))
    with pytest.raises(InputError, match=r"optimizer\.lr was"):
        anygauge.train(path)


def test_told_to_go_on_it_takes_the_new_rate_but_never_other_shapes(make_job, monkeypatch):
    settings = ["schedule.shape=constant", "lora.rank=2"]
    stop_at(monkeypatch, make_job(*settings), 2)
    with pytest.raises(InputError, match="does not fit this job"):
        anygauge.train(make_job(*settings, "lora.rank=3"), accept_changes=True)
    result = anygauge.train(make_job(*settings, "optimizer.lr=1e-5"), accept_changes=True)
    assert series(result.output, "lr") == [(1, 3e-3), (2, 3e-3), (3, 1e-5)]


def test_the_layout_is_free_to_change(make_job, monkeypatch):
    stop_at(monkeypatch, make_job(*LONG), 4)
    resumed = anygauge.train(
        make_job(*LONG, "parallel.micro_batch_tokens=1", "parallel.recompute=full", "checkpoint.keep=1")
    )
    whole = anygauge.train(make_job(*LONG, output="whole"))
    assert dict(series(resumed.output)) == pytest.approx(dict(series(whole.output)), rel=1e-5)


def test_a_resume_keeps_the_stored_auto_choices(make_job, monkeypatch):
    stop_at(monkeypatch, make_job(*LONG), 4)
    monkeypatch.setattr(loading, "free_memory", lambda device: 0)
    assert anygauge.train(make_job(*LONG)).steps == 9


def test_overwrite_replaces_the_run_only_once_the_new_job_is_sound(make_job, tmp_path):
    output = anygauge.train(make_job()).output
    (output / "notes.txt").write_text("mine")
    before = snapshot(output)
    for bad in ("lora.targets=nothing", "model.overrides.hidden_size=64", f"model.source={output}"):
        with pytest.raises(InputError):
            anygauge.train(make_job(bad), overwrite=True)
    assert snapshot(output) == before
    anygauge.train(make_job("lora.rank=2", "train.steps=1"), overwrite=True)
    assert_same_run(output, anygauge.train(make_job("lora.rank=2", "train.steps=1", output="new")).output)
    assert (output / "notes.txt").read_text() == "mine" and Checkpoints(output / "checkpoints").steps() == [1]


def test_a_folder_of_other_files_is_never_overwritten(make_job, tmp_path):
    (tmp_path / "run/model").mkdir(parents=True)
    with pytest.raises(InputError, match="not a run folder"):
        anygauge.train(make_job(), overwrite=True)


def test_two_runs_cannot_share_a_folder(make_job, tmp_path):
    with RunFolder(tmp_path / "run").claimed(), pytest.raises(InputError, match="Another run is using"):
        anygauge.train(make_job())


def test_a_refused_job_leaves_no_folder(make_job, tmp_path):
    with pytest.raises(InputError):
        anygauge.train(make_job("lora.targets=nothing", output="runs/deep/one"))
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-000001/index.json"])
def test_a_newer_format_is_refused_by_name(make_job, file):
    path = anygauge.train(make_job("train.steps=1")).output / file
    path.write_text(path.read_text().replace('"format": ', '"format": 9', 1))
    with pytest.raises(InputError, match="newer anygauge"):
        anygauge.train(make_job("train.steps=2"))


def test_a_checkpoint_is_read_in_other_pieces_than_it_was_written_in(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100)
    whole = torch.randn(6, 8)
    columns = [Piece("w", (6, 8), (0, start), (6, size)) for start, size in ((0, 3), (3, 5))]
    folder = Checkpoints(tmp_path)
    folder.publish(
        Progress(step=1), [write_part(folder.draft(1), {"weights": [(p, whole[p.box]) for p in columns]}, "")]
    )
    checkpoint, wanted, out = (
        Checkpoint(tmp_path / "step-000001"),
        Piece("w", (6, 8), (2, 1), (3, 6)),
        torch.empty(3, 6),
    )
    checkpoint.restore({"weights": [(wanted, out)]})
    assert torch.equal(out, whole[wanted.box]) and torch.equal(checkpoint.weight(Piece.whole("w", *whole.shape)), whole)
    assert len(list(checkpoint.folder.glob("*.safetensors"))) == 2


@pytest.mark.parametrize(
    ("number", "scheduled", "writes"),
    [
        (signal.SIGUSR1, False, False),
        (signal.SIGTERM, True, False),
        (signal.SIGTERM, False, True),
        (signal.SIGINT, True, True),
    ],
)
def test_a_scheduler_is_not_kept_waiting_for_the_model(make_job, monkeypatch, tmp_path, number, scheduled, writes):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("SLURM_JOB_ID", "7") if scheduled else monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    stop_at(monkeypatch, make_job(), 1, number)
    assert (tmp_path / "run/checkpoints/step-000001").is_dir() and (tmp_path / "run/model").exists() == writes
    assert anygauge.train(make_job(), quiet=True).model.is_dir()
