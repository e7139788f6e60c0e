"""Takes a job from its inputs to a finished run folder: check, load, loop, save.

Every rank runs this. The leader holds the folder and writes everything in it but the ranks' own checkpoint files.
"""

import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from anygauge.checkpoint.run_folder import Record, RunFolder
from anygauge.checkpoint.store import WEIGHTS, Checkpoint, DamagedCheckpoint
from anygauge.devices.device import Compute, choose_compute
from anygauge.devices.out_of_memory import is_out_of_memory
from anygauge.job.environment import environment
from anygauge.job.errors import InputError, Interrupted, RunError, first_line
from anygauge.kernels.dispatch import Fast
from anygauge.models.low_precision import stored_parameters
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.world import World
from anygauge.training.best import describe_best
from anygauge.training.groups import ONE_GROUP, Contact, TolerantGroups
from anygauge.training.learner import Learner
from anygauge.training.loop import Loop
from anygauge.training.reporting.callbacks import Callbacks
from anygauge.training.reporting.metrics import Line, Metrics, MetricsLog, last_value
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.reporting.summary import report_run
from anygauge.training.reporting.tracker import Tracker
from anygauge.training.retreat import Retreat
from anygauge.training.run import resume
from anygauge.training.run.batch_source import batch_source
from anygauge.training.run.loading import check_same_precision, connect, load, make_choices, workload_of
from anygauge.training.run.model_folder import write_model_folder
from anygauge.training.run.preflight import Checked, Request, check, earlier_record
from anygauge.training.run.references import References
from anygauge.training.run.taking_up import going_on, take_up
from anygauge.training.run.watching import watch
from anygauge.training.run.writer import RunWriter, spared_checkpoints
from anygauge.training.signals import BY_A_CALLBACK, StopRequest, handling_stop_signals, is_from_a_scheduler
from anygauge.training.steering.spikes import SpikeWatch
from anygauge.training.trials import collectives, selection
from anygauge.training.trials.judge import Decision
from anygauge.training.trials.table import switched_on


@dataclass(frozen=True)
class Result:
    """A finished run. The figures are the last that it logged."""

    output: Path
    model: Path
    steps: int
    loss: float | None
    eval_loss: float | None
    test_loss: float | None
    metrics: dict[str, float] = field(default_factory=dict, hash=False)  # the task metrics, by their keys in the log


def train(
    request: Request, world: World, reporter: Reporter, contact: AbstractContextManager[Contact | None]
) -> Result:
    """`contact` is entered once the job has passed its checks."""
    run = RunFolder(Path(request.output))
    with run.claimed() if world.leads else nullcontext():
        earlier = world.from_leader(lambda: earlier_record(run, request))
        checked = check(request, run, earlier, world.size, reporter, world)
        if finished := world.from_leader(lambda: run if checked.finished else _finished_group(run, checked, request)):
            report_finished(finished, checked, reporter)
            return world.from_leader(lambda: read_result(finished, checked))
        compute = choose_compute(request.job.launch, request.job.train.precision)
        with _explaining_memory_errors(), _own_random_state(compute), contact as others, ExitStack() as stack:
            steps = _train(run, checked, compute, world, reporter, others, request.callbacks, stack)
        return world.from_leader(lambda: replace(read_result(run, checked), steps=steps))


def _finished_group(run: RunFolder, checked: Checked, request: Request) -> RunFolder | None:
    """A group that comes back too late has nobody to heal from, and nothing left to do."""
    if request.job.launch.groups > 1 and not request.overwrite:
        for other in map(RunFolder, sorted(run.path.parent.glob("group-*"))):
            record = other.read_record() if other.path != run.path else None
            done = record and record.finished and record.steps == checked.record.steps
            if record and done and not resume.changes(record, checked.record):
                return other
    return None


def report_finished(run: RunFolder, checked: Checked, reporter: Reporter) -> None:
    if (steps := _steps_taken(run, checked)) < checked.record.steps:
        reporter.note(f"{run.path} has stopped early, after {steps:,} steps. Raise train.patience to go on.")
    else:
        reporter.note(f"{run.path} has finished its {steps:,} steps. Ask for more steps or epochs to go on.")
    if not (checked.finished and (earlier := checked.earlier)):  # it was another group that finished
        return
    if 0 < earlier.saved_step < steps:
        again = f"To take the later steps again: anygauge rewind {run.path} --to {earlier.saved_step}"
        reporter.note(f"Its checkpoints end at step {earlier.saved_step:,}. {again}")
    for change in resume.changes(earlier, checked.record):
        reporter.warn(f"No step is left for a change to act on: {change}. See `anygauge rewind` and `anygauge branch`.")


