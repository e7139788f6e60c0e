"""Matrix products in which each query has keys of its own, gathered tile by tile. All its heads take part in each.

Vectors are [queries, heads, size] and keys [keys, size]. Factors are [queries, places, heads], where the places of a
query's selection are rounded up to whole tiles, and only the tiles that hold a key are ever written or read.

A share is what one block of one query's heads adds to one key's gradient. The shares are written out, and then each key
sums its own in the order of the queries. So no sum is atomic, and a run repeats bit for bit.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from anygauge.kernels.attention.key_blocks import gradient_queries
from anygauge.kernels.spans import spans
from anygauge.kernels.triton.launching import nvidia_generation, safe_stages, side

# A program sums the shares of this many keys. With so few, keys that every query selects still spread over all cores.
_SUMMED_KEYS = 16


class Tiling(NamedTuple):
    heads: int
    keys: int
    columns: int  # of a vector, in each step of a product
    stages: int
    flash_heads: int  # in the forward pass, whose sums of whole values must fit the registers
    flash_keys: int


_HOPPER = Tiling(128, 128, 64, 3, 64, 64)  # within 227 KiB of shared memory
_CONSUMER = Tiling(64, 64, 64, 3, 16, 32)  # within 99 KiB
_SMALLEST = Tiling(16, 32, 32, 2, 16, 16)


def tilings(device: torch.device, dtype: torch.dtype) -> tuple[Tiling, ...]:
    """Large tiles would only spill in fp32, and on cards whose products take their operands from registers."""
    large = [_HOPPER, _CONSUMER] if nvidia_generation(device) in (9, 10) else [_CONSUMER]
    suited = [_SMALLEST] if dtype == torch.float32 else [*large, _SMALLEST]
    return tuple(each._replace(stages=safe_stages(device, each.stages)) for each in suited)


@triton.jit
def locate(width: tl.tensor, HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """The program's query, block of heads and tile. A query's programs are neighbours, and so share the cache."""
    tiles, program = (width + KEYS - 1) // KEYS, tl.program_id(0)
    blocks: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    return (program // (blocks * tiles)).to(tl.int64), program // tiles % blocks, program % tiles, tiles


@triton.jit
def load_rows(at: tl.tensor, row: tl.tensor, real: tl.tensor, column: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    inside = real[:, None] & (column[None, :] < SIZE)
    return tl.load(at + row[:, None].to(tl.int64) * SIZE + column[None, :], mask=inside, other=0.0)


@triton.jit
def products(
    vectors_at: tl.tensor,
    head: tl.tensor,
    keys_at: tl.tensor,
    key: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[keys, heads] for one query's vectors; 0 for an unused place."""
    total = tl.zeros((key.shape[0], head.shape[0]), tl.float32)
    for start in range(0, SIZE, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        vectors = load_rows(vectors_at, head, head < HEADS, column, SIZE)
        keys = load_rows(keys_at, key, key >= 0, column, SIZE)
        total = tl.dot(keys, tl.trans(vectors), total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["width"])
def mix_kernel(
    factors_at: tl.tensor,
    keys_at: tl.tensor,
    mixed_at: tl.tensor,
    selected_at: tl.tensor,
    counts_at: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The sides swap roles here: a program has KEYS columns, and each step of its product takes COLUMNS keys."""
    query, block, part, _ = locate(SIZE, HEADS, HEAD_BLOCK, KEYS)
    head, column = block * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), part * KEYS + tl.arange(0, KEYS)
    factors_at += query * ((width + KEYS - 1) // KEYS * KEYS) * HEADS
    total = tl.zeros((HEAD_BLOCK, KEYS), tl.float32)
    for start in range(0, tl.load(counts_at + query), COLUMNS):
        place = start + tl.arange(0, COLUMNS)
        key = tl.load(selected_at + query * width + place, mask=place < width, other=-1)
        factors = tl.load(factors_at + place[None, :] * HEADS + head[:, None], mask=head[:, None] < HEADS, other=0.0)
        total = tl.dot(factors, load_rows(keys_at, key, key >= 0, column, SIZE), total, input_precision="ieee")
    inside = (head[:, None] < HEADS) & (column[None, :] < SIZE)
    tl.store(mixed_at + (query * HEADS + head[:, None]) * SIZE + column[None, :], total, mask=inside)


@triton.jit
def store_rows(
    at: tl.tensor, row: tl.tensor, real: tl.tensor, column: tl.tensor, SIZE: tl.constexpr, values: tl.tensor
) -> None:
    inside = real[:, None] & (column[None, :] < SIZE)
    tl.store(at + row[:, None].to(tl.int64) * SIZE + column[None, :], values, mask=inside)


@triton.jit(do_not_specialize=["keys"])
def add_shares_kernel(
    sums_at: tl.tensor,
    shares_at: tl.tensor,
    sorted_at: tl.tensor,
    pairs_at: tl.tensor,
    starts_at: tl.tensor,
    keys: tl.tensor,
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    KEYS: tl.constexpr,
    STEP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A product with a matrix of zeros and ones takes each share to its key, and leaves the cores little else to do."""
    parts: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # recent keys tend to have the most shares, so they start first
    tile, column = program // parts, program % parts * COLUMNS + tl.arange(0, COLUMNS)
    first, stop = tl.load(starts_at + tile) * BLOCKS, tl.load(starts_at + tile + 1) * BLOCKS
    if first == stop:
        return
    key = tile * KEYS + tl.arange(0, KEYS)
    total = tl.zeros((KEYS, COLUMNS), tl.float32)
    for start in range(first, stop, STEP):
        place = start + tl.arange(0, STEP)
        share = tl.load(pairs_at + place // BLOCKS, mask=place < stop, other=0) * BLOCKS + place % BLOCKS
        shares = load_rows(shares_at, share, place < stop, column, SIZE)
        owner = tl.load(sorted_at + place // BLOCKS, mask=place < stop, other=-1)
        belongs = tl.where(key[:, None] == owner[None, :], 1.0, 0.0).to(shares.dtype)
        total = tl.dot(belongs, shares, total, input_precision="ieee")
    store_rows(sums_at, key, key < keys, column, SIZE, load_rows(sums_at, key, key < keys, column, SIZE) + total)


@dataclass(frozen=True)
class Selection:
    selected: Tensor  # [queries, width], int32. The unused places come last, as -1
    counts: Tensor
    tiling: Tiling

    @classmethod
    def of(cls, selected: Tensor, tiling: Tiling) -> Self:
        return cls(selected.contiguous(), (selected >= 0).sum(1, dtype=torch.int32), tiling)

    @property
    def arguments(self) -> tuple[Tensor, Tensor, int]:
        return self.selected, self.counts, self.selected.shape[1]

    @property
    def tiles(self) -> int:
        return int(triton.cdiv(self.selected.shape[1], self.tiling.keys))

    def cut(self, rows: slice) -> Self:
        return replace(self, selected=self.selected[rows], counts=self.counts[rows])

    def head_blocks(self, vectors: Tensor) -> int:
        return int(triton.cdiv(vectors.shape[1], self.tiling.heads))

    def empty_factors(self, vectors: Tensor) -> Tensor:
        return vectors.new_empty((len(vectors), self.tiles * self.tiling.keys, vectors.shape[1]))

    def empty_shares(self, vectors: Tensor) -> Tensor:
        return vectors.new_empty((*self.selected.shape, self.head_blocks(vectors), vectors.shape[2]))

    def gradient_spans(self, vectors: Tensor) -> list[slice]:
        """Blocks of queries whose factors and shares fit the budget."""
        (queries, heads, size), places = vectors.shape, self.tiles * self.tiling.keys
        return spans(queries, gradient_queries(places * (heads + self.head_blocks(vectors) * size), vectors.device))

    def launch(
        self, kernel: triton.JITFunction, like: Tensor, *arguments: object, tiles: int = 0, **more: object
    ) -> None:
        """A program for each query, block of heads and tile. `like` has the shape of the vectors."""
        (queries, heads, size), tiling = like.shape, self.tiling
        block = side(heads, tiling.heads)
        sizes = {"HEADS": heads, "SIZE": size, "HEAD_BLOCK": block, "KEYS": tiling.keys, "COLUMNS": tiling.columns}
        options: dict[str, object] = {"num_warps": 8 if block == 128 else 4, "num_stages": tiling.stages}
        grid = (queries * self.head_blocks(like) * (tiles or self.tiles),)
        kernel[grid](*arguments, *self.arguments, **sizes, **options | more)

    def mix(self, factors: Tensor, keys: Tensor, mixed: Tensor) -> None:
        """Fills `mixed` with each head's sum of its query's keys times their factors."""
        parts, stages = triton.cdiv(keys.shape[1], self.tiling.keys), 2 * self.tiling.stages - 1
        # Fetching the keys' numbers takes every other stage.
        self.launch(mix_kernel, mixed, factors, keys, mixed, tiles=parts, num_stages=stages)

    def add_shares(self, sums: Tensor, shares: Tensor) -> None:
        """To their keys' `sums`. The unused places sort first, where no program looks."""
        (keys, size), tiling = sums.shape, self.tiling
        owners, pairs = self.selected.flatten().sort(stable=True)
        firsts = torch.arange(0, keys + _SUMMED_KEYS, _SUMMED_KEYS, dtype=owners.dtype, device=owners.device)
        add_shares_kernel[((len(firsts) - 1) * triton.cdiv(size, tiling.columns),)](
            *(sums, shares, owners, pairs, torch.searchsorted(owners, firsts, out_int32=True), keys),
            *(size, shares.shape[2], _SUMMED_KEYS, tiling.keys, tiling.columns),
            num_stages=2 * tiling.stages - 1,
        )
