"""`silu(gate) * up`, on the output of the fused gate-up projection. Keeps only its input."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from anygauge.kernels import dispatch


def swiglu(gate_up: Tensor) -> Tensor:
    """[tokens, 2 x width] to [tokens, width]."""
    return _SwiGlu.apply(gate_up.contiguous())


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        if dispatch.use_triton(gate_up.device):
            from anygauge.kernels.triton.swiglu import forward

            return forward(gate_up)
        gate, up = gate_up.chunk(2, dim=1)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        if dispatch.use_triton(gate_up.device):
            from anygauge.kernels.triton.swiglu import backward

            return backward(dy.contiguous(), gate_up)
        gate, up = gate_up.chunk(2, dim=1)
        gradient = torch.empty_like(gate_up)
        dgate, dup = gradient.chunk(2, dim=1)
        torch.ops.aten.silu_backward.grad_input(torch.mul(dy, up, out=dgate), gate, grad_input=dgate)
        torch.ops.aten.silu.out(gate, out=dup).mul_(dy)
        return gradient
