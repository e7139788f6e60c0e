"""The host's memory: how much is free, and how the C allocator hands it out when a CPU trains."""

import ctypes
import platform

import psutil

from anygauge.devices import topology

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def free_host_memory() -> int:
    """The bytes that this process can still take. A container or a Slurm job sees all of its host's memory."""
    free, headroom = int(psutil.virtual_memory().available), topology.memory_headroom()
    return free if headroom is None else min(free, headroom)


def tune_allocator(keep_freed_memory: bool) -> None:
    """Keeping freed blocks spares each micro-batch the page faults of getting them again.

    FSDP2's buffers come in so many sizes that a heap which keeps them grows past all that sharding saves.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 128 * 2**20 if keep_freed_memory else 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if keep_freed_memory else 16 * 2**20)
        # The heaps of other threads ignore that threshold, but are not given back while the padding exceeds their size.
        libc.mallopt(_M_TOP_PAD, 128 * 2**20 if keep_freed_memory else 2**17)


def release_freed_memory() -> None:
    """Each thread has a heap of its own, and can't use what another's has kept."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
