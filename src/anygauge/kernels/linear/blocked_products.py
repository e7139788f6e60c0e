"""The experts' products as batched products of equal blocks of rows, for a card whose tensor cores Triton can't use.

Each group's first block meets its matrix where that lies. The rows beyond fill further blocks, for which the matrices
are gathered. The sizes alone bound the number of those, so the host never has to know the load. The price is up to
twice the arithmetic, on padding.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from anygauge.kernels.spans import spans

_ALIGNED_ROWS = 8  # as tensor cores need them
_MOST_VALUES = 2**25  # in the rows, results and matrices of one batched product


def product(x: Tensor, weight: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    """x is [rows, in]. The weight is [groups, out, in] if it is to be `transposed`, and else [groups, in, out]."""
    shape = len(x), weight.shape[1 if transposed else 2]
    y = x.new_empty((len(x) + 1, shape[1]))  # the padding goes to the last row
    for groups, rows, real in _blocks(ends, len(x), weight.shape):
        matrices = weight[groups]
        y[rows.where(real, len(x))] = torch.bmm(x[rows], matrices.mT if transposed else matrices)
    return y.resize_(shape)


def weight_gradient(dy: Tensor, x: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """[groups, out, in], in the weight's own type."""
    dweight = x.new_empty((len(ends), dy.shape[1], x.shape[1]), dtype=dtype)
    for groups, rows, real in _blocks(ends, len(x), dweight.shape):
        terms = torch.bmm(dy[rows].masked_fill_(~real[..., None], 0).mT, x[rows])
        if isinstance(groups, slice):
            dweight[groups] = terms
        else:
            dweight.index_add_(0, groups, terms.to(dtype))
    return dweight


def _blocks(ends: Tensor, total: int, shape: torch.Size) -> Iterator[tuple[slice | Tensor, Tensor, Tensor]]:
    """Batches of blocks: their groups, their rows [blocks, size], and which of those are no padding."""
    size = math.ceil(total / len(ends) / _ALIGNED_ROWS) * _ALIGNED_ROWS
    batch = max(1, _MOST_VALUES // (shape[1] * shape[2] + size * (shape[1] + shape[2])))
    ends, places = ends.long(), torch.arange(size, device=ends.device)
    counts = ends.diff(prepend=ends.new_zeros(1))

    def rows_of(starts: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
        rows = starts[:, None] + places
        return rows.clamp(max=total - 1), rows < stops[:, None]

    for groups in spans(len(ends), batch):
        yield groups, *rows_of((ends - counts)[groups], ends[groups])
    further = (counts - 1).clamp_(min=0) // size
    last = further.cumsum(0)
    blocks = torch.arange((total - 1) // size, device=ends.device)
    # The blocks that the load does not need go to the last group, and start past its end.
    owners = torch.searchsorted(last, blocks, right=True).clamp_(max=len(ends) - 1)
    starts = (ends - counts)[owners] + (blocks - (last - further)[owners] + 1) * size
    for some in spans(len(blocks), batch):
        yield owners[some], *rows_of(starts[some], ends[owners[some]])
