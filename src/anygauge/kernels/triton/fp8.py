"""From a matrix to its FP8 forms. One launch scales, rounds and transposes. Another first finds the maxima, if the
kernel that made the matrix left none.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anygauge.kernels.maxima import MOST, left_with

_MAXIMA, _STRETCH = 512, 4096
_TILE = 128


@triton.jit(do_not_specialize=["rows"])
def maxima_kernel(x_at: tl.tensor, maxima_at: tl.tensor, rows: int, WIDTH: tl.constexpr, STRETCH: tl.constexpr) -> None:
    count = tl.cast(rows, tl.int64) * WIDTH
    start = tl.program_id(0).to(tl.int64) * STRETCH
    largest = tl.zeros((STRETCH,), tl.float32)
    while start < count:
        place = tl.multiple_of(start, STRETCH) + tl.arange(0, STRETCH)
        largest = tl.maximum(largest, tl.abs(tl.load(x_at + place, mask=place < count, other=0.0).to(tl.float32)))
        start += tl.num_programs(0) * STRETCH
    tl.store(maxima_at + tl.program_id(0), tl.max(largest))


@triton.jit(do_not_specialize=["rows", "maxima"])
def cast_kernel(
    x_at: tl.tensor,
    maxima_at: tl.tensor,
    plain_at: tl.tensor,
    transposed_at: tl.tensor,
    scale_at: tl.tensor,
    rows: int,
    maxima: int,
    WIDTH: tl.constexpr,
    LIMIT: tl.constexpr,
    FLOOR: tl.constexpr,
    MULTIPLE: tl.constexpr,
    MAXIMA: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.arange(0, MAXIMA)
    largest = tl.maximum(tl.max(tl.load(maxima_at + index, mask=index < maxima, other=0.0).to(tl.float32)), FLOOR)
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(scale_at, largest / LIMIT)
    row = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    column = (tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE))[None, :]
    inside = (row < rows) & (column < WIDTH)
    # The conversion saturates, and keeps a NaN.
    scaled = tl.load(x_at + row * WIDTH + column, mask=inside, other=0.0).to(tl.float32) * (LIMIT / largest)
    if plain_at is not None:
        tl.store(plain_at + row * WIDTH + column, scaled.to(plain_at.dtype.element_ty), mask=inside)
    if transposed_at is not None:
        padded = (rows + MULTIPLE - 1) // MULTIPLE * MULTIPLE
        values = scaled.to(transposed_at.dtype.element_ty)
        tl.store(transposed_at + column * padded + row, values, mask=(row < padded) & (column < WIDTH))


def cast(
    x: Tensor, kind: torch.dtype, plain: Tensor | None, transposed: Tensor | None, floor: float, multiple: int
) -> Tensor:
    """Fills the forms that are given, and returns the scale."""
    (rows, width), scale = x.shape, x.new_empty((), dtype=torch.float32)
    if (maxima := left_with(x)) is None:
        maxima = x.new_empty(min(_MAXIMA, triton.cdiv(x.numel(), _STRETCH)))
        maxima_kernel[(len(maxima),)](x, maxima, rows, WIDTH=width, STRETCH=_STRETCH, num_warps=8)
    sizes = {"WIDTH": width, "MULTIPLE": multiple, "MAXIMA": MOST, "TILE": _TILE}
    cast_kernel[(triton.cdiv(rows, _TILE), triton.cdiv(width, _TILE))](
        x,
        maxima,
        plain,
        transposed,
        scale,
        rows,
        len(maxima),
        LIMIT=torch.finfo(kind).max,
        FLOOR=floor,
        num_warps=8,
        **sizes,
    )
    return scale
