"""Steps that are replayed as CUDA graphs against those that are not: on a stand-in, and on a GPU if there is one."""

import json
import random
from functools import partial

import pytest
import torch
from pretending import offer, own_verdicts  # noqa: F401
from support import assert_near, assert_same_run, load_ours, pack, random_examples, saved_tensors, series, thorough
from test_fp8 import FP8
from test_kernels import TRITON, needs_triton
from torch.utils._python_dispatch import _get_current_dispatch_mode

import anygauge
from anygauge.devices import capture
from anygauge.job.errors import StopTraining
from anygauge.job.optimizer_keys import OptimizerSection
from anygauge.kernels.attention import dense
from anygauge.kernels.dispatch import Fast
from anygauge.losses.supervised import Supervised
from anygauge.optim.adamw import AdamW
from anygauge.training import graphs, loop, step
from anygauge.training.batches import prefetch
from anygauge.training.engine import Engine
from anygauge.training.graphs import bucket_of
from anygauge.training.trials.step_cases import ReplayCase

RUN = ["train.steps=14", "train.batch_size=1", "schedule.warmup_steps=3", "optimizer.weight_decay=0.1"]
GPT = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
DROPS_OUT = json.dumps(GPT | {"max_position_embeddings": 8, "hidden_dropout": 0.1}, separators=(",", ":"))
NF4 = [*FP8[1:], "lora.rank=4", "model.quantization=nf4"]
EVALUATED = ["data.val_size=1", "train.eval_every=5"]


@pytest.fixture
def made(monkeypatch, own_verdicts):  # noqa: F811
    """The run's graphs, each captured when its bucket first recurs."""
    monkeypatch.setattr(graphs, "_REPLAYS_THAT_REPAY", 1e-9)
    every_graph, run = offer(monkeypatch, Fast.CUDA_GRAPHS, Fast.FLASH), ReplayCase.prepare

    def prepare(case, draw):
        work = run(case, draw)

        def unlisted():
            before, results = len(every_graph), work()
            del every_graph[before:]
            return results

        return unlisted

    monkeypatch.setattr(ReplayCase, "prepare", prepare)
    return every_graph


@pytest.fixture
def uncaptured(monkeypatch):
    def train(job):
        with monkeypatch.context() as patch:
            patch.setattr(graphs, "_REPLAYS_THAT_REPAY", float("inf"))
            return anygauge.train(job).output

    return train


def assert_near_runs(one, other, tolerance):
    for key in ("loss", "grad_norm"):
        assert_near(*(torch.tensor(series(run, key))[:, 1] for run in (one, other)), tolerance, key)
    assert series(one, "tokens") == series(other, "tokens")
    assert_near(saved_tensors(one / "model"), saved_tensors(other / "model"), 10 * tolerance)


def test_buckets_are_few_and_waste_little():
    rng, sizes = random.Random(0), sorted({sum(bucket_of((tokens,))) for tokens in range(1, 1025)})
    assert sizes == [32, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896, 1024]
    for _ in range(300):
        lengths = tuple(rng.randint(1, 600) for _ in range(rng.randint(1, 9)))
        bucket = bucket_of(lengths)
        assert sum(lengths) <= sum(bucket) < max(1.25 * sum(lengths), sum(lengths) + 32)
        assert len(lengths) <= len(bucket) < 2 * len(lengths) and max(bucket) >= max(lengths)
    assert bucket_of((1024,) * 3) == (1024,) * 3  # which cuDNN can take


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", ["train.batch_size=3", "parallel.recompute=selective"]),
        thorough("mamba2", ["train.batch_size=2"]),
        thorough("qwen3.5", ["train.batch_size=2"]),
        thorough("qwen3", []),
        thorough("baichuan", ["lora.rank=4"]),
    ],
)
def test_replayed_steps_are_the_steps_without_padding(make_job, made, family, settings):
    replayed = anygauge.train(make_job(*RUN, *settings, family=family)).output
    assert sum(graph.replays for graph in made) >= 4 and all(graph.calls is None for graph in made)
    count = len(made)
    plain = anygauge.train(make_job(*RUN, *settings, "parallel.cuda_graphs=false", family=family, output="plain"))
    assert len(made) == count
    assert_near_runs(replayed, plain.output, 1e-4)


def test_replays_and_a_resume_change_no_bit_under_dropout_skips_and_evaluations(
    make_job, made, uncaptured, monkeypatch, native_half_types
):
    monkeypatch.setattr(loop, "FIRST_LOSS_SCALE", 2.0**24)
    settings = [*RUN, *EVALUATED, "train.steps=20", "lora.dropout=0.2", "train.precision=fp16", "checkpoint.every=4"]

    def stop(line):
        if line["step"] == 12:
            raise StopTraining

    anygauge.train(make_job(*settings), callbacks=[stop])
    before = len(made)
    replayed = anygauge.train(make_job(*settings)).output
    assert all(sum(graph.replays for graph in some) >= 4 for some in (made[:before], made[before:]))
    assert 5 < len(series(replayed, "skipped")) < 12  # so that replays both skip and update
    assert_same_run(replayed, uncaptured(make_job(*settings, output="eager")))


@pytest.mark.parametrize("settings", [thorough(FP8), thorough([*FP8, "lora.rank=4"]), thorough(NF4)], ids=str)
def test_replays_change_no_bit_in_low_precision(make_job, made, uncaptured, native_half_types, settings):
    settings = [*RUN, *EVALUATED, "train.steps=7", *settings]
    replayed = anygauge.train(make_job(*settings)).output
    assert sum(graph.replays for graph in made) >= 3
    assert_same_run(replayed, uncaptured(make_job(*settings, output="eager")))


