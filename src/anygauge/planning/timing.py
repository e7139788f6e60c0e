"""Estimates a step's time from the hardware's peak rates. The shares of those that are reached are assumptions."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from anygauge.job.schema import OF_WHOLE_LAYERS
from anygauge.memory.inventory import Stage
from anygauge.memory.muon_costs import muon_costs
from anygauge.memory.workload import MicroBatching, SettledWorkload, Workload
from anygauge.models.config import SublayerConfig
from anygauge.parallel.layout import Layout
from anygauge.planning.hardware import Profile
from anygauge.planning.traffic import Traffic, rank_traffic

_PRODUCT_SHARE, _MIXING_SHARE, _BANDWIDTH_SHARE = 0.7, 0.4, 0.8
# How often an activation is written or read outside the products: its value, its gradient, and any recomputation.
_TOUCHES = {"none": 4, "selective": 5, "full": 6, "tiled": 7}
_RING_BYTES = 80  # moved for each value of a query at each turn, to merge results and gradients in fp32
_LAUNCH_SECONDS = 1e-3  # the host's time to queue both passes of a mixer or a feed-forward
_HOP_SECONDS = 1e-5
_ALL_TO_ALL = ("ulysses", "context", "expert", "optimizer")
ASSUMPTIONS = (
    f"Times assume {_PRODUCT_SHARE:.0%} of the peak rate in matrix products, {_MIXING_SHARE:.0%} in attention and "
    f"{_BANDWIDTH_SHARE:.0%} of each bandwidth, and leave out start-up, evaluation and saving."
)


class Timing(NamedTuple):
    seconds: float
    bubble: float  # the share of the step in which a pipeline rank waits


def step_time(
    workload: Workload,
    batching: MicroBatching,
    hardware: Profile,
    procs: int,
    mixing: Callable[[SublayerConfig], float],
) -> Timing:
    """`mixing` gives a sublayer's FLOPs in the step, beside those of its matrices."""
    run, layout = SettledWorkload(workload, batching), workload.layout
    keeping = run if run.recompute == "none" else SettledWorkload(workload, replace(batching, recompute="none"))
    working = ending = 0.0
    for stages in run.inventory.distinct_ranks(layout).values():
        computing, mixing_seconds, updating = _computing(run, keeping, stages, hardware, mixing)
        sending = _sending(rank_traffic(run, stages), layout, hardware, procs)
        updating += sending.pop("optimizer", 0)
        # Passing keys hides behind attention, offloaded activations behind the layers, and gathering and reducing
        # behind the micro-batches that ask for them.
        hidden = min(sending.get("ring", 0), mixing_seconds) + min(sending.get("parked", 0), computing * 2 / 3)
        weights = sum(sending.pop(group, 0) for group in ("weight_shards", "expert_shards", "replicate"))
        cover = computing / (1 if run.full else run.rounds) if layout.pipeline == 1 else 0
        working = max(working, computing + sum(sending.values()) - hidden)
        ending = max(ending, updating + max(0, weights - cover))
    stages_per_rank = len(layout.stage_layers) // layout.pipeline
    idle = (layout.pipeline - 1) / stages_per_rank / (3 if layout.postpones_gradients else 1) / run.rounds
    return Timing(working * (1 + idle) + ending, idle / (1 + idle))


def decoding_seconds(workload: Workload, sequences: int, bytes_read: float, hardware: Profile) -> float:
    """For one more token of each sequence. The memory, the products or the host's launches set the pace."""
    config = workload.inventory.config
    rate = 1e12 * (hardware.fp32_tflops if workload.kernels.size == 4 else hardware.tflops)
    products = 2 * sequences * (sum(config.layer_costs) + config.head_cost) / workload.layout.tensor
    reading = bytes_read / (1e9 * hardware.memory_bandwidth * _BANDWIDTH_SHARE)
    return max(reading, products / (rate * _PRODUCT_SHARE), len(config.sublayer_configs) * _LAUNCH_SECONDS / 3)


