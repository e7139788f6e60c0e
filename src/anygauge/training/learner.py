"""This rank's model, optimizer and batches. It takes a step or an evaluation when the loop asks for one."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from anygauge.checkpoint.store import Checkpoint, Tensors
from anygauge.data.examples import Examples
from anygauge.data.order import Indices
from anygauge.job.schema import Job
from anygauge.kernels.dropout import seed_of
from anygauge.metrics.answer import Response
from anygauge.models.pack import Batch
from anygauge.optim import Optimizer
from anygauge.parallel.mesh import Group
from anygauge.parallel.world import World
from anygauge.training.batches.source import BatchSource
from anygauge.training.engine import Engine
from anygauge.training.evaluation import Score, summed_loss
from anygauge.training.graphs import Graphs, most_tokens
from anygauge.training.groups import ReplicaGroups
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.retreat import Retreat
from anygauge.training.step import train_step
from anygauge.training.task import Task

T = TypeVar("T")


class StepPlan(NamedTuple):
    step: int
    steps_left: int
    update: int  # its number among the steps that were not skipped
    lr: float
    loss_scale: float
    replicas: Group


class Stepped(NamedTuple):
    batch: Batch
    seconds_waited: float  # for the batch
    figures: dict[str, float]  # the loss, the gradient norm and the other metrics; none if a replica group failed


@dataclass
class Learner:
    job: Job
    engine: Engine
    optimizer: Optimizer
    source: BatchSource
    groups: ReplicaGroups
    retreat: Retreat
    reporter: Reporter

    def __post_init__(self) -> None:
        lora, stages = self.job.lora, self.engine.stages.values()
        self._drops_out = bool(lora and lora.dropout) or any(stage.may_drop_out for stage in stages)
        self._set_up()

    def step(self, plan: StepPlan) -> Stepped:
        started = time.perf_counter()
        batch = self.source.batch(plan.step, plan.replicas)
        waited, numbers = time.perf_counter() - started, (plan.lr, plan.update, plan.loss_scale)
        if self._drops_out:
            self._seed_dropout(plan)
        if self._graphs:
            outcome: torch.Tensor | None = self._graphs.step(batch, *numbers, plan.steps_left)
        else:
            outcome = train_step(self.engine, self.optimizer, batch, *numbers, self.groups)
        names = ("loss", "grad_norm", *self.engine.metrics.names)
        figures = {} if outcome is None else {**dict(zip(names, outcome.tolist(), strict=True)), **batch.figures}
        self.optimizer.updating = False
        return Stepped(batch, waited, figures)

    def score(self, dataset: Examples, rows: Indices, stop: Callable[[], bool]) -> Score:
        return self._beside_graphs(partial(self.source.score, dataset, rows, self.retreat.evaluation_tokens, stop))

    def answers(
        self, task: Task, dataset: Examples, rows: Indices, world: World, stop: Callable[[], bool]
    ) -> list[Response]:
        def work() -> list[Response]:
            self.engine.evaluating(True)
            answers = task.answers(self.engine.stages[0], dataset, rows, self.reporter, world, stop)
            self.engine.evaluating(False)
            return answers

        return self._beside_graphs(work)

    def weights_work(self, step: int) -> bool:
        """An update can be finite and still wreck the model."""
        losses = (self._beside_graphs(partial(summed_loss, self.engine, packs)) for packs in self.source.probes(step))
        return any(map(math.isfinite, losses))

    def restore(self, checkpoint: Checkpoint) -> None:
        """In place, so that a CUDA graph still finds its tensors."""
        self.engine.evaluating(False)  # which drops gathered and cast copies of the weights
        checkpoint.restore(self.optimizer.tensors())

    def tensors(self, step: int) -> Tensors:
        """What this rank is to write of a checkpoint."""
        return self.optimizer.tensors(self.engine.mesh) | self.source.tensors(step)

    def abandon(self) -> bool:
        """After running out of memory. Returns whether this process can go on.

        It can't if other ranks wait in a collective, if FSDP2 is in the middle of a pass, or after half an update.
        """
        self._close_graphs()
        mesh = self.engine.mesh
        if mesh.world.size > 1 or self.job.launch.groups > 1 or mesh.fsdp or self.optimizer.updating:
            return False
        self.engine.abandon_step()
        return True

    def shrink(self, when: str) -> bool:
        """Takes smaller micro-batches or more recomputation from now on, if the job leaves any."""
        if smaller := self.retreat.smaller():
            self.reporter.warn(self.retreat.take(smaller, when))
            self._set_up()
        return smaller is not None

    def close(self) -> None:
        self.source.close()
        self._close_graphs()

    def _set_up(self) -> None:
        batching, engine = self.retreat.batching, self.engine
        engine.lanes, engine.casts_once = batching.lanes, batching.casts_once
        for stage in engine.stages.values():
            stage.recompute = batching.recompute
        self.source.set_budget(batching.tokens)
        small = min(most_tokens(engine), batching.tokens)
        self._graphs = Graphs(engine, self.optimizer, small, self.reporter) if small else None

    def _seed_dropout(self, plan: StepPlan) -> None:
        """By the step, so that a checkpoint needs no generator state."""
        seed, replica, world = self.job.train.seed, plan.replicas.rank, self.engine.mesh.world
        torch.manual_seed(seed_of(f"{seed}/dropout {plan.step} {replica * world.size + world.rank}"))
        for stage in self.engine.stages.values():
            stage.seed_dropout(f"{seed} {plan.step} {replica}")

    def _beside_graphs(self, work: Callable[[], T]) -> T:
        return self._graphs.with_room(work) if self._graphs else work()

    def _close_graphs(self) -> None:
        if self._graphs:
            self._graphs.close()
