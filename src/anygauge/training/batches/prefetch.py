"""The batch source of a data set. It builds each step's batch on a thread, while the step before it runs."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from anygauge.checkpoint.store import Tensors
from anygauge.data.examples import Examples
from anygauge.data.order import Indices, Order
from anygauge.data.packing import share_of
from anygauge.job.errors import Fault, InputError
from anygauge.models.pack import Batch, Pack
from anygauge.parallel.mesh import Group
from anygauge.training.batches.marking import WithWeights, group_weights
from anygauge.training.engine import Engine
from anygauge.training.evaluation import Score, score

_PROBES = 3


class PrefetchLoader:
    def __init__(self, dataset: Examples, order: Order, engine: Engine, seconds: float) -> None:
        self._dataset, self._order, self._engine, self._budget = dataset, order, engine, 0
        self.epochs_after, self.examples_after = order.epochs_after, order.examples_after
        self._thread, self._seconds = ThreadPoolExecutor(1), seconds
        self._next: Future[Batch] | None = None
        self._expected: tuple[int, Group] | None = None

    def batch(self, step: int, replicas: Group) -> Batch:
        ready = self._next if self._expected == (step, replicas) else None
        wanted = ready or self._thread.submit(self._build, step, replicas)
        self._next, self._expected = self._thread.submit(self._build, step + 1, replicas), (step + 1, replicas)
        return self._ended(wanted).result()

    def set_budget(self, tokens: int) -> None:
        self._budget, self._expected = tokens, None

    def problem_ahead(self) -> str | None:
        """It waits for the next step's batch."""
        error = self._next and self._ended(self._next).exception()
        return str(error) if isinstance(error, InputError | OSError) else None

    def probes(self, step: int) -> Iterator[list[Pack]]:
        recent, engine = self._order.at(step), self._engine
        for row in recent[np.argsort(self._dataset.lengths(recent), kind="stable")[:_PROBES]]:
            yield list(engine.micro_batches(self._dataset, row[None], self._budget))

    def score(self, dataset: Examples, rows: Indices, budget: int, stop: Callable[[], bool]) -> Score:
        return score(self._engine, dataset, rows, budget, stop)

    def tensors(self, step: int) -> Tensors:
        return {}

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _ended(self, future: Future[Batch]) -> Future[Batch]:
        """The other ranks wait for this one without a limit, and its heartbeat goes on."""
        if not wait([future], self._seconds).done:
            rank = self._engine.mesh.world.rank
            raise Fault(f"Rank {rank} waited {self._seconds:g} s (launch.timeout) for its data to be read.")
        return future

    def _build(self, step: int, replicas: Group) -> Batch:
        indices, engine = self._order.at(step), self._engine
        own = share_of(self._dataset, indices, replicas)
        marked = engine.metrics.sources.marking(self._dataset)
        if size := engine.loss.group_size:
            marked = WithWeights(marked, group_weights(self._dataset, indices, size))
        packs = engine.micro_batches(marked, own, self._budget, trains=True)
        return self._dataset.batch(indices, list(packs))
