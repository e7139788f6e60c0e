"""Decides who trains: this process alone, this process as one of torchrun's ranks, or ranks that it starts."""

import gc
import os
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

import psutil
import torch.distributed as dist

from anygauge.checkpoint.run_folder import RunFolder
from anygauge.devices.affinity import allowed_cpus
from anygauge.devices.device import choose_kind, local_ranks
from anygauge.display.rank_log import console_ranks
from anygauge.display.terminal import new_reporter
from anygauge.job.environment import environment
from anygauge.job.errors import InputError, OutOfMemory
from anygauge.launch import joining, process, rank, supervisor
from anygauge.launch.children import can_fork
from anygauge.launch.launchers import LaunchEnv, check_first_host, check_not_elastic, rank_seat, starter_seat
from anygauge.launch.outcome import BEGUN
from anygauge.training.run import lifecycle
from anygauge.training.run.preflight import Request, check, earlier_record

_MOST_RANKS_ON_A_CPU = 64
_LEAST_BYTES_OF_A_RANK = 64 * 2**20


def train(request: Request) -> lifecycle.Result:
    launch = request.job.launch
    if (seat := rank_seat()) or dist.is_initialized():
        return joining.train(request, seat)
    seat = starter_seat(launch.nodes)
    check_first_host(seat)
    check_not_elastic(seat)
    if seat.local_count == 1 and launch.procs != "auto":
        _check_room_for(launch.procs)
    if seat.restarted:
        request = replace(request, overwrite=False)
    procs = local_ranks(launch) if seat.count == 1 else None
    unattended = process.is_ours and (seat.launcher or launch.groups > 1)  # nobody else would start it again
    if procs == 1 and not unattended:
        return _alone(request)
    console_ranks()  # a wrong LOG_RANK is refused before any rank starts
    # Open MPI gives its processes a terminal even when its own output goes to a file.
    plain = {"TTY_COMPATIBLE": "0"} if seat.launcher == "Open MPI" else {}
    folder = RunFolder(Path(request.output))
    with environment(plain), closing(new_reporter(request.quiet)) as reporter:
        if procs is not None and not can_fork(choose_kind(launch)):
            # What is wrong with the job is said before the ranks' slow start. They then find its data tokenized.
            with folder.claimed(), request.code.in_use():
                checked = check(request, folder, earlier_record(folder, request), procs, reporter)
            if checked.finished:
                lifecycle.report_finished(folder, checked, reporter)
                return lifecycle.read_result(folder, checked)
        process.only_supervised = True
        with folder.tidied_afterwards() if seat.index == 0 else nullcontext():
            return supervisor.supervise(request, seat, reporter)


def _check_room_for(procs: int) -> None:
    cpus = len(allowed_cpus()) or os.cpu_count() or 1
    most = min(_MOST_RANKS_ON_A_CPU * cpus, psutil.virtual_memory().total // _LEAST_BYTES_OF_A_RANK)
    if procs > most:
        raise InputError(
            f"launch.procs is {procs:,}, and the limit here is {most:,}: {_MOST_RANKS_ON_A_CPU} for each CPU, and one "
            f"for each {_LEAST_BYTES_OF_A_RANK >> 20} MiB of memory. Lower it. `anygauge plan` takes any number."
        )


def _alone(request: Request) -> lifecycle.Result:
    """With no supervisor, this process itself starts again after running out of memory."""
    while True:
        store = dist.HashStore()
        try:
            return rank.train(request, LaunchEnv(), store)
        except OutOfMemory as error:
            new_reporter(request.quiet).warn(f"{error} Starting again.")
        request = replace(request, overwrite=request.overwrite and not store.check([BEGUN]))
        gc.collect()  # the model that ran out
