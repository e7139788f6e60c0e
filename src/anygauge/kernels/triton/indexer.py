"""The indexer's scores of all keys in reach, its choice among them, and the parts of its loss over those it chose."""

import functools

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from anygauge.kernels.attention.key_blocks import Reach
from anygauge.kernels.operands import Index
from anygauge.kernels.triton import launching, selected_keys
from anygauge.kernels.triton.launching import side
from anygauge.kernels.triton.selected_keys import Selection, Tiling, load_rows, locate, products, store_rows
from anygauge.kernels.triton.sparse_attention import LOG2_E

_QUERIES_PER_PROGRAM = 32
_SWEEP = 2048  # ranks in each step of a choice


@triton.jit(do_not_specialize=["queries", "lowest", "highest", "width"], do_not_specialize_on_alignment=["last_at"])
def rank_kernel(
    q_at: tl.tensor,
    keys_at: tl.tensor,
    weights_at: tl.tensor,
    first_at: tl.tensor,
    last_at: tl.tensor,
    ranks_at: tl.tensor,
    queries: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Holds a tile of keys while queries pass. The keys are the rows, so the sum over heads stays within a warp."""
    start, low = tl.program_id(1) * QUERIES, lowest + tl.program_id(0) * KEYS
    own = tl.minimum(start + tl.arange(0, QUERIES), queries - 1)
    if tl.max(((tl.load(first_at + own) < low + KEYS) & (tl.load(last_at + own) >= low)).to(tl.int32)) == 0:
        return
    key, head, column = low + tl.arange(0, KEYS), tl.arange(0, HEAD_BLOCK), tl.arange(0, SIZE_BLOCK)
    keys = load_rows(keys_at, key, key <= highest, column, SIZE)
    for index in range(tl.minimum(QUERIES, queries - start)):
        query = (start + index).to(tl.int64)
        q = load_rows(q_at + query * HEADS * SIZE, head, head < HEADS, column, SIZE)
        weights = tl.load(weights_at + query * HEADS + head, mask=head < HEADS, other=0.0)
        matches = tl.maximum(tl.dot(keys, tl.trans(q), input_precision="ieee"), 0.0)
        scores = tl.sum(matches * weights[None, :], axis=1)
        bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0 too
        first, last = tl.load(first_at + query), tl.load(last_at + query)
        ranks = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
        tl.store(ranks_at + query * width + (key - first), ranks, mask=(key >= first) & (key <= last))


@triton.jit(do_not_specialize=["longest", "width"], do_not_specialize_on_alignment=["last_at"])
def choice_kernel(
    ranks_at: tl.tensor,
    bars_at: tl.tensor,
    room_at: tl.tensor,
    first_at: tl.tensor,
    last_at: tl.tensor,
    selected_at: tl.tensor,
    longest: tl.tensor,
    width: tl.tensor,
    SWEEP: tl.constexpr,
) -> None:
    """From a query's last key back, lists those above its bar, and as many right at it as there is room for."""
    query = tl.program_id(0).to(tl.int64)
    bar, room, first = tl.load(bars_at + query), tl.load(room_at + query), tl.load(first_at + query)
    length = (tl.load(last_at + query) + 1 - first).to(tl.int32)
    above_before, tied_before = 0, 0
    for start in range(0, length, SWEEP):
        place = length - 1 - start - tl.arange(0, SWEEP)
        ranks = tl.load(ranks_at + query * longest + place, mask=place >= 0, other=0)
        is_above, is_tied = (place >= 0) & (ranks > bar), (place >= 0) & (ranks == bar)
        both = is_above.to(tl.int32) + (is_tied.to(tl.int32) << 16)  # so one scan counts both kinds
        counts, totals = tl.cumsum(both), tl.sum(both)
        above, tied = above_before + (counts & 0xFFFF), tied_before + (counts >> 16)
        at = selected_at + query * width + (above + tl.minimum(tied, room) - 1)
        tl.store(at, first + place, mask=is_above | (is_tied & (tied <= room)))
        above_before, tied_before = above_before + (totals & 0xFFFF), tied_before + (totals >> 16)


@triton.jit(do_not_specialize=["width"])
def head_sum_kernel(
    q_at: tl.tensor,
    keys_at: tl.tensor,
    per_head_at: tl.tensor,
    sums_at: tl.tensor,
    log2_scale: tl.tensor,
    selected_at: tl.tensor,
    counts_at: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The indexer's scores from its weights or, given a scale, the attention's weights from its log-sums."""
    query, block, tile, _ = locate(width, HEADS, HEAD_BLOCK, KEYS)
    if tile * KEYS >= tl.load(counts_at + query):
        return
    head, place = block * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), tile * KEYS + tl.arange(0, KEYS)
    key = tl.load(selected_at + query * width + place, mask=place < width, other=-1)
    matches = products(q_at + query * HEADS * SIZE, head, keys_at, key, HEADS, SIZE, COLUMNS)
    if log2_scale is None:
        weights = tl.load(per_head_at + query * HEADS + head, mask=head < HEADS, other=0.0)
        terms = tl.maximum(matches, 0.0) * weights[None, :]
    else:
        log_sums = tl.load(per_head_at + query * HEADS + head, mask=head < HEADS, other=float("inf"))
        terms = tl.exp2(matches * log2_scale - log_sums[None, :])
    row = query * ((HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK) + block
    tl.store(sums_at + row * width + place, tl.sum(terms, axis=1), mask=key >= 0)


@triton.jit(do_not_specialize=["width"])
def match_gradient_kernel(
    q_at: tl.tensor,
    keys_at: tl.tensor,
    weights_at: tl.tensor,
    dscores_at: tl.tensor,
    dmatches_at: tl.tensor,
    shares_at: tl.tensor,
    partial_at: tl.tensor,
    selected_at: tl.tensor,
    counts_at: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    query, block, tile, tiles = locate(width, HEADS, HEAD_BLOCK, KEYS)
    if tile * KEYS >= tl.load(counts_at + query):
        return
    head, place = block * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), tile * KEYS + tl.arange(0, KEYS)
    row, real = query * HEADS + head, head < HEADS
    key = tl.load(selected_at + query * width + place, mask=place < width, other=-1)
    matches = products(q_at + query * HEADS * SIZE, head, keys_at, key, HEADS, SIZE, COLUMNS)
    dscores = tl.load(dscores_at + query * width + place, mask=place < width, other=0.0)
    passed = tl.where(matches > 0, dscores[:, None], 0.0)
    tl.store(partial_at + (query * tiles + tile) * HEADS + head, tl.sum(passed * matches, axis=0), mask=real)
    dmatches = (passed * tl.load(weights_at + row, mask=real, other=0.0)[None, :]).to(q_at.dtype.element_ty)
    store_rows(dmatches_at + query * tiles * KEYS * HEADS, place, place >= 0, head, HEADS, dmatches)
    share = (query * width + place) * ((HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK) + block
    for start in range(0, SIZE, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        shares = tl.dot(dmatches, load_rows(q_at, row, real, column, SIZE), input_precision="ieee")
        store_rows(shares_at, share, key >= 0, column, SIZE, shares)


def _blank_index(device: torch.device, dtype: torch.dtype, heads: int, size: int) -> Index:
    q = torch.zeros(1, heads, size, dtype=dtype, device=device)
    return Index(q, q[0], torch.zeros(1, heads, device=device))


@functools.cache
def ranking_tiling(device: torch.device, dtype: torch.dtype, shape: tuple[int, int]) -> Tiling:
    reach = Reach(np.zeros((2, 1), np.int64), torch.zeros(2, 1, dtype=torch.int64, device=device))
    launch = functools.partial(ranks_of, _blank_index(device, dtype, *shape), reach)
    return launching.first_that_launches(selected_keys.tilings(device, dtype), launch)


@functools.cache
def loss_tiling(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, int], teacher_shape: tuple[int, int]
) -> Tiling:
    index, teacher = (_blank_index(device, dtype, *each) for each in (shape, teacher_shape))

    def launch(tiling: Tiling) -> None:
        own = Selection.of(torch.zeros(1, 1, dtype=torch.int32, device=device), tiling)
        head_sums(own, *teacher, 1.0)
        backward(head_sums(own, *index), own, index, torch.empty_like(index.q), index.keys.float().clone())

    return launching.first_that_launches(selected_keys.tilings(device, dtype), launch)


def ranks_of(index: Index, reach: Reach, tiling: Tiling) -> Tensor:
    """[queries, the longest reach], from each query's own first key on: int32 numbers in the order of the scores."""
    (queries, heads, size), keys = index.q.shape, 2 * tiling.keys
    lowest, highest = int(reach.bounds[0].min()), int(reach.bounds[1].max())
    ranks = reach.on_device.new_full((queries, reach.longest), torch.iinfo(torch.int32).min, dtype=torch.int32)
    rank_kernel[(triton.cdiv(highest + 1 - lowest, keys), triton.cdiv(queries, _QUERIES_PER_PROGRAM))](
        *(*index, *reach.on_device, ranks, queries, lowest, highest, ranks.shape[1]),
        *(heads, size, side(heads), side(size), keys, _QUERIES_PER_PROGRAM),
        num_warps=8 if keys == 256 else 4,
        num_stages=tiling.stages,
    )
    return ranks


def choose(ranks: Tensor, reach: Reach, selected: Tensor) -> None:
    """Fills the start of each row. topk only finds the lowest rank that gets in, as it may break ties in any way."""
    best = ranks.topk(min(selected.shape[1], ranks.shape[1]), sorted=False).values
    bars = best.amin(1)
    room = (best == bars[:, None]).sum(1, dtype=torch.int32)
    choice_kernel[(len(ranks),)](
        ranks, bars, room, *reach.on_device, selected, ranks.shape[1], selected.shape[1], _SWEEP, num_warps=8
    )


def head_sums(own: Selection, q: Tensor, keys: Tensor, per_head: Tensor, scale: float | None = None) -> Tensor:
    """[queries, width], and 0 in the unused places."""
    sums = per_head.new_zeros((len(q), own.head_blocks(q), own.selected.shape[1]))
    own.launch(head_sum_kernel, q, q, keys, per_head, sums, None if scale is None else scale * LOG2_E)
    return sums.sum(1)


def backward(dscores: Tensor, own: Selection, index: Index, dq: Tensor, dkeys: Tensor) -> Tensor:
    """Fills `dq`, adds to `dkeys`, and returns the weights' gradient."""
    dmatches, shares = own.empty_factors(index.q), own.empty_shares(index.q)
    partial = dscores.new_zeros((len(dq), own.tiles, dq.shape[1]))
    own.launch(match_gradient_kernel, index.q, *index, dscores, dmatches, shares, partial)
    own.mix(dmatches, index.keys, dq)
    own.add_shares(dkeys, shares)
    return partial.sum(1)
