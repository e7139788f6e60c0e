"""Rotary position embedding, pairing each head's first half with its second as Hugging Face weights do."""

from typing import Any

import torch
from torch import Tensor

from anygauge.kernels import dispatch


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is [tokens, heads, head size]; cos and sin are fp32 [tokens, head size / 2]."""
    return _Rotate.apply(x, cos, sin)


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    if dispatch.use_triton(x.device):
        from anygauge.kernels.triton.rope import turn

        return turn(x, cos, sin, direction)
    halves = x.unflatten(-1, (2, -1))
    turned = halves * cos[:, None, None]
    turned[:, :, 0].addcmul_(halves[:, :, 1], sin[:, None], value=-direction)
    turned[:, :, 1].addcmul_(halves[:, :, 0], sin[:, None], value=direction)
    return turned.flatten(-2).to(x.dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _turn(dy, cos, sin, -1), None, None
