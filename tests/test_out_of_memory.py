"""A device that holds less than the memory model thought."""

import json
import os
import subprocess
import sys

import pytest
import support
import torch
from support import series

import anygauge
from anygauge.devices.out_of_memory import is_out_of_memory
from anygauge.job.errors import RunError, StopTraining
from anygauge.models.decoder import Decoder
from anygauge.optim import adamw

RUN = ["train.steps=4", "train.batch_size=8", "optimizer.eps=1e-3", "data.val_size=2"]


def limit_memory(patch, is_too_much):
    """`is_too_much` gets the model and the pack. A step fails with its gradients half made."""
    forward = Decoder.forward

    def run_out(*_):
        torch.empty(2**60, dtype=torch.uint8)

    def limited(model, x, pack, readout, loss_context=None):
        if not is_too_much(model, pack):
            return forward(model, x, pack, readout, loss_context)
        if loss_context is None:
            run_out()
        hook = model.blocks[0].register_forward_hook(lambda _, __, y: y.register_hook(run_out) and None)
        try:
            return forward(model, x, pack, readout, loss_context)
        finally:
            hook.remove()

    patch.setattr(Decoder, "forward", limited)


def batching_of(run):
    return json.loads((run / "run.json").read_text())["choices"]["micro_batching"]


def assert_learned_the_same(run, other):
    for key in ("loss", "grad_norm", "eval_loss"):
        assert dict(series(run, key)) == pytest.approx(dict(series(other, key)), rel=1e-5)
    support.assert_near_or_zero(*(support.saved_tensors(each / "model") for each in (run, other)))


@pytest.fixture
def roomy(make_job):
    return lambda *settings: anygauge.train(make_job(*RUN, *settings, output="roomy"), quiet=True).output


@pytest.mark.parametrize("settings", [[], ["lora.rank=4"], ["parallel.offload_optimizer=true"]], ids=str)
def test_the_step_is_taken_again_in_smaller_micro_batches(make_job, roomy, monkeypatch, capsys, settings):
    expected, steps = roomy(*settings), [0]
    limit_memory(monkeypatch, lambda model, pack: steps[-1] >= 2 and len(pack.tokens) > 200)
    run = anygauge.train(make_job(*RUN, *settings), callbacks=[lambda line: steps.append(line["step"])]).output
    assert "ran out of memory in step 3." in (told := capsys.readouterr().out) and "micro-batches of up to" in told
    assert (
        steps[1:] == [0, 1, 2, 3, 4, 4]
        and batching_of(run)["tokens"] <= 200
        and batching_of(run)["recompute"] == "none"
    )
    assert_learned_the_same(run, expected)


def test_recomputation_follows_when_a_smaller_size_does_not_help(make_job, roomy, monkeypatch, capsys):
    expected = roomy()
    limit_memory(monkeypatch, lambda model, pack: model.training and model.recompute != "full")
    run = anygauge.train(make_job(*RUN)).output
    told = capsys.readouterr().out
    assert (
        told.index("micro-batches of up to") < told.index("selective recomputation") < told.index("full recomputation")
    )
    assert_learned_the_same(run, expected)


def test_an_evaluation_is_done_again_too(make_job, roomy, monkeypatch, capsys):
    expected = roomy("data.val_size=4", "train.batch_size=6")
    limit_memory(monkeypatch, lambda model, pack: not model.training and len(pack.lengths) > 3)
    run = anygauge.train(make_job(*RUN, "data.val_size=4", "train.batch_size=6")).output
    assert "ran out of memory in an evaluation" in capsys.readouterr().out
    assert_learned_the_same(run, expected)


def test_the_lanes_go_first(make_job, roomy, monkeypatch, capsys, request):
    monkeypatch.setattr("anygauge.memory.lanes._NARROWEST", 1)
    monkeypatch.setattr("anygauge.memory.micro_batching.LANE_TOKENS", 60)
    expected = roomy("lora.rank=4")
    torch.set_num_threads(2)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    monkeypatch.setattr(
        "anygauge.training.engine.run_in_lanes",
        lambda work, *rest, real=anygauge.training.engine.run_in_lanes: (
            torch.empty(2**60) if len(rest[1]) > 8 else real(work, *rest)  # the trial's model has one layer
        ),
    )
    run = anygauge.train(make_job(*RUN, "lora.rank=4")).output
    assert "Trying again with one micro-batch at a time" in capsys.readouterr().out
    assert_learned_the_same(run, expected)


