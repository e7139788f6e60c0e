"""Being one rank: joining the others, and making sure that a failure is told once."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from anygauge.devices.device import take_device
from anygauge.display.terminal import new_reporter
from anygauge.job.errors import InputError, Interrupted, RunError, ToldElsewhere
from anygauge.job.schema import Job
from anygauge.parallel.world import World
from anygauge.training import run
from anygauge.training.preflight import Request


def was_launched() -> bool:
    return dist.is_initialized() or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def train(request: Request) -> run.Result:
    """Uses the calling program's process group if it has one."""
    joins = not dist.is_initialized()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_stop_when_orphaned, args=(os.getppid(),), daemon=True).start()
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = take_device(request.job.launch, local_rank)
    if joins:
        dist.init_process_group(_backend(request.job, device), timeout=timedelta(seconds=request.job.launch.timeout))
    size = dist.get_world_size()
    world = World(dist.get_rank(), size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", size))).with_new_channel()
    with _told_once(world), closing(new_reporter(request.quiet or not world.leads)) as reporter:
        _check_launch(request.job, world)
        result = run.train(request, world, reporter)
    if joins:  # not after a failure, when it could wait for a rank that has gone
        dist.destroy_process_group()
    return result


@contextmanager
def alone(job: Job) -> Iterator[World]:
    """One process has no process group, unless it offloads the optimizer, which FSDP2 does."""
    if not job.parallel.offload_optimizer:
        yield World()
        return
    backend = _backend(job, take_device(job.launch, 0))
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield World()
    finally:
        dist.destroy_process_group()


def _stop_when_orphaned(launcher: int) -> None:
    """A launcher that is killed leaves its ranks running, with nobody to stop them."""
    while os.getppid() == launcher:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)


def _backend(job: Job, device: torch.device) -> str:
    if device.type == "cpu":
        return "gloo"
    return "cpu:gloo,cuda:nccl" if job.parallel.offload_optimizer else "nccl"  # offloaded gradients sum on the host


def _check_launch(job: Job, world: World) -> None:
    procs, nodes = job.launch.procs, world.size // world.local_size
    if procs not in ("auto", world.local_size) or job.launch.nodes not in (1, nodes):
        raise InputError(
            f"The job asks for {job.launch.nodes} x {procs} ranks (nodes x procs), but the launcher started "
            f"{nodes} x {world.local_size}. Set launch.procs=auto and launch.nodes={nodes}."
        )


@contextmanager
def _told_once(world: World) -> Iterator[None]:
    """The first rank to fail keeps its error. The others' errors are the same one, or follow from that rank's going."""
    store: Any = dist.distributed_c10d._get_default_store()
    key = f"anygauge/failures/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    try:
        yield
    except Interrupted as stop:
        if world.leads:
            raise
        raise Interrupted("", stop.signal_number) from None
    except Exception as error:
        try:
            first = store.add(key, 1) == 1
        except dist.DistError:  # the store went with the rank that held it
            first = False
        if not first:
            raise ToldElsewhere(f"Rank {world.rank} stopped because another rank failed.") from error
        if not isinstance(error, InputError | RunError):
            error.add_note(f"This happened on rank {world.rank}.")
        raise
