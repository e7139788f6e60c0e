"""Multiplies each run of rows by its own matrix.

PyTorch's grouped product, the Triton kernels and the blocked products leave the runs' sizes on the device. The plain
path is a product for each run, and so has to wait for the sizes.
"""

import math
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from anygauge.devices.device import nvidia_capability
from anygauge.kernels import dispatch
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.linear import blocked_products, matmul
from anygauge.kernels.linear.casts import cast_weight
from anygauge.kernels.linear.method import PLAIN, LinearMethod
from anygauge.kernels.linear.projection import Rebuild, keep_input, kept_input
from anygauge.kernels.spans import spans

_ALL = slice(None)
_TILE = 128  # columns, of which a slab has a multiple
_ALIGNED_BYTES = 16  # grouped_mm refuses other strides
_MOST_WITHOUT_TENSOR_CORES = 2**18  # values in a matrix, such as an adapter's. Up to here, launches cost the most


class RowGroups:
    """Products that share one of these wait for the device at most once between them, backward passes included."""

    def __init__(self, ends: Tensor) -> None:
        self.ends = ends

    def __len__(self) -> int:
        return len(self.ends)

    @cached_property
    def occupied(self) -> list[tuple[int, slice]]:
        """Each group that has rows, with those rows."""
        bounds = enumerate(pairwise([0, *self.ends.tolist()]))
        return [(group, slice(start, end)) for group, (start, end) in bounds if start < end]


def grouped_linear(
    x: Tensor, weight: Tensor, ends: Tensor | RowGroups, rebuild: Rebuild | None = None, method: LinearMethod = PLAIN
) -> Tensor:
    """x is [rows, in], weight [groups, out, in], and `ends` (int32) where each group's rows end: the last with x."""
    groups = RowGroups(ends) if isinstance(ends, Tensor) else ends
    if method.widens_boxes and 0 < len(x) < len(groups) and not torch.is_grad_enabled():
        # In generation most experts are idle, and waiting for the sizes costs less than widening them all.
        boxes = ((rows, (slice(group, group + 1), _ALL, _ALL)) for group, rows in groups.occupied)
        return torch.cat([x[rows] @ method.box(weight, x.dtype, len(groups), box)[0].T for rows, box in boxes])
    return _GroupedLinear.apply(x, weight, groups, rebuild, method)


def _product_with(method: LinearMethod, x: Tensor, weight: Tensor, groups: RowGroups, transposed: bool) -> Tensor:
    """Each slab gives some of the result's columns, so no sum is rounded twice."""
    if not method.packed_bytes:
        return _product(x, weight, groups, transposed)
    if method.slabs == 1:
        return _product(x, method.box(weight, x.dtype, len(groups), (_ALL, _ALL, _ALL)), groups, transposed)
    columns = method.packed_weights // len(groups) // x.shape[1]
    y = x.new_empty((len(x), columns))
    for part in spans(columns, math.ceil(columns / method.slabs / _TILE) * _TILE):
        box = (_ALL, part, _ALL) if transposed else (_ALL, _ALL, part)
        y[:, part] = _product(x, method.box(weight, x.dtype, len(groups), box), groups, transposed)
    return y


