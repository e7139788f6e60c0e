"""A step as the predictions see it: what each layer holds and sends while a micro-batch goes through."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from anygauge.devices.kinds import KINDS
from anygauge.job.schema import OF_WHOLE_LAYERS, ParallelSection, Recompute
from anygauge.kernels.linear.nf4 import BLOCK
from anygauge.memory.buckets import padded_tokens, tokens_worth_a_graph
from anygauge.memory.inventory import Matrices, ParameterInventory, Stage, SublayerWeights, Unit, count
from anygauge.memory.step_size import MicroBatchSize, StepSize
from anygauge.models.language_model import recomputation
from anygauge.models.layers.costs import Footprint, Kernels, Setting
from anygauge.models.layers.tiles import is_tiled, tiled_footprint
from anygauge.models.layers.traced_costs import traced_footprint
from anygauge.parallel.layout import Layout
from anygauge.parallel.sharding import SHARDS_BYTES


@dataclass(frozen=True)
class MicroBatching:
    tokens: int
    recompute: Recompute
    full_sharding: bool = False
    lanes: int = 1  # micro-batches at work at once
    casts_once: bool = False  # trained weights keep their copy in the compute type for a whole step


class Stored(NamedTuple):
    """The bytes of what FSDP2 handles as one, or would."""

    own: float  # this rank's weights
    gathered: float
    gradient: float  # whole, in fp32
    fresh_gradient: float  # as a backward pass leaves it
    shard: float  # of the gradient, on the device
    shards: int


class Beside(NamedTuple):
    """A frozen model beside the one that trains."""

    parameters: int = 0
    is_divided: bool = False  # over the ranks, as that one is
    hidden: int = 0  # of its last states, if they are kept for a whole step


@dataclass(frozen=True)
class Workload:
    inventory: ParameterInventory
    layout: Layout
    kernels: Kernels
    step: StepSize
    asked: ParallelSection
    suits_lanes: bool = False
    reference_passes: float = 0  # forward passes of a reference model in each step
    optimizer_states: int = 2  # fp32 tensors beside each trained weight
    beside: Beside | None = None

    def cut(self, budget: int) -> MicroBatchSize:
        return (self.step.cut_into_rows if self.inventory.pads_rows else self.step.cut)(budget, self.layout)

    def held(self, batching: MicroBatching) -> MicroBatchSize:
        """With the padding that comes after the dealing: of an example's rows, or for a CUDA graph."""
        tokens, rounds = self.cut(batching.tokens)
        if self.inventory.pads_rows:
            return MicroBatchSize(math.ceil(tokens * self.step.stretch), rounds)
        if rounds == 1 and self._may_use_graphs(batching):
            padded = padded_tokens(tokens)
            if padded <= min(batching.tokens, tokens_worth_a_graph(self.inventory.config)):
                return MicroBatchSize(padded, rounds)
        return MicroBatchSize(tokens, rounds)

    def _may_use_graphs(self, batching: MicroBatching) -> bool:
        """On the safe side: `graphs.most_tokens` rules out some more."""
        asked, config = self.asked, self.inventory.config
        needs_host = asked.offload_optimizer or asked.offload_activations or batching.recompute in OF_WHOLE_LAYERS
        is_possible = KINDS[self.kernels.kind].graphs and self.layout.ranks == 1 and config.capturable
        return asked.cuda_graphs and asked.kernels == "auto" and is_possible and not needs_host


