"""Chooses the micro-batch size, the sharding and the recomputation that a rank's memory allows."""

import itertools
import math
from dataclasses import dataclass
from typing import get_args

from anygauge.devices.device import Compute, kind_of
from anygauge.job.errors import InputError
from anygauge.job.schema import ParallelSection, Recompute
from anygauge.training.rank_memory import RankMemory

_USABLE_SHARE = 0.9  # the rest covers fragmentation and the libraries' workspaces
# Tokens per rank and micro-batch: the fastest, and the fewest before recomputing is the better way to save memory.
# A GPU needs large products to be busy. On a CPU, larger ones cost memory and gain next to nothing.
_TOKENS = {"small": (768, 128), "large": (16384, 2048)}
_MICRO_BATCHES_PER_PIPELINE_RANK = 4  # a 1F1B pipeline then idles for under a fifth of the step


@dataclass(frozen=True)
class MicroBatching:
    tokens: int
    recompute: Recompute
    full_sharding: bool = False


def fastest_tokens(compute: Compute) -> int:
    return _TOKENS[kind_of(compute.device).micro_batches][0]


def choose_micro_batching(
    ranks: list[RankMemory], asked: ParallelSection, longest: int, step_tokens: int, free: int
) -> MicroBatching:
    """The least recomputation, then sharding, at which a useful micro-batch fits; and the largest that does."""
    layout, compute = ranks[0].layout, ranks[0].compute
    fastest, useful = (tokens * layout.context_ranks for tokens in _TOKENS[kind_of(compute.device).micro_batches])
    per_rank = math.ceil(step_tokens / layout.data_ranks)
    if layout.pipeline > 1:
        fastest = min(fastest, math.ceil(per_rank / (_MICRO_BATCHES_PER_PIPELINE_RANK * layout.pipeline)))
    sizes, useful = [math.ceil(fastest * share / 64) for share in range(64, 0, -1)], min(useful, fastest)
    if asked.micro_batch_tokens != "auto":
        sizes, useful = [asked.micro_batch_tokens], 0
    levels = get_args(Recompute) if asked.recompute == "auto" else (asked.recompute,)
    can_shard = layout.weight_shards > 1 or asked.offload_optimizer
    shardings = (False, True) if asked.sharding == "auto" and can_shard else (asked.sharding == "full",)
    for fewest, level, full, size in itertools.product((useful, 0), levels, shardings, sizes):
        choice, tokens = MicroBatching(size, level, full), max(longest, min(size, per_rank))
        needed = max(rank.peak(level, full, tokens, per_rank) for rank in ranks)
        if size >= fewest and needed <= _USABLE_SHARE * free:
            return choice
    if asked.micro_batch_tokens != "auto" and asked.recompute != "auto":
        return choice
    weights = max(rank.resident(full) for rank in ranks)
    if weights > _USABLE_SHARE * free:
        remedy = "Use more ranks or a smaller model" + ("" if ranks[0].has_adapters else ", or LoRA (lora.rank=16)")
    else:
        remedy = "Lower data.seq_len, or cut the sequence with parallel.ulysses or parallel.ring"
    raise InputError(
        f"A rank needs about {gibibytes(needed / _USABLE_SHARE)} ({gibibytes(weights)} for weights and optimizer), "
        f"but has {gibibytes(free)} free on its {compute.device.type} device.\n{remedy}. "
        "To try regardless, set both parallel.recompute and parallel.micro_batch_tokens."
    )


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
