"""Keeps each verdict in the cache folder, under everything that could change it."""

import functools
import hashlib
import json
from contextlib import suppress
from pathlib import Path

import torch

from anygauge import kernels
from anygauge.devices.device import Compute, device_id
from anygauge.devices.facts import kernel_versions
from anygauge.job.places import cache_folder, remove, write_atomically
from anygauge.training.trials.trial import Verdict

_FORMAT = 1


class Verdicts:
    """Of one device, driver and set of libraries. A key is the text that describes a trial."""

    def __init__(self, compute: Compute) -> None:
        device = compute.device
        which = torch.get_num_threads() if device.type == "cpu" else device_id(device)
        basis = (_FORMAT, compute.hardware, which, kernel_versions(device), _source())
        self._folder = cache_folder() / "trials" / _digest(repr(basis).encode())

    def find(self, key: str) -> Verdict | None:
        """A failure comes first, since a fault need not show every time or on every rank that shares the folder."""
        for status in ("fallback", "ok", "absent"):
            with suppress(OSError, ValueError, TypeError):
                return Verdict(status, **json.loads(self._file(key, status).read_bytes()))
        return None

    def store(self, key: str, verdict: Verdict) -> None:
        with suppress(OSError):  # a read-only cache costs only time
            if verdict.lasting:
                self._folder.mkdir(parents=True, exist_ok=True)
                text = json.dumps({"reason": verdict.reason, "error": verdict.error, "contest": verdict.contest})
                write_atomically(self._file(key, verdict.status), text)

    def _file(self, key: str, status: str) -> Path:
        return self._folder / f"{_digest(key.encode())}.{status}"


def forget_verdicts() -> None:
    """Those of every device, since a path that failed on one card is off for all ranks."""
    with suppress(OSError):
        remove(cache_folder() / "trials")


@functools.cache
def _source() -> str:
    """An install from git keeps its version number while its kernels change."""
    files = sorted([*Path(kernels.__file__).parent.rglob("*.py"), *Path(__file__).parent.glob("*.py")])
    return _digest(b"".join(file.read_bytes() for file in files))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
