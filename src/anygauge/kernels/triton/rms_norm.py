"""RMS normalisation in one pass each way. A program takes a tile of whole rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anygauge.kernels.maxima import reserve

_TILE_ELEMENTS = 4096
_TILES_PER_PARTIAL_SUM = 16


@triton.jit(do_not_specialize=["rows", "tiles"])
def forward_kernel(
    x_at: tl.tensor,
    added_at: tl.tensor,
    total_at: tl.tensor,
    weight_at: tl.tensor,
    y_at: tl.tensor,
    inverse_rms_at: tl.tensor,
    maxima_at: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)[None, :]
    largest = tl.zeros((ROWS,), tl.float32)
    for tile in range(1 if maxima_at is None else tiles):
        row = (program * tiles + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (column < WIDTH)
        x = tl.load(x_at + row * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
        if added_at is not None:
            x += tl.load(added_at + row * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
            total = x.to(total_at.dtype.element_ty)  # the backward pass and recomputation see it rounded
            tl.store(total_at + row * WIDTH + column, total, mask=inside)
            x = total.to(tl.float32)
        weight = tl.load(weight_at + column, mask=column < WIDTH, other=0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(x * x, axis=1)[:, None] / WIDTH + EPS)
        tl.store(inverse_rms_at + row, inverse_rms, mask=row < rows)
        y = x * inverse_rms * weight
        tl.store(y_at + row * WIDTH + column, y, mask=inside)
        largest = tl.maximum(largest, tl.max(tl.where(inside, tl.abs(y), 0.0), axis=1))
    if maxima_at is not None:
        tl.store(maxima_at + program, tl.max(largest))


@triton.jit(do_not_specialize=["rows", "tiles"])
def backward_kernel(
    dy_at: tl.tensor,
    x_at: tl.tensor,
    weight_at: tl.tensor,
    inverse_rms_at: tl.tensor,
    onto_at: tl.tensor,
    dx_at: tl.tensor,
    partial_at: tl.tensor,
    maxima_at: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    TRAINS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)[None, :]
    weight = tl.load(weight_at + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    dweight, largest = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS,), tl.float32)
    for tile in range(tiles if TRAINS or maxima_at is not None else 1):
        row = (program * tiles + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (column < WIDTH)
        inverse_rms = tl.load(inverse_rms_at + row, mask=row < rows, other=0.0)
        normed = tl.load(x_at + row * WIDTH + column, mask=inside, other=0.0).to(tl.float32) * inverse_rms
        dy = tl.load(dy_at + row * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
        along = tl.sum(dy * weight * normed, axis=1)[:, None] / WIDTH
        dx = (dy * weight - normed * along) * inverse_rms
        if onto_at is not None:
            dx += tl.load(onto_at + row * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
        tl.store(dx_at + row * WIDTH + column, dx, mask=inside)
        dweight += dy * normed
        largest = tl.maximum(largest, tl.max(tl.abs(dx), axis=1))
    if maxima_at is not None:
        tl.store(maxima_at + program, tl.max(largest))
    if TRAINS:
        tl.store(partial_at + program * WIDTH + column, tl.sum(dweight, axis=0)[None, :], mask=column < WIDTH)


def _tiling(width: int) -> dict[str, int]:
    block = 1 << (width - 1).bit_length()
    return {"WIDTH": width, "BLOCK": block, "ROWS": max(1, _TILE_ELEMENTS // block), "num_warps": 8}


def forward(
    x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype | None = None, added: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    rows, tiling = x.numel() // x.shape[-1], _tiling(x.shape[-1])
    y, inverse_rms = torch.empty_like(x, dtype=dtype), x.new_empty(rows, dtype=torch.float32)
    total = x if added is None else torch.empty_like(x)
    programs, tiles, maxima = reserve(y, triton.cdiv(rows, tiling["ROWS"]))
    forward_kernel[(programs,)](x, added, total, weight, y, inverse_rms, maxima, rows, tiles, EPS=eps, **tiling)
    return y, inverse_rms, total


def backward(
    dy: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor, trains: bool, onto: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    rows, tiling = inverse_rms.numel(), _tiling(x.shape[-1])
    dx, least = torch.empty_like(x), _TILES_PER_PARTIAL_SUM if trains else 1
    programs, tiles, maxima = reserve(dx, triton.cdiv(rows, tiling["ROWS"]), least=least)
    # Partial sums instead of atomics keep the weight's gradient the same from run to run.
    partial = inverse_rms.new_empty((programs, x.shape[-1])) if trains else inverse_rms
    backward_kernel[(programs,)](
        dy, x, weight, inverse_rms, onto, dx, partial, maxima, rows, tiles, TRAINS=trains, **tiling
    )
    return dx, partial.sum(0).to(weight.dtype) if trains else None
