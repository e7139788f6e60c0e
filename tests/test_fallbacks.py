"""Every fast path, broken on purpose in each way: the run must say so, go on without it, and equal a plain run."""

import json
import os
from dataclasses import replace

import pytest
import support
import torch
from pretending import PLACES, break_path, faults_of, offer, own_verdicts  # noqa: F401
from ranks import on_ranks
from test_fp8 import FP8
from test_kernels import interpreted

import anygauge
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.linear.lora_matmul import LoraMatmul
from anygauge.training.trials.table import TABLE

pytestmark = [*interpreted, pytest.mark.usefixtures("own_verdicts")]

SHORT = ["train.steps=2", "optimizer.eps=1e-3"]
EXPERTS, SPARSE, MAMBA = ("qwen3-moe", []), ("deepseek-v32", []), ("mamba2", [])
JOBS = {
    Fast.ROPE: ("deepseek-v3", []),
    Fast.QKV_ROPE: ("qwen3", []),
    Fast.FLASH: ("mistral", []),
    Fast.EFFICIENT: ("mistral", []),
    Fast.RING_FLASH: ("llama", ["parallel.ring=2"]),
    Fast.SOFTCAP_ATTENTION: ("gemma2", []),
    Fast.SPARSE_ATTENTION: SPARSE,
    Fast.INDEXER: SPARSE,
    Fast.INDEXER_LOSS: ("deepseek-v32", ["train.steps=1", "train.batch_size=1", "data.train=mock", "data.seq_len=8"]),
    Fast.GROUPED_MM: EXPERTS,
    Fast.TRITON_GROUPED_MM: EXPERTS,
    Fast.BLOCKED_MM: EXPERTS,
    Fast.PERMUTATION: EXPERTS,
    Fast.CONVOLUTION: MAMBA,
    Fast.SCAN: MAMBA,
    Fast.DELTA_RULE: (
        "qwen3.5",
        ["model.overrides.rms_norm_eps=1e-2"],
    ),  # with less, a tiny head's norm blows up rounding
    Fast.GATED_NORM: MAMBA,
    Fast.FP8_CAST: ("llama", [*FP8, "train.steps=1"]),
    Fast.FP8_MATMUL: ("llama", [*FP8, "train.steps=1"]),
    Fast.NF4: ("llama", [*FP8[1:], "lora.rank=4", "model.quantization=nf4"]),
    Fast.MXFP4: ("gpt-oss-mxfp4", ["lora.rank=4"]),
    Fast.LORA: ("llama", ["lora.rank=4"]),
    Fast.LORA_MM: ("llama", ["lora.rank=4"]),
    Fast.SHORT_LORA_MM: ("llama", ["lora.rank=4"]),
    Fast.GROUPED_LORA_MM: ("qwen3-moe", ["lora.rank=4"]),
    Fast.FP32_GRADIENTS: ("llama", ["train.precision=fp16"]),
    Fast.CUDA_GRAPHS: ("llama", ["train.steps=4"]),
    Fast.CPU_LANES: ("llama", ["lora.rank=4", "train.batch_size=7"]),
}
ONE_RANK_ONLY = (Fast.CUDA_GRAPHS, Fast.CPU_LANES)
QUICK = {Fast.SWIGLU, Fast.FLASH, Fast.GROUPED_MM, Fast.FUSED_ADAMW, Fast.ONEDNN, Fast.CUDA_GRAPHS, Fast.CPU_LANES}


def case(path, *rest):
    return pytest.param(path, *rest, marks=() if path in QUICK else pytest.mark.thorough, id="-".join((path, *rest)))


def pretend(patch, path):
    """So that a tiny job has a use for the path."""
    few = path.startswith("triton_")
    offer(patch, path, *[Fast.FLASH] * (path == Fast.CUDA_GRAPHS), tokens=12 if few else 40)
    patch.setattr("anygauge.kernels.linear.matmul.MIN_ONEDNN_WORK", 1)
    patch.setattr("anygauge.kernels.cases.products.MIN_ONEDNN_WORK", 1)
    if path in (Fast.TRITON_GROUPED_MM, Fast.BLOCKED_MM):
        patch.setitem(TABLE, Fast.GROUPED_MM, replace(TABLE[Fast.GROUPED_MM], lacks=lambda compute: "as on an A100"))
    if path == Fast.FP8_MAXIMA:  # in real FP8, the Triton norms' last bits would turn roundings
        patch.setattr("anygauge.training.trials.selection.Fp8CastCase", object)
    if path == Fast.FP32_GRADIENTS:
        patch.setattr("anygauge.devices.device.native_precisions", lambda device: ("fp32", "fp16"))
    if path == Fast.CPU_LANES:
        patch.setattr("anygauge.memory.lanes._NARROWEST", 1)
        patch.setattr("anygauge.memory.micro_batching.LANE_TOKENS", 50)


def fast_paths(run):
    return json.loads((run / "run.json").read_text())["choices"]["fast_paths"]


def assert_equals_a_plain_run(run, make_job, family, settings, train=anygauge.train):
    settings = [each for each in settings if not each.startswith("parallel.")]
    plain = train(make_job(*settings, "parallel.kernels=plain", family=family, output="plain"), quiet=True)
    assert fast_paths(plain.output)["on"] == []
    for key in ("loss", "grad_norm"):  # a fault of 0.2% would show in one of these, or in the weights
        assert dict(support.series(run, key)) == pytest.approx(dict(support.series(plain.output, key)), rel=2e-5)
    support.assert_near_or_zero(support.saved_tensors(run / "model"), support.saved_tensors(plain.model), 2e-5)


def test_every_fast_path_is_in_the_table_and_is_broken_here():
    assert set(Fast) == set(TABLE) == set(PLACES)


