"""RMS normalisation over the last dimension, computed in fp32. Keeps only its input and one number per row."""

from typing import Any

import torch
from torch import Tensor

from anygauge.kernels import dispatch


def rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype | None = None) -> Tensor:
    """`dtype` is the result's, where it is not x's."""
    return _RmsNorm.apply(x.contiguous(), weight, eps, dtype or x.dtype)


def _forward(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if dispatch.use_triton(x.device):
        from anygauge.kernels.triton.rms_norm import forward

        return forward(x, weight, eps, dtype)
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    inverse_rms = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x * inverse_rms).mul_(weight).to(dtype), inverse_rms


def _backward(dy: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor, trains: bool) -> tuple[Tensor, Tensor | None]:
    if dispatch.use_triton(x.device):
        from anygauge.kernels.triton.rms_norm import backward

        return backward(dy.contiguous(), x, weight, inverse_rms, trains)
    dy = dy.float()
    normed = x * inverse_rms
    both = dy * normed
    dweight = both.flatten(0, -2).sum(0).to(weight.dtype) if trains else None
    along = (both @ weight.float()).unsqueeze(-1)  # the part of the gradient that would only change the length
    dx = torch.mul(dy, weight, out=both).addcmul_(normed, along, value=-1 / x.shape[-1]).mul_(inverse_rms)
    return dx.to(x.dtype), dweight


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        y, inverse_rms = _forward(x, weight, eps, dtype)
        ctx.save_for_backward(x, weight, inverse_rms)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        return *_backward(dy, x, weight, inverse_rms, ctx.needs_input_grad[1]), None, None
