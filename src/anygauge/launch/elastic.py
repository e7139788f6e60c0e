"""Starts this machine's ranks through PyTorch's elastic launcher, and turns what became of them into one outcome."""

import json
import logging
import os
import signal
import socket
import sys
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from anygauge.job.documents import write_json
from anygauge.job.errors import InputError, Interrupted, RunError
from anygauge.training.preflight import Request
from anygauge.training.signals import handling_stop_signals

WORKER = "anygauge.launch.worker"
REQUEST, OUTCOME = "request.json", "outcome.json"


def run_ranks(request: Request, procs: int) -> None:
    with tempfile.TemporaryDirectory(prefix="anygauge-") as scratch:
        folder, signals = Path(scratch), []
        write_json(folder / REQUEST, vars(request) | {"job": request.job.model_dump(mode="json", exclude_unset=True)})

        def pass_on(number: int) -> None:
            signals.append(number)
            for child in psutil.Process().children():
                with suppress(psutil.Error):
                    if scratch in child.cmdline():
                        child.send_signal(number)

        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=procs,
            logs_specs=DefaultLogsSpecs(log_dir=scratch),
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            rdzv_configs={"is_host": True},
            local_addr="127.0.0.1",
            max_restarts=0,
        )
        # On the main thread the launcher would take the signals itself, and kill a rank that needs over 30 s to save.
        with _ranks_environment(procs), handling_stop_signals(pass_on), ThreadPoolExecutor(1) as agent:
            failure = agent.submit(elastic_launch(config, sys.executable), "-u", "-m", WORKER, scratch).exception()
        _raise_outcome(folder, failure, signals)


def _raise_outcome(folder: Path, failure: BaseException | None, signals: list[int]) -> None:
    told: dict[str, Any] = (
        json.loads((folder / OUTCOME).read_bytes()) if (folder / OUTCOME).exists() else {"kind": None}
    )
    if told["kind"] == "Interrupted":
        raise Interrupted(told["message"], told["signal"])
    if failure is None:
        return
    if told["kind"] in ("InputError", "RunError"):
        raise (InputError if told["kind"] == "InputError" else RunError)(told["message"])
    if signals:
        raise Interrupted("Interrupted.", signals[-1])
    if not isinstance(failure, ChildFailedError):
        raise failure
    # The launcher lists the ranks as it found them gone, and so those that it then killed itself come last.
    codes = {rank: each.exitcode for rank, each in failure.failures.items()}
    rank = next(iter(codes))
    if told["kind"] == "lost contact":  # which a killed rank causes, sooner than the launcher may notice
        rank = next((each for each, code in codes.items() if code < 0 and code != -signal.SIGTERM), rank)
    if told["kind"] == "crash" or (told["kind"] and codes[rank] > 0):
        raise RunError(told["message"])
    if codes[rank] > 0:
        raise RunError(f"Rank {rank} exited with status {codes[rank]} before it could say why.")
    hint = ", which often means that the machine ran out of memory" if codes[rank] == -signal.SIGKILL else ""
    raise RunError(
        f"Rank {rank} was killed by {signal.Signals(-codes[rank]).name}{hint}. "
        "The same command goes on from the last checkpoint."
    )


@contextmanager
def _ranks_environment(procs: int) -> Iterator[None]:
    """Defaults that the ranks inherit, and a launcher that leaves the reporting to us."""
    defaults = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // procs))}
    if "lo" in dict(socket.if_nameindex()).values():
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    before, logger = dict(os.environ), logging.getLogger("torch.distributed")
    levels = {each: each.level for each in _loggers_under(logger)}
    os.environ.update(defaults | before)
    for each in levels:
        each.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        for each, level in levels.items():
            each.setLevel(level)


def _loggers_under(parent: logging.Logger) -> list[logging.Logger]:
    return [
        parent,
        *(logging.getLogger(name) for name in list(logging.root.manager.loggerDict) if name.startswith(parent.name)),
    ]