class SettledWorkload:
    """A workload with every `auto` settled."""

    def __init__(self, workload: Workload, batching: MicroBatching) -> None:
        self.inventory, self.layout, self.kernels = workload.inventory, workload.layout, workload.kernels
        self.step, self.config, supports = workload.step, workload.inventory.config, workload.inventory.supports
        self.recompute = recomputation(batching.recompute, supports)
        layout, asked, size = self.layout, workload.asked, self.kernels.size
        self.tokens, self.rounds = workload.held(batching)
        on_average = self.step.tokens / (layout.data_ranks * layout.context_ranks * self.rounds)
        padded = layout.pipeline > 1 and self.step.is_even  # even an empty micro-batch
        self.mean_tokens = self.tokens if padded or self.inventory.pads_rows else on_average
        self.lanes, self.reference_passes = batching.lanes, workload.reference_passes
        self.optimizer_states, self.casts_once = workload.optimizer_states, batching.casts_once
        self.tokens *= self.lanes  # they hold as much as one of their joint size
        self.has_tiles = self.recompute == "tiled" and is_tiled(self.tokens, layout)
        self.fsdp = layout.uses_fsdp or asked.offload_optimizer
        self.full = self.fsdp and batching.full_sharding
        self.offloads_optimizer = asked.offload_optimizer and not self.kernels.on_cpu
        can_park = "offload_activations" in supports and not self.kernels.on_cpu
        self.offloads_activations = asked.offload_activations and can_park
        parks_tables = self.recompute in OF_WHOLE_LAYERS and not (self.full or self.kernels.on_cpu)
        self.parked = size * self.inventory.parkable * parks_tables  # of the first stage's weights
        self.weight_size = size if self.fsdp and not layout.postpones_gradients else 4  # as a layer sees them
        self.own_share = 1 / layout.tensor if layout.sequence else 1  # of the tokens, between the sublayers
        # Autocast leaves the stream in the embedding's type, and keeps each cast of a weight for the backward pass.
        self.keeps_casts = "own_casts" not in supports and size < self.weight_size
        likely_fp16 = not (self.kernels.on_cpu or self.kernels.flash)  # the cards without flash also lack bf16
        in_fp32 = self.config.stream_dtype(torch.float16 if likely_fp16 else torch.bfloat16) == torch.float32
        in_fp32 = in_fp32 or (self.keeps_casts and self.inventory.embedding.trains)
        self.stream = self.config.hidden * (4 if in_fp32 else size) * self.own_share
        parameters, is_divided, hidden = workload.beside or Beside()
        holders = layout.tensor * layout.pipeline * (layout.weight_shards if self.full else 1) if is_divided else 1
        self.beside_weights, self.beside_states = size * parameters / holders, size * hidden * self.rounds * self.tokens
        self._footprints: dict[Unit, list[Footprint]] = {}
        self._stored: dict[Unit, tuple[Stored, Stored]] = {}

    def setting(self, weights: SublayerWeights | None = None) -> Setting:
        size = self.kernels.size
        making = size + 4 * (size < self.weight_size)  # the product, and its copy in the weight's type
        learning = {
            name: making * values // (self.layout.expert if name.startswith("experts.") else 1)
            for name, values in (weights.learning if weights else ())
        }
        selective, inventory = self.recompute == "selective", self.inventory
        return Setting(
            self.config.hidden,
            self.layout,
            self.kernels,
            selective,
            self.tokens,
            self.step.longest,
            inventory.indexer,
            learning,
            inventory.has_adapters,
        )

    def footprints(self, unit: Unit) -> list[Footprint]:
        """Of each sublayer with its norms, for a whole micro-batch."""
        if unit not in self._footprints:
            self._footprints[unit] = [self._footprint(weights) for weights in unit.sublayers]
        return self._footprints[unit]

    def stored(self, unit: Unit) -> tuple[Stored, Stored]:
        """Outside the experts, and in them."""
        if unit not in self._stored:
            experts = self.storage(unit.experts, self.layout.expert_shards, self.layout.expert)
            self._stored[unit] = self.storage(unit.dense, self.layout.weight_shards), experts
        return self._stored[unit]

    def units_of(self, stage: Stage) -> list[tuple[Stored, int]]:
        """What lies outside its layers, and then each run of layers with its length."""
        root = self.storage(self.inventory.outside_layers(stage), self.layout.weight_shards)
        root = root._replace(own=root.own - self.parked * stage.is_first)
        return [(root, 1), *((stored, times) for unit, times in stage.runs for stored in self.stored(unit))]

    def step_casts(self, stage: Stage) -> float:
        """Of its layers' trained weights, if they are kept. The two forms of FP8 are counted with the weights."""
        if not self.casts_once:
            return 0
        counts = [
            (times, each)
            for unit, times in stage.runs
            for each in (count(unit.dense), count(unit.experts, 1, self.layout.expert))
        ]
        return self.kernels.size * sum(times * (x.trained - x.trained_in_fp8) for times, x in counts)

    def offloaded(self, unit: Unit) -> float:
        return self._saved(unit) if self.offloads_activations and not unit.predicts else 0

    def kept(self, unit: Unit) -> float:
        """On the device, between a layer's two passes. A predictor also keeps what it joins."""
        return self._saved(unit) - self.offloaded(unit) + 5 * self.stream * self.tokens * unit.predicts

    def postponed(self, unit: Unit) -> list[float]:
        """What each sublayer holds for its weights' gradients under a zero-bubble schedule."""
        return [self.layout.postpones_gradients * self.tokens * self.kernels.size * x.projected for x in unit.sublayers]

    def _saved(self, unit: Unit) -> float:
        if self.recompute not in OF_WHOLE_LAYERS:
            return sum(kept for kept, _ in self.footprints(unit))
        lent = sum(each.sublayer.config.lent_bytes(self.setting(each)) for each in unit.sublayers)
        return (self.stream + lent) * self.tokens

    def storage(self, matrices: Matrices, shards: int, expert: int = 1) -> Stored:
        size, trained = self.kernels.size, count(matrices, shards, expert).trained
        counted = count(matrices, shards if self.full else 1, expert)
        packed = counted.packed_bytes
        frozen, whole = size * counted.frozen + packed * SHARDS_BYTES, packed * (not SHARDS_BYTES)
        if not self.full:  # the two FP8 forms: beside a trained weight, and in place of a frozen one
            whole += 2 * counted.trained_in_fp8 + (2 - size) * counted.frozen_in_fp8
        here = 0 if self.offloads_optimizer else 1 / shards
        own = 4 * trained * here + frozen * (here if self.full else 1) + whole
        gathered = self.weight_size * trained + frozen * self.full if self.fsdp else 0
        return Stored(own, gathered, 4 * trained, self.weight_size * trained, 4 * trained * here, shards)

    def _footprint(self, weights: SublayerWeights) -> Footprint:
        size, hidden = self.kernels.size, self.config.hidden * self.own_share
        config, setting = weights.sublayer.config, self.setting(weights)
        kept, passing = config.footprint(setting) or traced_footprint(config, setting)
        if self.has_tiles and config.tiles:
            kept, passing = tiled_footprint(Footprint(kept, passing), size * self.config.hidden, self.tokens)
            passing += self.weight_size * weights.trained / self.tokens  # the sum of the tiles' gradients so far
        if self.inventory.indexer == "warmup":  # nothing else has a backward pass
            kept, passing = (kept, passing) if weights.learning else (0, kept + passing)
        else:
            kept += size * weights.adapter_ranks + weights.dropped_inputs + hidden * bool(self.config.hidden_dropout)
            norm = hidden * (2 * size if self.kernels.triton else 8 + size + (4 + size) * (size < 4))
            if weights.sublayer.pre_norm or setting.selective:  # else only the sublayer keeps its input
                kept, passing = kept + self.stream + 4 * self.own_share, max(passing, norm - kept)
            if weights.sublayer.post_norm:  # it keeps the sublayer's output, and its backward pass comes first
                output = size * hidden + 4 * self.own_share
                kept, passing = kept + output, max(passing - output, norm)
        casts = size * weights.trained * self.keeps_casts
        return Footprint(self.tokens * kept + casts, self.tokens * (passing + self.stream) + self._converting(weights))

    def _converting(self, weights: SublayerWeights) -> float:
        """What the largest product holds for weights in fewer bits. A CPU widens FP8 operands to fp32."""
        dense, experts = weights.widened
        widened = (self.kernels.size + 4 / BLOCK) * max(dense, experts / self.layout.expert)
        emulating = 4 * self.kernels.on_cpu
        casts = (
            self.tokens * max(each.rows, each.columns) * (1 + each.trains + emulating)
            + each.rows * each.columns * (self.full + emulating)
            for each in weights.in_fp8
        )
        return max([widened, *casts])