def test_a_resume_keeps_the_smaller_size_and_changes_no_bit(make_job, monkeypatch, capsys):
    limit_memory(monkeypatch, lambda model, pack: len(pack.tokens) > 200)
    whole = anygauge.train(make_job(*RUN, "lora.dropout=0.2", output="whole"), quiet=True).output

    def stop(line):
        if line["step"] == 2:
            raise StopTraining

    anygauge.train(make_job(*RUN, "lora.dropout=0.2"), callbacks=[stop], quiet=True)
    support.assert_same_run(anygauge.train(make_job(*RUN, "lora.dropout=0.2")).output, whole)
    assert "ran out" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        (
            ["parallel.micro_batch_tokens=500", "parallel.recompute=none"],
            "Run again with parallel.micro_batch_tokens=auto parallel.recompute=auto",
        ),
        ([], r"lower data\.seq_len .* lora\.rank=16"),
    ],
)
def test_with_nothing_left_the_last_step_is_saved_and_the_key_is_named(make_job, roomy, monkeypatch, settings, remedy):
    steps = [0]
    with monkeypatch.context() as patch, pytest.raises(RunError, match=remedy) as failure:
        limit_memory(patch, lambda model, pack: steps[-1] >= 2)
        anygauge.train(make_job(*RUN, *settings), callbacks=[lambda line: steps.append(line["step"])], quiet=True)
    assert "in step 3. The last good checkpoint is" in str(failure.value) and "step-000002." in str(failure.value)
    assert_learned_the_same(anygauge.train(make_job(*RUN), quiet=True).output, roomy())


def test_a_half_made_update_is_never_saved(make_job, roomy, monkeypatch, capsys):
    settings, calls, real = ["parallel.kernels=plain", "checkpoint.every=2"], [], adamw._plain_step
    expected = roomy(*settings)

    def runs_out_half_way(cohort, update, settings):
        calls.append(update.number)
        if calls == [1, 2, 3, 4]:
            cohort.weights[0].add_(1)
            raise MemoryError
        real(cohort, update, settings)

    monkeypatch.setattr(adamw, "_plain_step", runs_out_half_way)
    run = anygauge.train(make_job(*RUN, *settings)).output
    assert calls == [1, 2, 3, 4, 3, 4] and "Starting again" in capsys.readouterr().out
    assert_learned_the_same(run, expected)


@pytest.mark.thorough
def test_ranks_start_again_without_using_up_a_restart(make_job, roomy, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'anygauge' in sys.orig_argv[:3]:\n"
        "    import torch\n"
        "    from anygauge.models.decoder import Decoder\n"
        "    forward = Decoder.forward\n"
        "    def limited(model, x, pack, readout, loss_context=None):\n"
        "        if os.environ['RANK'] == '1' and loss_context and model.recompute == 'none':\n"
        "            raise torch.OutOfMemoryError('CUDA out of memory')\n"
        "        return forward(model, x, pack, readout, loss_context)\n"
        "    Decoder.forward = limited\n"
    )
    job = make_job(*RUN, "launch.procs=2", "launch.restarts=0")
    (tmp_path / "job.json").write_text(job.model_dump_json(exclude_none=True))
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "anygauge", "train", tmp_path / "job.json"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert (
        "Rank 1 ran out of memory in step 1." in done.stdout
        and "selective recomputation. Starting again." in done.stdout
    )
    assert batching_of(tmp_path / "run")["recompute"] == "selective" and not list((tmp_path / "run").glob(".next*"))
    assert_learned_the_same(tmp_path / "run", roomy())


def test_a_load_that_runs_out_names_what_would_fit(make_job, monkeypatch):
    monkeypatch.setattr(adamw.AdamW, "__init__", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RunError, match=r"outside a step(.|\n)*lora\.rank=16"):
        anygauge.train(make_job(), quiet=True)


def test_how_the_libraries_say_it():
    wrapped = RuntimeError("[Stage 1] failed to run forward")
    wrapped.__cause__ = torch.OutOfMemoryError()
    said = ["CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED when calling", "MPS backend out of memory (MPS"]
    assert all(map(is_out_of_memory, [wrapped, MemoryError(), *map(RuntimeError, said)]))
    assert not any(map(is_out_of_memory, [RuntimeError("an illegal memory access"), ValueError("out of memory")]))
    assert not is_out_of_memory(RuntimeError("out of resource: shared memory"))
