"""A rank's log file, and which ranks also write to the console."""

import faulthandler
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from anygauge.display.terminal import TerminalReporter, printable
from anygauge.job.errors import InputError


def console_ranks() -> set[int]:
    words = [word.strip() for word in (os.environ.get("LOG_RANK") or "0").split(",")]
    if not all(word.isdecimal() for word in words):
        raise InputError(
            f"LOG_RANK is {os.environ['LOG_RANK']!r}. List the ranks that may print, such as LOG_RANK=0,3."
        )
    return set(map(int, words))


class RankReporter(TerminalReporter):
    """The file appears when training starts, so a job that is refused, or has nothing to do, changes nothing."""

    def __init__(self, path: Path, rank: int, shown: bool, captures: bool, on_start: Callable[[], None]) -> None:
        """With `captures`, a crash is traced in the file, and a rank that is not shown sends all its output there."""
        super().__init__(f"[rank {rank}] " if rank else "", shown)
        self._path, self._captures, self._on_start = path, captures, on_start
        self._file: BinaryIO | None = None
        self._waiting: list[str] = []
        self._undo = ExitStack()

    def record(self, text: str) -> None:
        self._waiting.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {printable(text)}\n")
        self._flush()

    def started(self, step: int, steps: int) -> None:
        self._on_start()
        super().started(step, steps)
        with suppress(OSError):  # a log is not worth a run
            self._path.parent.mkdir(exist_ok=True)
            self._file = self._undo.enter_context(self._path.open("ab", buffering=0))
            self._flush()
            if self._captures:
                self._capture(self._file)

    def close(self) -> None:
        super().close()
        self._undo.close()

    def _capture(self, file: BinaryIO) -> None:
        faulthandler.enable(file)
        self._undo.callback(faulthandler.disable)
        for stream in () if self._shown else (sys.stdout, sys.stderr):
            stream.flush()
            original = os.dup(stream.fileno())
            self._undo.callback(os.close, original)
            self._undo.callback(os.dup2, original, stream.fileno())
            os.dup2(file.fileno(), stream.fileno())

    def _flush(self) -> None:
        if self._file is not None:
            lines, self._waiting = self._waiting, []
            with suppress(OSError, ValueError):  # a full disk, or a file that another thread has closed
                self._file.write("".join(lines).encode(errors="backslashreplace"))
