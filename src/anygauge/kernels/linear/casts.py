"""Spares casts of trained weights to the compute type: large ones are kept for a step, and small ones made together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# It belongs to the process, since autograd runs a backward pass on a thread of its own.
_kept: dict[Tensor, Tensor] | None = None


@contextmanager
def keeping_casts() -> Iterator[None]:
    """Inside, `cast_weight` casts each parameter only once. So none may change there."""
    global _kept
    _kept = {}
    try:
        yield
    finally:
        _kept = None


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """For a product that makes its own gradients. The weight may be a parameter in another shape."""
    if _kept is None or weight.dtype == dtype or torch.is_grad_enabled():
        return weight.to(dtype)
    whole = weight if weight._base is None else weight._base
    if not (isinstance(whole, nn.Parameter) and whole.numel() == weight.numel() and weight.is_contiguous()):
        return weight.to(dtype)
    if whole not in _kept:
        _kept[whole] = whole.to(dtype)
    return _kept[whole].view(weight.shape)


def cast_together(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """They must all have one type."""
    return _CastTogether.apply(dtype, *tensors)


def _cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    copies = [torch.empty_like(each, dtype=dtype) for each in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return tuple(copies)


class _CastTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype = tensors[0].dtype
        return _cast(tensors, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_cast(gradients, ctx.dtype)
