"""This process: whether it is ours to change for good, or a user's program that must be left as it was."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

is_ours = False
has_computed = False  # work on tensors starts a pool of threads, which a forked process would wait for in vain
only_supervised = False


def take_over() -> None:
    """Called by a program that does nothing but run one of our commands."""
    global is_ours
    is_ours = True
    atexit.register(gc.unfreeze)  # or extension modules report their frozen objects as leaks


def exit_if_only_supervised(status: int) -> None:
    """Unloading torch takes a second, and a process that has not trained has nothing for it to write out."""
    if only_supervised:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(status)


@contextmanager
def importing() -> Iterator[None]:
    """Modules stay for ever, so searching them for garbage only slows the start and every fork."""
    if not is_ours:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
