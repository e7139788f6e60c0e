"""Frozen matrices in 8 bits, with a scale for each row: the weights of LLM.int8() (Dettmers et al., 2022).

Only the storage has 8 bits. A product widens the matrix, so activations are not rounded.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anygauge.kernels.linear.cuts import MatrixCut
from anygauge.kernels.linear.method import LinearMethod, Packing
from anygauge.kernels.spans import spans

_LARGEST = 127.0
_MOST_CPU_WEIGHTS = 2**22  # at once, since a CPU makes the products in fp32 before it rounds them


@dataclass(frozen=True)
class Int8Packing(Packing):
    dtype: torch.dtype = torch.float32

    def method(self, cuts: Sequence[MatrixCut]) -> "Int8":
        return Int8(cuts)


class Int8(LinearMethod):
    """Its bytes are the rows' scales, and then the codes. A part of a row has the scale of the whole."""

    def __init__(self, cuts: Sequence[MatrixCut]) -> None:
        self._cuts, self.packings = cuts, [Int8Packing()] * len(cuts)
        self._rows, self._columns = sum(cut.rows for cut in cuts), cuts[0].columns
        self._sections = [4 * self._rows, self._rows * self._columns]
        self.packed_weights, self.packed_bytes = self._sections[1], sum(self._sections)

    def pack(self, matrices: Iterable[Tensor]) -> Tensor:
        scales, codes = [], []
        for cut, matrix in zip(self._cuts, matrices, strict=True):
            matrix = matrix.half()  # as bitsandbytes does
            largest = matrix.abs().amax(1, keepdim=True).float()
            whole = (matrix * (_LARGEST / largest)).nan_to_num_().round_().to(torch.int8)  # a row may be all zeros
            scales += [(largest[rows] / _LARGEST).flatten().view(torch.uint8) for rows, _ in cut.boxes]
            codes += [whole[box].flatten().view(torch.uint8) for box in cut.boxes]
        return torch.cat([*scales, *codes])

    def matrix(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        scales, codes = weight.split(self._sections)
        scales, codes = scales.view(torch.float32)[:, None], codes.view(torch.int8).view(self._rows, self._columns)
        wide = codes.new_empty(codes.shape, dtype=dtype)
        for rows in spans(self._rows, max(1, _MOST_CPU_WEIGHTS // self._columns) if weight.is_cpu else self._rows):
            torch.mul(codes[rows], scales[rows], out=wide[rows])
        return wide
