"""The trials themselves: what they pass and cover, their cache, their own process, and what a run keeps of them."""

import itertools
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import psutil
import pytest
import support
import torch
from pretending import break_path, offer, own_verdicts  # noqa: F401
from ranks import on_ranks
from test_fallbacks import fast_paths
from test_fp8 import wide_model
from test_kernels import TRITON, interpreted

import anygauge
from anygauge.devices import facts
from anygauge.devices.device import Compute
from anygauge.job.errors import StopTraining
from anygauge.kernels import dispatch
from anygauge.kernels.activations import Activation
from anygauge.kernels.attention.options import AttentionOptions
from anygauge.kernels.cases import attention, dense, experts, products, recurrent
from anygauge.kernels.cases.case import Bench, Case, Draw, Results
from anygauge.kernels.dispatch import Fast, Tiles
from anygauge.kernels.linear.lora_products import LoraLayout
from anygauge.kernels.operands import Heads
from anygauge.kernels.recurrent.delta_net import DeltaShape
from anygauge.kernels.recurrent.scan import ScanShape
from anygauge.parallel.world import World
from anygauge.training.trials import conditions, judge, selection, step_cases, trial, worker
from anygauge.training.trials.table import TABLE
from anygauge.training.trials.trial import Trial, Verdict, relative_error
from anygauge.training.trials.verdicts import forget_verdicts

pytestmark = pytest.mark.usefixtures("own_verdicts")

CPU = torch.device("cpu")
SPARSE = attention.SparseAttentionCase(4, 24, 16, 6)
CASES = [
    dense.StreamNormCase(96, 1e-5, trains=True, fp32_stream=True),
    dense.RopeCase(3, 24, 4, 16, interleaved=True),
    dense.QkvRopeCase(Heads(4, 2, False, 1e-6), 16, normed=True, trains=True),
    dense.ActivationCase(56, weighted=True),
    dense.ActivationCase(56, Activation(interleaved=True, alpha=1.702, up_offset=1.0, limit=7.0), weighted=True),
    dense.CrossEntropyCase(331),
    dense.CrossEntropyCase(331, softcap=30.0),
    attention.PackedAttentionCase(4, 2, 16, 16, AttentionOptions(window=5), has_sinks=True),
    attention.SoftcapAttentionCase(4, 2, 16, 16, AttentionOptions(window=5, softcap=50.0)),
    attention.PackedAttentionCase(4, 2, 24, 16, AttentionOptions(window=5, scale=0.3)),
    attention.BatchedAttentionCase(4, 2, 16, 16),
    attention.RingAttentionCase(4, 2, 16, 16),
    SPARSE,
    attention.IndexerCase(4, 16, 6),
    attention.IndexerLossCase(4, 16, SPARSE),
    experts.GroupedProductCase(6, 20, 32, trains=True),
    experts.PermutationCase(32, 2),
    recurrent.ScanCase(ScanShape(2, 16, 1, 16), 4, bias=True, trains=True),
    recurrent.GatedNormCase(64, 2, 1e-5, trains=True, projected=80),
    recurrent.DeltaNetCase(DeltaShape(1, 2, 16, 16), 4, trains=True, beside=32),
    recurrent.GatedNormCase(64, 2, 1e-5, trains=True, projected=80, gate_last=True),
    products.Fp8CastCase(128),
    dense.MaximaCase(dense.StreamNormCase(96, 1e-5, trains=True, fp32_stream=False)),
    dense.MaximaCase(dense.ActivationCase(56)),
    products.Fp8ProductCase(128, 144, trains=True),
    products.Nf4Case(64, 64),
    products.Nf4Case(64, 64, 128, "fp4", nested=False),
    products.Mxfp4Case(70, 96),
    products.LoraCase(LoraLayout(((0, 64), (80, 96)), 4, 2.0, 96), 48),
    products.LoraCase(LoraLayout(((0, 64),), 16, 0.5, 64), 48, dropout=0.1, adds=True),
    products.LongLoraProductCase(LoraLayout(((0, 64), (80, 96)), 4, 2.0, 96), 48),
    products.ShortLoraProductCase(LoraLayout(((0, 64),), 16, 0.5, 64), 48),
    experts.GroupedLoraCase(6, LoraLayout(((0, 24), (24, 48)), 4, 2.0, 48), 32),
    step_cases.AdamWCase((7, 4000)),
    step_cases.AllocationCase(),
]


