"""LoRA's thin products for all adapters of a projection at once.

The stacked B matrices are read as one block-diagonal matrix [outputs, adapters x rank]. Its zeros cost nothing, as
these products wait for memory. No sum is split between programs, so every run rounds alike.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anygauge.kernels.triton import launching
from anygauge.kernels.triton.launching import side

Ranges = tuple[tuple[int, int], ...]  # each adapter's columns of the output

_ROWS, _COLUMNS = 64, 128  # of a tile of the update, or of the input's gradient
_STRIPE, _STEP = 64, 64  # a program sums this many columns of A's or B's gradient, over this many tokens at a time


@triton.jit
def _places_in_b(
    column: tl.tensor,
    rank: tl.tensor,
    group: tl.tensor,
    STARTS: tl.constexpr,
    STOPS: tl.constexpr,
    RANK: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where each element of a group's block-diagonal matrix lies in B, and whether it is in a block at all."""
    adapter, row = tl.zeros_like(column) - 1, tl.zeros_like(column)
    for each in tl.static_range(len(STARTS)):
        width, inside = STOPS[each] - STARTS[each], (column >= STARTS[each]) & (column < STOPS[each])
        adapter = tl.where(inside, each, adapter)
        row += tl.where(inside, group * width + column - STARTS[each], (column >= STOPS[each]) * GROUPS * width)
    return row * RANK + rank % RANK, rank // RANK == adapter


@triton.jit(do_not_specialize=["tokens"])
def forward_kernel(
    low_at: tl.tensor,
    b_at: tl.tensor,
    y_at: tl.tensor,
    diagonal_at: tl.tensor,
    tokens: int,
    scale: float,
    STARTS: tl.constexpr,
    STOPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    ADDS: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    ranks: tl.constexpr = len(STARTS) * RANK
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column, rank = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANK_BLOCK)[None, :]
    place, in_block = _places_in_b(column[:, None], rank, 0, STARTS, STOPS, RANK, 1)
    b = tl.load(b_at + place, mask=in_block, other=0.0)
    if diagonal_at is not None:  # noqa: SIM102 (the first test is made when compiling)
        if tl.program_id(0) == 0:
            tl.store(diagonal_at + column[:, None] * ranks + rank, b, mask=(column[:, None] < OUTPUTS) & (rank < ranks))
    low = tl.load(low_at + row * ranks + rank, mask=(row < tokens) & (rank < ranks), other=0.0)
    y = tl.dot(low, tl.trans(b), input_precision="ieee") * scale
    at, inside = y_at + row * OUTPUTS + column[None, :], (row < tokens) & (column[None, :] < OUTPUTS)
    if ADDS:
        y += tl.load(at, mask=inside, other=0.0).to(tl.float32)
    tl.store(at, y, mask=inside)