def _steps_taken(finished: RunFolder, checked: Checked) -> int:
    return int((checked.record.job.train.patience and last_value(finished, "step")) or checked.record.steps)


def read_result(run: RunFolder, checked: Checked) -> Result:
    loss, eval_loss, test_loss = (last_value(run, key) for key in ("loss", "eval_loss", "test_loss"))
    keys = (f"{prefix}_{name}" for prefix in ("eval", "test") for name in checked.record.job.train.metrics)
    metrics = {key: value for key in keys if (value := last_value(run, key)) is not None}
    return Result(run.path, run.model, _steps_taken(run, checked), loss, eval_loss, test_loss, metrics)


def _train(
    run: RunFolder,
    checked: Checked,
    compute: Compute,
    world: World,
    reporter: Reporter,
    others: Contact | None,
    callbacks: Callbacks,
    stack: ExitStack,
) -> int:
    """Returns the step that it ended on. What must last as long as the run is entered on the `stack`."""
    _check_that_all_ranks_see(run, world)
    checked, checkpoint = going_on(checked, run, world, reporter)
    inputs, record = checked.inputs, checked.record
    mesh, paths = _prove_device(checked, compute, world, reporter, stack)
    workload = workload_of(checked, compute, paths)
    record.choices = make_choices(checked, compute, workload, paths, run, world)
    retreat = Retreat(workload, record, run, f"Rank {world.rank}" if world.size > 1 else "The device")
    batching = retreat.batching
    engine, optimizer = load(checked, mesh, compute, batching, checkpoint)
    world.gather(None)  # loading has no time limit, and the references' collectives have one
    if world.leads:
        report_run(checked, compute, batching, selection.describe(paths, inputs.job, compute), reporter)
    references = References(checked, run)
    try:
        references.fill(engine, optimizer, checkpoint, retreat.evaluation_tokens, world, reporter)
    except Exception as error:
        if is_out_of_memory(error):
            raise retreat.failure("while scoring the reference model", "The run folder is as it was.") from None
        raise
    world.gather(None)  # every rank has its weights before anything in the folder is touched
    stop = StopRequest(lambda: reporter.note("Stopping after this step, to save. Ctrl-C again quits at once."))
    progress = world.from_leader(lambda: take_up(run, checkpoint, checked, reporter))
    world.from_leader(references.store)
    metrics = MetricsLog(run, progress) if world.leads else Metrics()
    health = watch(metrics, run, checked, world.leads, reporter)
    with (
        handling_stop_signals(stop.receive),
        closing(metrics),
        _listening(metrics, run, record, callbacks, stop, reporter) if world.leads else nullcontext(),
    ):
        groups = ONE_GROUP
        if others is not None:
            identity = resume.identity(record) | {"the layout": str(checked.layout), "the precision": compute.precision}
            identity["the use of fused AdamW"] = str(Fast.FUSED_ADAMW in paths.on)  # or their weights would drift apart
            groups = TolerantGroups(inputs.job.launch, others, optimizer.state, progress, identity, world, reporter)
        source = batch_source(checked, engine, optimizer, compute, checkpoint, run, world, reporter, stop)
        learner = Learner(inputs.job, engine, optimizer, source, groups, retreat, reporter)
        spared = spared_checkpoints(inputs.job, record.steps)
        writer = RunWriter(run, inputs.job.checkpoint.keep, spared, metrics, reporter, world)
        spikes = SpikeWatch(inputs, record, learner, writer)
        loop = Loop(inputs, compute, progress, learner, writer, stop, spikes, checked.task)
        _write_ranks(loop)
        try:
            loop.run()
        finally:
            groups.close()
            metrics.plot()
        _write_ranks(loop)
        if loop.stops_early:
            reporter.note(f"Stopping early: no better result in {progress.evaluations_since_best} evaluations.")
        # A scheduler kills the job soon after its signal, and queues it again only if it has ended by then.
        hurried = not loop.finished and world.from_leader(lambda: is_from_a_scheduler(loop.stop_signal))
        if progress.step > 0 and not hurried:
            _write_result(loop, checked)
        if not loop.finished:
            message = f"Stopped after step {progress.step:,} of {record.steps:,}. Run the same command again to go on."
            if loop.stop_signal != BY_A_CALLBACK:
                raise Interrupted(message, loop.stop_signal)
            reporter.note(message)
            return progress.step
        record.finished = True
        world.from_leader(lambda: run.write_record(record))
    reporter.note(f"Finished. The {'adapter' if inputs.job.lora else 'model'} is in {run.model}")
    health.conclude()
    return progress.step


