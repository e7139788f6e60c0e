"""The feed-forward's nonlinearities in one pass each way. The constants are the fields of `Activation`."""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from anygauge.kernels.maxima import reserve

_BLOCK = 1024


@triton.jit
def value_and_slope(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """Each function is x times a share."""
    if FUNCTION == "silu":
        share = tl.sigmoid(x)
        dshare = share * (1 - share)
    elif FUNCTION == "gelu_pytorch_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))  # 2 sqrt(2 / pi)
        dshare = share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    elif FUNCTION == "gelu":  # the normal distribution, and its density
        share = 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
        dshare = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:
        tl.static_assert(FUNCTION == "relu2")
        share = tl.where(x < 0, 0.0, x)
        dshare = tl.where(x < 0, 0.0, 1.0)
    return x * share, share + x * dshare


@triton.jit
def both_factors(
    row_at: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    """The activated gate and its slope, and up and its slope. Without gating, the input is the gate and up is one."""
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if INTERLEAVED:  # one load of neighbours, which two loads with a stride would not be
        place = tl.program_id(1) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
        pairs = tl.load(row_at + place, mask=place < 2 * WIDTH, other=0.0).to(tl.float32)
        gate, up = tl.split(tl.reshape(pairs, (BLOCK, 2)))
    else:
        gate = tl.load(row_at + column, mask=column < WIDTH, other=0.0).to(tl.float32)
        up = tl.load(row_at + WIDTH + column, mask=column < WIDTH, other=0.0).to(tl.float32) if GATED else 1.0
    gate_slope, up_slope = 1.0, 1.0
    if LIMIT is not None:  # tl.minimum would hide a NaN
        gate_slope, up_slope = tl.where(gate > LIMIT, 0.0, 1.0), tl.where(tl.abs(up) > LIMIT, 0.0, 1.0)
        gate, up = tl.where(gate > LIMIT, LIMIT, gate), tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    value, slope = value_and_slope(gate * ALPHA, FUNCTION)
    return value * (1 / ALPHA), slope * gate_slope, up + UP_OFFSET, up_slope


@triton.jit(do_not_specialize=["tokens", "each"])
def forward_kernel(
    x_at: tl.tensor,
    factors_at: tl.tensor,
    y_at: tl.tensor,
    maxima_at: tl.tensor,
    tokens: tl.tensor,
    each: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    first, column = tl.program_id(0).to(tl.int64) * each, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    largest = tl.zeros((BLOCK,), tl.float32)
    for index in range(1 if maxima_at is None else tl.minimum(each, tokens - first)):
        token = first + index
        row = token * (2 * WIDTH if GATED else WIDTH)
        gate, _, up, _ = both_factors(x_at + row, WIDTH, BLOCK, FUNCTION, GATED, INTERLEAVED, ALPHA, UP_OFFSET, LIMIT)
        if factors_at is not None:
            up *= tl.load(factors_at + token)
        tl.store(y_at + token * WIDTH + column, gate * up, mask=column < WIDTH)
        largest = tl.maximum(largest, tl.abs(gate * up))
    if maxima_at is not None:
        tl.store(maxima_at + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.max(largest))


@triton.jit(do_not_specialize=["tokens", "each"])
def backward_kernel(
    dy_at: tl.tensor,
    x_at: tl.tensor,
    factors_at: tl.tensor,
    dx_at: tl.tensor,
    partial_at: tl.tensor,
    maxima_at: tl.tensor,
    tokens: tl.tensor,
    each: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    first, column = tl.program_id(0).to(tl.int64) * each, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    largest = tl.zeros((BLOCK,), tl.float32)
    for index in range(1 if maxima_at is None else tl.minimum(each, tokens - first)):
        token = first + index
        row, inside = token * (2 * WIDTH if GATED else WIDTH), column < WIDTH
        dy = tl.load(dy_at + token * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
        gate, gate_slope, up, up_slope = both_factors(
            x_at + row, WIDTH, BLOCK, FUNCTION, GATED, INTERLEAVED, ALPHA, UP_OFFSET, LIMIT
        )
        if factors_at is not None:
            tl.store(partial_at + token * tl.num_programs(1) + tl.program_id(1), tl.sum(dy * gate * up))
            dy *= tl.load(factors_at + token)
        dgate, dup = dy * up * gate_slope, dy * gate * up_slope
        if INTERLEAVED:
            place = tl.program_id(1) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
            tl.store(dx_at + row + place, tl.interleave(dgate, dup), mask=place < 2 * WIDTH)
        else:
            tl.store(dx_at + row + column, dgate, mask=inside)
            if GATED:
                tl.store(dx_at + row + WIDTH + column, dup, mask=inside)
        largest = tl.maximum(largest, tl.maximum(tl.abs(dgate), tl.abs(dup)) if GATED else tl.abs(dgate))
    if maxima_at is not None:
        tl.store(maxima_at + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.max(largest))


def _constants(width: int, fields: Mapping[str, object]) -> dict[str, object]:
    return {"WIDTH": width, "BLOCK": _BLOCK} | {name.upper(): value for name, value in fields.items()}


def _grid(result: Tensor, width: int, weighted: bool) -> tuple[tuple[int, int], int, Tensor | None]:
    """Also each program's tokens, and their maxima. Experts weight their rows, and never multiply in FP8."""
    across = triton.cdiv(width, _BLOCK)
    down, each, maxima = (len(result), 1, None) if weighted else reserve(result, len(result), across)
    return (down, across), each, maxima


def forward(x: Tensor, factors: Tensor | None, fields: Mapping[str, object]) -> Tensor:
    tokens, width = len(x), x.shape[1] // (2 if fields["gated"] else 1)
    y = x.new_empty((tokens, width))
    grid, each, maxima = _grid(y, width, factors is not None)
    forward_kernel[grid](x, factors, y, maxima, tokens, each, **_constants(width, fields))
    return y


def backward(
    dy: Tensor, x: Tensor, factors: Tensor | None, fields: Mapping[str, object]
) -> tuple[Tensor, Tensor | None]:
    (tokens, width), dx = dy.shape, torch.empty_like(x)
    grid, each, maxima = _grid(dx, width, factors is not None)
    partial = None if factors is None else factors.new_empty(grid)
    backward_kernel[grid](dy, x, factors, dx, partial, maxima, tokens, each, **_constants(width, fields))
    return dx, None if partial is None else partial.sum(1)
