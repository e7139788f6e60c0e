"""Blocks of queries with the keys that they see, for attention in which all heads share one key per token.

Queries are [queries, heads, size] and keys [keys, size]. A block's tensors have a fixed budget, so memory grows with
the number of queries and not with its square.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anygauge.kernels.spans import spans

MOST_QUERIES = 256  # a block also scores the keys that only its other queries see
STRETCH = 16384  # the most queries that a layer hands over in one call


@dataclass(frozen=True)
class Reach:
    """The first and the last key that each query may see: [2, queries], on the host and on the device."""

    bounds: NDArray[np.int64]
    on_device: Tensor

    @property
    def longest(self) -> int:
        return int((self.bounds[1] - self.bounds[0]).max()) + 1

    def cut(self, rows: slice) -> "Reach":
        return Reach(self.bounds[:, rows], self.on_device[:, rows])


@dataclass(frozen=True)
class QueryBlock:
    rows: slice
    columns: slice | Tensor  # the keys of all its queries, or [queries, keys]: each one's own
    hidden: Tensor  # [queries, keys]

    def softmax(self, queries: Tensor, own_keys: Tensor, scale: float) -> Tensor:
        """[queries, heads, keys], in fp32."""
        scores = (queries[self.rows] @ own_keys.mT).float().mul_(scale)
        return scores.masked_fill_(self.hidden[:, None], -torch.inf).softmax(-1)

    def add_to_keys(self, sums: Tensor, factors: Tensor, vectors: Tensor) -> None:
        """Each key gets [queries, heads, size] vectors times its [queries, heads, keys] factors."""
        if isinstance(self.columns, slice):
            sums[self.columns] += factors.flatten(0, 1).T @ vectors.flatten(0, 1)
        else:
            sums.index_add_(0, self.columns.flatten(), (factors.mT @ vectors).flatten(0, 1).to(sums.dtype))


def blocks(reach: Reach, selected: Tensor | None, heads: int, key_size: int) -> Iterator[QueryBlock]:
    """Over all keys in reach, or over the `selected` [queries, k], in which the unused places come last as -1."""
    (first, last), device = reach.bounds, reach.on_device.device
    per_query = heads * reach.longest if selected is None else (heads + key_size) * selected.shape[1]
    size = min(max(1, block_values(device) // per_query), MOST_QUERIES)
    for rows in spans(len(first), size):
        if selected is None:
            columns = slice(int(first[rows].min()), int(last[rows].max()) + 1)
            keys, (low, high) = torch.arange(columns.start, columns.stop, device=device), reach.on_device[:, rows, None]
            yield QueryBlock(rows, columns, (keys < low) | (keys > high))
        else:
            own = selected[rows, : int((last[rows] - first[rows]).max()) + 1]
            yield QueryBlock(rows, own.clamp(min=0), own < 0)


def kernel_spans(queries: int, per_query: int, device: torch.device) -> list[slice]:
    return spans(queries, kernel_queries(per_query, device))


def kernel_queries(per_query: int, device: torch.device) -> int:
    """In a block of the Triton kernels. Each starts at an aligned address, or they would be compiled a second time."""
    return max(1, block_values(device) // per_query // 16) * 16


def gradient_queries(per_query: int, device: torch.device) -> int:
    """In a block that sums the keys' gradients. Each goes through the sums of all keys, so it has a larger budget."""
    return kernel_queries(-(-per_query // 4), device)


def block_values(device: torch.device) -> int:
    return 2**21 if device.type == "cpu" else 2**27
