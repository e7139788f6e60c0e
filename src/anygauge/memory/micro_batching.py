"""Chooses the micro-batch size, the sharding and the recomputation that a rank's memory allows."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, get_args

from anygauge.devices.kinds import KINDS
from anygauge.job.errors import InputError
from anygauge.job.schema import OF_WHOLE_LAYERS, ParallelSection, Recompute
from anygauge.memory.adapter_remedies import adapter_remedies
from anygauge.memory.backward_pass import Memory
from anygauge.memory.inventory import Inventories
from anygauge.memory.lanes import LANE_TOKENS, LANES
from anygauge.memory.rank_memory import fullest_rank
from anygauge.memory.workload import MicroBatching, SettledWorkload, Workload
from anygauge.models.config import ModelConfig
from anygauge.models.language_model import Feature, recomputation
from anygauge.models.layers.moe import MoEConfig
from anygauge.models.layers.tiles import is_tiled

USABLE_SHARE = 0.9  # the rest covers fragmentation and the libraries' workspaces
# Tokens per rank and micro-batch: the fastest, and the fewest before recomputing is the better way to save memory.
# A GPU needs large products to be busy. On a CPU, larger ones cost memory and gain next to nothing.
_TOKENS = {"small": (768, 128), "large": (16384, 2048)}
OPEN = {"micro_batch_tokens": "auto", "recompute": "auto", "sharding": "auto"}
_ROWS_FOR_AN_EXPERT, _MOST_TOKENS_FOR_EXPERTS = 192, 4096
_LONGEST_IN_A_LANE = 1024
_MOST_TOKENS_FOR_CASTS = 8192
_MICRO_BATCHES_PER_PIPELINE_RANK = 4  # a 1F1B pipeline then idles for under a fifth of the step


class Fit(NamedTuple):
    batching: MicroBatching
    peak: Memory
    fits: bool


def ignored_settings(asked: ParallelSection, supports: frozenset[Feature]) -> list[str]:
    """A warning for each saving that the job asks for and the model's code does not make."""
    settings = []
    if asked.recompute != "auto" and recomputation(asked.recompute, supports) != asked.recompute:
        settings.append(f"parallel.recompute={asked.recompute}")
    if asked.offload_activations and "offload_activations" not in supports:
        settings.append("parallel.offload_activations=true")
    instead = "set parallel.recompute=full" if "full_recompute" in supports else "lower parallel.micro_batch_tokens"
    return [f"{each} has no effect, as this model's code lacks it. To save memory, {instead}." for each in settings]


