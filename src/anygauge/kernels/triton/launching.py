"""What suits the card at hand: the largest tiles that it has room for, and the stages that it computes right."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import torch
import triton
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from anygauge.kernels.dispatch import Tiles

T = TypeVar("T")


@functools.cache
def nvidia_generation(device: torch.device) -> int | None:
    """Such as 8 for sm_86; None on AMD, whose MI300X PyTorch would call 9.4. The interpreter takes an H100's tiles."""
    if triton.knobs.runtime.interpret:
        return 9
    target = triton.runtime.driver.active.get_current_target()
    return target.arch // 10 if target.backend == "cuda" else None


def safe_stages(device: torch.device, wanted: int) -> int:
    """For every loop with a `tl.dot`. One stage means no software pipelining.

    Where products sum in tensor memory, as on the B200 and B300 but not the RTX 5090, Triton 3.6 and 3.7 pipeline
    several kinds of loop into silently wrong code: a state that is scaled between products, or two products into one
    sum. See https://github.com/triton-lang/triton/pull/10993, and that project's reports 9871, 10590 and 10821.
    """
    return 1 if nvidia_generation(device) in (10, 11) else wanted


def product_options(tiles: Tiles, device: torch.device) -> dict[str, int]:
    """AMD's cards have shared memory for only two stages."""
    stages = safe_stages(device, tiles.stages if nvidia_generation(device) else 2)
    return {"num_warps": 8 if tiles.rows * tiles.columns >= 128 * 128 else 4, "num_stages": stages}


def first_that_launches(tilings: Sequence[T], launch: Callable[[T], object]) -> T:
    """`launch` runs every kernel on one token. No kernel depends on a length, so the real launches reuse its code.

    If none does, the last one's error fails the path's trial.
    """
    for tiling in tilings[:-1]:
        with suppress(OutOfResources, PTXASError, CompilationError):
            launch(tiling)
            return tiling
    launch(tilings[-1])
    return tilings[-1]


def side(size: int, most: int | None = None) -> int:
    """Of a tile that holds `size` values, or `most` of them. tl.dot takes none below 16."""
    whole = max(16, 1 << (size - 1).bit_length())
    return min(whole, most or whole)
