"""Replays small steps as CUDA graphs, since launching their kernels one by one takes longer than running them.

Whether a step is padded to a bucket depends on that step alone, and a replay runs the very kernels of the padded step.
So it makes no difference to the result which steps were captured, or where a run was resumed.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from anygauge.devices import capture
from anygauge.devices.device import kind_of
from anygauge.job.errors import first_line
from anygauge.job.schema import OF_WHOLE_LAYERS, Job
from anygauge.kernels import dispatch
from anygauge.kernels.dispatch import Fast
from anygauge.memory.buckets import padded_tokens, tokens_worth_a_graph
from anygauge.models.language_model import LanguageModel
from anygauge.models.loss import Loss
from anygauge.models.objective import Objective
from anygauge.models.pack import UNTRAINED, Batch, Pack
from anygauge.optim import OPTIMIZERS, Optimizer
from anygauge.training.engine import Engine
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.step import train_step

_REPLAYS_THAT_REPAY = 10  # a capture is put at five steps' time, and a replay at half of one
_NUMBERS = 5

T = TypeVar("T")
# The examples' lengths as the host is told them. Unless they are equal, they give only their sum and a bound on each.
Bucket = tuple[int, ...]


def suits_graphs(job: Job, model: LanguageModel, loss: Loss) -> bool:
    """Whether the job's steps could be captured, given the right device and kernels."""
    parallel, config = job.parallel, model.config
    alone = model.mesh.world.size == job.launch.groups == 1
    needs_host = parallel.offload_optimizer or parallel.offload_activations or config.drops_out
    needs_host = needs_host or job.train.log_layers_every is not None  # it chooses the steps that measure them
    needs_host = needs_host or job.data.reset_positions is not None  # a graph's inputs have no position ids
    can = "cuda_graphs" in model.supports and loss.capturable and config.capturable
    has_one_schedule = all(group.min_lr is None for group in job.optimizer.param_groups)
    can = can and has_one_schedule and OPTIMIZERS[job.optimizer.kind].capturable
    return parallel.cuda_graphs and alone and can and not needs_host and model.objective == Objective()


def most_tokens(engine: Engine) -> int:
    """In a step that is worth a graph, or 0 if this run takes none."""
    if not dispatch.allows(Fast.CUDA_GRAPHS, engine.device):
        return 0
    model = engine.stages[0]
    if model.recompute in OF_WHOLE_LAYERS:  # it saves and restores the generator, which only the host can
        return 0
    limits = (each.most_tokens_in_a_graph(model.device) for each in model.config.sublayer_configs)
    return int(min(tokens_worth_a_graph(model.config), *limits))


def bucket_of(lengths: tuple[int, ...]) -> Bucket:
    """The tokens are padded, and there is one size to each doubling of the examples."""
    tokens = sum(lengths)
    padded = padded_tokens(tokens)
    if padded == tokens and len(set(lengths)) == 1:
        return lengths
    return (padded,) + (0,) * (2 ** (len(lengths) - 1).bit_length() - 1)


class StaticStep:
    """A step's inputs at fixed addresses. `arguments` are `train_step`'s from the batch on, each number a tensor."""

    def __init__(self, bucket: Bucket, device: torch.device) -> None:
        size, examples = sum(bucket), len(bucket)
        self._sections = [8 * size, 8 * size, 8 * size, 4 * (examples + 1), 4 * size, 4 * _NUMBERS]
        self._buffer = torch.empty(sum(self._sections), dtype=torch.uint8, device=device)
        tokens, positions, targets, offsets, sources, numbers = self._parts(self._buffer)
        trained_tokens, real_tokens, *rest = numbers
        absent: Any = None  # a layer that read the host's copy of the pack would bake it into the graph
        pack = Pack(tokens, positions, offsets, bucket, torch.arange(size, device=device), targets, absent, absent)
        pack.extras["source"] = sources
        self.arguments: tuple[Any, ...] = (Batch([pack], trained_tokens, real_tokens), *rest)

    def fill(self, batch: Batch, lr: float, update: int, loss_scale: float) -> None:
        """With one copy. The padding lengthens the last example, so no real token sees it."""
        (pack,), pinned = batch.packs, kind_of(self._buffer.device).streams
        host = torch.empty(len(self._buffer), dtype=torch.uint8, pin_memory=pinned)
        tokens, positions, targets, offsets, sources, numbers = (part.numpy() for part in self._parts(host))
        real, examples = len(pack.tokens), len(pack.lengths)
        tokens[:real], tokens[real:] = pack.whole.tokens, 0
        positions[:real], positions[real:] = pack.whole.positions, np.arange(len(tokens) - real) + pack.lengths[-1]
        targets[:real], targets[real:] = pack.whole.targets, UNTRAINED
        offsets[:examples], offsets[examples:] = pack.offsets.numpy()[:-1], len(tokens)
        sources[:real], sources[real:] = pack.whole.by_token.get("source", 0), 0
        numbers[:] = batch.trained_tokens, batch.tokens, lr, update, loss_scale
        self._buffer.copy_(host, non_blocking=True)

    def _parts(self, buffer: torch.Tensor) -> list[Any]:
        types = (torch.int64, torch.int64, torch.int64, torch.int32, torch.float32, torch.float32)
        return [part.view(dtype) for part, dtype in zip(buffer.split(self._sections), types, strict=True)]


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