def _aligned(x: Tensor, dimensions: int = 1) -> Tensor:
    """With zeros after its last dimensions. Only a low LoRA rank or a toy model needs any."""
    missing = [-size % (_ALIGNED_BYTES // x.element_size()) for size in reversed(x.shape[-dimensions:])]
    return pad(x, [side for size in missing for side in (0, size)]) if any(missing) else x.contiguous()


def _takes_triton(x: Tensor, weight: Tensor) -> bool:
    """Before Ampere it has no tensor cores, which large 16-bit matrices can't do without."""
    loses_tensor_cores = x.element_size() == 2 and (nvidia_capability(x.device) or (8, 0)) < (8, 0)
    is_slower = loses_tensor_cores and weight.shape[1] * weight.shape[2] > _MOST_WITHOUT_TENSOR_CORES
    return not is_slower and dispatch.takes(Fast.TRITON_GROUPED_MM, x.device)


def _takes_blocks(x: Tensor, groups: RowGroups) -> bool:
    """In generation most experts are idle, and the blocks would read them all."""
    return len(x) >= len(groups) and dispatch.takes(Fast.BLOCKED_MM, x.device)


def _takes_onednn(x: Tensor, weight: Tensor, groups: RowGroups) -> bool:
    """On a CPU, PyTorch's grouped product is a loop over MKL."""
    return matmul.prefers_onednn(x, len(x) // len(groups) * weight.shape[1] * weight.shape[2])


def _product(x: Tensor, weight: Tensor, groups: RowGroups, transposed: bool) -> Tensor:
    columns = weight.shape[1 if transposed else 2]
    if not len(x):
        return x.new_empty((0, columns))
    weight = cast_weight(weight, x.dtype)
    if _takes_onednn(x, weight, groups):
        y, matrices = x.new_empty((len(x), columns)), weight if transposed else weight.mT
        for group, rows in groups.occupied:
            y[rows] = matmul.product(x[rows], matrices[group])
        return y
    if dispatch.takes(Fast.GROUPED_MM, x.device):
        weight = _aligned(weight, 2)
        y = grouped_mm(_aligned(x), weight.mT if transposed else weight, offs=groups.ends)
        return y if y.shape[1] == columns else y[:, :columns].contiguous()  # FSDP2 warns of a view
    if _takes_triton(x, weight):
        from anygauge.kernels.triton.grouped_linear import product

        return product(x, weight, groups.ends, transposed)
    if _takes_blocks(x, groups):
        return blocked_products.product(x, weight, groups.ends, transposed)
    y, matrices = x.new_empty((len(x), columns)), weight.mT if transposed else weight
    for group, rows in groups.occupied:
        torch.mm(x[rows], matrices[group], out=y[rows])
    return y


def _weight_gradient(dy: Tensor, x: Tensor, weight: Tensor, groups: RowGroups) -> Tensor:
    ends = groups.ends
    if _takes_onednn(x, weight, groups):
        dweight = dy.new_zeros(weight.shape)
        for group, rows in groups.occupied:
            matmul.add_weight_gradient(dweight[group], dy[rows], x[rows])
        return dweight
    if dispatch.takes(Fast.GROUPED_MM, x.device):
        dweight = grouped_mm(_aligned(dy).T, _aligned(x), offs=ends)
        if dy.is_cuda and torch.cuda.get_device_capability(dy.device) >= (10, 0):  # it leaves empty groups unwritten
            dweight.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
        return dweight[:, : weight.shape[1], : weight.shape[2]]
    if _takes_triton(x, weight):
        from anygauge.kernels.triton.grouped_linear import weight_gradient

        return weight_gradient(dy, x, ends, weight.dtype)
    if _takes_blocks(x, groups):
        return blocked_products.weight_gradient(dy, x, ends, weight.dtype)
    dweight = dy.new_zeros(weight.shape)
    for group, rows in groups.occupied:
        torch.mm(dy[rows].T, x[rows], out=dweight[group])
    return dweight


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, groups: RowGroups, rebuild: Rebuild | None, method: LinearMethod
    ) -> Tensor:
        ctx.method, ctx.groups = method, groups
        ctx.save_for_backward(keep_input(ctx, x, rebuild) if ctx.needs_input_grad[1] else None, weight)
        return _product_with(method, x, weight, groups, transposed=True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx = _product_with(ctx.method, dy, weight, ctx.groups, transposed=False) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return dx, None, None, None, None
        if not len(dy):  # FSDP2 needs a gradient from every rank
            return dx, torch.zeros_like(weight), None, None, None
        return dx, _weight_gradient(dy, kept_input(ctx, x), weight, ctx.groups), None, None, None
