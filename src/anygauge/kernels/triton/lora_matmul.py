"""A frozen weight's product with LoRA's inside it, for a projection or for all experts at once.

While a program sums its tile of `x W'`, it also sums `x A'` for the same rows, and then adds the update. Every tile of
those rows repeats that small product, but no activation is read or written for the adapters alone.

A fused projection has up to four parts, such as Q, K and V, each with an adapter or without. The sizes are arguments,
so that one compilation serves a whole model. They come in units of 8 values, from which the compiler knows that it may
load 16 bytes at once.
"""

import triton
import triton.language as tl
from torch import Tensor

from anygauge.kernels.dispatch import Tiles
from anygauge.kernels.linear.lora_products import MOST_PARTS, UNIT, LoraLayout
from anygauge.kernels.triton import launching
from anygauge.kernels.triton.grouped_linear import most_row_tiles, rows_of_tile
from anygauge.kernels.triton.launching import side

_UNIT = tl.constexpr(UNIT)
_BAND = tl.constexpr(8)  # row tiles that run side by side, so that they find the weight's columns in the L2 cache
_ANY_SIZE = ["tokens", "row_tiles", "column_tiles", "input_units", "end_0", "end_1", "end_2", "end_3", "adapted"]


@triton.jit
def _own_tile(
    ends_at: tl.tensor,
    tokens: int,
    row_tiles: int,
    column_tiles: int,
    GROUPS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's tile of columns; its group and its first row; and where that group's rows end.

    The group and the row have 64 bits. Offsets within a tile stay in 32, which take half the registers.
    """
    above, within = tl.program_id(0) // (_BAND * column_tiles) * _BAND, tl.program_id(0) % (_BAND * column_tiles)
    height = tl.minimum(row_tiles - above, _BAND)
    tile = above + within % height
    if ends_at is None:
        group, first, end = tl.zeros_like(tile), tile * ROWS, tokens
    else:
        group, first, end = rows_of_tile(ends_at, tile, GROUPS, GROUP_BLOCK, ROWS)
    return within // height, group.to(tl.int64), first.to(tl.int64), end


@triton.jit
def _widths(end_0: int, end_1: int, end_2: int, end_3: int) -> tl.tensor:
    each = tl.arange(0, 4)
    return tl.where(
        each == 0, end_0, tl.where(each == 1, end_1 - end_0, tl.where(each == 2, end_2 - end_1, end_3 - end_2))
    )


@triton.jit
def _part(
    part: tl.tensor, widths: tl.tensor, adapted: int, group: tl.tensor, GROUPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Its first output and its width; whether it has an adapter, that one's number, and the group's first row of B."""
    each = tl.arange(0, 4)
    start, width = tl.sum(tl.where(each < part, widths, 0)), tl.sum(tl.where(each == part, widths, 0))
    earlier = tl.where(each < part, (adapted >> each) & 1, 0)
    row_of_b = tl.sum(earlier * widths) * GROUPS + group * width
    return start * _UNIT, width * _UNIT, ((adapted >> part) & 1) == 1, tl.sum(earlier), row_of_b * _UNIT


@triton.jit
def _adapters(adapted: int) -> tl.tensor:
    return tl.sum((adapted >> tl.arange(0, 4)) & 1)


@triton.jit(do_not_specialize=_ANY_SIZE, do_not_specialize_on_alignment=["ends_at"])
def forward_kernel(
    x_at: tl.tensor,
    weight_at: tl.tensor,
    a_at: tl.tensor,
    b_at: tl.tensor,
    y_at: tl.tensor,
    low_at: tl.tensor,
    ends_at: tl.tensor,
    tokens: int,
    row_tiles: int,
    column_tiles: int,
    input_units: int,
    end_0: int,
    end_1: int,
    end_2: int,
    end_3: int,
    adapted: int,
    scale: float,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Each part starts a new tile of columns, so a tile has one adapter at most."""
    tile, group, first, end = _own_tile(ends_at, tokens, row_tiles, column_tiles, GROUPS, GROUP_BLOCK, ROWS)
    if first >= end:
        return
    inputs, outputs, widths = input_units * _UNIT, end_3 * _UNIT, _widths(end_0, end_1, end_2, end_3)
    tiles = (widths * _UNIT + COLUMNS - 1) // COLUMNS
    earlier = tl.cumsum(tiles, axis=0) <= tile
    start, width, has_adapter, adapter, row_of_b = _part(tl.sum(earlier.to(tl.int32)), widths, adapted, group, GROUPS)
    tile -= tl.sum(tl.where(earlier, tiles, 0))
    row, column = (first + tl.arange(0, ROWS))[:, None], (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    place, rank = tl.arange(0, STEP), tl.arange(0, RANK_BLOCK)
    own, real, ranked = row < end, column < width, (rank < RANK) & has_adapter
    x_at += row * inputs + place[None, :]
    weight_at += (group * outputs + start + column) * inputs + place[:, None]
    a_at += ((adapter * GROUPS + group) * RANK + rank[None, :]) * inputs + place[:, None]
    y, low = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, RANK_BLOCK), tl.float32)
    for done in range(0, inputs, STEP):
        left = place < inputs - done
        x = tl.load(x_at + done, mask=own & left[None, :], other=0.0)
        y = tl.dot(x, tl.load(weight_at + done, mask=real & left[:, None], other=0.0), y, input_precision="ieee")
        a = tl.load(a_at + done, mask=ranked[None, :] & left[:, None], other=0.0)
        low = tl.dot(x, a, low, input_precision="ieee")
    rounded = (low * scale).to(y_at.dtype.element_ty)
    low_at += (row * _adapters(adapted) + adapter) * RANK + rank[None, :]
    tl.store(low_at, rounded, mask=own & ranked[None, :] & (tile == 0))
    b = tl.load(b_at + (row_of_b + column) * RANK + rank[:, None], mask=real & ranked[:, None], other=0.0)
    y = tl.dot(rounded, b.to(rounded.dtype), y, input_precision="ieee")
    tl.store(y_at + row * outputs + start + column, y, mask=own & real)


@triton.jit(do_not_specialize=_ANY_SIZE, do_not_specialize_on_alignment=["ends_at"])
def backward_kernel(
    dy_at: tl.tensor,
    weight_at: tl.tensor,
    a_at: tl.tensor,
    b_at: tl.tensor,
    dx_at: tl.tensor,
    dlow_at: tl.tensor,
    ends_at: tl.tensor,
    tokens: int,
    row_tiles: int,
    column_tiles: int,
    input_units: int,
    end_0: int,
    end_1: int,
    end_2: int,
    end_3: int,
    adapted: int,
    scale: float,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Here the sum runs over the outputs, so a tile goes through every part and its adapter in turn."""
    tile, group, first, end = _own_tile(ends_at, tokens, row_tiles, column_tiles, GROUPS, GROUP_BLOCK, ROWS)
    if first >= end:
        return
    inputs, outputs, widths = input_units * _UNIT, end_3 * _UNIT, _widths(end_0, end_1, end_2, end_3)
    row, column = tl.arange(0, ROWS)[:, None], (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    place, rank, ranks = tl.arange(0, STEP), tl.arange(0, RANK_BLOCK), _adapters(adapted) * RANK
    own, real, dx = row < end - first, column < inputs, tl.zeros((ROWS, COLUMNS), tl.float32)
    for part in range(tl.sum((widths > 0).to(tl.int32))):
        start, width, has_adapter, adapter, row_of_b = _part(part, widths, adapted, group, GROUPS)
        ranked, dlow = (rank < RANK) & has_adapter, tl.zeros((ROWS, RANK_BLOCK), tl.float32)
        for done in range(0, width, STEP):
            left = place < width - done
            at = dy_at + (first * outputs + start + done) + (row * outputs + place[None, :])
            dy = tl.load(at, mask=own & left[None, :], other=0.0)
            at = weight_at + (group * outputs + start + done) * inputs + (place[:, None] * inputs + column)
            dx = tl.dot(dy, tl.load(at, mask=real & left[:, None], other=0.0), dx, input_precision="ieee")
            at = b_at + (row_of_b + done) * RANK + (place[:, None] * RANK + rank[None, :])
            b = tl.load(at, mask=ranked[None, :] & left[:, None], other=0.0)
            dlow = tl.dot(dy, b, dlow, input_precision="ieee")
        rounded = (dlow * scale).to(dx_at.dtype.element_ty)
        at = dlow_at + (first * ranks + adapter * RANK) + (row * ranks + rank[None, :])
        tl.store(at, rounded, mask=own & ranked[None, :] & (tile == 0))
        at = a_at + (adapter * GROUPS + group) * RANK * inputs + (rank[:, None] * inputs + column)
        a = tl.load(at, mask=real & ranked[:, None], other=0.0)
        dx = tl.dot(rounded, a.to(rounded.dtype), dx, input_precision="ieee")
    tl.store(dx_at + first * inputs + (row * inputs + column), dx, mask=own & real)


def forward(
    x: Tensor, weight: Tensor, a: Tensor, b: Tensor, ends: Tensor | None, layout: LoraLayout, tiles: Tiles
) -> tuple[Tensor, Tensor]:
    """The result, and `scale * x A'`. B is read once a tile, so it may stay in fp32."""
    y, low = x.new_empty((len(x), layout.outputs)), x.new_empty((len(x), layout.ranks))
    column_tiles = sum(triton.cdiv(part.stop - part.start, tiles.columns) for part in layout.parts)
    _launch(forward_kernel, (x, weight, a.to(x.dtype), b, y, low), ends, column_tiles, layout, tiles)
    return y, low


def backward(
    dy: Tensor,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    ends: Tensor | None,
    layout: LoraLayout,
    tiles: Tiles,
    needs_dx: bool,
) -> tuple[Tensor | None, Tensor]:
    """The input's gradient, and `scale * dy B`. For the second alone, one tile of columns is enough."""
    dx, dlow = dy.new_empty((len(dy), a.shape[1])), dy.new_empty((len(dy), layout.ranks))
    column_tiles = triton.cdiv(a.shape[1], tiles.columns) if needs_dx else 1
    _launch(backward_kernel, (dy, weight, a, b.to(dy.dtype), dx, dlow), ends, column_tiles, layout, tiles)
    return dx if needs_dx else None, dlow


def _launch(
    kernel: triton.JITFunction,
    tensors: tuple[Tensor, ...],
    ends: Tensor | None,
    column_tiles: int,
    layout: LoraLayout,
    tiles: Tiles,
) -> None:
    (x, weight, *_), groups = tensors, 1 if ends is None else len(ends)
    row_tiles = triton.cdiv(len(x), tiles.rows) if ends is None else most_row_tiles(len(x), groups, tiles)
    stops = [part.stop for part in layout.parts] + [layout.outputs] * (MOST_PARTS - len(layout.parts))
    adapted = sum(part.adapted << index for index, part in enumerate(layout.parts))
    kernel[(row_tiles * column_tiles,)](
        *(each.contiguous() for each in tensors),
        *(ends, len(x), row_tiles, column_tiles, *(size // UNIT for size in (weight.shape[-1], *stops)), adapted),
        *(float(layout.scale), layout.rank, side(layout.rank), groups, side(groups)),
        *(tiles.rows, tiles.columns, tiles.step),
        **launching.product_options(tiles, x.device),
    )
