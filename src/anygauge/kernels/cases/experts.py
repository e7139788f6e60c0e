"""Sorting tokens by expert, and the experts' products."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from anygauge.kernels.cases.case import Case, CaseRun, Draw
from anygauge.kernels.cases.products import spread_of_b
from anygauge.kernels.linear.grouped_linear import RowGroups, grouped_linear
from anygauge.kernels.linear.grouped_lora import grouped_lora_linear
from anygauge.kernels.linear.lora_products import LoraLayout
from anygauge.kernels.permutation import Permutation


@dataclass(frozen=True)
class PermutationCase(Case):
    width: int
    copies: int

    def prepare(self, draw: Draw) -> CaseRun:
        tokens = max(draw.tokens // self.copies, draw.tokens // 8)
        by_expert = Permutation.sorting(draw.integers(0, 16, tokens, self.copies))
        x, y = draw.activations(tokens, self.width), draw.activations(tokens * self.copies, self.width)
        return draw.both_passes(lambda x, y: (by_expert.spread(x), by_expert.collect(y)), x, y)


@dataclass(frozen=True)
class GroupedProductCase(Case):
    groups: int
    outputs: int
    inputs: int
    trains: bool

    def prepare(self, draw: Draw) -> CaseRun:
        rows, ends = _uneven_load(draw, self.groups)
        x = draw.activations(rows, self.inputs)
        weight = draw.weight(self.groups, self.outputs, self.inputs, trains=self.trains, scale=self.inputs**-0.5)
        return draw.both_passes(lambda x, weight: grouped_linear(x, weight, ends), x, weight)


@dataclass(frozen=True)
class GroupedLoraCase(Case):
    groups: int
    layout: LoraLayout
    inputs: int
    trains: bool = True

    epsilons = 1.5  # a gradient is rounded between two products

    def prepare(self, draw: Draw) -> CaseRun:
        (rows, ends), groups, layout = _uneven_load(draw, self.groups), self.groups, self.layout
        x = draw.activations(rows, self.inputs)
        weight = draw.weight(groups, layout.outputs, self.inputs, trains=False, scale=self.inputs**-0.5)
        a = draw.weight(groups * layout.ranks, self.inputs, trains=self.trains, scale=self.inputs**-0.5)
        b = draw.weight(groups * layout.blocks[-1][2].stop, layout.rank, trains=self.trains, scale=spread_of_b(layout))
        return draw.both_passes(lambda x, a, b: grouped_lora_linear(x, weight, a, b, RowGroups(ends), layout), x, a, b)


def _uneven_load(draw: Draw, groups: int) -> tuple[int, Tensor]:
    """The rows, and where each group's end. Every third expert gets nothing, and its gradient must still be written.

    Tiles are timed on these. So on an accelerator an expert gets a few hundred rows, as in training.
    """
    rows = draw.tokens * (1 if draw.device.type == "cpu" else min(math.ceil(groups / 16), 8))
    chosen = torch.minimum(*draw.integers(0, groups, 2, rows))
    chosen -= (chosen % 3 == 1).long()
    return rows, chosen.bincount(minlength=groups).cumsum(0, dtype=torch.int32)
