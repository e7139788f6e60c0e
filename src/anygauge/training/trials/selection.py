"""The fast paths of a training run, or of a model that is only evaluated: which cases it has, and what it is told."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

from torch import nn

from anygauge.devices.device import Compute, kind_of
from anygauge.job.schema import Job
from anygauge.kernels.cases.case import Case
from anygauge.kernels.cases.dense import ActivationCase, CrossEntropyCase, MaximaCase, RmsNormCase
from anygauge.kernels.cases.products import Fp8CastCase
from anygauge.kernels.dispatch import Fast, Tiles
from anygauge.memory.lanes import suits_lanes
from anygauge.models.layers.costs import Kernels
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.world import World
from anygauge.training import graphs
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import Inputs
from anygauge.training.trials import conditions
from anygauge.training.trials.judge import Decision, Judge, bench_of
from anygauge.training.trials.step_cases import AdamWCase, AllocationCase, LanesCase, ReplayCase
from anygauge.training.trials.table import TABLE

# The memory model has one figure for Triton. These hold much less than their plain paths.
_SAVE_MEMORY = {Fast.RMS_NORM, Fast.SWIGLU, Fast.CROSS_ENTROPY, Fast.SPARSE_ATTENTION}
_SAVE_MEMORY |= {Fast.SCAN, Fast.DELTA_RULE, Fast.GATED_NORM}
_MOST_OPTIMIZER_SIZES = 4


def cases_of(models: Iterable[nn.Module]) -> list[Case]:
    """A module that calls a kernel names its sizes in `cases()`."""
    modules: list[Any] = [module for model in models for module in model.modules() if hasattr(type(module), "cases")]
    cases = list(dict.fromkeys(case for module in modules for case in module.cases()))
    if any(isinstance(case, Fp8CastCase) for case in cases):
        cases += [MaximaCase(case) for case in cases if isinstance(case, RmsNormCase | ActivationCase)]
    return cases


def training_cases(inputs: Inputs, mesh: Mesh) -> list[Case]:
    job, spec = inputs.job, inputs.spec
    stages = list(spec.build_stages(mesh).values())
    sizes = sorted({each.numel() for stage in stages for each in stage.parameters() if each.requires_grad})
    optimizer = AdamWCase(tuple(sizes[-_MOST_OPTIMIZER_SIZES:]), job.parallel.offload_optimizer)
    cases = [
        AllocationCase(),
        *cases_of([*stages, *(inputs.companion.stages(mesh).values() if inputs.companion else ())]),
        optimizer,
    ]
    if z_weight := job.train.z_loss_weight:  # with a large weight too, or an error in its term would not show
        heads = [each for each in cases if isinstance(each, CrossEntropyCase)]
        cases += [replace(each, z_weight=weight) for each in heads for weight in (z_weight, 0.1)]
    if graphs.suits_graphs(job, stages[0], inputs.loss):
        cases.append(ReplayCase.of(spec))
    if suits_lanes(job, spec, mesh.world.size):
        cases.append(LanesCase.of(spec))
    return cases


def for_training(
    inputs: Inputs,
    mesh: Mesh,
    compute: Compute,
    earlier: dict[str, Any] | None,
    world: World,
    reporter: Reporter,
) -> Decision:
    """`earlier` is what `recorded` gave for the run that this one resumes. Every rank must call this together."""
    job = inputs.job
    if job.parallel.kernels == "plain":
        return Decision()
    kept = Decision()
    # The record names the leader's card, and every rank must skip the same trials.
    if earlier and world.from_leader(lambda: earlier["basis"] == _basis(job, compute)):
        tiles = {name: Tiles(*sizes) for name, sizes in earlier.get("tiles", {}).items()}
        kept.on = {name: tiles.get(name) for name in Fast if name in earlier["on"]}
        kept.off = [name for name in Fast if name in earlier["off"]]
    cases = training_cases(inputs, mesh)
    casts_weights = bool(mesh.fsdp) and not mesh.layout.postpones_gradients
    with closing(Judge(compute, bench_of(compute, casts_weights), reporter.note)) as judge:
        decision = judge.decide(cases, world, kept)
    _tell_failures(decision, reporter.warn)
    if lost := [name for name in kept.on if name in decision.off and name not in decision.failures]:
        reporter.warn(f"The run began with {', '.join(lost)}, which it can't have here. Its rounding will differ.")
    if failed_before := [name for name in earlier["failed"] if name in kept.off] if earlier else []:
        reporter.note(f"The run goes on without {', '.join(failed_before)}, as it began.")
        decision.failures |= dict.fromkeys(map(Fast, failed_before), "")
    return decision


def recorded(decision: Decision, job: Job, compute: Compute) -> dict[str, Any]:
    """For run.json."""
    paths = {"on": list(decision.on), "off": decision.off, "failed": list(decision.failures)}
    tiles = {name: list(each) for name, each in decision.on.items() if each}
    return {"basis": _basis(job, compute), **paths, "tiles": tiles}


def for_inference(model: nn.Module, compute: Compute, warn: Callable[[str], None]) -> Decision:
    with closing(Judge(compute, bench_of(compute))) as judge:
        decision = judge.decide(cases_of([model]), World(), Decision())
    _tell_failures(decision, warn)
    return decision


def kernels_of(decision: Decision, compute: Compute) -> Kernels:
    """For the memory model."""
    triton = bool(_SAVE_MEMORY.intersection(decision.on)) and not _SAVE_MEMORY.intersection(decision.off)
    flash = Fast.FLASH in decision.on or Fast.RING_FLASH in decision.on
    efficient, softcap = Fast.EFFICIENT in decision.on, Fast.SOFTCAP_ATTENTION in decision.on
    return Kernels(kind_of(compute.device).type, compute.dtype.itemsize, triton, flash, efficient, softcap)


def expected_kernels(compute: Compute) -> Kernels:
    """If every path that is offered here passes its trial."""
    decisive = Fast.RMS_NORM, Fast.FLASH, Fast.EFFICIENT, Fast.SOFTCAP_ATTENTION
    offered = [name for name in decisive if TABLE[name].lacks(compute) is None]
    return kernels_of(Decision(dict.fromkeys(offered)), compute)


def describe(decision: Decision, job: Job, compute: Compute) -> str:
    if job.parallel.kernels == "plain":
        return "none, as parallel.kernels is plain"
    problem = kind_of(compute.device).triton and conditions.triton_problem()
    slower = "".join(f"; not {name}, which took {lag:.2f}x as long" for name, lag in decision.slower.items())
    on = ", ".join(f"{name} ({tiles})" if tiles else name for name, tiles in decision.on.items())
    return (on or "none") + (f" ({problem})" if problem else "") + slower


def _basis(job: Job, compute: Compute) -> dict[str, str]:
    return {"kernels": job.parallel.kernels, "hardware": compute.hardware, "precision": compute.precision}


def _tell_failures(decision: Decision, warn: Callable[[str], None]) -> None:
    """One line for each cause, since a broken compiler fails every kernel alike."""
    for reason in dict.fromkeys(decision.failures.values()):
        failed = [name for name, its_reason in decision.failures.items() if its_reason == reason]
        instead = [name for name in decision.on if TABLE[name].second_to in failed]
        warn(
            f"{', '.join(failed)} failed a trial on this device ({reason}). "
            f"Using {' and '.join(instead) or 'the plain path'} instead; `anygauge doctor` tries again."
        )
