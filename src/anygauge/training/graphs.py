"""Replays small steps as CUDA graphs, since launching their kernels one by one takes longer than running them.

Whether a step is padded to a bucket depends on that step alone, and a replay runs the very kernels of the padded step.
So it makes no difference to the result which steps were captured, or where a run was resumed.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from anygauge.devices import capture
from anygauge.job.errors import first_line
from anygauge.job.schema import Job
from anygauge.kernels import dispatch
from anygauge.kernels.dispatch import Fast
from anygauge.memory.buckets import tokens_worth_a_graph
from anygauge.models.language_model import LanguageModel
from anygauge.models.loss import Loss
from anygauge.models.objective import Objective
from anygauge.models.pack import Batch
from anygauge.optim import OPTIMIZERS, Optimizer
from anygauge.training.engine import Engine
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.static_step import Bucket, StaticStep, bucket_of
from anygauge.training.step import train_step

_REPLAYS_THAT_REPAY = 10  # a capture is put at five steps' time, and a replay at half of one

T = TypeVar("T")


def suits_graphs(job: Job, model: LanguageModel, loss: Loss) -> bool:
    """Whether the job's steps could be captured, given the right device and kernels."""
    parallel, config = job.parallel, model.config
    alone = model.mesh.world.size == job.launch.groups == 1
    needs_host = parallel.offload_optimizer or parallel.offload_activations or config.drops_out
    can = "cuda_graphs" in model.supports and loss.capturable and config.capturable
    has_one_schedule = all(group.min_lr is None for group in job.optimizer.param_groups)
    can = can and has_one_schedule and OPTIMIZERS[job.optimizer.kind].capturable
    return parallel.cuda_graphs and alone and can and not needs_host and model.objective == Objective()


def most_tokens(engine: Engine) -> int:
    """In a step that is worth a graph, or 0 if this run takes none."""
    if not dispatch.allows(Fast.CUDA_GRAPHS, engine.device):
        return 0
    model = engine.stages[0]
    if model.recompute == "full":  # it saves and restores the generator, which only the host can
        return 0
    limits = (each.most_tokens_in_a_graph(model.device) for each in model.config.sublayer_configs)
    return int(min(tokens_worth_a_graph(model.config), *limits))


class Graphs:
    """Takes a run's steps on its one rank, and pads those of up to `tokens`."""

    def __init__(self, engine: Engine, optimizer: Optimizer, tokens: int, reporter: Reporter) -> None:
        self._engine, self._optimizer, self._tokens, self._reporter = engine, optimizer, tokens, reporter
        self._recorder: capture.Recorder | None = capture.Recorder(engine.device)
        self._inputs: dict[Bucket, StaticStep] = {}
        self._replays: dict[Bucket, capture.Work] = {}
        self._seen, self._steps = Counter[Bucket](), 0

    def step(self, batch: Batch, lr: float, update: int, loss_scale: float, steps_left: int) -> Tensor:
        self._steps += 1
        if len(batch.packs) > 1 or sum(bucket := bucket_of(batch.packs[0].lengths)) > self._tokens:
            return self.with_room(partial(self._take, batch, lr, update, loss_scale))
        if bucket not in self._inputs:
            self._inputs[bucket] = self.with_room(partial(StaticStep, bucket, self._engine.device))
        self._inputs[bucket].fill(batch, lr, update, loss_scale)
        if bucket in self._replays:
            self._optimizer.updating = True
            return self._replays[bucket]()
        work: capture.Work = partial(self._take, *self._inputs[bucket].arguments)
        repays = self._seen[bucket] / self._steps * steps_left >= _REPLAYS_THAT_REPAY
        self._seen[bucket] += 1
        outcome = self.with_room(lambda: self._recorder.rehearse(work) if self._recorder and repays else work())
        if self._recorder and repays and (problem := self._capture(self._recorder, bucket, work)):
            self._give_up(f"A step could not be captured ({problem})")
        return outcome

    def with_room(self, work: Callable[[], T]) -> T:
        """Nothing else can use the graphs' memory, so work that runs out is done again without them."""
        try:
            return work()
        except torch.OutOfMemoryError:
            if not self._replays or self._optimizer.updating:
                raise
        self._give_up("The device's memory ran out")
        torch.manual_seed(torch.initial_seed())  # the step's, for the same dropout
        return work()

    def close(self) -> None:
        self._replays.clear()
        if self._recorder:
            self._recorder.close()
        self._recorder = None

    def _take(self, batch: Batch, lr: float, update: int, loss_scale: float) -> Tensor:
        outcome = train_step(self._engine, self._optimizer, batch, lr, update, loss_scale)
        assert outcome is not None
        return outcome

    def _capture(self, recorder: capture.Recorder, bucket: Bucket, work: capture.Work) -> str | None:
        """Returns what went wrong. The error itself would keep the step's tensors alive."""
        try:
            self._replays[bucket] = recorder.capture(work)
        except Exception as error:
            return first_line(error.__context__ or error)
        return None

    def _give_up(self, reason: str) -> None:
        self._engine.abandon_step()
        self.close()
        self._reporter.note(f"{reason}, so the run goes on without CUDA graphs.")
