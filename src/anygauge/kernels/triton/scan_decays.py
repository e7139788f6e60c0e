"""The scan's numbers per token and head: a table of steps and decays, and the way back from their gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# The table is [chunks, heads, TABLE_ROWS, tokens of a chunk], in fp32.
STEP = tl.constexpr(0)
STEP_SLOPE = tl.constexpr(1)  # the step's derivative by the raw step
# The running sum of log2(decay) in two parts, so that differences of it stay accurate after a strong decay.
SUM_HIGH = tl.constexpr(2)
SUM_LOW = tl.constexpr(3)
FROM_START = tl.constexpr(4)  # the decay from before the chunk to this token; at the last token, the whole chunk's
TO_END = tl.constexpr(5)
STEP_TO_END = tl.constexpr(6)
TABLE_ROWS = tl.constexpr(7)

# The backward kernels fill a second table, [chunks, heads, TERM_ROWS, tokens of a chunk]. A token's log-decay has
# four terms, one for each kind of path that passes it. None is a difference, so a strong decay cancels nothing.
DSTEP = tl.constexpr(0)  # through step * x alone
DSKIP = tl.constexpr(1)
TOKEN_TO_TOKEN = tl.constexpr(2)  # all paths inside the chunk that pass this token
STATE_TO_TOKEN = tl.constexpr(3)  # the path from the state before the chunk that ends at this token
TOKEN_TO_STATE = tl.constexpr(4)  # the path to the state after the chunk that starts at this token
STATE_TO_STATE = tl.constexpr(5)  # one number, in the first place
TERM_ROWS = tl.constexpr(6)

_TOTAL_DECAY = tl.constexpr(-200.0)  # 2 to this power is 0 in fp32, so a reset needs no mask of its own
_LOG2_E = tl.constexpr(1.4426950408889634)
_HEADS_PER_PROGRAM = 8


@triton.jit(do_not_specialize=["tokens"])
def table_kernel(
    raw_at: tl.tensor,
    per_head_at: tl.tensor,
    positions_at: tl.tensor,
    table_at: tl.tensor,
    tokens: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    chunk, place = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK)[None, :]
    head, token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None], chunk * CHUNK + place
    real = head < HEADS
    inside = real & (token < tokens)
    raw = tl.load(raw_at + token * STRIDE + head, mask=inside, other=0.0).to(tl.float32)
    raw += tl.load(per_head_at + head, mask=real, other=0.0)
    small = tl.exp(-tl.abs(raw))
    rounded = (1 + small) - 1  # log(1 + small) sees only this much of it
    log1p = tl.where(rounded == 0, small, tl.log(1 + small) * small / tl.maximum(rounded, 1e-30))
    unlimited = tl.maximum(raw, 0.0) + log1p
    step = tl.where(
        inside, tl.where(unlimited < lowest, lowest, tl.where(unlimited > highest, highest, unlimited)), 0.0
    )
    slope = tl.where(inside & (step == unlimited), tl.where(raw < 0, small, 1.0) / (1 + small), 0.0)

    rate = tl.exp(tl.load(per_head_at + HEADS + head, mask=real, other=0.0)) * _LOG2_E
    resets = tl.load(positions_at + token, mask=token < tokens, other=1) == 0
    log_decay = tl.where(resets, _TOTAL_DECAY, tl.maximum(-rate * step, _TOTAL_DECAY)).to(tl.float64)
    running = tl.cumsum(log_decay, axis=1)
    high = running.to(tl.float32)
    to_end = tl.exp2((tl.sum(log_decay, axis=1)[:, None] - running).to(tl.float32))
    at = table_at + (chunk * HEADS + head) * (TABLE_ROWS * CHUNK) + place
    tl.store(at + STEP * CHUNK, step, mask=real)
    tl.store(at + STEP_SLOPE * CHUNK, slope, mask=real)
    tl.store(at + SUM_HIGH * CHUNK, high, mask=real)
    tl.store(at + SUM_LOW * CHUNK, (running - high.to(tl.float64)).to(tl.float32), mask=real)
    tl.store(at + FROM_START * CHUNK, tl.exp2(high), mask=real)
    tl.store(at + TO_END * CHUNK, to_end, mask=real)
    tl.store(at + STEP_TO_END * CHUNK, step * to_end, mask=real)


@triton.jit
def decay_between(rows_at: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """[source, target] for one chunk and head; 0 where the target comes first."""
    source, target = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    high = tl.load(rows_at + SUM_HIGH * CHUNK + target) - tl.load(rows_at + SUM_HIGH * CHUNK + source)
    low = tl.load(rows_at + SUM_LOW * CHUNK + target) - tl.load(rows_at + SUM_LOW * CHUNK + source)
    return tl.exp2(tl.where(source <= target, high + low, _TOTAL_DECAY))


@triton.jit(do_not_specialize=["tokens"])
def gradient_kernel(
    table_at: tl.tensor,
    terms_at: tl.tensor,
    per_head_at: tl.tensor,
    draw_at: tl.tensor,
    partial_at: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    chunk, place = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK)[None, :]
    head, token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None], chunk * CHUNK + place
    real = head < HEADS
    rows_at = table_at + (chunk * HEADS + head) * (TABLE_ROWS * CHUNK) + place
    at = terms_at + (chunk * HEADS + head) * (TERM_ROWS * CHUNK)
    ending = tl.load(at + STATE_TO_TOKEN * CHUNK + place, mask=real, other=0.0)
    started = tl.load(at + TOKEN_TO_STATE * CHUNK + place - 1, mask=real & (place > 0), other=0.0)
    dlog_decay = tl.cumsum(ending, axis=1, reverse=True) + tl.cumsum(started, axis=1)
    dlog_decay += tl.load(at + TOKEN_TO_TOKEN * CHUNK + place, mask=real, other=0.0)
    dlog_decay += tl.load(at + STATE_TO_STATE * CHUNK, mask=real, other=0.0)
    through_decay = -dlog_decay * tl.exp(tl.load(per_head_at + HEADS + head, mask=real, other=0.0))
    dstep = through_decay + tl.load(at + DSTEP * CHUNK + place, mask=real, other=0.0)
    draw = dstep * tl.load(rows_at + STEP_SLOPE * CHUNK, mask=real, other=0.0)
    step = tl.load(rows_at + STEP * CHUNK, mask=real, other=0.0)
    dskip = tl.load(at + DSKIP * CHUNK + place, mask=real, other=0.0)
    tl.store(draw_at + token * STRIDE + head, draw, mask=real & (token < tokens))
    sums_at = partial_at + chunk * (3 * HEADS) + head
    tl.store(sums_at, tl.sum(draw, axis=1)[:, None], mask=real)
    tl.store(sums_at + HEADS, tl.sum(through_decay * step, axis=1)[:, None], mask=real)
    tl.store(sums_at + 2 * HEADS, tl.sum(dskip, axis=1)[:, None], mask=real)


def _launch(kernel: triton.JITFunction, table: Tensor, strided: Tensor, *arguments: Tensor | float) -> None:
    chunks, heads, _, chunk = table.shape
    grid = (chunks, triton.cdiv(heads, _HEADS_PER_PROGRAM))
    kernel[grid](*arguments, STRIDE=strided.stride(0), HEADS=heads, CHUNK=chunk, BLOCK=_HEADS_PER_PROGRAM)


def make_table(raw: Tensor, per_head: Tensor, positions: Tensor, limits: tuple[float, float], chunk: int) -> Tensor:
    tokens, heads = raw.shape
    table = raw.new_empty((triton.cdiv(tokens, chunk), heads, TABLE_ROWS.value, chunk), dtype=torch.float32)
    _launch(table_kernel, table, raw, raw, per_head, positions, table, tokens, *map(float, limits))
    return table


def empty_terms(table: Tensor) -> Tensor:
    return table.new_empty((*table.shape[:2], TERM_ROWS.value, table.shape[3]))


def backward(table: Tensor, terms: Tensor, per_head: Tensor, draw: Tensor) -> Tensor:
    """Fills `draw`, and returns the gradient of `per_head`."""
    partial = table.new_empty((len(table), *per_head.shape))
    _launch(gradient_kernel, table, draw, table, terms, per_head, draw, partial, len(draw))
    return partial.sum(0)
