"""New weights as a pure function of the seed, the tensor's logical name and the element's place in it.

Only integer arithmetic and a table look-up run on the device, so every device and layout gets the same bits.
"""

import functools
import hashlib
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from anygauge.parallel.placement import Init, Piece

_QUANTILES = 2**16  # the normal distribution then ends at 4.3 deviations
# SplitMix64's constants, as signed 64-bit integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MIXING = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


@dataclass(frozen=True)
class Truncated(Init):
    """A normal distribution without its tails."""

    deviations: float = math.inf


def fill_random(out: Tensor, piece: Piece, init: Init, seed: int) -> None:
    if init.values is not None:
        out.copy_(init.values(seed)[piece.box])
        return
    if init.kind == "constant":
        out.fill_(init.scale)
        return
    key = int.from_bytes(hashlib.sha256(f"{seed}/{piece.name}".encode()).digest()[:8], "little", signed=True)
    table = _quantiles(init, out.device)
    within_row = torch.zeros((), dtype=torch.int64, device=out.device)
    for size, span in zip(piece.full_shape[1:], piece.box[1:], strict=True):
        within_row = within_row[..., None] * size + torch.arange(span.start, span.stop, device=out.device)
    rows = max(1, (2**17 if out.is_cpu else 2**24) // within_row.numel())  # on a CPU, what stays in the cache
    for first in range(0, piece.shape[0], rows):
        block = out[first : first + rows]
        row = torch.arange(block.shape[0], device=out.device) + piece.start[0] + first
        state = (row[:, None] * math.prod(piece.full_shape[1:]) + within_row.flatten()).mul_(_INCREMENT).add_(key)
        for shift, multiplier in _MIXING:
            state.bitwise_xor_(_shift_right(state, shift)).mul_(multiplier)
        block.copy_(table.index_select(0, _shift_right(state, 48).flatten()).view(block.shape))


def _shift_right(x: Tensor, bits: int) -> Tensor:
    return (x >> bits).bitwise_and_(2 ** (64 - bits) - 1)  # >> alone would copy the sign


@functools.cache
def _quantiles(init: Init, device: torch.device) -> Tensor:
    middles = (torch.arange(_QUANTILES, dtype=torch.float64) + 0.5) / _QUANTILES
    if isinstance(init, Truncated):
        middles = 0.5 + (middles - 0.5) * math.erf(init.deviations / math.sqrt(2))
    if init.kind == "log_of_uniform":
        values = (init.low + middles * (init.scale - init.low)).log()
    elif init.kind == "softplus_is_log_uniform":
        values = (init.low * (init.scale / init.low) ** middles).expm1().log()
    else:
        values = (torch.special.ndtri(middles) if init.kind == "normal" else 2 * middles - 1) * init.scale
    return values.float().to(device)
