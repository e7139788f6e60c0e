"""Settles what `auto` means on this hardware, and gives this rank its share of the model and the optimizer."""

from contextlib import nullcontext
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from anygauge.checkpoint.run_folder import RunFolder
from anygauge.checkpoint.store import Checkpoint
from anygauge.devices.device import Compute, free_memory
from anygauge.devices.host_memory import tune_allocator
from anygauge.job.errors import InputError
from anygauge.job.schema import OF_WHOLE_LAYERS, Job, Recompute
from anygauge.kernels.dispatch import Fast
from anygauge.memory.inventory import Inventories
from anygauge.memory.micro_batching import choose_micro_batching
from anygauge.memory.step_size import StepSize
from anygauge.memory.workload import MicroBatching, Workload
from anygauge.models.language_model import LanguageModel
from anygauge.models.loss import Loss
from anygauge.models.spec import ModelSpec
from anygauge.optim import OPTIMIZERS, Optimizer
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.sharding import Sharding
from anygauge.parallel.world import World
from anygauge.training.engine import Engine
from anygauge.training.reference import StartingModel, base_model, swaps_weights
from anygauge.training.run.preflight import Checked
from anygauge.training.trials import selection
from anygauge.training.trials.judge import Decision

_MEMORY_KEYS = {"micro_batch_tokens", "recompute", "sharding", "offload_optimizer", "offload_activations"}


def check_same_precision(compute: Compute, world: World) -> None:
    if len(set(world.gather(compute.precision))) > 1:
        raise InputError("The ranks' devices are fastest in different types. Set train.precision to one they all have.")


def workload_of(checked: Checked, compute: Compute, paths: Decision) -> Workload:
    inputs, layout = checked.inputs, checked.layout
    inventory = Inventories(inputs.spec, inputs.model).of(layout)
    step = StepSize.largest(inputs.datasets, inputs.job.train.batch_size, "packing" not in inputs.model.supports)
    step = step.in_groups(inputs.job.train.routing_group_size)
    step, beside = step.with_answers(inputs.loss.answers), inputs.companion.beside if inputs.companion else None
    kernels = selection.kernels_of(paths, compute)
    lanes, states = Fast.CPU_LANES in paths.on, len(OPTIMIZERS[inputs.job.optimizer.kind].roles)
    return Workload(
        inventory, layout, kernels, step, inputs.job.parallel, lanes, optimizer_states=states, beside=beside
    )


def make_choices(
    checked: Checked, compute: Compute, workload: Workload, paths: Decision, run: RunFolder, world: World
) -> dict[str, Any]:
    """A resume on the same layout and fast paths keeps its choices, as other ones would round differently."""
    job, step = checked.inputs.job, workload.step
    sharers = world.local_size if compute.device.type == "cpu" else 1
    free = min(world.gather(free_memory(compute.device) // sharers))
    basis = {
        "suits_lanes": workload.suits_lanes,
        "hardware": compute.hardware,
        "precision": compute.precision,
        "longest_example": step.longest,
    }
    basis |= {"step_tokens": step.tokens, "ranks": repr(checked.layout)} | job.parallel.model_dump(include=_MEMORY_KEYS)
    choices: dict[str, Any] = {"layout": basis, "fast_paths": selection.recorded(paths, job, compute)}
    choices["features"] = sorted(checked.inputs.spec.compared_features)

    def still_hold(stored: dict[str, Any]) -> bool:
        same_paths = stored.get("fast_paths", choices["fast_paths"])["on"] == list(paths.on)  # older runs have none
        return stored.get("layout") == basis and same_paths

    def choose() -> dict[str, Any]:
        for stored in (run.read_next_choices(), checked.earlier.choices if checked.earlier else {}):
            if still_hold(stored):
                return choices | {"micro_batching": stored["micro_batching"]}
        return choices | {"micro_batching": asdict(choose_micro_batching(workload, free))}

    return world.from_leader(choose)


def connect(mesh: Mesh, job: Job, device: torch.device) -> Mesh:
    """Every rank must call this together."""
    mesh.connect(device, timedelta(seconds=job.launch.timeout), job.parallel.offload_optimizer)
    return mesh


def build_engine(
    job: Job, spec: ModelSpec, loss: Loss, mesh: Mesh, compute: Compute, recompute: Recompute, full_sharding: bool
) -> Engine:
    """On a connected mesh. Its weights have storage and no values yet."""
    sharding = Sharding(full_sharding, job.parallel.offload_optimizer, parks_tables=recompute in OF_WHOLE_LAYERS)
    stages = spec.build_stages(mesh)
    for stage in stages.values():
        stage.allocate(compute.device, compute.dtype, sharding)
        stage.recompute, stage.offloads_activations = recompute, job.parallel.offload_activations
    engine = _engine(stages, loss, sharding)
    engine.reference = partial(base_model, engine) if loss.reference == "base" else None
    return engine


def _engine(stages: dict[int, LanguageModel], loss: Loss, sharding: Sharding) -> Engine:
    if next(iter(stages.values())).mesh.pipeline.size == 1:
        return Engine(stages, loss, sharding)
    from anygauge.training.pipeline_engine import PipelineEngine  # PyTorch's pipelining takes a second to import

    return PipelineEngine(stages, loss, sharding)


def load(
    checked: Checked, mesh: Mesh, compute: Compute, batching: MicroBatching, checkpoint: Checkpoint | None
) -> tuple[Engine, Optimizer]:
    job = checked.inputs.job
    engine = build_engine(
        job, checked.inputs.spec, checked.inputs.loss, mesh, compute, batching.recompute, batching.full_sharding
    )
    engine.lanes = batching.lanes
    checked.weights.load(engine.modules, frozen_only=checkpoint is not None)
    loss, companion = engine.loss, checked.inputs.companion
    if swaps_weights(loss):
        engine.reference = StartingModel(engine, checked.weights)
    elif loss.reference == "teacher" and companion:
        teacher = _engine(companion.load(mesh, compute, batching.full_sharding), loss, Sharding())
        engine.reference = lambda: nullcontext(teacher)
    optimizer = OPTIMIZERS[job.optimizer.kind](engine.modules, job.optimizer)
    if checkpoint is not None:
        checkpoint.restore(optimizer.tensors())
    if compute.device.type == "cpu":
        tune_allocator(keep_freed_memory=not mesh.fsdp)
    return engine, optimizer
