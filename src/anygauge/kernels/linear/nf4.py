"""Frozen matrices in bitsandbytes' 4 bits. Ours are NF4 in blocks of 64, whose scales have 8 bits in groups of 256.

A checkpoint may also bring FP4, another size of block, or scales in fp32.

A stored weight stacks boxes of such matrices. It holds the boxes' 4-bit codes, and all the 8-bit scales of their
matrices, so a box has the values that it has in the whole, and any number of them are widened in three launches.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from anygauge.job.errors import InputError
from anygauge.kernels import dispatch
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.linear.cuts import MatrixCut
from anygauge.kernels.linear.method import Codes, LinearMethod, Packing
from anygauge.kernels.spans import spans as slices

BLOCK, GROUP = 64, 256
TABLE = 256  # the values that an 8-bit scale can stand for
# Larger stacks are widened in slices. bitsandbytes counts weights in 32 bits, and the plain path holds them in fp32.
_MOST_LIBRARY_WEIGHTS, _MOST_PLAIN_WEIGHTS = 2**30, 2**22

_FP4 = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
# What each code stands for. NF4's are quantiles of a normal distribution (Dettmers et al. 2023, appendix E).
# fmt: off
CODE_VALUES = {
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "fp4": (*_FP4, *(-each for each in _FP4)),
}
# fmt: on


@dataclass(frozen=True)
class Nf4Packing(Packing):
    dtype: torch.dtype = torch.float32
    block: int = BLOCK
    as_stored: bool = False
    kind: str = "nf4"
    nested: bool = True  # the scales have 8 bits
    table: int = 0  # a checksum of what those stand for, since the matrices of one weight share one table

    def method(self, cuts: Sequence[MatrixCut]) -> "Nf4":
        return Nf4(cuts, self)


OUR_NF4 = Nf4Packing()


class Nf4(LinearMethod):
    def __init__(self, cuts: Sequence[MatrixCut], packing: Nf4Packing = OUR_NF4) -> None:
        self._cuts, self.packing, self.packings, block = cuts, packing, [packing] * len(cuts), packing.block
        self.packed_weights = sum(cut.rows * cut.columns for cut in cuts)
        self._blocks = self.packed_weights // block
        self._scales = [cut.blocks(block) + -cut.blocks(block) % GROUP for cut in cuts]
        self._uses_every_scale = all(cut.is_whole and not cut.blocks(block) % GROUP for cut in cuts)
        groups = sum(self._scales) // GROUP
        scales = [groups * GROUP, 4 * groups, 4 * groups, 4 * TABLE] if packing.nested else [4 * self._blocks]
        self._sections = [self.packed_weights // 2, *scales]
        self.packed_bytes = sum(self._sections)

    def pack(self, matrices: Iterable[Any]) -> Tensor:
        codes, scales, spans, means, block = [], [], [], [], self.packing.block
        for cut, padded, matrix in zip(self._cuts, self._scales, matrices, strict=True):
            stored: Codes = matrix if self.packing.as_stored else _quantised(matrix)
            codes += cut.own(stored.codes, block)
            if stored.nesting is None:
                scales += [each.view(torch.uint8) for each in cut.own(stored.scales, block)]
                continue
            span, mean, table = stored.nesting
            scales.append(pad(stored.scales, (0, padded - len(stored.scales))))
            spans.append(span)
            means.append(mean.expand(len(span)))
        floats = [torch.cat([*spans, *means, table]).view(torch.uint8)] if spans else []
        return torch.cat([*codes, *scales, *floats])

    def matrix(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """As in bitsandbytes, a product in 16 bits gets its own type. In fp32 it gets the checkpoint's values."""
        codes, *rest = weight.split(self._sections)
        fast, packing = dispatch.takes(Fast.NF4, weight.device), self.packing
        scales = self._unnested(fast, *rest) if packing.nested else rest[0].view(torch.float32)
        widen, most = (_widen_in_library, _MOST_LIBRARY_WEIGHTS) if fast else (dequantise, _MOST_PLAIN_WEIGHTS)
        rounded_to, columns = packing.dtype if dtype == torch.float32 else dtype, self._cuts[0].columns
        most = most if rounded_to == dtype else _MOST_PLAIN_WEIGHTS
        if self.packed_weights <= most:
            return widen(codes, scales, packing, rounded_to).to(dtype).view(-1, columns)
        wide = codes.new_empty((self._blocks, packing.block), dtype=dtype)
        for part in slices(self._blocks, most // packing.block):
            wide[part] = widen(codes.view(self._blocks, -1)[part].flatten(), scales[part], packing, rounded_to)
        return wide.view(-1, columns)

    def _unnested(self, fast: bool, scales: Tensor, *floats: Tensor) -> Tensor:
        (spans, means, table), block = (each.view(torch.float32) for each in floats), self.packing.block
        if fast:
            scales = library().dequantize_blockwise(scales, absmax=spans, code=table, blocksize=GROUP)
        else:
            scales = (table.index_select(0, scales.int()).view(-1, GROUP) * spans[:, None]).flatten()
        scales.view(-1, GROUP).add_(means[:, None])
        if self._uses_every_scale:
            return scales
        pairs = zip(self._cuts, scales.split(self._scales), strict=True)
        return torch.cat([part for cut, padded in pairs for part in cut.own(padded[: cut.blocks(block)], block)])


def dequantise(codes: Tensor, scales: Tensor, packing: Nf4Packing, dtype: torch.dtype) -> Tensor:
    """From flat bytes and fp32 scales to [blocks, block], in plain PyTorch."""
    values = _values_of_bytes(packing.kind, codes.device).index_select(0, codes.int())
    return values.view(-1, packing.block).mul_(scales[:, None]).to(dtype)


def _quantised(matrix: Tensor) -> Codes:
    """The plain path quantises on the host."""
    matrix = matrix if dispatch.takes(Fast.NF4, matrix.device) else matrix.cpu()
    codes, state = library().quantize_4bit(matrix, blocksize=BLOCK, compress_statistics=True, quant_type="nf4")
    return Codes(codes, state.absmax, (state.state2.absmax, state.offset, state.state2.code))


def _widen_in_library(codes: Tensor, scales: Tensor, packing: Nf4Packing, dtype: torch.dtype) -> Tensor:
    block = packing.block
    state = library().QuantState(scales, (len(scales), block), blocksize=block, quant_type=packing.kind, dtype=dtype)
    return library().dequantize_4bit(codes[:, None], state)


@functools.cache
def _values_of_bytes(kind: str, device: torch.device) -> Tensor:
    """[256, 2]: a byte holds two codes, the first in its high half."""
    values = torch.tensor(CODE_VALUES[kind], dtype=torch.float32, device=device)
    return torch.cartesian_prod(values, values)


def library() -> Any:
    try:
        from bitsandbytes import functional
    except ImportError:
        raise InputError("QLoRA needs bitsandbytes: pip install 'anygauge[bitsandbytes]'") from None
    return functional
