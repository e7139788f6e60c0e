"""Times one DeepSeek-V3.2 attention layer, forward and backward, beside dense latent attention of the same shape.

python benchmarks/sparse_attention.py S1
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from anygauge.devices.device import DTYPES, Compute
from anygauge.job.schema import ModelSection
from anygauge.models.layers.context import Context
from anygauge.models.objective import LossContext, Objective
from anygauge.models.pack import WholePack
from anygauge.models.spec import ModelSpec
from anygauge.parallel.mesh import ALONE
from anygauge.training.trials.selection import for_inference
from anygauge.training.trials.table import switched_on

OURS, FROZEN, DENSE = "anygauge", "anygauge, indexer frozen", "dense latent attention"


@dataclass(frozen=True)
class Layer:
    preset: str
    device: str
    dtype: torch.dtype
    lengths: tuple[int, ...]


LAYERS = {
    "S1": Layer("deepseek_v32", "cuda", torch.bfloat16, (2**15, 2**17)),
    "toy-sparse": Layer("tiny_deepseek_v32", "cpu", torch.float32, (256,)),
}


def prepare(contender: str, layer: Layer, tokens: int) -> tuple[Callable[[], None], torch.nn.Module]:
    """A step on one example, and its layer. On a GPU, dense attention of this length is cuDNN's."""
    shape = ModelSpec.find(ModelSection(source=layer.preset, init="random"), None).config
    device, stage = torch.device(layer.device), "sparse" if contender == OURS else "frozen"
    config = shape.layers[0][0].config
    attention = config.build("layer", shape, ALONE).to_empty(device=device).to(layer.dtype)
    attention.stays_dense = contender == DENSE
    attention.indexer.requires_grad_(contender == OURS)
    torch.manual_seed(0)
    for weight in attention.parameters():
        torch.nn.init.normal_(weight, *((0, weight.shape[1] ** -0.5) if weight.ndim == 2 else (1, 0.1)))
    places = np.arange(tokens)
    pack = WholePack(places, places, places >= 0, places, (tokens,), places[None]).share(ALONE).to(device)
    frequencies = {config.rotary: config.rotary.frequencies().to(device)}
    context = Context(pack, pack.positions, frequencies, ALONE, LossContext(Objective(indexer=stage), 1.0, 1.0))
    x = torch.randn(tokens, shape.hidden, device=device, dtype=layer.dtype, requires_grad=True)

    def step() -> None:
        x.grad = None
        attention.zero_grad()
        attention(x, None, context).backward(x.detach())

    return step, attention


def measure(contender: str, layer: Layer, tokens: int, repeats: int) -> dict[str, Any] | str:
    """The measurement, or why there is none. The first step is not among the timed ones."""
    on_gpu, seconds = layer.device == "cuda", []
    if on_gpu and not torch.cuda.is_available():
        return "there is no CUDA device"
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        step, attention = prepare(contender, layer, tokens)
        weights = [weight for weight in attention.parameters() if weight.requires_grad]
        precision = next(name for name, dtype in DTYPES.items() if dtype == layer.dtype)
        paths = for_inference(attention, Compute(weights[0].device, precision), print).on
        for _ in range(1 + repeats):
            started = time.perf_counter()
            with switched_on(paths, weights[0].device):
                step()
            norms = torch.stack([weight.grad.norm() for weight in weights]).tolist()  # waits for the device
            seconds.append(time.perf_counter() - started)
            assert all(0 < norm < math.inf for norm in norms), "a gradient is zero or not finite"
    except torch.OutOfMemoryError:
        return "out of memory"
    peak = f"{torch.cuda.max_memory_allocated() / 2**30:.1f}" if on_gpu else ""
    return {"speeds": [tokens / each for each in seconds[1:]], "peak": peak, "first_step": seconds[0]}


def compare(name: str, repeats: int = 3, length: int | None = None) -> bool:
    """Prints a table for each of the workload's lengths. Returns whether ours was measured at all of them."""
    measured = True
    for tokens in [length] if length else LAYERS[name].lengths:
        title, medians = f"{name}, {tokens:,} tokens", {}
        print(f"\n| {title} | Tokens/s (range) | Peak GiB | First step, s |\n|---|---|---|---|")
        for contender in (OURS, FROZEN, DENSE):
            if isinstance(run := measure(contender, LAYERS[name], tokens, repeats), str):
                print(f"| {contender} | not measured: {run} | | |")
                continue
            medians[contender], speeds = statistics.median(run["speeds"]), run["speeds"]
            print(
                f"| {contender} | {medians[contender]:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f}) "
                f"| {run['peak']} | {run['first_step']:.0f} |"
            )
        if OURS in medians and DENSE in medians:
            print(f"\n{title}: {medians[OURS] / medians[DENSE]:.2f}x {DENSE}", flush=True)
        measured &= OURS in medians
    return measured


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=LAYERS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, help="in place of the workload's lengths")
    options = parser.parse_args()
    raise SystemExit(not compare(options.workload, options.repeats, options.tokens))
