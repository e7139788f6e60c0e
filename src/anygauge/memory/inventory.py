"""A model's weights as FSDP2 groups them, read once from the meta device. The cost of a layout is then arithmetic."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torch import Tensor, nn

from anygauge.kernels.linear.fp8 import Fp8
from anygauge.kernels.linear.method import PLAIN, LinearMethod
from anygauge.models.config import Layer, Sublayer
from anygauge.models.decoder import DecoderLayer
from anygauge.models.language_model import LanguageModel
from anygauge.models.layers.moe import MoE
from anygauge.models.layers.projection import projections_of
from anygauge.models.low_precision import matrices_of
from anygauge.models.spec import ModelSpec
from anygauge.parallel.layout import Layout
from anygauge.parallel.mesh import ALONE, Group
from anygauge.parallel.placement import ExpertModule, placed_parameters


class Parameters(NamedTuple):
    base: int  # without LoRA's
    active: int
    trained: int

    @classmethod
    def of(cls, whole: LanguageModel) -> Self:
        added = sum(each.numel() for each, placed in placed_parameters(whole) if ".lora_" in placed.pieces[0].name)
        base = sum(each.numel() for each in whole.parameters()) - added
        idle = sum(each.idle_weights for each in whole.modules() if isinstance(each, MoE))
        return cls(base, base - idle, sum(each.numel() for each in whole.parameters() if each.requires_grad))


class MatrixShape(NamedTuple):
    rows: int
    columns: int
    trains: bool
    packed_bytes: int = 0
    fp8: bool = False


Matrices = tuple[MatrixShape, ...]


class Count(NamedTuple):
    trained: int
    frozen: int  # in the compute type
    packed_bytes: int
    trained_in_fp8: int
    frozen_in_fp8: int


@functools.cache
def count(matrices: Matrices, shards: int = 1, expert: int = 1) -> Count:
    """FSDP2 pads each one's rows to a multiple of its shards."""
    sizes = [(math.ceil(each.rows // expert / shards) * shards * each.columns, each) for each in matrices]
    return Count(
        sum(size for size, each in sizes if each.trains),
        sum(size for size, each in sizes if not (each.trains or each.packed_bytes)),
        sum(each.packed_bytes for each in matrices) // expert,
        sum(size for size, each in sizes if each.fp8 and each.trains),
        sum(size for size, each in sizes if each.fp8 and not each.trains),
    )


class SublayerWeights(NamedTuple):
    sublayer: Sublayer
    trained: int  # outside the experts
    learning: tuple[tuple[str, int], ...]  # each module in which something trains, and the largest such tensor
    adapter_ranks: int
    dropped_inputs: int  # of the adapters that have dropout
    projected: int  # the inputs and outputs of the projections whose own weights train
    widened: tuple[int, int]  # the largest 4-bit weight outside the experts, and in them
    in_fp8: Matrices


@dataclass(frozen=True, eq=False)
class Unit:
    """A layer. Equal ones are one object."""

    sublayers: tuple[SublayerWeights, ...]
    dense: Matrices
    experts: Matrices  # all of them, however the ranks divide them
    partial: int  # trained weights whose gradient the tensor-parallel ranks sum
    predicts: bool


class Stage(NamedTuple):
    runs: tuple[tuple[Unit, int], ...]  # of equal layers
    is_first: bool
    is_last: bool


class ParameterInventory:
    """Of the last tensor-parallel rank, which holds the most where a size does not divide."""

    def __init__(self, model: LanguageModel, spec: ModelSpec | None = None) -> None:
        self.spec = spec  # from which a remedy can build another model
        self.config, self.indexer = model.config, model.objective.indexer
        self.pads_rows, self.supports = "packing" not in model.supports, model.supports
        layers, known = (*self.config.layers, *self.config.predictors), dict[object, Unit]()
        modules = list(model.units) or [nn.Module()] * len(layers)
        modules += modules[-1:] * (len(layers) - len(modules))  # a predictor that runs again is counted again
        self._units: list[Unit] = []
        self.modules: dict[Unit, nn.Module] = {}  # a layer of each kind
        for index, (layer, module) in enumerate(zip(layers, modules, strict=True)):
            values = _describe(layer, module, predicts=index >= self.config.depth)
            known[values] = known.get(values) or Unit(*values)
            self._units.append(known[values])
            self.modules.setdefault(known[values], module)
        tables = [table for table, _ in model.tables]
        inside = {*tables, *nn.ModuleList(modules).parameters()}
        self.embedding, self.head = _matrices(tables[:1])[0], _matrices(tables[-1:])[0]
        self._rest = _matrices((each for each in model.parameters() if each not in inside), model)
        self.parkable = sum(each.weight.numel() for each in model.parkable_tables)
        self.has_adapters = any(".lora_" in placed.pieces[0].name for _, placed in placed_parameters(model))
        self._ranks: dict[object, dict[int, tuple[Stage, ...]]] = {}

    def ranks(self, layout: Layout) -> dict[int, tuple[Stage, ...]]:
        """Each pipeline rank's stages."""
        key = layout.pipeline, layout.stage_layers
        if key not in self._ranks:
            self._ranks[key] = {
                rank: tuple(map(self._stage, layout.stages_of(rank).values())) for rank in range(layout.pipeline)
            }
        return self._ranks[key]

    def distinct_ranks(self, layout: Layout) -> dict[int, tuple[Stage, ...]]:
        """Of ranks with equal stages, the earliest, which has the most micro-batches in flight."""
        return {rank: stages for stages, rank in {v: k for k, v in reversed(self.ranks(layout).items())}.items()}

    def outside_layers(self, stage: Stage) -> Matrices:
        shares = self.config.tied or bool(self.config.predictors)
        tables = [self.embedding] * (stage.is_first or (stage.is_last and shares))
        tables += [self.head] * (stage.is_last and not self.config.tied)
        return (*tables, *(each for each in self._rest if (stage.is_first if each.columns > 1 else stage.is_last)))

    def _stage(self, layers: range) -> Stage:
        is_last = layers.stop == self.config.depth
        units = self._units[layers.start : None if is_last else layers.stop]
        return Stage(
            tuple((unit, len(list(run))) for unit, run in itertools.groupby(units)), layers.start == 0, is_last
        )


class Inventories:
    """One model's, for each way of cutting its matrices."""

    def __init__(self, spec: ModelSpec, whole: LanguageModel) -> None:
        self._spec, self.whole = spec, whole
        self._taken: dict[tuple[int, bool], ParameterInventory] = {}

    def of(self, layout: Layout) -> ParameterInventory:
        ranks, sequence = key = layout.tensor, layout.sequence
        if key not in self._taken:
            mesh = replace(ALONE, layout=Layout(tensor=ranks, sequence=sequence), tensor=Group(ranks, ranks - 1))
            self._taken[key] = ParameterInventory(self.whole if ranks == 1 else self._spec.build(mesh), self._spec)
        return self._taken[key]


def _describe(
    layer: Layer, unit: nn.Module, predicts: bool
) -> tuple[tuple[SublayerWeights, ...], Matrices, Matrices, int, bool]:
    routed = {each for module in unit.modules() if isinstance(module, ExpertModule) for each in module.parameters()}
    modules = next((list(each.sublayers) for each in unit.modules() if isinstance(each, DecoderLayer)), [unit])
    sublayers = tuple(_weights(each, module, routed) for each, module in zip(layer, modules, strict=True))
    pieces = (piece for each, placed in placed_parameters(unit) if each.requires_grad for piece in placed.pieces)
    partial = sum(math.prod(piece.shape) for piece in pieces if "tensor" in piece.summed_over)
    dense, experts = (
        _matrices((each for each in unit.parameters() if (each in routed) == side), unit) for side in (0, 1)
    )
    return sublayers, dense, experts, partial, predicts


def _weights(sublayer: Sublayer, module: nn.Module, routed: set[nn.Parameter]) -> SublayerWeights:
    largest = {
        name: max((each.numel() for each in inner.parameters(recurse=False) if each.requires_grad), default=0)
        for name, inner in module.named_modules()
    }
    adapted = [each for each in projections_of(module) if each.lora]
    packed = [(each.weight, each.method.wide_copies) for each in matrices_of(module) if each.method.packed_bytes]
    dense, experts = (
        max((round(copies * each.numel()) for each, copies in packed if (each in routed) == side), default=0)
        for side in (0, 1)
    )
    return SublayerWeights(
        sublayer,
        sum(each.numel() for each in module.parameters() if each.requires_grad and each not in routed),
        tuple((name, size) for name, size in largest.items() if size),
        sum(each.lora.ranks for each in adapted if each.lora),
        sum(each.lora_a.shape[1] for each in adapted if each.dropout),
        sum(sum(each.weight.shape) for each in projections_of(module) if each.weight.requires_grad),
        (dense, experts),
        tuple(each for each in _matrices(module.parameters(), module) if each.fp8),
    )


def _matrices(tensors: Iterable[Tensor], within: nn.Module | None = None) -> Matrices:
    ways: dict[Tensor, LinearMethod] = {each.weight: each.method for each in matrices_of(within)} if within else {}
    return tuple(
        MatrixShape(len(each), math.prod(each.shape[1:]), each.requires_grad, way.packed_bytes, isinstance(way, Fp8))
        for each in tensors
        for way in [ways.get(each, PLAIN)]
    )
