"""LoRA's thin products: all that an adapted projection computes beside its large product and `x A'`."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from anygauge.kernels import dispatch
from anygauge.kernels.dispatch import Fast

_MOST_FUSED_RANKS = 128  # of a projection's adapters together, which a program holds in one tile
MOST_PARTS, UNIT = 4, 8  # the kernels with LoRA inside take this many parts, whose sizes are multiples of the unit


class OutputRange(NamedTuple):
    start: int
    stop: int
    adapted: bool


@dataclass(frozen=True)
class LoraLayout:
    """How the adapters of one fused projection are stacked: A is [adapters x rank, in], B is [their outputs, rank]."""

    columns: tuple[tuple[int, int], ...]  # each adapter's range of the projection's output
    rank: int
    scale: float
    outputs: int  # of the projection

    @property
    def ranks(self) -> int:
        return len(self.columns) * self.rank

    @cached_property
    def parts(self) -> list[OutputRange]:
        """The adapters' ranges, and those between them."""
        edges = sorted({0, *chain(*self.columns), self.outputs})
        return [OutputRange(*each, each in self.columns) for each in pairwise(edges)]

    @cached_property
    def blocks(self) -> list[tuple[slice, slice, slice]]:
        """For each adapter: its output columns, its rows of A and its rows of B."""
        blocks, row = [], 0
        for index, (start, stop) in enumerate(self.columns):
            ranks = slice(index * self.rank, (index + 1) * self.rank)
            blocks.append((slice(start, stop), ranks, slice(row, row + stop - start)))
            row += stop - start
        return blocks


class Saved(NamedTuple):
    """For the backward pass."""

    x: Tensor
    low: Tensor  # dropout(x) A'
    a: Tensor
    b: Tensor  # as `forward` returned it
    mask: Tensor | None  # of the values of x that dropout kept
    dropout: float


class ThinProducts:
    """The plain way, with three products for each adapter."""

    def __init__(self, layout: LoraLayout) -> None:
        self.layout = layout

    def forward(self, low: Tensor, b: Tensor, onto: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The adapters' update, which is added `onto` a tensor if there is one; and B as `backward` needs it."""
        layout = self.layout
        allocate = low.new_empty if len(b) == layout.outputs else low.new_zeros
        y = allocate((len(low), layout.outputs)) if onto is None else onto
        for columns, ranks, rows in layout.blocks:
            y[:, columns].addmm_(low[:, ranks], b[rows].T, beta=int(onto is not None), alpha=layout.scale)
        return y, b

    def backward(
        self, dy: Tensor, saved: Saved, needs_dx: bool, onto: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """The gradients of x, A and B. The first is added `onto` a tensor if there is one."""
        x, low, a, b, mask, dropout = saved
        dlow, db = torch.empty_like(low), torch.empty_like(b)
        for columns, ranks, rows in self.layout.blocks:
            part = dy[:, columns]
            dlow[:, ranks].addmm_(part, b[rows], beta=0, alpha=self.layout.scale / (1 - dropout))
            db[rows].addmm_(part.T, low[:, ranks], beta=0, alpha=self.layout.scale)
        da = dlow.T @ (x if mask is None else x * mask)
        if not needs_dx:
            return None, da, db
        if mask is None:
            return dlow @ a if onto is None else onto.addmm_(dlow, a), da, db
        dx = (dlow @ a).mul_(mask)
        return dx if onto is None else onto.add_(dx), da, db


class _Fused(ThinProducts):
    """One launch forward and two backward, for any number of adapters. B is kept as one block-diagonal matrix."""

    def forward(self, low: Tensor, b: Tensor, onto: Tensor | None = None) -> tuple[Tensor, Tensor]:
        from anygauge.kernels.triton import lora

        return lora.forward(low, b, onto, self.layout.columns, self.layout.outputs, self.layout.scale)

    def backward(
        self, dy: Tensor, saved: Saved, needs_dx: bool, onto: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        from anygauge.kernels.triton import lora

        x, low, a, diagonal, mask, dropout = saved
        scales = self.layout.scale / (1 - dropout), self.layout.scale
        return lora.backward(dy, dy @ diagonal, x, low, a, mask, needs_dx, onto, self.layout.columns, *scales)


def thin_products(layout: LoraLayout, device: torch.device) -> ThinProducts:
    fits = layout.ranks <= _MOST_FUSED_RANKS
    return _Fused(layout) if fits and dispatch.takes(Fast.LORA, device) else ThinProducts(layout)
