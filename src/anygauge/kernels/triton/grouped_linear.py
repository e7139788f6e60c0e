"""Each group of rows times its own matrix. Programs read where the groups end, so the host never has to."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anygauge.kernels import dispatch
from anygauge.kernels.dispatch import Fast, Tiles
from anygauge.kernels.triton import launching
from anygauge.kernels.triton.launching import side


def _tiles_for(x: Tensor) -> Tiles:
    """Where no trial has chosen, tiles that every card has room for."""
    tensor_cores = launching.nvidia_generation(x.device) != 7 and x.element_size() == 2
    usual = Tiles(128, 128, 64, 3) if tensor_cores else Tiles(64, 64, 16, 3)
    return dispatch.tiles_of(Fast.TRITON_GROUPED_MM) or usual


@triton.jit
def rows_of_tile(
    ends_at: tl.tensor, tile: tl.tensor, GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's group, its first row and the group's end. Each group's rows start a new tile.

    A tile past the last group's has no rows.
    """
    each = tl.arange(0, GROUP_BLOCK)
    ends = tl.load(ends_at + each, mask=each < GROUPS, other=0)
    starts = tl.load(ends_at + each - 1, mask=(each > 0) & (each < GROUPS), other=0)
    tiles = (ends - starts + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, axis=0) <= tile
    group = tl.minimum(tl.sum(earlier.to(tl.int32)), GROUPS)
    first = tl.load(ends_at + group - 1, mask=group > 0, other=0) + (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS
    return group, first, tl.load(ends_at + group, mask=group < GROUPS, other=0)


def most_row_tiles(rows: int, groups: int, tiles: Tiles) -> int:
    """Each group may end in a tile that it doesn't fill."""
    return rows // tiles.rows + min(groups, rows)


@triton.jit(do_not_specialize_on_alignment=["ends_at"])
def product_kernel(
    x_at: tl.tensor,
    matrices_at: tl.tensor,
    ends_at: tl.tensor,
    y_at: tl.tensor,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    parts: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    part = tl.program_id(0) % parts
    group, first, end = rows_of_tile(ends_at, tl.program_id(0) // parts, GROUPS, GROUP_BLOCK, ROWS)
    if first >= end:
        return
    row = (first.to(tl.int64) + tl.arange(0, ROWS))[:, None]
    column = (part.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    own, real, place = row < end, column < OUTPUTS, tl.arange(0, STEP)
    matrix_at = matrices_at + group.to(tl.int64) * INPUTS * OUTPUTS + column * (INPUTS if TRANSPOSED else 1)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, STEP):
        across, down = start + place[None, :], (start + place[:, None]).to(tl.int64)
        x = tl.load(x_at + row * INPUTS + across, mask=own & (across < INPUTS), other=0.0)
        matrix = tl.load(matrix_at + down * (1 if TRANSPOSED else OUTPUTS), mask=real & (down < INPUTS), other=0.0)
        total = tl.dot(x, matrix, total, input_precision="ieee")
    tl.store(y_at + row * OUTPUTS + column, total, mask=own & real)


@triton.jit(do_not_specialize_on_alignment=["ends_at"])
def weight_gradient_kernel(
    dy_at: tl.tensor,
    x_at: tl.tensor,
    ends_at: tl.tensor,
    dweight_at: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program sums a tile over all of its group's rows, so the order is fixed and an empty group gets zeros."""
    parts: tl.constexpr = (INPUTS + INPUT_BLOCK - 1) // INPUT_BLOCK
    tile, group = tl.program_id(0), tl.program_id(1).to(tl.int64)
    output = (tile // parts * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK))[:, None]
    column = (tile % parts * INPUT_BLOCK + tl.arange(0, INPUT_BLOCK))[None, :]
    end, total = tl.load(ends_at + group), tl.zeros((OUTPUT_BLOCK, INPUT_BLOCK), tl.float32)
    for start in range(tl.load(ends_at + group - 1, mask=group > 0, other=0), end, STEP):
        row = (start + tl.arange(0, STEP)).to(tl.int64)
        across, down = row[None, :], row[:, None]
        dy = tl.load(dy_at + across * OUTPUTS + output, mask=(across < end) & (output < OUTPUTS), other=0.0)
        x = tl.load(x_at + down * INPUTS + column, mask=(down < end) & (column < INPUTS), other=0.0)
        total = tl.dot(dy, x, total, input_precision="ieee")
    inside = (output < OUTPUTS) & (column < INPUTS)
    tl.store(dweight_at + (group * OUTPUTS + output) * INPUTS + column, total, mask=inside)


def product(x: Tensor, weight: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    """x is [rows, in]. The weight is [groups, out, in] if it is to be `transposed`, and else [groups, in, out]."""
    (rows, inputs), groups, outputs = x.shape, len(ends), weight.shape[1 if transposed else 2]
    tiles, y = _tiles_for(x), x.new_empty((rows, outputs))
    tiles = tiles._replace(columns=side(outputs, tiles.columns))
    product_kernel[(most_row_tiles(rows, groups, tiles) * triton.cdiv(outputs, tiles.columns),)](
        *(x.contiguous(), weight.contiguous(), ends.contiguous(), y, groups, inputs, outputs, transposed),
        *(side(groups), tiles.rows, tiles.columns, side(inputs, tiles.step)),
        **launching.product_options(tiles, x.device),
    )
    return y


def weight_gradient(dy: Tensor, x: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """[groups, out, in]. It is written in the weight's own type, which saves a cast."""
    inputs, outputs, tiles = x.shape[1], dy.shape[1], _tiles_for(x)
    dweight = x.new_empty((len(ends), outputs, inputs), dtype=dtype)
    tiles = tiles._replace(rows=side(outputs, tiles.rows), columns=side(inputs, tiles.columns))
    weight_gradient_kernel[(triton.cdiv(inputs, tiles.columns) * triton.cdiv(outputs, tiles.rows), len(ends))](
        *(dy.contiguous(), x.contiguous(), ends.contiguous(), dweight),
        *(inputs, outputs, tiles.columns, tiles.rows, tiles.step),
        **launching.product_options(tiles, x.device),
    )
    return dweight