def _computing(
    run: SettledWorkload,
    keeping: SettledWorkload,
    stages: tuple[Stage, ...],
    hardware: Profile,
    mixing: Callable[[SublayerConfig], float],
) -> tuple[float, float, float]:
    """The seconds of all passes, of the mixing among them, and of the update."""
    layout, inventory, size, again = run.layout, run.inventory, run.kernels.size, run.recompute in OF_WHOLE_LAYERS
    extra_passes = again + run.reference_passes  # forward ones
    examples = run.step.examples / layout.data_ranks
    busiest = math.ceil(examples) / examples if layout.pipeline == 1 else 1
    tokens = run.mean_tokens * run.rounds * busiest
    passes = 1 if inventory.indexer == "warmup" else 2 if inventory.has_adapters else 3
    products = mixed = moved = state = sublayers = 0.0
    for stage in stages:
        if stage.is_last:
            head, losses = inventory.head, 1 + len(run.config.predictors)
            products += 2 * head.rows * head.columns * (2 + head.trains + run.reference_passes) * tokens * losses
            moved += 3 * size * head.rows * tokens * losses
        for unit, times in stage.runs:
            active = (
                sum(each.sublayer.config.active_weights(run.config.hidden) for each in unit.sublayers) / layout.tensor
            )
            tiled = (each.sublayer.config for each in unit.sublayers if run.has_tiles and each.sublayer.config.tiles)
            once_more = sum(each.active_weights(run.config.hidden) for each in tiled)
            products += times * 2 * (active * (passes + extra_passes) + once_more) * tokens
            mixed += times * sum(mixing(each.sublayer.config) for each in unit.sublayers) * (1 + extra_passes / 3)
            moved += times * _TOUCHES[run.recompute] * sum(kept for kept, _ in keeping.footprints(unit)) * run.rounds
            moved += times * _RING_BYTES * run.config.hidden / layout.tensor * (layout.ring - 1) * tokens
            sublayers += times * len(unit.sublayers)
        for each, times in run.units_of(stage):  # reading the weights, casting them, and adding to their gradient
            casts = 1.5 * each.gradient * (size < run.weight_size) * (1 / run.rounds if run.casts_once else 2)
            moved += times * run.rounds * (2 * (each.gathered or each.own) + casts + 2.5 * each.gradient)
            state += times * each.gradient / each.shards
    rate = 1e12 * (hardware.fp32_tflops if size == 4 else hardware.tflops)
    bandwidth = 1e9 * hardware.memory_bandwidth * _BANDWIDTH_SHARE
    mixing_seconds = mixed * busiest * layout.pipeline / layout.ranks / (rate * _MIXING_SHARE)
    on_device = products / (rate * _PRODUCT_SHARE) + mixing_seconds + moved / bandwidth
    on_host = sublayers * run.rounds * _LAUNCH_SECONDS * (1 + extra_passes / 2)
    updating = 8 * state / (1e9 * hardware.host_bandwidth if run.offloads_optimizer else bandwidth)
    muon = muon_costs(run, stages)
    updating += muon.flops / (1e12 * (hardware.fp32_tflops if muon.in_fp32 else hardware.tflops) * _PRODUCT_SHARE)
    return on_device + on_host if run.kernels.on_cpu else max(on_device, on_host), mixing_seconds, updating


def _sending(traffic: Traffic, layout: Layout, hardware: Profile, procs: int) -> dict[str, float]:
    inner = layout.tensor * layout.context_ranks
    groups = {  # how far apart a group's ranks are, and how many
        "tensor": (1, layout.tensor),
        "ulysses": (layout.tensor, layout.ulysses),
        "ring": (layout.tensor * layout.ulysses, layout.ring),
        "context": (layout.tensor, layout.context_ranks),
        "weight_shards": (layout.tensor, layout.weight_shards),
        "expert": (1, layout.expert),
        "expert_shards": (layout.expert, layout.expert_shards),
        "replicate": (inner * layout.shard, layout.replicate),
        "optimizer": (1, layout.ranks // layout.pipeline),
        "pipeline": (inner * layout.data_ranks, layout.pipeline),
    }
    seconds = {}
    for group, sent in traffic.sent.items():
        apart, size = groups.get(group, (1, 1))  # the others go to the host
        rate = hardware.link_bandwidth if group in groups else hardware.host_bandwidth
        if apart * size > procs:
            near = max(1, procs // apart)  # its ranks on one machine, whose network cards share a collective
            cards = 1.0 if group in ("ring", "pipeline") else near
            if group in _ALL_TO_ALL:  # it keeps only their own parts off the network
                cards = (size - 1) / max(1, size - near)
            rate = min(rate, cards * hardware.network_bandwidth)
        hops = 1 if group == "pipeline" else size - 1
        seconds[group] = sent / (1e9 * rate * _BANDWIDTH_SHARE) + traffic.calls[group] * hops * _HOP_SECONDS
    return seconds
