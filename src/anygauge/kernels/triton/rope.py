"""Rotary embedding in one pass. It reads a slice of the fused projection's output where it lies."""

import triton
import triton.language as tl
from torch import Tensor

_HEADS_PER_PROGRAM = 16


@triton.jit
def turn_kernel(
    x_at: tl.tensor,
    cos_at: tl.tensor,
    sin_at: tl.tensor,
    y_at: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    DIRECTION: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    pair = tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS) & (pair < HALF)
    cos = tl.load(cos_at + token * HALF + pair, mask=pair < HALF, other=0.0)
    sin = tl.load(sin_at + token * HALF + pair, mask=pair < HALF, other=0.0) * DIRECTION
    source = x_at + token * TOKEN_STRIDE + head * 2 * HALF + pair
    first = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(source + HALF, mask=inside, other=0.0).to(tl.float32)
    target = y_at + (token * HEADS + head) * 2 * HALF + pair
    tl.store(target, first * cos - second * sin, mask=inside)
    tl.store(target + HALF, second * cos + first * sin, mask=inside)


def turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    tokens, heads, size = x.shape
    if x.stride()[1:] != (size, 1):
        x = x.contiguous()
    y = x.new_empty(x.shape)
    turn_kernel[(tokens, triton.cdiv(heads, _HEADS_PER_PROGRAM))](
        x,
        cos,
        sin,
        y,
        TOKEN_STRIDE=x.stride(0),
        DIRECTION=direction,
        HEADS=heads,
        HALF=size // 2,
        HEAD_BLOCK=_HEADS_PER_PROGRAM,
        BLOCK=1 << (size // 2 - 1).bit_length(),
    )
    return y
