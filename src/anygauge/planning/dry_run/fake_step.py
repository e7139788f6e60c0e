"""One real training step as a rank of the full world, on tensors that have shapes and no values."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)

from anygauge.data.datasets.windows import MockCorpus, Restarts, Stretch, Windowing, Windows
from anygauge.data.examples import Segment
from anygauge.data.order import Indices
from anygauge.data.packing import share_of
from anygauge.devices.device import Compute
from anygauge.job.errors import InputError, RunError
from anygauge.job.schema import Job
from anygauge.kernels import dispatch
from anygauge.kernels.dispatch import Fast
from anygauge.losses import choose_loss
from anygauge.memory.workload import MicroBatching
from anygauge.models.layers.moe import MoE
from anygauge.models.loss import ExampleKind
from anygauge.models.pack import Batch
from anygauge.models.spec import ModelSpec
from anygauge.optim import OPTIMIZERS
from anygauge.parallel.layout import Layout
from anygauge.parallel.mesh import Group, Mesh
from anygauge.planning.dry_run.fake_collectives import FakeCollectives
from anygauge.planning.dry_run.fake_tensors import FakeStorage, FakeTensors
from anygauge.planning.dry_run.module_tracker import ModuleTracker
from anygauge.planning.dry_run.stand_ins import EvenDispatch, fake_world
from anygauge.training.engine import Engine
from anygauge.training.reference import swaps_weights
from anygauge.training.run.loading import build_engine, connect
from anygauge.training.run.model_spec import find_spec
from anygauge.training.skipping import FIRST_LOSS_SCALE
from anygauge.training.step import train_step

_CPU = torch.device("cpu")  # a fake accelerator still needs PyTorch's build for it
_PATHS = (Fast.GROUPED_MM, Fast.FUSED_ADAMW, Fast.NF4)  # the plain ones need values, which fake tensors lack
_NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException, UnsupportedOperatorException)


@dataclass(frozen=True)
class DryRun:
    ranks: tuple[int, ...]  # those that took the step
    micro_batches: int  # that each of them ran
    seconds: float


def dry_run(job: Job, layout: Layout, batching: MicroBatching, precision: str, pairs: bool = False) -> DryRun:
    """Raises a RunError that names the rank, the layer and the cause if the step fails."""
    if dist.is_initialized():
        raise InputError(
            "A dry run makes a process group of its own, and this process already has one. "
            "Call it before torch.distributed.init_process_group, or from another process."
        )
    started, spec = time.perf_counter(), find_spec(job)
    records = [FakeCollectives(rank) for rank in _ranks_that_differ(spec, layout)]
    for collectives in records:
        mesh, where = Mesh.of(layout, collectives.rank), ModuleTracker()
        with fake_world(mesh.world), _explaining_failures(spec, mesh.world, where), dispatch.only(_PATHS, _CPU):
            count = _step(job, spec, pairs, mesh, batching, precision, FakeTensors(collectives), where)
        collectives.check_transfers()
    for one, other in itertools.combinations(records, 2):
        one.check_against(other)
    return DryRun(tuple(each.rank for each in records), count, time.perf_counter() - started)


@contextmanager
def _explaining_failures(spec: ModelSpec, world: Group, where: ModuleTracker) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, _NEEDS_VALUES) and "fake_tensors" not in spec.family.supports:
            raise InputError(
                f"{spec.source.name} can't have a dry run: transformers' code for it needs the values of "
                f"tensors {where.now}. Plan without one, or train for a step."
            ) from error
        raise RunError(f"The dry run failed on rank {world.rank} of {world.size}, {where.explain(error)}") from error


def _ranks_that_differ(spec: ModelSpec, layout: Layout) -> tuple[int, ...]:
    """The first, whose pieces are whole; the last, which has the remainders; one for each other kind of stage."""
    layers, middle = spec.config.layers, {}
    for place in reversed(range(1, layout.pipeline - 1)):
        kinds = frozenset(layers[index] for stage in layout.stages_of(place).values() for index in stage)
        middle[kinds] = place * layout.ranks // layout.pipeline
    return tuple(sorted({0, *middle.values(), layout.ranks - 1}))


def _step(
    job: Job,
    spec: ModelSpec,
    pairs: bool,
    mesh: Mesh,
    batching: MicroBatching,
    precision: str,
    fake: FakeTensors,
    where: ModuleTracker,
) -> int:
    with FakeStorage(fake):
        connect(mesh, job, _CPU)
        engine = build_engine(
            job,
            spec,
            choose_loss(job, spec, pairs),
            mesh,
            Compute(_CPU, precision),
            batching.recompute,
            batching.full_sharding,
        )
    if swaps_weights(engine.loss) or engine.loss.reference == "teacher":  # the model stands in for them
        engine.reference = lambda: nullcontext(engine)
    for module in engine.modules.modules():
        if isinstance(module, MoE):
            module.dispatch = EvenDispatch
    batch = _mock_batch(job, spec, engine, batching.tokens)
    where.follow(engine.stages.values())
    with fake:
        optimizer = OPTIMIZERS[job.optimizer.kind](engine.modules, job.optimizer)
        where.now = "at the start of the step"
        train_step(engine, optimizer, batch, job.optimizer.lr, 1, FIRST_LOSS_SCALE if precision == "fp16" else 1.0)
    return len(batch.packs)


def _mock_batch(job: Job, spec: ModelSpec, engine: Engine, budget: int) -> Batch:
    """A whole step is dealt. Of this rank's share, as few micro-batches are kept as reach all of the code."""
    examples, length, vocabulary = job.train.batch_size, job.data.example_len, spec.family.vocab_size
    if spec.family.has_position_table:  # rows may well be shorter than data.seq_len
        length = min(length, spec.config.max_positions or length)
    if answers := engine.loss.answers:
        examples, length = examples * answers.samples, length + answers.max_tokens
    corpus = MockCorpus("mock", "data.train", examples * length + 1, vocabulary)
    windows = _MockExamples("mock", [Stretch(corpus, range(examples))], Windowing(length), Restarts(), vocabulary)
    windows.kind = engine.loss.examples
    own = share_of(windows, np.arange(examples), Group(job.launch.groups))
    *earlier, last = engine.micro_batches(windows, own, budget, trains=True)
    lengths = windows.lengths(np.arange(examples))
    tokens = int(lengths.sum())
    return Batch([*earlier[: max(1, engine.mesh.pipeline.size - 1)], last], tokens, tokens, lengths)


class _MockExamples(Windows):
    """With whatever a loss reads beside the tokens. A window is both answers of a pair."""

    kind: ExampleKind

    @property
    def _sides(self) -> int:
        return 2 if self.kind in ("pairs", "ranked") else 1

    def segments(self, index: int) -> list[Segment]:
        (one,) = super().segments(index)
        by_token = dict.fromkeys(("advantage", "weight", "server", "stands_for"), np.ones(len(one.inputs)))
        extras = {"any": {}, "prompts": by_token}.get(self.kind, {"reference": 0.0, "is_good": 1.0})
        return [one._replace(extras=extras)] * self._sides

    def lengths(self, indices: Indices) -> Indices:
        return self._sides * super().lengths(indices)