def candidate_sizes(workload: Workload) -> tuple[list[int], int]:
    """From the fastest down, one for each way to cut the step; and the least that is of use."""
    layout, step = workload.layout, workload.step
    if workload.asked.micro_batch_tokens != "auto":
        return [workload.asked.micro_batch_tokens], 0
    fastest, useful = _TOKENS[KINDS[workload.kernels.kind].micro_batches]
    fastest = max(fastest, _tokens_to_fill_experts(workload.inventory.config))
    fastest, useful = fastest * layout.context_ranks, useful * layout.context_ranks
    if layout.pipeline > 1:
        rounds = _MICRO_BATCHES_PER_PIPELINE_RANK * layout.pipeline
        fastest = min(fastest, math.ceil(step.tokens / layout.data_ranks / rounds))
    sizes = [math.ceil(fastest * share / 64) for share in range(1, 65)]
    if step.is_even:
        sizes = list({max(1, size // step.longest): size for size in sizes}.values())
    return sizes[::-1], min(useful, fastest)


def _tokens_to_fill_experts(config: ModelConfig) -> int:
    """Each micro-batch reads every expert and adds to its gradient, however few rows that expert gets."""
    routings = [each.routing for each in config.sublayer_configs if isinstance(each, MoEConfig)]
    wanted = max((_ROWS_FOR_AN_EXPERT * each.experts // each.per_token for each in routings), default=0)
    return min(wanted, _MOST_TOKENS_FOR_EXPERTS)


def modes(workload: Workload) -> list[tuple[Recompute, bool]]:
    """The recomputations and shardings that the job leaves open, the fastest first."""
    asked, layout = workload.asked, workload.layout
    # Tiles help only an example that is too long. Otherwise a smaller micro-batch saves as much, and costs less.
    has_tiles = is_tiled(workload.step.longest // layout.context_ranks, layout)
    useful = [level for level in get_args(Recompute) if level != "tiled" or has_tiles]
    wanted = useful if asked.recompute == "auto" else [asked.recompute]
    levels = dict.fromkeys(recomputation(level, workload.inventory.supports) for level in wanted)
    can_shard = layout.weight_shards * layout.expert_shards > 1 or asked.offload_optimizer
    shardings = (False, True) if asked.sharding == "auto" and can_shard else (asked.sharding == "full",)
    return list(itertools.product(levels, shardings))


def largest_that_fits(workload: Workload, sizes: list[int], mode: tuple[Recompute, bool], free: int) -> Fit:
    """Or else the smallest."""
    tried: dict[int, Fit] = {}

    def attempt(size: int) -> Fit:
        if size not in tried:
            peak = fullest_rank(SettledWorkload(workload, batching := MicroBatching(size, *mode)))
            tried[size] = Fit(batching, peak, sum(peak) <= USABLE_SHARE * free)
        return tried[size]

    # One large micro-batch can need less than several small ones, whose gradients stay.
    if attempt(sizes[0]).fits or not attempt(sizes[-1]).fits:
        return attempt(sizes[0] if attempt(sizes[0]).fits else sizes[-1])
    return attempt(sizes[bisect.bisect_left(sizes, True, key=lambda size: attempt(size).fits)])


def choose(workload: Workload, free: int) -> Fit:
    """The least recomputation, then sharding, at which a useful micro-batch fits; and the largest that does.

    If none fits, the one that comes nearest.
    """
    if _wants_lanes(workload):
        peak = fullest_rank(SettledWorkload(workload, batching := MicroBatching(LANE_TOKENS, "none", lanes=LANES)))
        if sum(peak) <= USABLE_SHARE * free:
            return Fit(batching, peak, True)
    (sizes, useful), choices = candidate_sizes(workload), []
    for mode in modes(workload):
        choices.append(choice := largest_that_fits(workload, sizes, mode, free))
        if choice.fits and choice.batching.tokens >= useful:
            return _casting_once(workload, choice, free)
    return next((each for each in choices if each.fits), min(choices, key=lambda each: sum(each.peak)))


def _casting_once(workload: Workload, choice: Fit, free: int) -> Fit:
    """Only with memory that is left over. FSDP2, autocast and LoRA each have their own way to spare casts."""
    run, inventory = SettledWorkload(workload, replace(choice.batching, casts_once=True)), workload.inventory
    has_own_way = run.fsdp or run.keeps_casts or inventory.has_adapters
    # A job that asks for these is short of memory, and their backward passes would not find the copies.
    saves_memory = run.recompute in OF_WHOLE_LAYERS or workload.asked.offload_activations
    if run.kernels.size == 4 or has_own_way or saves_memory or not casts_matter(run.rounds, run.tokens, run.config):
        return choice
    peak = fullest_rank(run)
    return Fit(replace(choice.batching, casts_once=True), peak, True) if sum(peak) <= USABLE_SHARE * free else choice


def casts_matter(micro_batches: int, tokens: int, config: ModelConfig) -> bool:
    """A step of one large micro-batch would gain under 2%, unless each weight sees only some tokens, as experts do."""
    return micro_batches > 1 or tokens <= _MOST_TOKENS_FOR_CASTS or bool(config.experts)


def _wants_lanes(workload: Workload) -> bool:
    """With long examples, or few, one would often wait for the other. A half type swaps the shared adapters."""
    asked, step, kernels = workload.asked, workload.step, workload.kernels
    is_open = asked.micro_batch_tokens == "auto" and asked.recompute in ("auto", "none")
    fills_both = step.longest <= _LONGEST_IN_A_LANE and step.tokens >= 2 * LANES * LANE_TOKENS
    return workload.suits_lanes and kernels.on_cpu and kernels.size == 4 and is_open and fills_both


def choose_micro_batching(workload: Workload, free: int) -> MicroBatching:
    batching, peak, fits = choose(workload, free)
    if fits or "auto" not in (workload.asked.micro_batch_tokens, workload.asked.recompute):
        return batching
    state = peak.weights + peak.gradients + peak.optimizer
    if state > USABLE_SHARE * free:
        remedy = "Use more ranks or a smaller model"
    elif "context_parallelism" not in workload.inventory.supports:
        remedy = "Lower data.seq_len"
    else:
        remedy = "Lower data.seq_len, or cut the sequence with parallel.ulysses or parallel.ring"
    adapted = "".join(f"  {line}\n" for line in _adapters_that_fit(workload, free))
    raise InputError(
        f"A rank needs about {gibibytes(sum(peak) / USABLE_SHARE)} ({gibibytes(state)} for weights and optimizer), "
        f"but has {gibibytes(free)} free on its {workload.kernels.kind} device.\n"
        + (adapted and f"Each of these fits, and changes what is learned:\n{adapted}")
        + f"{remedy}{' instead' if adapted else ''}; `anygauge plan` lists the changes that fit. "
        "To try regardless, set both parallel.recompute and parallel.micro_batch_tokens."
    )


def _adapters_that_fit(workload: Workload, free: int) -> Iterator[str]:
    """As settings to paste. They leave to `auto` what the job has fixed, if they must."""
    asked, own = workload.asked, workload.inventory.spec
    opened = {key: "auto" for key in OPEN if getattr(asked, key) != "auto"}
    for keys, spec in adapter_remedies(own) if own else ():
        try:
            inventory = Inventories(spec, spec.build()).of(workload.layout)
        except InputError:  # its matrices don't divide into NF4's blocks
            continue
        for changed in ({}, opened):
            choice = choose(replace(workload, inventory=inventory, asked=asked.model_copy(update=changed)), free)
            if choice.fits:
                settings = keys | {f"parallel.{key}": value for key, value in changed.items()}
                pasted = " ".join(f"{key}={value}" for key, value in settings.items())
                yield f"{pasted}  # {'QLoRA' if spec.is_qlora else 'LoRA'}"
                break


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