@pytest.mark.parametrize("dtype", [torch.float16, support.thorough(torch.float32)], ids=str)
@pytest.mark.parametrize(
    ("path", "case"),
    [
        pytest.param(name, case, id=name, marks=interpreted)
        for name, path in TABLE.items()
        for case in CASES
        if isinstance(case, path.case)
    ],
)
def test_a_sound_path_passes_with_room_to_spare(monkeypatch, path, case, dtype):
    offer(monkeypatch, path)
    verdict = Trial(path, case, Bench(CPU, dtype, torch.float32, 16), dict.fromkeys(TABLE[path].needs)).run()
    assert verdict.status == "ok", verdict.reason
    assert verdict.error <= 0.7 * case.tolerance(dtype)


def test_the_error_shows_a_slight_bias_one_bad_element_and_a_nan():
    exact = torch.randn(1000, 1000, generator=torch.Generator().manual_seed(0))
    rounded, limit = exact.bfloat16(), dense.ActivationCase(1).tolerance(torch.bfloat16)
    assert relative_error(rounded, exact) < limit / 2 < limit < relative_error(rounded * 1.012, exact)
    for bad, least in ((exact[5, 5] + 0.2, limit), (math.nan, 1e30)):
        rounded[5, 5] = bad
        assert relative_error(rounded, exact) > least
    assert relative_error(exact[1:], exact) == math.inf


@dataclass(frozen=True)
class Racy(Case):
    """It goes wrong in one of its runs."""

    bad_run: int

    def prepare(self, draw):
        values, runs = draw.normal(100), itertools.count(1)
        return lambda: Results([values * (1 + (dispatch.takes(Fast.SWIGLU, CPU) and next(runs) == self.bad_run))])


@pytest.mark.parametrize("bad_run", [1, 2, 3])
def test_a_fault_that_comes_and_goes_is_found(bad_run):
    assert Trial(Fast.SWIGLU, Racy(bad_run), Bench(CPU, torch.float32, torch.float32, 1)).run().status == "fallback"


def test_a_path_that_declines_the_sizes_is_not_called_proven(monkeypatch):
    offer(monkeypatch, Fast.FLASH)
    odd_heads = attention.PackedAttentionCase(2, 2, 12, 12)
    assert Trial(Fast.FLASH, odd_heads, Bench(CPU, torch.float32, torch.float32, 16)).run().status == "absent"


def test_a_cards_scan_trial_has_256_programs_however_few_the_heads(monkeypatch):
    from anygauge.kernels.triton.scan_states import SPAN_TOKENS

    class Shapes(Draw):
        def __init__(self):
            super().__init__(judge.bench_of(Compute(CPU, "fp32")), 0)
            self.device, self.tokens = torch.device("meta"), judge._TOKENS

        def normal(self, *shape):
            return torch.empty(shape, device="meta")

        def both_passes(self, forward, *inputs):
            return len(inputs[0])

    for heads in (1, 5, 32, 80):
        tokens = recurrent.ScanCase(ScanShape(heads, 64, 1, 128), 4, True, True).prepare(Shapes())
        assert heads * math.ceil(tokens / SPAN_TOKENS) >= 256


@pytest.mark.parametrize(
    ("family", "lora", "recompute"),
    [
        ("llama", {}, "none"),
        ("qwen3", None, "selective"),
        ("qwen3-moe", {"rank": 4}, "none"),
        ("deepseek-v32", None, "selective"),
        ("mamba2", None, "none"),
        ("mamba2-groups", {"rank": 4}, "selective"),
    ],
)
@interpreted[0]
@interpreted[1]
def test_the_trials_launch_every_compiled_kernel_that_a_step_does(model_folder, monkeypatch, family, lora, recompute):
    train = {"indexer": "sparse"} if family == "deepseek-v32" else None
    model = support.load_ours(model_folder(family), lora, dtype=torch.bfloat16, train=train)
    model.recompute = recompute
    assert_the_trials_launch_every_kernel(model, monkeypatch)