@triton.jit
def _summed_over_tokens(
    wide_at: tl.tensor,
    mask_at: tl.tensor,
    thin_at: tl.tensor,
    column: tl.tensor,
    rank: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    RANKS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """These columns of `wide`, transposed, times `thin`."""
    total = tl.zeros((column.shape[0], rank.shape[1]), tl.float32)
    for start in range(first, end, STEP):
        row = (start + tl.arange(0, STEP)).to(tl.int64)
        across, down = row[None, :], row[:, None]
        place, inside = across * WIDTH + column, (across < end) & (column < WIDTH)
        wide = tl.load(wide_at + place, mask=inside, other=0.0)
        if mask_at is not None:
            wide = tl.where(tl.load(mask_at + place, mask=inside, other=0) != 0, wide, tl.zeros_like(wide))
        thin = tl.load(thin_at + down * RANKS + rank, mask=(down < end) & (rank < RANKS), other=0.0)
        total = tl.dot(wide, thin, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["ends_at"])
def backward_kernel(
    dy_at: tl.tensor,
    dlow_at: tl.tensor,
    x_at: tl.tensor,
    low_at: tl.tensor,
    a_at: tl.tensor,
    mask_at: tl.tensor,
    dx_at: tl.tensor,
    da_at: tl.tensor,
    db_at: tl.tensor,
    ends_at: tl.tensor,
    tokens: int,
    input_scale: float,
    output_scale: float,
    STARTS: tl.constexpr,
    STOPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    GROUPS: tl.constexpr,
    ADDS: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRIPE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The first programs make B's gradient, the next A's, and the rest x's. Those with the long loops start first."""
    ranks: tl.constexpr = len(STARTS) * RANK
    for_b: tl.constexpr = (OUTPUTS + STRIPE - 1) // STRIPE
    for_a: tl.constexpr = (INPUTS + STRIPE - 1) // STRIPE
    parts: tl.constexpr = (INPUTS + COLUMNS - 1) // COLUMNS
    program, group, rank = tl.program_id(0), tl.program_id(1), tl.arange(0, RANK_BLOCK)[None, :]
    if ends_at is None:
        first, end = 0, tokens
    else:
        first, end = tl.load(ends_at + group - 1, mask=group > 0, other=0), tl.load(ends_at + group)
    if program < for_b:
        output = (program * STRIPE + tl.arange(0, STRIPE))[:, None]
        db = _summed_over_tokens(dy_at, None, low_at, output, rank, first, end, OUTPUTS, ranks, STEP)
        place, in_block = _places_in_b(output, rank, group, STARTS, STOPS, RANK, GROUPS)
        tl.store(db_at + place, db * output_scale, mask=in_block)
    elif program < for_b + for_a:
        stripe = ((program - for_b) * STRIPE + tl.arange(0, STRIPE))[:, None]
        da = _summed_over_tokens(x_at, mask_at, dlow_at, stripe, rank, first, end, INPUTS, ranks, STEP)
        row_of_a = (rank // RANK * GROUPS + group) * RANK + rank % RANK
        tl.store(da_at + row_of_a * INPUTS + stripe, da * input_scale, mask=(stripe < INPUTS) & (rank < ranks))
    elif dx_at is not None:
        tile, down = program - for_b - for_a, tl.arange(0, RANK_BLOCK)[:, None]
        row = ((tile // parts).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
        column = (tile % parts * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        dlow = tl.load(dlow_at + row * ranks + rank, mask=(row < tokens) & (rank < ranks), other=0.0)
        a = tl.load(a_at + down * INPUTS + column, mask=(down < ranks) & (column < INPUTS), other=0.0)
        dx = tl.dot(dlow, a, input_precision="ieee") * input_scale
        offset, inside = row * INPUTS + column, (row < tokens) & (column < INPUTS)
        if mask_at is not None:
            dx = tl.where(tl.load(mask_at + offset, mask=inside, other=0) != 0, dx, 0.0)
        if ADDS:
            dx += tl.load(dx_at + offset, mask=inside, other=0.0).to(tl.float32)
        tl.store(dx_at + offset, dx, mask=inside)


def forward(
    low: Tensor, b: Tensor, onto: Tensor | None, ranges: Ranges, outputs: int, scale: float
) -> tuple[Tensor, Tensor]:
    """The update, and the block-diagonal matrix. That is B itself where one adapter covers every output."""
    (tokens, ranks), b = low.shape, b.contiguous()
    y = low.new_empty((tokens, outputs)) if onto is None else onto.contiguous()
    diagonal = None if b.shape == (outputs, ranks) else b.new_empty((outputs, ranks))
    forward_kernel[(max(1, triton.cdiv(tokens, _ROWS)), triton.cdiv(outputs, _COLUMNS))](
        *(low.contiguous(), b, y, diagonal, tokens, float(scale), *zip(*ranges, strict=True), outputs, b.shape[1]),
        *(onto is not None, side(ranks), _ROWS, _COLUMNS),
        num_stages=1,
    )
    return y, b if diagonal is None else diagonal


def backward(
    dy: Tensor,
    dlow: Tensor,
    x: Tensor,
    low: Tensor,
    a: Tensor,
    mask: Tensor | None,
    needs_dx: bool,
    onto: Tensor | None,
    ranges: Ranges,
    input_scale: float,
    output_scale: float,
    ends: Tensor | None = None,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The gradients of x and A get the `input_scale`, and that of B the other.

    With `ends`, each group of rows has adapters of its own, and x gets no gradient here.
    """
    (tokens, inputs), outputs, groups = x.shape, dy.shape[1], 1 if ends is None else len(ends)
    rank = low.shape[1] // len(ranges)
    dx = onto.contiguous() if onto is not None else x.new_empty(x.shape) if needs_dx else None
    da, db = a.new_empty(a.shape), a.new_empty((groups * sum(stop - start for start, stop in ranges), rank))
    stripes = triton.cdiv(outputs, _STRIPE) + triton.cdiv(inputs, _STRIPE)
    tiles = needs_dx * triton.cdiv(tokens, _ROWS) * triton.cdiv(inputs, _COLUMNS)
    backward_kernel[(stripes + tiles, groups)](
        *(each.contiguous() for each in (dy, dlow, x, low, a)),
        *(None if mask is None else mask.contiguous().view(torch.uint8), dx, da, db, ends),
        *(tokens, float(input_scale), float(output_scale), *zip(*ranges, strict=True), inputs, outputs, rank),
        *(groups, onto is not None, side(low.shape[1]), _ROWS, _COLUMNS, _STRIPE, _STEP),
        num_stages=launching.safe_stages(x.device, 3 if x.element_size() == 2 and low.shape[1] <= 64 else 2),
    )
    return dx, da, db
