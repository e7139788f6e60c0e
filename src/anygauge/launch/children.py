"""The processes of the ranks that one supervisor starts."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile

from anygauge.devices.kinds import DeviceKind
from anygauge.job.environment import environment
from anygauge.launch import process, rank, worker
from anygauge.launch.launchers import LaunchEnv
from anygauge.launch.meeting import Address
from anygauge.training.run.preflight import Request
from anygauge.training.signals import STOP_SIGNALS


def can_fork(kind: DeviceKind) -> bool:
    """A fork shares torch's modules and starts at once. It is safe only before any driver or thread pool has run."""
    return process.is_ours and not process.has_computed and kind.type == "cpu" and sys.platform == "linux"


class Child:
    """It has a session of its own, so that Ctrl-C reaches it once, through the supervisor."""

    def __init__(self, request: Request, seat: LaunchEnv, address: Address, kind: DeviceKind) -> None:
        self.rank = seat.index
        order = (request, seat, address, os.getpid())
        place = {"RANK": seat.index, "WORLD_SIZE": seat.count}
        place |= {"LOCAL_RANK": seat.local_index, "LOCAL_WORLD_SIZE": seat.local_count or 1}
        self._process: multiprocessing.process.BaseProcess | subprocess.Popen[bytes]
        with environment(kind.environment, {name: str(value) for name, value in place.items()}):
            if can_fork(kind):
                rank.import_ahead(request.job, seat.count)
                self._process = multiprocessing.get_context("fork").Process(target=_forked, args=order)
                signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until it has let go of our handlers
                try:
                    self._process.start()
                finally:
                    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            else:
                command = [sys.executable, "-u", "-m", worker.__name__]
                with tempfile.TemporaryFile() as file:
                    pickle.dump(order, file)
                    file.seek(0)
                    self._process = subprocess.Popen(command, stdin=file, start_new_session=True)

    @property
    def exit_code(self) -> int | None:
        return self._process.poll() if isinstance(self._process, subprocess.Popen) else self._process.exitcode

    def send(self, number: int) -> None:
        if self.exit_code is None and self._process.pid:
            os.kill(self._process.pid, number)

    def kill(self) -> None:
        self._process.kill()


def _forked(request: Request, seat: LaunchEnv, address: Address, supervisor: int) -> None:
    os.setsid()
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        worker.work(request, seat, address, supervisor)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
