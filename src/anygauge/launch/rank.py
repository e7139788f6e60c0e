"""Being one rank: joining the others, taking a device, cores and a log, and training."""

import importlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from anygauge.checkpoint.run_folder import RunFolder
from anygauge.devices.affinity import allowed_cpus, wait_for_turns
from anygauge.devices.device import choose_kind, collectives_backend, take_device
from anygauge.display.rank_log import RankReporter, console_ranks
from anygauge.job.environment import environment
from anygauge.job.errors import InputError, RunError
from anygauge.job.launch_keys import LaunchSection
from anygauge.job.schema import Job
from anygauge.launch import cores, idle, lighthouse, process
from anygauge.launch.heartbeat import LONE_RANK, has_hung, heartbeat, longest_silence
from anygauge.launch.launchers import LaunchEnv
from anygauge.launch.meeting import another_connection, listed, roll_call, seconds_to_arrive
from anygauge.launch.network import between_groups, on_interface
from anygauge.launch.outcome import BEGUN, Outcome, explained
from anygauge.parallel.world import World
from anygauge.training.run import lifecycle
from anygauge.training.run.preflight import Request


def train(request: Request, seat: LaunchEnv, store: dist.Store, supervised: bool = False) -> lifecycle.Result:
    """`store` is this attempt's own. The calling program's process group is used if it has one."""
    launch, joins, folder = request.job.launch, not dist.is_initialized(), RunFolder(Path(request.output))
    kind = choose_kind(launch)
    import_ahead(request.job, seat.count)
    if process.is_ours and kind.type == "cpu" and (seat.local_count or 1) > len(allowed_cpus()):
        wait_for_turns()

    silence = longest_silence(launch)

    def on_start() -> None:
        if request.overwrite:
            _remove_old_logs(folder, seat)
        if seat.index == 0:
            store.set(BEGUN, "")

    def on_silence(rank: int | None) -> None:
        who = "The store on rank 0's machine" if rank is None else f"Rank {rank}"
        message = has_hung(who, launch)
        reporter.record(message)
        reporter.close()
        _give_up(message, None if rank is None else store, supervised)

    shown = not request.quiet and (seat.count == 1 or seat.index in (console_ranks() & set(range(seat.count)) or {0}))
    reporter = RankReporter(folder.logs / f"rank-{seat.index}.log", seat.index, shown, process.is_ours, on_start)
    with environment(kind.environment), closing(reporter), _recording_errors(reporter), ExitStack() as stack:
        if absent := roll_call(store, "ranks", seat, seconds_to_arrive(launch.timeout)):
            raise dist.DistStoreError(f"Timed out, as rank {listed(absent)} never arrived")
        if supervised and seat.count == 1:
            stack.enter_context(heartbeat(store, LONE_RANK, silence, lambda _: None))
        stack.enter_context(heartbeat(store, seat, silence, on_silence))
        address = lighthouse.own_address(launch, seat.on_one_machine) if launch.groups > 1 else None
        stack.enter_context(environment(between_groups(address, kind) if address else {}))
        offloads = request.job.parallel.offload_optimizer  # which FSDP2 does, and so needs a group even of one
        if seat.count > 1 or offloads:
            stack.enter_context(on_interface(launch.interface, kind, seat, store))
            stack.enter_context(
                _joined(collectives_backend(kind, offloads), store, seat, launch) if joins else nullcontext()
            )
        world = _world(seat)
        _check_counts(launch, world.size // world.local_size, world.local_size)
        idle.check(launch, kind, world, not joins, reporter)
        # A lone process keeps to the device that its program has chosen.
        device = take_device(kind, world.local_rank if seat.launcher or not joins else None)
        if joins or isinstance(launch.bind, list):  # a program that made its own group has arranged its own threads
            stack.enter_context(cores.bound(launch.bind, device, world, reporter))
        reporter.record(f"Rank {seat.index} of {seat.count}: {cores.describe(device)}")
        contact = lighthouse.contact(launch, address, folder.path.parent, world) if address else nullcontext()
        stack.enter_context(request.code.in_use())
        return lifecycle.train(request, world, reporter, contact)


def import_ahead(job: Job, ranks: int) -> None:
    """What torch would import in the middle of the run: here it is quicker, and forked ranks share it."""
    if process.is_ours:
        with process.importing():
            importlib.import_module("torch.fx.experimental.symbolic_shapes")
            for name in ("torch._dynamo", "torch.distributed.fsdp") if ranks > job.parallel.tensor else ():
                importlib.import_module(name)


def _check_counts(launch: LaunchSection, nodes: int, procs: int) -> None:
    if launch.procs not in ("auto", procs) or launch.nodes not in (1, nodes):
        raise InputError(
            f"The job asks for {launch.nodes} x {launch.procs} ranks (nodes x procs), but the launcher started "
            f"{nodes} x {procs}. Set launch.procs=auto and launch.nodes={nodes}."
        )


def stop_when_orphaned(parent: int) -> None:
    """A launcher that is killed leaves its ranks running, with nobody to stop them."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _joined(backend: str, store: dist.Store, seat: LaunchEnv, launch: LaunchSection) -> Iterator[None]:
    groups, timeout, hook = dist.PrefixStore("groups", store), timedelta(seconds=launch.timeout), sys.excepthook
    dist.init_process_group(backend, store=groups, rank=seat.index, world_size=seat.count, timeout=timeout)
    sys.excepthook = hook
    orderly = False
    try:
        yield
        orderly = True
    except (InputError, KeyboardInterrupt):
        orderly = not process.is_ours  # the program may call us again
        raise
    finally:
        if orderly or seat.count == 1:  # after a failure it could wait for a rank that has gone
            dist.destroy_process_group()


def _world(seat: LaunchEnv) -> World:
    world = World(seat.index, seat.count).with_new_channel()
    if seat.local_count is not None:
        return World(seat.index, seat.count, seat.local_index, seat.local_count, world.hosts)
    here = [rank for rank, host in enumerate(world.gather(socket.gethostname())) if host == socket.gethostname()]
    local_rank = seat.local_index if "LOCAL_RANK" in os.environ else here.index(seat.index)
    return World(seat.index, seat.count, local_rank, len(here), world.hosts)


@contextmanager
def _recording_errors(reporter: RankReporter) -> Iterator[None]:
    try:
        yield
    except BaseException as raised:
        error = explained(raised)
        foreseen = isinstance(error, InputError | RunError | KeyboardInterrupt)
        reporter.record(str(error) if foreseen else traceback.format_exc().rstrip())
        if error is raised:
            raise
        raise error from None


def _remove_old_logs(folder: RunFolder, seat: LaunchEnv) -> None:
    for file in folder.logs.glob("rank-*.log"):
        number = file.stem.removeprefix("rank-")
        if number.isdecimal() and int(number) % seat.count == seat.index:
            file.unlink(missing_ok=True)


def _give_up(message: str, store: dist.Store | None, supervised: bool) -> None:
    """Ends the process, because nothing can wake a thread that waits in a collective."""
    tells = store is None
    with suppress(dist.DistError):
        tells = store is None or (Outcome("fault", message).post(another_connection(store)) and not supervised)
    with suppress(OSError):
        if tells:
            print(f"Error: {message}", file=sys.stderr, flush=True)
    os._exit(1)