@pytest.mark.parametrize(
    ("path", "fault"), [case(path, fault) for path in Fast if path != Fast.RING_FLASH for fault in faults_of(path)]
)
def test_a_run_goes_on_without_a_broken_path(make_job, monkeypatch, capsys, request, path, fault):
    family, settings = JOBS.get(path, ("llama", []))
    if path == Fast.CPU_LANES:
        torch.set_num_threads(2)
        request.addfinalizer(lambda: torch.set_num_threads(1))
    pretend(monkeypatch, path)
    spoiled = break_path(monkeypatch, path, fault)
    run = anygauge.train(make_job(*SHORT, *settings, family=family)).output
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "failed a trial" in line]
    cause = {"raises": "not built for this card", "wrong": "its result is off", "wrong gradient": "its gradient is off"}
    assert spoiled and path in line and cause[fault] in line
    assert fast_paths(run)["failed"] == [path] and path not in fast_paths(run)["on"]
    assert_equals_a_plain_run(run, make_job, family, [*SHORT, *settings])


def train_with_a_fault_on_the_last_rank(job, path, fault):
    patch = pytest.MonkeyPatch()
    pretend(patch, path)
    spoiled = break_path(patch, path, fault) if os.environ["LOCAL_RANK"] == "1" else []
    anygauge.train(job, quiet=True)
    return bool(spoiled)


def train_in_fp16(job):
    pretend(pytest.MonkeyPatch(), Fast.FP32_GRADIENTS)
    return anygauge.train(job, quiet=True)


def train_in_fp16_on_two_ranks(job, quiet):
    return on_ranks(2, train_in_fp16, job)[0]


@pytest.mark.parametrize(
    ("path", "fault"),
    [
        case(path, fault)
        for path in Fast
        if path not in ONE_RANK_ONLY
        for fault in (faults_of(path) if path == Fast.RING_FLASH else faults_of(path)[-1:])
    ],
)
def test_no_rank_takes_a_path_that_is_broken_on_one(make_job, monkeypatch, tmp_path, path, fault):
    monkeypatch.setenv("ANYGAUGE_CACHE", str(tmp_path / "cache"))
    family, settings = JOBS.get(path, ("llama", []))
    job = make_job(*SHORT, *settings, family=family)
    assert on_ranks(2, train_with_a_fault_on_the_last_rank, job, path, fault) == [False, True]
    run = tmp_path / "run"
    assert fast_paths(run)["failed"] == [path] and path not in fast_paths(run)["on"]
    for log in (run / "logs").iterdir():
        assert f"{path} failed a trial on this device (on rank 1, " in log.read_text()
    same_scales = ["launch.procs=2"] if path in (Fast.FP8_CAST, Fast.FP8_MATMUL) else []  # each rank finds its own
    train = train_in_fp16_on_two_ranks if path == Fast.FP32_GRADIENTS else anygauge.train  # one rank rounds otherwise
    assert_equals_a_plain_run(run, make_job, family, [*SHORT, *settings, *same_scales], train)


@pytest.mark.parametrize(
    ("broken", "next_best", "family"),
    [(Fast.FLASH, Fast.EFFICIENT, "mistral"), support.thorough(Fast.GROUPED_MM, Fast.TRITON_GROUPED_MM, "qwen3-moe")],
)
def test_the_next_best_path_takes_over(make_job, monkeypatch, capsys, broken, next_best, family):
    offer(monkeypatch, broken, next_best, tokens=16)
    settings = [*SHORT, "train.batch_size=1"]
    healthy = anygauge.train(make_job(*settings, family=family, output="healthy"), quiet=True).output
    assert broken in fast_paths(healthy)["on"] and next_best not in fast_paths(healthy)["on"]
    break_path(monkeypatch, broken, "wrong")
    monkeypatch.setattr("anygauge.training.trials.verdicts._source", lambda: "after an upgrade")
    run = anygauge.train(make_job(*settings, family=family)).output
    assert next_best in fast_paths(run)["on"] and f"Using {next_best} instead" in capsys.readouterr().out
    assert_equals_a_plain_run(run, make_job, family, settings)


def train_with_lora_inside(job):
    offer(patch := pytest.MonkeyPatch(), Fast.SHORT_LORA_MM, Fast.GROUPED_LORA_MM, tokens=12)
    groups, real = set(), LoraMatmul.forward
    watch = [lambda line: patch.setattr(LoraMatmul, "forward", noting)]  # from the second step on, so after the trials

    def noting(products, *given):
        groups.add(products.ends is not None)
        return real(products, *given)

    anygauge.train(job, callbacks=watch, quiet=True)
    return groups


@pytest.mark.thorough
@pytest.mark.parametrize(
    "layout",
    [
        ["parallel.tensor=2", "parallel.recompute=selective"],
        ["parallel.shard=2", "parallel.sharding=full", "parallel.recompute=full"],
    ],
    ids=lambda layout: layout[0],
)
def test_a_run_with_lora_inside_its_products_equals_a_plain_one(make_job, monkeypatch, tmp_path, layout):
    monkeypatch.setenv("ANYGAUGE_CACHE", str(tmp_path / "cache"))
    # So few tokens give large gradients. With a smaller epsilon, AdamW would magnify the rounding of the rest.
    settings = ["train.steps=2", "optimizer.eps=0.1", "lora.rank=4", "train.batch_size=2", "data.train=mock"]
    settings += ["data.seq_len=4", *layout]
    assert on_ranks(2, train_with_lora_inside, make_job(*settings, family="qwen3-moe"))[0] == {False, True}
    assert_equals_a_plain_run(tmp_path / "run", make_job, "qwen3-moe", settings)
