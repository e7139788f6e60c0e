"""SwiGLU in one pass each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def forward_kernel(
    gate_up_at: tl.tensor, factors_at: tl.tensor, y_at: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate_at = gate_up_at + token * 2 * WIDTH + column
    gate = tl.load(gate_at, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_at + WIDTH, mask=inside, other=0.0).to(tl.float32)
    if factors_at is not None:
        up *= tl.load(factors_at + token)
    tl.store(y_at + token * WIDTH + column, gate * tl.sigmoid(gate) * up, mask=inside)


@triton.jit
def backward_kernel(
    dy_at: tl.tensor,
    gate_up_at: tl.tensor,
    factors_at: tl.tensor,
    gradient_at: tl.tensor,
    partial_at: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    place = token * 2 * WIDTH + column
    dy = tl.load(dy_at + token * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    gate = tl.load(gate_up_at + place, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up_at + place + WIDTH, mask=inside, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if factors_at is not None:
        tl.store(partial_at + token * tl.num_programs(1) + tl.program_id(1), tl.sum(dy * gate * sigmoid * up))
        dy *= tl.load(factors_at + token)
    tl.store(gradient_at + place, dy * up * sigmoid * (1 + gate * (1 - sigmoid)), mask=inside)
    tl.store(gradient_at + place + WIDTH, dy * gate * sigmoid, mask=inside)


def forward(gate_up: Tensor, factors: Tensor | None = None) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    y = gate_up.new_empty((tokens, width))
    forward_kernel[(tokens, triton.cdiv(width, _BLOCK))](gate_up, factors, y, WIDTH=width, BLOCK=_BLOCK)
    return y


def backward(dy: Tensor, gate_up: Tensor, factors: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    tokens, width = dy.shape
    grid, gradient = (tokens, triton.cdiv(width, _BLOCK)), torch.empty_like(gate_up)
    partial = None if factors is None else factors.new_empty(grid)
    backward_kernel[grid](dy, gate_up, factors, gradient, partial, WIDTH=width, BLOCK=_BLOCK)
    return gradient, None if partial is None else partial.sum(1)
