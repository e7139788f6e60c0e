"""How a projection's large products are made from its stored weight."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anygauge.kernels.linear.casts import cast_weight
from anygauge.kernels.linear.cuts import MatrixCut
from anygauge.kernels.linear.matmul import add_product, product


class Codes(NamedTuple):
    """A whole quantised matrix, row after row."""

    codes: Tensor  # bytes
    scales: Tensor  # one for each block
    nesting: tuple[Tensor, Tensor, Tensor] | None = None  # of quantised scales: each group's span, the mean, the table


class Packing(ABC):
    """A way to hold a frozen matrix as bytes. Subclasses are frozen dataclasses."""

    dtype: torch.dtype  # that its values have
    block: int = 1  # the weights that share a scale
    as_stored: bool = False  # it keeps a checkpoint's codes

    @abstractmethod
    def method(self, cuts: Sequence[MatrixCut]) -> "LinearMethod":
        """Of a weight that stacks these."""

    def rounded(self, matrix: Tensor) -> Tensor:
        """The values that stand for this matrix in training, if it is quantised here."""
        method = self.method([MatrixCut.whole(*matrix.shape)])
        return method.matrix(method.pack([matrix]).to(matrix.device), matrix.dtype)


class LinearMethod:
    """The plain way. Autograd never holds a weight's cast, or there would be one for each micro-batch in flight."""

    adds_inside = True  # a product can be added onto a tensor at no cost
    packed_weights = packed_bytes = 0  # where a frozen weight is stored as bytes in a layout of this class's own
    packings: Sequence[Packing] = ()  # of each matrix that those bytes stack
    wide_copies = 1.0  # of the weight, that a product holds widened at once
    widens_boxes = False  # of a stack, each at a cost that follows its size
    slabs = 1  # that such a stack is widened and multiplied in, one after another

    @property
    def is_ordinary(self) -> bool:
        """Whether it only multiplies by the whole `matrix`, which another kernel could then do in its place."""
        return type(self).forward is LinearMethod.forward and self.slabs == 1

    def pack(self, matrices: Iterable[Any]) -> Tensor:
        """Takes each whole matrix in turn: its values, or its `Codes` if it is held as stored."""
        raise NotImplementedError

    def matrix(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return cast_weight(weight, dtype)

    def box(self, weight: Tensor, dtype: torch.dtype, matrices: int, box: tuple[slice, slice, slice]) -> Tensor:
        """Of the weight as [matrices, out, in]."""
        return self.matrix(weight, dtype).unflatten(0, (matrices, -1))[box]

    def forward(self, x: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
        return _multiply(x, self.matrix(weight, x.dtype), onto)

    def backward(self, dy: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
        return _multiply(dy, self.matrix(weight, dy.dtype).T, onto)


PLAIN = LinearMethod()


def _multiply(x: Tensor, matrix: Tensor, onto: Tensor | None) -> Tensor:
    return product(x, matrix) if onto is None else add_product(onto, x, matrix)
