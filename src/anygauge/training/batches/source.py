"""All that the loop asks of whatever supplies its batches."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Protocol

from anygauge.checkpoint.store import Tensors
from anygauge.data.examples import Examples
from anygauge.data.order import Indices
from anygauge.job.errors import RunError
from anygauge.models.pack import Batch, Pack
from anygauge.parallel.mesh import Group
from anygauge.training.evaluation import Score


class NoBatch(RunError):
    """Every rank raises it together, and nothing has changed. So the run can save before it stops."""


class BatchSource(Protocol):
    """A step's batch must follow from the seed, the step's number and the weights, so that a resume repeats it."""

    def batch(self, step: int, replicas: Group) -> Batch:
        """With this rank's share of the examples. `replicas` are the fault-tolerant groups that divide the step."""

    def set_budget(self, tokens: int) -> None:
        """For a micro-batch. It is called before the first batch, and again when memory has run out."""

    def problem_ahead(self) -> str | None:
        """What will keep the next batch from being made. The run then saves, and stops."""

    def probes(self, step: int) -> Iterator[list[Pack]]:
        """A few short examples. Weights that give none of them a finite loss are not saved."""

    def score(self, dataset: Examples, rows: Indices, budget: int, stop: Callable[[], bool]) -> Score:
        """Of held-out examples."""

    def tensors(self, step: int) -> Tensors:
        """What a checkpoint must hold of it after all, such as samples that older weights wrote."""

    def epochs_after(self, step: int) -> Fraction | float: ...

    def examples_after(self, step: int) -> int: ...

    def close(self) -> None: ...
