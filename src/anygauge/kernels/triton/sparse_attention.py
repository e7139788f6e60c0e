"""Attention over each query's selected keys. All heads share them, so the heads are the rows of every product.

The forward pass is one kernel with a running softmax. In the backward pass, the gradient of all heads' queries would
not fit a program's registers. So a program takes one tile of keys, and writes their shares and the scores' gradient,
from which a plain product makes that of the queries.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from anygauge.kernels.triton import launching, selected_keys
from anygauge.kernels.triton.launching import side
from anygauge.kernels.triton.selected_keys import Selection, Tiling, load_rows, locate, store_rows

LOG2_E = math.log2(math.e)


@triton.jit(do_not_specialize=["width"])
def forward_kernel(
    q_at: tl.tensor,
    keys_at: tl.tensor,
    out_at: tl.tensor,
    log_sums_at: tl.tensor,
    log2_scale: tl.tensor,
    selected_at: tl.tensor,
    counts_at: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
) -> None:
    """A tile's sides are powers of two, so a key comes in two parts. The front one holds its value."""
    query, block, _, _ = locate(1, HEADS, HEAD_BLOCK, 1)
    head, front, back = block * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), tl.arange(0, FRONT), FRONT + tl.arange(0, BACK)
    row, real = query * HEADS + head, head < HEADS
    q_front, q_back = load_rows(q_at, row, real, front, SIZE), load_rows(q_at, row, real, back, SIZE)
    highest, total = tl.full((HEAD_BLOCK,), float("-inf"), tl.float32), tl.zeros((HEAD_BLOCK,), tl.float32)
    mixed, count = tl.zeros((HEAD_BLOCK, FRONT), tl.float32), tl.load(counts_at + query)
    for start in tl.range(0, count, KEYS, disable_licm=True):  # addresses worked out ahead would spill
        place = start + tl.arange(0, KEYS)
        key = tl.load(selected_at + query * width + place, mask=place < count, other=0)
        key_at = keys_at + key[:, None].to(tl.int64) * SIZE  # an unused place reads key 0, which saves a mask
        values = tl.load(key_at + front[None, :], mask=front[None, :] < SIZE, other=0.0)
        rest = tl.load(key_at + back[None, :], mask=back[None, :] < SIZE, other=0.0)
        scores = tl.dot(q_back, tl.trans(rest), input_precision="ieee")
        scores = tl.dot(q_front, tl.trans(values), scores, input_precision="ieee")
        scores = tl.where(place[None, :] < count, scores * log2_scale, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, axis=1))
        weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        total, highest = total * fading + tl.sum(weights, axis=1), higher
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fading[:, None], input_precision="ieee")
    inside = real[:, None] & (front[None, :] < VALUE_SIZE)
    tl.store(out_at + row[:, None] * VALUE_SIZE + front[None, :], mixed * (1 / total)[:, None], mask=inside)
    tl.store(log_sums_at + row, highest + tl.log2(total), mask=real)