@interpreted[0]
@interpreted[1]
def test_the_trials_launch_the_kernels_of_an_fp8_step(model_folder, monkeypatch):
    model = wide_model(model_folder("qwen3"), dtype=torch.bfloat16)
    assert_the_trials_launch_every_kernel(model, monkeypatch, [*TRITON, Fast.FP8_MAXIMA])


def assert_the_trials_launch_every_kernel(model, monkeypatch, paths=TRITON):
    """A kernel is compiled for its constants and its arguments' types. Nothing runs here: the launches are noted."""
    offer(monkeypatch, *TRITON)
    launches = set()

    def launch(kernel, *given, grid, warmup, **options):
        arguments = dict(zip(kernel.arg_names, given, strict=False)) | options
        fixed = {name: value for name, value in arguments.items() if name.isupper() or value is None}
        types = {name: value.dtype for name, value in arguments.items() if isinstance(value, torch.Tensor)}
        launches.add((kernel.fn.__module__, kernel.fn.__name__, str(sorted((fixed | types).items()))))

    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", launch)
    with dispatch.only(paths, CPU):
        support.accumulate_gradients(model, [support.pack(support.random_examples([9, 14]))])
    in_a_step = set(launches)
    launches.clear()
    for case in selection.cases_of([model]):
        with dispatch.only(paths if isinstance(case, dense.MaximaCase) else TRITON, CPU):
            case.prepare(Draw(Bench(CPU, torch.bfloat16, torch.float32, 24), 0))()
    assert len(in_a_step) > 5 and in_a_step - launches == set()


@pytest.fixture
def tried(monkeypatch):
    """How often each path has had a trial."""
    counts, run = Counter(), Trial.run
    monkeypatch.setattr(Trial, "run", lambda trial: counts.update([trial.path]) or run(trial))
    return counts


def test_a_second_run_pays_nothing_until_a_version_or_a_shape_changes(make_job, tried, monkeypatch, capsys):
    def trials(*settings):
        tried.clear()
        anygauge.train(make_job("train.steps=1", *settings, family="qwen3-moe"), overwrite=True)
        return set(tried)

    break_path(monkeypatch, Fast.GROUPED_MM, "wrong")
    assert trials() >= {Fast.GROUPED_MM, Fast.FUSED_ADAMW}
    assert trials("optimizer.lr=1e-5", "train.batch_size=2") == set()
    assert capsys.readouterr().out.count("grouped_mm failed a trial") == 2
    assert Fast.FUSED_ADAMW in trials("lora.rank=2")
    monkeypatch.setattr("anygauge.training.trials.verdicts.kernel_versions", lambda device: {"driver": "newer"})
    assert trials() >= {Fast.GROUPED_MM, Fast.FUSED_ADAMW}


def test_a_damaged_or_unwritable_cache_costs_only_the_trial(make_job, tried, own_verdicts):  # noqa: F811
    anygauge.train(make_job("train.steps=1"), quiet=True)
    (file,) = own_verdicts.rglob("*.ok")
    for damage in (b"", b"[1]", b'{"reason": "", "err'):
        file.write_bytes(damage)
        anygauge.train(make_job("train.steps=1"), overwrite=True, quiet=True)
    shutil.rmtree(file.parent)  # where oneDNN is the faster library, it has verdicts too
    file.parent.touch()
    result = anygauge.train(make_job("train.steps=1"), overwrite=True, quiet=True)
    assert tried[Fast.FUSED_ADAMW] == 5 and fast_paths(result.output)["on"] == [Fast.FUSED_ADAMW]


