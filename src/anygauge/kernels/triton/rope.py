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
    SIZE: tl.constexpr,
    START: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    pair = tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS) & (pair < PAIRS)
    cos = tl.load(cos_at + token * PAIRS + pair, mask=pair < PAIRS, other=0.0)
    sin = tl.load(sin_at + token * PAIRS + pair, mask=pair < PAIRS, other=0.0) * DIRECTION
    source, target = x_at + token * TOKEN_STRIDE + head * SIZE, y_at + (token * HEADS + head) * SIZE
    if INTERLEAVED:
        one, other = START + 2 * pair, START + 2 * pair + 1
    else:
        one, other = START + pair, START + PAIRS + pair
    first = tl.load(source + one, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(source + other, mask=inside, other=0.0).to(tl.float32)
    tl.store(target + one, first * cos - second * sin, mask=inside)
    tl.store(target + other, second * cos + first * sin, mask=inside)
    if SIZE > 2 * PAIRS:
        column = tl.arange(0, SIZE_BLOCK)[None, :]
        unturned = (head < HEADS) & (column < SIZE) & ((column < START) | (column >= START + 2 * PAIRS))
        tl.store(target + column, tl.load(source + column, mask=unturned), mask=unturned)


def turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int, start: int = 0, interleaved: bool = False) -> Tensor:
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
        SIZE=size,
        START=start,
        PAIRS=cos.shape[1],
        INTERLEAVED=interleaved,
        HEAD_BLOCK=_HEADS_PER_PROGRAM,
        BLOCK=triton.next_power_of_2(cos.shape[1]),
        SIZE_BLOCK=triton.next_power_of_2(size),
    )
    return y
