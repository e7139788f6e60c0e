"""Turns Ctrl-C and a scheduler's signals into a request that the loop honours between steps."""

import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, Self

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class StopRequest:
    def __init__(self, acknowledge: Callable[[], None]) -> None:
        self.signal_number = 0
        self._acknowledge = acknowledge
        self._previous: dict[int, Any] = {}

    def __call__(self) -> bool:
        return self.signal_number != 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # nohup has asked to ignore SIGHUP
                    self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _: FrameType | None) -> None:
        if number == self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not want to wait
        self.signal_number = number
        # The terminal may be gone, or the signal may have landed inside another write to it.
        with suppress(OSError, RuntimeError):
            self._acknowledge()