def test_a_trial_that_runs_out_of_memory_is_not_held_against_the_path(make_job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "_fused_adamw_", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
        assert fast_paths(anygauge.train(make_job("train.steps=1"), quiet=True).output)["on"] == []
    assert fast_paths(anygauge.train(make_job("train.steps=1"), overwrite=True).output)["on"] == [Fast.FUSED_ADAMW]


def test_plain_tries_and_takes_nothing_in_training_evaluation_and_chat(make_job, tried, monkeypatch, capsys):
    for fast in ("torch._fused_adamw_", "anygauge.kernels.linear.grouped_linear.grouped_mm"):
        monkeypatch.setattr(fast, None)
    run = anygauge.train(make_job("parallel.kernels=plain", "data.val_size=2", family="qwen3-moe")).output
    anygauge.evaluate(run)
    anygauge.chat(run, "red", max_tokens=2)
    assert not tried and "none, as parallel.kernels is plain" in capsys.readouterr().out


def test_evaluation_and_chat_do_without_a_broken_path_too(make_job, monkeypatch, capsys, fp32_cpu):
    run = anygauge.train(make_job("data.val_size=2", family="qwen3-moe"), quiet=True).output
    (expected,) = anygauge.evaluate(run, ["parallel.kernels=plain"]).values()
    break_path(monkeypatch, Fast.GROUPED_MM, "wrong")
    assert list(anygauge.evaluate(run).values()) == [expected]
    assert "grouped_mm failed a trial" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="grouped_mm failed a trial"):
        anygauge.chat(run, "red", max_tokens=2)


def stop_after_two_steps(line):
    if line["step"] == 2:
        raise StopTraining


def test_a_resumed_run_keeps_its_paths_when_a_failed_one_has_been_mended(make_job, monkeypatch, capsys):
    job, whole = (make_job("train.steps=4", output=name) for name in ("run", "whole"))
    with monkeypatch.context() as patch:
        break_path(patch, Fast.FUSED_ADAMW, "wrong")
        anygauge.train(whole, quiet=True)
        anygauge.train(job, callbacks=[stop_after_two_steps], quiet=True)
    monkeypatch.setattr("anygauge.training.trials.verdicts._source", lambda: "mended")
    support.assert_same_run(anygauge.train(job).output, whole.output)
    assert "goes on without fused_adamw, as it began" in capsys.readouterr().out
    assert fast_paths(anygauge.train(job, overwrite=True).output)["on"] == [Fast.FUSED_ADAMW]


def train_on_two_kinds_of_card(job, breaks):
    patch = pytest.MonkeyPatch()
    patch.setattr(Compute, "hardware", f"card {os.environ['LOCAL_RANK']}")
    if breaks:
        break_path(patch, Fast.FUSED_ADAMW, "raises")
    return anygauge.train(job, quiet=True).steps


def test_ranks_on_different_cards_keep_to_the_same_record(make_job, monkeypatch, tmp_path):
    for steps in (1, 2):
        monkeypatch.setenv("ANYGAUGE_CACHE", str(tmp_path / f"cache-{steps}"))
        assert on_ranks(2, train_on_two_kinds_of_card, make_job(f"train.steps={steps}"), steps == 1) == [steps] * 2
        assert fast_paths(tmp_path / "run")["off"].count(Fast.FUSED_ADAMW) == 1


def test_a_cudnn_of_another_version_does_not_end_the_run(monkeypatch):
    def refuse():
        raise RuntimeError("cuDNN version incompatibility")

    monkeypatch.setattr(torch.backends.cudnn, "version", refuse)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    found = facts.kernel_versions.__wrapped__(torch.device("cuda", 0))
    assert found["cudnn"] == "unusable (cuDNN version incompatibility)" and found["driver"]


def test_a_resumed_run_drops_a_path_that_has_broken_since(make_job, monkeypatch, capsys):
    job = make_job("train.steps=4")
    anygauge.train(job, callbacks=[stop_after_two_steps], quiet=True)
    monkeypatch.setattr("anygauge.training.trials.verdicts._source", lambda: "a new driver")
    break_path(monkeypatch, Fast.FUSED_ADAMW, "raises")
    result = anygauge.train(job)
    assert result.steps == 4 and "fused_adamw failed a trial" in capsys.readouterr().out


