"""A projection, plain or with fused LoRA, and its backward pass.

Both take an optional `rebuild`: a function that computes the input again. With it the input is not kept for the
backward pass, which is how selective recomputation saves memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from anygauge.kernels.matmul import add_product, product

Rebuild = Callable[[], Tensor] | None


@dataclass(frozen=True)
class LoraLayout:
    """How the adapters of one fused projection are stacked: A is [adapters x rank, in], B is [their outputs, rank]."""

    columns: tuple[tuple[int, int], ...]  # each adapter's range of the projection's output
    rank: int
    scale: float

    @cached_property
    def blocks(self) -> list[tuple[slice, slice, slice]]:
        """For each adapter: its output columns, its rows of A and its rows of B."""
        blocks, row = [], 0
        for index, (start, stop) in enumerate(self.columns):
            ranks = slice(index * self.rank, (index + 1) * self.rank)
            blocks.append((slice(start, stop), ranks, slice(row, row + stop - start)))
            row += stop - start
        return blocks


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, rebuild: Rebuild = None) -> Tensor:
    return _Linear.apply(x, weight, bias, rebuild)


def lora_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor,
    b: Tensor,
    layout: LoraLayout,
    dropout: float = 0.0,
    rebuild: Rebuild = None,
) -> Tensor:
    """`x W' + bias + scale * dropout(x) A' B'`, for a frozen weight and bias."""
    return _LoraLinear.apply(x, weight, bias, a, b, layout, dropout, rebuild)


def _input(ctx: Any, kept: Tensor | None) -> Tensor:
    rebuild, ctx.rebuild = ctx.rebuild, None  # lets go of the tensors that the function holds
    return rebuild() if kept is None else kept


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rebuild: Rebuild) -> Tensor:
        trains = ctx.needs_input_grad[1]
        ctx.rebuild = rebuild if trains else None
        ctx.save_for_backward(x if trains and rebuild is None else None, weight)
        y = product(x, weight)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx = product(dy, weight.T) if ctx.needs_input_grad[0] else None
        dweight = dy.T @ _input(ctx, x) if ctx.needs_input_grad[1] else None
        dbias = dy.sum(0) if ctx.needs_input_grad[2] else None
        return dx, dweight, dbias, None


class _LoraLinear(torch.autograd.Function):
    """The thin product is written first and the large one accumulates onto it, so the sum needs no pass of its own."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        layout: LoraLayout,
        dropout: float,
        rebuild: Rebuild,
    ) -> Tensor:
        dropped, mask = torch.native_dropout(x, dropout, True) if dropout else (x, None)
        low = dropped @ a.T  # [tokens, adapters x rank]
        allocate = x.new_empty if b.shape[0] == weight.shape[0] else x.new_zeros
        y = allocate((x.shape[0], weight.shape[0]))
        for columns, ranks, rows in layout.blocks:
            y[:, columns].addmm_(low[:, ranks], b[rows].T, beta=0, alpha=layout.scale)
        y = add_product(y, x, weight)
        ctx.layout, ctx.dropout, ctx.rebuild = layout, dropout, rebuild
        ctx.save_for_backward(x if rebuild is None else None, weight, a, b, low, mask)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low, mask = ctx.saved_tensors
        dlow, db = torch.empty_like(low), torch.empty_like(b)
        for columns, ranks, rows in ctx.layout.blocks:
            part = dy[:, columns]
            dlow[:, ranks].addmm_(part, b[rows], beta=0, alpha=ctx.layout.scale)
            db[rows].addmm_(part.T, low[:, ranks], beta=0, alpha=ctx.layout.scale)
        x = _input(ctx, x)
        if mask is not None:
            x = x * mask
            dlow /= 1 - ctx.dropout
        da = dlow.T @ x
        dx = None
        if ctx.needs_input_grad[0]:
            dx = dlow @ a
            dx = add_product(dx if mask is None else dx.mul_(mask), dy, weight.T)
        return dx, None, None, da, db, None, None, None
