"""Tries and times every fast path on this device, at the sizes of common models."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import torch

from anygauge.devices.device import Compute, kind_of
from anygauge.job.environment import environment
from anygauge.job.schema import LoraSection, ModelSection
from anygauge.kernels.activations import Activation
from anygauge.kernels.attention.options import AttentionOptions
from anygauge.kernels.cases import attention, dense, experts, products, recurrent
from anygauge.kernels.cases.case import Case
from anygauge.kernels.dispatch import Paths
from anygauge.kernels.linear.lora_products import LoraLayout
from anygauge.kernels.operands import Heads
from anygauge.kernels.recurrent.delta_net import DeltaShape
from anygauge.kernels.recurrent.scan import ScanShape
from anygauge.launch.network import on_loopback
from anygauge.models.spec import ModelSpec
from anygauge.parallel.world import World
from anygauge.training.trials import collectives, step_cases
from anygauge.training.trials.judge import Judge, bench_of, slowdown
from anygauge.training.trials.table import TABLE, FastPath
from anygauge.training.trials.trial import Status, Verdict
from anygauge.training.trials.verdicts import forget_verdicts
from anygauge.training.trials.worker import Worker

_FEWEST_TOKENS = 1031  # a CPU's trial takes too few to show its speed


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    error: float | None  # relative to the plain reference
    speedup: float | None  # over the plain path
    reason: str

    @classmethod
    def of(cls, name: str, verdict: Verdict) -> "Check":
        speedup = verdict.seconds[1] / verdict.seconds[0] if verdict.seconds else None
        return cls(str(name), verdict.status, verdict.error, speedup, verdict.reason)


def run_checks(compute: Compute) -> Iterator[Check]:
    """The stored verdicts are forgotten, so a path that has been mended gets another trial."""
    forget_verdicts()
    bench, cases, passed = bench_of(compute), _common_cases(compute.device.type == "cpu"), Paths()
    with closing(Judge(compute, replace(bench, tokens=max(bench.tokens, _FEWEST_TOKENS)))) as judge:
        for name, path in TABLE.items():
            own = [case for case in cases if isinstance(case, path.case)]
            yield Check.of(name, _verdict(judge, path, own, passed))
    yield Check.of("collectives", _collectives(compute))


def _verdict(judge: Judge, path: FastPath, cases: list[Case], passed: Paths) -> Verdict:
    """A path that a job would take is added to those that have `passed`."""
    lacking = judge.ask(path.lacks) or next((f"it needs {each}" for each in path.needs if each not in passed), None)
    if lacking:
        return Verdict("absent", lacking)
    tiles, _, (verdict,) = judge.try_path(path, cases, passed, World(), timed=True)
    if verdict.status != "ok":
        return verdict
    unused = f"{path.second_to} comes first" if path.second_to in passed else judge.ask(path.slower)
    if not unused and (lag := slowdown([verdict])):
        unused = f"at these sizes it took {lag:.2f}x as long as the next best path"
    if unused:
        return replace(verdict, reason=f"not used: {unused}")
    passed[path.name] = tiles
    return replace(verdict, reason=f"fastest with tiles of {tiles}" if tiles else "")


def _common_cases(on_cpu: bool) -> list[Case]:
    """Llama 3 8B's, Qwen3-30B's experts, Mamba-2 370M's, Qwen3.5-9B's linear attention and DeepSeek-V3.2's.

    The soft caps and GeGLU are Gemma's, and the sinks and the clamped SwiGLU gpt-oss's.
    A CPU gets SmolLM2-135M's widths.
    """
    hidden, width, heads, kv_heads = (576, 1536, 9, 3) if on_cpu else (4096, 14336, 32, 8)
    sparse = attention.SparseAttentionCase(128, 576, 512, 2048)
    gate_up = LoraLayout(((0, width), (width, 2 * width)), 16, 2.0, 2 * width)
    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": hidden // heads}
    model = ModelSpec.find(ModelSection(source="llama3_8b", init="random", overrides=sizes), LoraSection())
    return [
        step_cases.AllocationCase(),
        dense.StreamNormCase(hidden, 1e-5, trains=True, fp32_stream=False),
        dense.RopeCase(32, 128, 64),
        dense.QkvRopeCase(Heads(32, 8, False), 128),
        dense.QkvRopeCase(Heads(32, 8, False, 1e-6), 128, normed=True, trains=True),
        dense.ActivationCase(width),
        dense.ActivationCase(width, Activation("gelu_pytorch_tanh")),
        dense.ActivationCase(2880, Activation(interleaved=True, alpha=1.702, up_offset=1.0, limit=7.0), weighted=True),
        dense.CrossEntropyCase(128256),
        dense.CrossEntropyCase(262144, softcap=30.0),
        attention.PackedAttentionCase(32, 8, 128, 128),
        attention.PackedAttentionCase(32, 8, 128, 128, AttentionOptions(window=4096)),
        attention.PackedAttentionCase(64, 8, 64, 64, AttentionOptions(window=128), has_sinks=True),
        attention.SoftcapAttentionCase(16, 8, 256, 256, AttentionOptions(softcap=50.0)),
        attention.BatchedAttentionCase(32, 8, 128, 128),
        attention.RingAttentionCase(32, 8, 128, 128),
        sparse,
        attention.IndexerCase(64, 128, 2048),
        attention.IndexerLossCase(64, 128, sparse),
        experts.GroupedProductCase(32, 3 * hidden // 8, hidden // 2, trains=True),
        experts.PermutationCase(hidden // 2, 8),
        recurrent.ScanCase(ScanShape(32, 64, 1, 128), 4, bias=True, trains=True),
        recurrent.GatedNormCase(2048, 1, 1e-5, trains=True, projected=4384),
        recurrent.DeltaNetCase(DeltaShape(16, 32, 128, 128), 4, trains=True, beside=4096),
        recurrent.GatedNormCase(4096, 32, 1e-6, trains=True, projected=12352, gate_last=True),
        products.Fp8CastCase(hidden),
        dense.MaximaCase(dense.StreamNormCase(hidden, 1e-5, trains=True, fp32_stream=False)),
        dense.MaximaCase(dense.ActivationCase(width)),
        products.Fp8ProductCase(width, hidden, trains=True),
        products.Nf4Case(hidden, hidden),
        products.Mxfp4Case(hidden, hidden),
        products.ProductCase(width, hidden, trains=True),
        products.LoraCase(gate_up, hidden),
        products.LongLoraProductCase(gate_up, hidden),
        products.ShortLoraProductCase(gate_up, hidden),
        experts.GroupedLoraCase(32, LoraLayout(((0, hidden // 2),), 16, 2.0, hidden // 2), 3 * hidden // 16),
        products.LoraCase(LoraLayout(((0, hidden),), 16, 2.0, hidden), width, dropout=0.1, adds=True),
        step_cases.AdamWCase((hidden * 16, hidden * hidden)),
        step_cases.ReplayCase.of(model),
        step_cases.LanesCase.of(model),
    ]


def _collectives(compute: Compute) -> Verdict:
    """Between all of this machine's devices, or between two processes on its CPU."""
    kind = kind_of(compute.device)
    count = 2 if kind.type == "cpu" else torch.accelerator.device_count()
    if kind.backend is None or count < 2:
        return Verdict("absent", "this machine has one device")
    devices = [compute.device if kind.type == "cpu" else torch.device(kind.type, index) for index in range(count)]
    with environment(on_loopback(kind)):
        first = _try_between(devices, {})
        for variables in kind.slower_transports if first.status == "fallback" else ():
            if _try_between(devices, variables).status == "ok":
                return replace(first, reason=f"{first.reason}; it works with {collectives.as_text(variables)}")
    return first


def _try_between(devices: list[torch.device], variables: dict[str, str]) -> Verdict:
    with ExitStack() as stack:
        folder, pool = stack.enter_context(tempfile.TemporaryDirectory()), ThreadPoolExecutor(len(devices))
        stack.callback(pool.shutdown)
        workers = [stack.enter_context(closing(Worker(device, variables))) for device in devices]
        if not all(list(pool.map(Worker.is_ready, workers))):
            return Verdict("absent", "a second process can't use these devices")
        trials = [
            collectives.CollectivesTrial(f"{folder}/meeting", rank, len(devices), device, timed=True)
            for rank, device in enumerate(devices)
        ]
        return collectives.worst_of(list(pool.map(Worker.run, workers, trials, [collectives.SECONDS] * len(devices))))