@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these kernels")
@pytest.mark.parametrize("family", [thorough("llama"), "qwen3", "mamba2", "qwen3.5"])
def test_no_launch_of_a_triton_kernel_reads_from_the_device(model_folder, made, monkeypatch, switch_on, family):
    """So none can be given a number that varies. The kernels themselves are left out: interpreting them is slow."""
    launches, model = [], load_ours(model_folder(family))
    switch_on([*TRITON, Fast.FLASH, Fast.FUSED_ADAMW])
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: launches.append(1))
    work = partial(step.train_step, Engine({0: model}, Supervised()), AdamW(model, OptimizerSection()))
    static = graphs.StaticStep((32, 0), model.device)
    static.fill(step.Batch([pack(random_examples([9, 12]))], 14, 19), 1e-3, 1, 1.0)
    capture.Recorder(model.device).capture(partial(work, *static.arguments))
    assert len(launches) > 10 and made[0].calls


@pytest.mark.thorough
def test_the_stand_in_shows_a_number_that_was_baked_in(make_job, made, uncaptured, monkeypatch):
    steps, fill, settings = [], graphs.StaticStep.fill, [*RUN, "train.steps=6"]
    monkeypatch.setattr(graphs.StaticStep, "fill", lambda self, *given: (steps.append(given), fill(self, *given)))
    monkeypatch.setattr(graphs, "train_step", lambda *given: step.train_step(*given[:3], steps[-1][1], *given[4:]))
    runs = anygauge.train(make_job(*settings)).output, uncaptured(make_job(*settings, output="eager"))
    assert series(runs[0])[:2] == series(runs[1])[:2] and series(runs[0]) != series(runs[1])


def test_a_failed_capture_or_a_full_device_is_told_once_and_changes_nothing(
    make_job, made, uncaptured, monkeypatch, capsys
):
    settings = [*RUN, *EVALUATED, "train.steps=7", "lora.dropout=0.2"]
    expected = uncaptured(make_job(*settings, output="eager"))
    finished, score = step.finished_gradients, prefetch.score

    def reads_a_value(trained, mesh):
        trained[0][0].grad.sum().item()
        return finished(trained, mesh)

    def needs_the_pool(*given):
        if made and made[-1].calls:
            raise torch.OutOfMemoryError
        return score(*given)

    for module, name, stand_in, cause in (
        (step, "finished_gradients", reads_a_value, "not permitted"),
        (prefetch, "score", needs_the_pool, "memory ran out"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, stand_in)
            assert_same_run(anygauge.train(make_job(*settings, output=name)).output, expected)
        told = " ".join("".join(capsys.readouterr()).split())
        assert told.count("without CUDA graphs") == 1 and cause in told


@pytest.mark.thorough
def test_a_step_that_runs_out_of_memory_is_taken_again(make_job, made, uncaptured, monkeypatch):
    settings, finished = [*RUN, "train.batch_size=3", "lora.dropout=0.2"], step.finished_gradients
    expected, failures = uncaptured(make_job(*settings, output="eager")), []

    def needs_the_pool(*given):
        if made and made[0].calls and _get_current_dispatch_mode() is None:
            failures.append(1)
            raise torch.OutOfMemoryError
        return finished(*given)

    monkeypatch.setattr(step, "finished_gradients", needs_the_pool)
    assert_same_run(anygauge.train(make_job(*settings)).output, expected)
    assert failures == [1]


def test_a_bucket_is_captured_only_if_its_replays_will_repay_that(make_job, made, monkeypatch):
    monkeypatch.setattr(graphs, "_REPLAYS_THAT_REPAY", 4)
    for steps, replays in ((8, []), (10, [8])):
        windows = [f"train.steps={steps}", "data.train=mock", "data.seq_len=20", "train.batch_size=1"]
        anygauge.train(make_job(*windows, output=str(steps)))
        assert [graph.replays for graph in made] == replays


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("llama", "parallel.micro_batch_tokens=30"),
        thorough("llama", "parallel.recompute=full"),
        thorough("llama", "parallel.offload_activations=true"),
        ("llama", "model.source=gpt model.init=random data.train=mock data.seq_len=8 model.overrides=" + DROPS_OUT),
        ("llama", "no flash"),
        ("llama", "parallel.kernels=plain"),
        ("qwen3-moe", "lora.rank=2"),
    ],
)
def test_other_steps_are_not_padded(make_job, made, monkeypatch, family, setting):
    monkeypatch.setattr(graphs, "StaticStep", None)
    if setting == "no flash":
        monkeypatch.setattr(dense.flash, "takes", lambda head_size: False)
    run = anygauge.train(make_job("train.steps=1", *setting.split() * ("=" in setting), family=family)).output
    assert len(series(run)) == 1 and not made


ON_A_GPU = [*RUN, *EVALUATED, "train.steps=60", "launch.device=cuda", "launch.procs=1", "train.precision=bf16"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", ["lora.dropout=0.2"]), ("qwen3", ["train.batch_size=3"]), ("mistral", []), ("mamba2", [])],
)
def test_real_graphs_give_the_eager_run(make_job, uncaptured, monkeypatch, family, settings):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    replayed = anygauge.train(make_job(*ON_A_GPU, *settings, family=family)).output
    assert len(replays) > 20
    # FlashAttention's backward pass adds in no fixed order.
    assert_near_runs(replayed, uncaptured(make_job(*ON_A_GPU, *settings, family=family, output="eager")), 2e-3)


@pytest.mark.gpu
def test_the_device_still_works_after_a_capture_that_cuda_refused():
    recorder, x = capture.Recorder(torch.device("cuda", 0)), torch.ones(1024, device="cuda")
    with pytest.raises(RuntimeError):
        recorder.capture(lambda: x * x.sum().item())
    recorder.close()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert 0 < torch.nn.functional.dropout(x).count_nonzero() < 1024
