"""The largest magnitudes in a matrix, left by the kernel that made it. An FP8 cast then need not read it twice.

They travel beside autograd, with the matrix's storage, so no layer between the two has to know of them.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from anygauge.kernels import dispatch
from anygauge.kernels.dispatch import Fast

MOST = 1024  # programs, each of which leaves a maximum of its own. So nothing has to be zeroed first


class _Left(NamedTuple):
    maxima: Tensor
    version: int  # of the matrix, which a change in place raises


_left = WeakKeyDictionary[UntypedStorage, _Left]()


def reserve(result: Tensor, tiles: int, across: int = 1, least: int = 1) -> tuple[int, int, Tensor | None]:
    """For a kernel with `tiles` x `across` tiles: its programs down, the tiles that each takes, and room for maxima.

    `result` must be new. In an FP8 job, programs take more than the `least` tiles, so that their maxima are few.
    """
    leaves = result.ndim == 2 and not result.is_inference() and dispatch.takes(Fast.FP8_MAXIMA, result.device)
    each = max(least, -(-tiles // (MOST // across))) if leaves else least
    programs = -(-tiles // each)
    if not leaves:
        return programs, each, None
    left = _left[result.untyped_storage()] = _Left(result.new_empty(programs * across), result._version)
    return programs, each, left.maxima


def left_with(x: Tensor) -> Tensor | None:
    """Only if x is all of that matrix, and unchanged."""
    left = _left.get(storage := x.untyped_storage())
    if left is None or not x.is_contiguous() or x.nbytes != storage.nbytes():
        return None
    return left.maxima if x._version == left.version else None