def _prove_device(
    checked: Checked, compute: Compute, world: World, reporter: Reporter, stack: ExitStack
) -> tuple[Mesh, Decision]:
    """Connects the ranks and checks their collectives, and switches on the fast paths that pass their trials."""
    job, earlier = checked.inputs.job, checked.earlier.choices.get("fast_paths") if checked.earlier else None
    check_same_precision(compute, world)
    stack.enter_context(environment({}, collectives.choose_transport(compute, world, reporter)))
    mesh = connect(Mesh.of(checked.layout, world.rank), job, compute.device)
    collectives.check_groups(mesh, compute.device, world)
    paths = selection.for_training(checked.inputs, mesh, compute, earlier, world, reporter)
    stack.enter_context(switched_on(paths.on, compute.device))
    return mesh, paths


@contextmanager
def _listening(
    metrics: Metrics, run: RunFolder, record: Record, callbacks: Callbacks, stop: StopRequest, reporter: Reporter
) -> Iterator[None]:
    def call_back(line: Line) -> None:
        callbacks.tell(line)
        if callbacks.ask_to_stop and not stop.signal_number:
            stop.receive(BY_A_CALLBACK)

    metrics.listeners.append(call_back)
    with ExitStack() as stack:
        if record.job.train.wandb_project:
            tracker = stack.enter_context(closing(Tracker(record.job, run.path, record.id, reporter)))
            metrics.listeners.append(tracker.log)
        yield


def _check_that_all_ranks_see(run: RunFolder, world: World) -> None:
    with run.sign() if world.leads else nullcontext() as sign:
        seen = world.gather((run.path / world.from_leader(lambda: str(sign))).exists())
    if not all(seen):
        raise InputError(
            f"Rank {seen.index(False)} does not see the same {run.path} as rank 0, so its part of a checkpoint would "
            "be lost. Put the output on a file system that all ranks share."
        )


def _write_result(loop: Loop, checked: Checked) -> None:
    """`model/`, and the test loss of the weights that are in it."""
    progress, run, world = loop.progress, loop.writer.folder, loop.writer.world
    step = progress.best_step or progress.step

    def write() -> None:
        try:
            checkpoint = Checkpoint(run.checkpoints.path(step))
            if step != progress.step:
                checkpoint.verify()
        except DamagedCheckpoint as damage:
            raise RunError(
                f"Can't write the model from {run.checkpoints.path(step)}: {damage}.\n"
                "To take the last step instead, run again with train.keep_best=false --accept-changes."
            ) from None
        if progress.best_step:
            best = describe_best(progress, checked.inputs.job.train)
            loop.writer.reporter.note(f"Keeping step {step:,}, which had {best}.")
        new_folder = run.model_files.replacing(loop.writer.reporter.warn)
        write_model_folder(new_folder, checked.record, checked.inputs.template, checkpoint, checked.weights)

    world.from_leader(write)
    if loop.finished and checked.inputs.datasets.test:
        if step != progress.step:
            Checkpoint(run.checkpoints.path(step)).restore({WEIGHTS: loop.learner.optimizer.tensors()[WEIGHTS]})
            world.gather(None)  # reading has no time limit
        loop.test()


def _write_ranks(loop: Loop) -> None:
    engine, world = loop.learner.engine, loop.writer.world
    parameters = stored_parameters(engine.modules)
    rank = {"rank": world.rank, "host": socket.gethostname(), "device": str(engine.device)}
    ranks = world.gather(rank | {"parameters": parameters, "tokens": loop.own_tokens})
    if world.leads:
        loop.writer.folder.write_json("ranks.json", ranks)


@contextmanager
def _own_random_state(compute: Compute) -> Iterator[None]:
    """Dropout seeds PyTorch's global generator, which belongs to the calling program."""
    kind = compute.device.type
    with torch.random.fork_rng([] if kind == "cpu" else [compute.device], device_type=kind), torch.enable_grad():
        yield


@contextmanager
def _explaining_memory_errors() -> Iterator[None]:
    """Outside a step, where no smaller micro-batch would help."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            f"The memory ran out outside a step: {first_line(error)}.\nIf another program uses the device, end it. "
            "Otherwise use more ranks, parallel.offload_optimizer=true, LoRA (lora.rank=16) or QLoRA "
            "(model.quantization=nf4); `anygauge plan` tells what fits."
        ) from None