def test_a_resumed_run_keeps_the_matrix_library_whichever_is_faster_now(make_job, monkeypatch):
    if conditions.onednn(Compute(CPU, "fp32")):
        pytest.skip("this build has one library")
    for module in ("linear.matmul", "cases.products"):
        monkeypatch.setattr(f"anygauge.kernels.{module}.MIN_ONEDNN_WORK", 1)
    for then, now in itertools.permutations(("oneDNN", "MKL")):
        job = make_job("train.steps=4", output=then)
        monkeypatch.setattr(conditions, "cpu_library", lambda then=then: then)
        anygauge.train(job, callbacks=[stop_after_two_steps], quiet=True)
        monkeypatch.setattr(conditions, "cpu_library", lambda now=now: now)
        assert (Fast.ONEDNN in fast_paths(anygauge.train(job, quiet=True).output)["on"]) == (then == "oneDNN")


def set_pace(patch, path, seconds):
    """The clock moves only where a trial times something: by `seconds` for this path, and by 1 for any other."""
    patch.setitem(TABLE, path, replace(TABLE[path], rivals=()))
    patch.setattr(trial, "_seconds", lambda run, device, *_: seconds if dispatch.allows(path, device) else 1.0)


def test_a_path_with_rivals_is_taken_if_it_is_faster_and_a_resumed_run_keeps_the_choice(make_job, monkeypatch, capsys):
    for then, now in itertools.permutations((0.8, 1.25)):
        job = make_job("train.steps=4", output=str(then))
        for seconds, callbacks in ((then, [stop_after_two_steps]), (now, [])):
            set_pace(monkeypatch, Fast.FUSED_ADAMW, seconds)
            forget_verdicts()
            paths = fast_paths(anygauge.train(job, callbacks=callbacks).output)
            assert (Fast.FUSED_ADAMW in paths["on"]) == (then < 1) and not paths["failed"]
        assert ("not fused_adamw, which took 1.25x as long" in capsys.readouterr().out) == (then > 1)


def test_a_second_run_remembers_which_was_faster(make_job, monkeypatch):
    for seconds in (1.25, 0.8):
        set_pace(monkeypatch, Fast.FUSED_ADAMW, seconds)
        assert fast_paths(anygauge.train(make_job("train.steps=1"), overwrite=True, quiet=True).output)["on"] == []


def train_at_paces(job, paces):
    set_pace(patch := pytest.MonkeyPatch(), Fast.FUSED_ADAMW, paces[int(os.environ["LOCAL_RANK"])])
    decided, decide = [], judge.Judge.decide
    patch.setattr(judge.Judge, "decide", lambda *given: decided.append(decide(*given)) or decided[0])
    anygauge.train(job, quiet=True)
    return Fast.FUSED_ADAMW in decided[0].on


@pytest.mark.parametrize(("paces", "taken"), [((0.9, 1.5), False), support.thorough((0.5, 1.1), True)])
def test_ranks_agree_on_what_is_faster(make_job, monkeypatch, tmp_path, paces, taken):
    monkeypatch.setenv("ANYGAUGE_CACHE", str(tmp_path / "cache"))
    assert on_ranks(2, train_at_paces, make_job("train.steps=1"), paces) == [taken] * 2


SIZES = [Tiles(rows, 16, 16, 2) for rows in (16, 32, 64)]


class OutOfResources(Exception):
    """Named as Triton's."""


def set_tiles(patch, outcomes):
    """AdamW gets three choices of tiles, each with its seconds or its error. Returns those of each later update."""
    path, real, taken = Fast.FUSED_ADAMW, torch._fused_adamw_, []
    outcomes = dict(zip(SIZES, outcomes, strict=True))

    def update(*given, **options):
        taken.append(tiles := dispatch.tiles_of(path))
        if isinstance(outcomes[tiles], type):
            raise outcomes[tiles]("too much")
        return real(*given, **options)

    patch.setitem(TABLE, path, replace(TABLE[path], tiles=lambda compute: tuple(SIZES)))
    patch.setattr(trial, "_seconds", lambda *_: outcomes[dispatch.tiles_of(path)])
    patch.setattr(torch, "_fused_adamw_", update)
    return taken