@triton.jit
def along_kernel(
    out_at: tl.tensor, dout_at: tl.tensor, along_at: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    out = tl.load(out_at + row * SIZE + column, mask=column < SIZE, other=0.0).to(tl.float32)
    tl.store(along_at + row, tl.sum(out * tl.load(dout_at + row * SIZE + column, mask=column < SIZE, other=0.0)))


@triton.jit(do_not_specialize=["width"])
def score_gradient_kernel(
    q_at: tl.tensor,
    keys_at: tl.tensor,
    dout_at: tl.tensor,
    log_sums_at: tl.tensor,
    along_at: tl.tensor,
    dscores_at: tl.tensor,
    shares_at: tl.tensor,
    scale: tl.tensor,
    log2_scale: tl.tensor,
    selected_at: tl.tensor,
    counts_at: tl.tensor,
    width: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    query, block, tile, tiles = locate(width, HEADS, HEAD_BLOCK, KEYS)
    count = tl.load(counts_at + query)
    if tile * KEYS >= count:
        return
    head, place = block * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), tile * KEYS + tl.arange(0, KEYS)
    row, real = query * HEADS + head, head < HEADS
    key = tl.load(selected_at + query * width + place, mask=place < count, other=0)
    scores, dweights = tl.zeros((KEYS, HEAD_BLOCK), tl.float32), tl.zeros((KEYS, HEAD_BLOCK), tl.float32)
    for start in range(0, SIZE, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        keys = load_rows(keys_at, key, place < count, column, SIZE)
        q, dout = load_rows(q_at, row, real, column, SIZE), load_rows(dout_at, row, real, column, VALUE_SIZE)
        scores = tl.dot(keys, tl.trans(q), scores, input_precision="ieee")
        dweights = tl.dot(keys, tl.trans(dout), dweights, input_precision="ieee")
    log_weights = scores * log2_scale - tl.load(log_sums_at + row, mask=real, other=0.0)[None, :]
    weights = tl.exp2(tl.where(place[:, None] < count, log_weights, float("-inf")))
    dscores = weights * (dweights - tl.load(along_at + row, mask=real, other=0.0)[None, :]) * scale
    weights, dscores = weights.to(q_at.dtype.element_ty), dscores.to(q_at.dtype.element_ty)
    store_rows(dscores_at + query * tiles * KEYS * HEADS, place, place >= 0, head, HEADS, dscores)
    share = (query * width + place) * ((HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK) + block
    for start in range(0, SIZE, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        shares = tl.dot(dscores, load_rows(q_at, row, real, column, SIZE), input_precision="ieee")
        shares = tl.dot(weights, load_rows(dout_at, row, real, column, VALUE_SIZE), shares, input_precision="ieee")
        store_rows(shares_at, share, place < count, column, SIZE, shares)


@functools.cache
def tiling_for(device: torch.device, dtype: torch.dtype, heads: int, size: int, value_size: int) -> Tiling:
    def launch(tiling: Tiling) -> None:
        q, selected = torch.zeros(1, heads, size, dtype=dtype, device=device), torch.zeros(1, 1, device=device).int()
        out, log_sums = forward(q, q[0], value_size, 1.0, selected, tiling)
        backward(out, q, q[0], out, log_sums, 1.0, selected, tiling)

    return launching.first_that_launches(selected_keys.tilings(device, dtype), launch)


def forward(
    q: Tensor, keys: Tensor, value_size: int, scale: float, selected: Tensor, tiling: Tiling
) -> tuple[Tensor, Tensor]:
    """The result, and log2 of each head's sum of exponentials."""
    queries, heads, size = q.shape
    out, log_sums = q.new_empty((queries, heads, value_size)), q.new_empty((queries, heads), dtype=torch.float32)
    block, front = side(heads, tiling.flash_heads), side(value_size)
    step = min(tiling.flash_keys, 2 * block)  # few heads get products whose operands take registers too
    forward_kernel[(queries * triton.cdiv(heads, block),)](
        *(q, keys, out, log_sums, scale * LOG2_E, *Selection.of(selected, tiling).arguments),
        *(heads, size, value_size, block, step, front, side(max(1, size - front))),
        num_warps=8 if block >= 32 else 4,
        num_stages=tiling.stages,
    )
    return out, log_sums


def backward(
    dout: Tensor, q: Tensor, keys: Tensor, out: Tensor, log_sums: Tensor, scale: float, selected: Tensor, tiling: Tiling
) -> tuple[Tensor, Tensor]:
    dq, dkeys, value_size = torch.empty_like(q), torch.zeros_like(keys, dtype=torch.float32), out.shape[2]
    whole = Selection.of(selected, tiling)
    for rows in whole.gradient_spans(q):
        own, dblock, along = whole.cut(rows), dout[rows].contiguous(), torch.empty_like(log_sums[rows])
        along_kernel[(along.numel(),)](out[rows], dblock, along, value_size, side(value_size), num_warps=1)
        dscores, shares = own.empty_factors(q[rows]), own.empty_shares(q)
        arguments = (q[rows], keys, dblock, log_sums[rows], along, dscores, shares, scale, scale * LOG2_E)
        own.launch(score_gradient_kernel, q[rows], *arguments, VALUE_SIZE=value_size)
        own.mix(dscores, keys, dq[rows])
        own.add_shares(dkeys, shares)
        del dscores, shares, arguments  # before the next block's are made
    return dq, dkeys
