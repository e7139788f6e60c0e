"""Binds this process to cores, a thread count and a NUMA node's memory, and undoes it."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

# glibc has no wrappers for set_mempolicy and get_mempolicy, and libnuma is often not installed.
_POLICY_CALLS = {"x86_64": (238, 239), "aarch64": (237, 236), "ppc64le": (261, 260)}
_DEFAULT, _PREFERRED = 0, 1
_MOST_NODES = 1024


def allowed_cpus() -> frozenset[int]:
    """Empty where the system has no binding."""
    return frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else frozenset()


def wait_for_turns() -> None:
    """For ranks that outnumber the cores. A gloo thread that displaces another spins on that one's lock."""
    if hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def on_cpus(cpus: frozenset[int]) -> Iterator[None]:
    """Affinity belongs to each thread, and a new one inherits its creator's."""
    own, before = allowed_cpus(), {}
    for thread in _threads():
        with suppress(OSError):  # it has just ended
            before[thread] = os.sched_getaffinity(thread)
            os.sched_setaffinity(thread, cpus)
    try:
        yield
    finally:
        for thread in _threads():
            with suppress(OSError):
                os.sched_setaffinity(thread, before.get(thread, own))


@contextmanager
def with_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def preferring_node(node: int) -> Iterator[None]:
    """Preferred, not bound: a full node then spills over instead of killing the rank. numactl's policy stays."""
    changed = _memory_policy() == _DEFAULT and _set_memory_policy(_PREFERRED, 1 << node)
    try:
        yield
    finally:
        if changed:
            _set_memory_policy(_DEFAULT, 0)


def _memory_policy() -> int | None:
    """None where the call is unknown or, as in many containers, forbidden."""
    calls, mode, zero = _POLICY_CALLS.get(platform.machine()), ctypes.c_int(), ctypes.c_ulong()
    answered = calls and ctypes.CDLL(None).syscall(calls[1], ctypes.byref(mode), None, zero, None, zero) == 0
    return mode.value if answered else None


def _set_memory_policy(mode: int, nodes: int) -> bool:
    call, mask = _POLICY_CALLS[platform.machine()][0], nodes.to_bytes(_MOST_NODES // 8, "little")
    return bool(ctypes.CDLL(None).syscall(call, mode, mask, ctypes.c_ulong(_MOST_NODES)) == 0)


def _threads() -> list[int]:
    return [int(entry.name) for entry in Path("/proc/self/task").iterdir()]