def test_a_run_takes_the_fastest_tiles_that_fit_and_keeps_them_when_it_resumes(make_job, capsys):
    job = make_job("train.steps=4")
    for outcomes, callbacks in (((3, 2, OutOfResources), [stop_after_two_steps]), ((1, 2, 0.5), [])):
        with pytest.MonkeyPatch.context() as patch:
            taken = set_tiles(patch, outcomes)
            forget_verdicts()
            paths = fast_paths(anygauge.train(job, callbacks=callbacks).output)
        assert paths["tiles"] == {"fused_adamw": [32, 16, 16, 2]} and not paths["failed"] and taken[-1] == SIZES[1]
        assert "fused_adamw (32x16x16)" in capsys.readouterr().out
    assert set(taken) == {SIZES[1]}


@pytest.mark.parametrize("outcomes", [(1, RuntimeError, 2), [OutOfResources] * 3], ids=["a fault", "no room"])
def test_a_fault_with_any_tiles_fails_the_path_and_so_does_room_for_none(make_job, monkeypatch, capsys, outcomes):
    set_tiles(monkeypatch, outcomes)
    assert fast_paths(anygauge.train(make_job("train.steps=1")).output)["failed"] == [Fast.FUSED_ADAMW]
    assert f"fused_adamw failed a trial on this device ({outcomes[1].__name__}: too much" in capsys.readouterr().out


def train_with_tiles(job):
    taken = set_tiles(pytest.MonkeyPatch(), [(2, 3, 0.1), (5, 3, OutOfResources)][int(os.environ["LOCAL_RANK"])])
    anygauge.train(job, quiet=True)
    return taken[-1]


def test_ranks_agree_on_the_tiles(make_job, monkeypatch, tmp_path):
    monkeypatch.setenv("ANYGAUGE_CACHE", str(tmp_path / "cache"))
    assert on_ranks(2, train_with_tiles, make_job("train.steps=1")) == [SIZES[1]] * 2


def test_a_path_is_timed_against_those_of_its_rivals_that_passed(monkeypatch):
    rivals, timed = TABLE[Fast.CUDNN].rivals, []
    offer(monkeypatch, Fast.FLASH, Fast.CUDNN)
    monkeypatch.setitem(TABLE, Fast.CUDNN, replace(TABLE[Fast.CUDNN], rivals=rivals))
    real = trial._seconds

    def seconds(*given):
        on = {path for path in Fast if dispatch.allows(path, CPU)}
        with dispatch.only(on, CPU) as taken:
            timed.append(taken)
            return real(*given)

    monkeypatch.setattr(trial, "_seconds", seconds)
    compute, sizes = Compute(CPU, "fp32"), (2, 2, 16, 16)
    cases = [attention.PackedAttentionCase(*sizes), attention.BatchedAttentionCase(*sizes)]
    judge.Judge(compute, judge.bench_of(compute)).decide(cases, World(), judge.Decision())
    assert timed == [{Fast.CUDNN}, {Fast.FLASH}] * 5


def test_a_run_leaves_no_path_switched_on(make_job):
    anygauge.train(make_job("train.steps=1"), quiet=True)
    assert not any(dispatch.allows(path, CPU) for path in Fast)


@dataclass(frozen=True)
class Shell:
    """A trial that is one expression, so that the worker need not import this file."""

    code: str

    def __reduce__(self):
        return eval, (f"__import__('types').SimpleNamespace(run=lambda: {self.code})",)


