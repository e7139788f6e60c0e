"""Finds the lighthouse at which a job's groups meet, and starts one if there is none.

It is a process of its own, so that it outlives any one group. It ends once no group has touched its note for a while.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock, Timeout

from anygauge.job.errors import InputError, RunError
from anygauge.job.launch_keys import LaunchSection
from anygauge.job.places import write_atomically
from anygauge.launch.meeting import seconds_to_arrive, wait_until
from anygauge.launch.network import LOOPBACK, address_on, source_towards
from anygauge.parallel.world import World
from anygauge.training.groups import Contact, import_torchft

_NAMED = "TORCHFT_LIGHTHOUSE"
_NOTE, _LOCK = "lighthouse.json", ".lighthouse.lock"
_SECONDS_BETWEEN_TOUCHES, _MISSED_TOUCHES = 1, 15
_SECONDS_TO_ANSWER = 20
_SECONDS_OF_SILENCE = 3  # after which a group counts as dead


def own_address(launch: LaunchSection, on_one_machine: bool) -> str:
    """At which the other groups reach this machine."""
    import_torchft()
    if launch.interface is not None:
        return address_on(launch.interface)
    if not (named := os.environ.get(_NAMED)):
        if not on_one_machine:
            raise InputError("A group on several machines needs launch.interface, such as eth0.")
        return LOOPBACK
    try:
        return source_towards(urlsplit(named).hostname or "")
    except (OSError, ValueError):
        raise InputError(f"{_NAMED} is {named!r}, which names no machine here. Write http://HOST:PORT.") from None


@contextmanager
def contact(launch: LaunchSection, address: str, folder: Path, world: World) -> Iterator[Contact]:
    """`folder` is the one that all groups' run folders are in."""
    with ExitStack() as stack:
        if not (lighthouse := os.environ.get(_NAMED)):
            if world.leads:
                stack.enter_context(_touching(folder / _NOTE))
            lighthouse = world.from_leader(lambda: _find_or_start(folder, address, seconds_to_arrive(launch.timeout)))
        found = Contact(lighthouse, address)
        if not world.from_leader(lambda: wait_until(found.answers, min(launch.group_timeout, _SECONDS_TO_ANSWER))):
            raise InputError(f"No lighthouse answers at {lighthouse}. Check {_NAMED}, and that the port is open.")
        yield found


def _find_or_start(folder: Path, address: str, seconds: float) -> str:
    note, child = folder / _NOTE, None
    with suppress(Timeout), FileLock(folder / _LOCK, blocking=False):
        note.unlink(missing_ok=True)  # of one that was killed
        command, quiet = [sys.executable, "-m", __name__, str(folder), address], subprocess.DEVNULL
        child = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)
        threading.Thread(target=child.wait, daemon=True).start()
    wait_until(lambda: note.exists() or bool(child and child.returncode), seconds)
    if not note.exists():
        raise RunError(f"Can't start a lighthouse on {address}. Start torchft_lighthouse, and set {_NAMED}.")
    found = json.loads(note.read_bytes())
    if LOOPBACK in (found["address"], address) and found["machine"] != socket.gethostname():
        raise InputError(
            f"Another group is on {found['machine']}. Groups on several machines all need launch.interface."
        )
    return f"http://{found['address']}:{found['port']}"


@contextmanager
def _touching(note: Path) -> Iterator[None]:
    def touch() -> None:
        while not done.wait(_SECONDS_BETWEEN_TOUCHES):
            with suppress(OSError):
                os.utime(note)

    done = threading.Event()
    threading.Thread(target=touch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _serve(folder: Path, address: str) -> None:
    from torchft.coordination import LighthouseServer

    note, silence = folder / _NOTE, 1000 * _SECONDS_OF_SILENCE
    with suppress(Timeout, FileNotFoundError), FileLock(folder / _LOCK, timeout=2):  # another group may have been first
        server = LighthouseServer(f"{address}:0", 1, join_timeout_ms=60_000, heartbeat_timeout_ms=silence)
        port = urlsplit(server.address()).port
        write_atomically(
            note, json.dumps({"machine": socket.gethostname(), "address": address, "port": port, "pid": os.getpid()})
        )
        touched, missed = 0, 0
        while missed < _MISSED_TOUCHES:
            time.sleep(_SECONDS_BETWEEN_TOUCHES)
            with note.open() as file:  # NFS asks its server for the time only on opening
                last, touched = touched, os.fstat(file.fileno()).st_mtime_ns
            missed = missed + 1 if touched == last else 0
        note.unlink()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), sys.argv[2])