def test_a_crash_or_a_hang_ends_only_the_worker():
    sound = Trial(Fast.FUSED_ADAMW, step_cases.AdamWCase((7,)), Bench(CPU, torch.float32, torch.float32, 8))
    os_module = "__import__('os')"
    with closing(worker.Worker(CPU)) as own:
        assert own.run(Shell(f"print('noise', flush=True) or {os_module}.getpid()")) != os.getpid()
        crashed = own.run(Shell(f"{os_module}.write(2, b'LLVM ERROR: no such layout') and {os_module}.abort()"))
        assert crashed == Verdict("fallback", "it crashed with SIGABRT: LLVM ERROR: no such layout")
        assert own.run(sound).status == "ok"
        pid = own.run(Shell(f"{os_module}.getpid()"))
        assert own.run(Shell("__import__('time').sleep(999)"), 0.5).reason == "it did not end within 0.5 s"
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_device_that_takes_one_process_is_tried_in_that(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    sound = Trial(Fast.FUSED_ADAMW, step_cases.AdamWCase((7,)), Bench(CPU, torch.float32, torch.float32, 8))
    with closing(worker.Worker(CPU)) as own:
        assert not own.is_ready() and own.run(sound).status == "ok"


@pytest.mark.thorough
def test_a_hung_worker_does_not_outlive_a_killed_job(tmp_path):
    program = f"""
import torch, test_trials
from anygauge.training.trials.worker import Worker
noting = "open({str(tmp_path / "pid")!r}, 'w').write(str(__import__('os').getpid()))"
Worker(torch.device("cpu")).run(test_trials.Shell(noting + " and __import__('time').sleep(999)"))
"""
    job = subprocess.Popen([sys.executable, "-c", program], cwd=support.ROOT / "tests")
    try:
        while not ((tmp_path / "pid").exists() and (tmp_path / "pid").read_text()):
            assert job.poll() is None
            time.sleep(0.1)
    finally:
        job.send_signal(signal.SIGKILL)
        job.wait()

    with suppress(psutil.NoSuchProcess):
        left = psutil.Process(int((tmp_path / "pid").read_text()))
        for _ in range(300):
            if left.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.1)
        pytest.fail("the worker is still there")


@interpreted[0]
@interpreted[1]
def test_a_run_outlives_a_compiler_that_crashes(make_job, monkeypatch, tmp_path, capsys):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, torch\n"
        "from anygauge.kernels.triton import activations\n"
        "activations.backward = lambda *_: os.kill(os.getpid(), 11)\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    monkeypatch.setattr(judge, "needs_own_process", lambda device: True)
    offer(monkeypatch, Fast.SWIGLU, tokens=12)
    run, told = anygauge.train(make_job()).output, capsys.readouterr().out
    assert "triton_swiglu failed a trial on this device (it crashed with SIGSEGV" in told and "Trying the fast" in told
    assert fast_paths(run)["on"] == [Fast.FUSED_ADAMW]  # which a second worker has tried
    monkeypatch.setattr(subprocess, "Popen", None)
    support.assert_same_run(anygauge.train(make_job(output="again")).output, run)
    assert "Trying the fast" not in capsys.readouterr().out


CARDS = {  # compute capability and type; then what serves a ragged pack, and the experts
    "T4": ((7, 5), "fp16", Fast.EFFICIENT, Fast.TRITON_GROUPED_MM),
    "A100": ((8, 0), "bf16", Fast.FLASH, Fast.TRITON_GROUPED_MM),
    "A10 and RTX 3090": ((8, 6), "bf16", Fast.FLASH, Fast.TRITON_GROUPED_MM),
    "L4 and RTX 4090": ((8, 9), "bf16", Fast.FLASH, Fast.TRITON_GROUPED_MM),
    "H100": ((9, 0), "bf16", Fast.FLASH, Fast.GROUPED_MM),
    "H100 in fp32": ((9, 0), "fp32", Fast.EFFICIENT, Fast.TRITON_GROUPED_MM),
    "B200": ((10, 0), "bf16", Fast.FLASH, Fast.GROUPED_MM),
    "RTX 5090": ((12, 0), "bf16", Fast.FLASH, Fast.TRITON_GROUPED_MM),
    "MI300X": ((9, 4), "bf16", Fast.FLASH, Fast.TRITON_GROUPED_MM),
}


@pytest.mark.parametrize("card", CARDS)
def test_what_each_card_is_offered(monkeypatch, card):
    capability, precision, attends, multiplies = CARDS[card]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", "7.0" if card == "MI300X" else None)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(conditions, "triton_problem", lambda: None)
    compute = Compute(torch.device("cuda", 0), precision)
    offered = [
        name for name, path in TABLE.items() if not (path.lacks(compute) or (path.slower and path.slower(compute)))
    ]
    assert next(each for each in offered if each in (Fast.FLASH, Fast.EFFICIENT)) == attends
    assert next((each for each in offered if "grouped" in each), None) == multiplies
    assert (Fast.SCAN in offered) == (Fast.DELTA_RULE in offered) == (card != "T4") and Fast.RMS_NORM in offered
    assert (Fast.BLOCKED_MM in offered) == (card == "T4")
    assert (Fast.SOFTCAP_ATTENTION in offered) == (card not in ("T4", "H100 in fp32"))
    for path in (Fast.LORA, Fast.LORA_MM, Fast.SHORT_LORA_MM, Fast.GROUPED_LORA_MM):
        assert (path in offered) == (Fast.SOFTCAP_ATTENTION in offered)
    assert bool(TABLE[Fast.TRITON_GROUPED_MM].tiles(compute)) == (Fast.LORA in offered)
    assert (Fast.CUDNN in offered) == (card not in ("T4", "H100 in fp32", "MI300X"))
    assert (Fast.FP32_GRADIENTS in offered) == (card not in ("H100 in fp32", "MI300X"))
    assert (Fast.FP8_MATMUL in offered) == (capability >= (8, 9) and card != "MI300X")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "family", ["llama", "qwen3", "mistral", "qwen3-moe", "deepseek-v32", "mamba2", "qwen3.5", "gemma2", "gpt-oss"]
)
def test_on_a_gpu_no_path_fails_and_the_run_follows_a_plain_one(make_job, family):
    settings = ["launch.device=cuda", "launch.procs=1", "train.precision=auto", "train.steps=4", "optimizer.eps=1e-3"]
    fast = anygauge.train(make_job(*settings, family=family)).output
    plain = anygauge.train(make_job(*settings, "parallel.kernels=plain", family=family, output="plain")).output
    assert fast_paths(fast)["failed"] == [] and len(fast_paths(fast)["on"]) > 3
    assert dict(support.series(fast)) == pytest.approx(dict(support.series(plain)), rel=2e-2)


def test_doctor_reports_every_path_and_tries_a_failed_one_again(make_job, monkeypatch, tried):
    monkeypatch.setattr("anygauge.diagnosis.checks._FEWEST_TOKENS", 20)
    monkeypatch.setattr(judge, "_CPU_TOKENS", 20)
    monkeypatch.setattr("anygauge.devices.device.native_precisions", lambda device: ("fp32",))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    with monkeypatch.context() as patch:
        break_path(patch, Fast.FUSED_ADAMW, "wrong")
        anygauge.train(make_job("train.steps=1"), quiet=True)
    break_path(monkeypatch, Fast.GROUPED_MM, "wrong gradient")
    done = support.command("doctor", "--json")
    found = json.loads(done.stdout)
    checks = {check.pop("name"): check for check in found["checks"]}
    assert done.exit_code == 0 and list(checks) == [*TABLE, "collectives"]
    for name in ("fused_adamw", "collectives"):
        assert checks[name]["status"] == "ok" and checks[name]["error"] < 1e-5 and checks[name]["speedup"] > 0
    assert checks["grouped_mm"]["status"] == "fallback" and checks["grouped_mm"]["error"] == pytest.approx(2e-3, 0.01)
    absent = {"status": "absent", "error": None, "speedup": None, "reason": "not offered on CPU devices"}
    assert checks["flash_attention"] == absent
    assert found["versions"]["torch"] == torch.__version__ and found["memory"]["host"] > found["memory"]["host_free"]
    assert found["network"]["backend"] == "gloo" and found["network"]["interfaces"]
    again = anygauge.train(make_job("train.steps=1"), overwrite=True, quiet=True)
    assert fast_paths(again.output)["on"] == [Fast.FUSED_ADAMW]


def test_the_version_needs_no_torch():
    program = (
        "import sys, anygauge.cli.app as a\ntry: a.main(['--version'])\nfinally: assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (
        f'version = "{done.stdout.removeprefix("anygauge ").strip()}"' in (support.ROOT / "pyproject.toml").read_text()
    )
