"""What a loss is given, and what it must offer. The losses themselves are in `losses/`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from anygauge.kernels.head_divergence import Logits
from anygauge.kernels.head_loss import ZLoss
from anygauge.models.objective import LossContext
from anygauge.models.pack import UNTRAINED, WEIGHT, Batch, Pack, upload
from anygauge.parallel.collectives import all_reduce, paired
from anygauge.parallel.mesh import Mesh

# How a file's rows are read. `any` is whatever they turn out to be. `ranked` is pairs, as a reward model takes them.
ExampleKind = Literal["any", "pairs", "ranked", "labelled", "prompts"]
# `base` is this model with LoRA switched off, and `start` this model before the first step.
ReferenceKind = Literal["none", "base", "start", "teacher"]


class Head:
    """A model's output layer, at the trained places of one micro-batch."""

    def __init__(self, pack: Pack, mesh: Mesh) -> None:
        self.pack, self.mesh = pack, mesh
        self.token_losses: Tensor | None = None  # `cross_entropy` leaves its terms here, if the pack has their sources
        self.z_loss: ZLoss | None = None  # if a loss sets it, `cross_entropy` has its gradient too

    def cross_entropy(self, expected_gradient: float = 1.0) -> Tensor:
        """Summed over this rank's targets. `expected_gradient` is the factor that will be put on the result."""
        self.token_losses = -self.log_probabilities()
        return self.summed(self.token_losses)

    def summed(self, by_target: Tensor) -> Tensor:
        """With each target's weight, if the pack has those."""
        weights = self.pack.extras.get(WEIGHT)
        return (by_target if weights is None else by_target * weights).sum()

    def log_probabilities(self, temperature: float = 1.0) -> Tensor:
        """Of each of this rank's targets. It costs more than `cross_entropy`, which needs the logits only once."""
        raise NotImplementedError

    def logits(self, temperature: float = 1.0) -> Logits:
        """A teacher's, for another head's `divergence`."""
        raise NotImplementedError

    def divergence(self, teacher: Logits, reverse: bool, temperature: float, expected_gradient: float) -> Tensor:
        """KL(teacher, this head), or the reverse, summed over this rank's targets."""
        raise NotImplementedError

    def rewards(self) -> Tensor:
        """A reward model's number for each segment. That head has nothing else."""
        raise NotImplementedError

    def sequence_log_probabilities(self) -> Tensor:
        """Of each segment's targets together."""
        return self.by_segment(self.log_probabilities())

    def by_segment(self, by_target: Tensor) -> Tensor:
        """The sum over each segment's targets. Every context rank gets them all."""
        return paired((self._members * by_target).sum(1), self.mesh.context, all_reduce, all_reduce)

    def by_target(self, by_segment: Tensor) -> Tensor:
        """For each of this rank's targets, the value of its segment."""
        return by_segment @ self._members

    @cached_property
    def target_counts(self) -> Tensor:
        """Of each segment, over all context ranks."""
        whole = self.pack.whole
        counts = np.bincount(whole.segments, whole.targets != UNTRAINED)[: len(whole.examples)]
        return upload(counts.astype(np.float32), self.pack.tokens.device)

    @cached_property
    def _members(self) -> Tensor:
        """A product with ones and zeros sums in a fixed order, where an accelerator's index_add would not."""
        whole = self.pack.whole
        places = whole.places[self.mesh.context.rank]
        segments = whole.segments[places][whole.targets[places] != UNTRAINED]
        return upload((np.arange(len(whole.examples))[:, None] == segments).astype(np.float32), self.pack.tokens.device)


# What a model makes of its head. The context is None where nothing is to be recorded.
Readout = Callable[[Head, Pack, LossContext | None], Tensor]


class AnswerPlan(NamedTuple):
    """What a method samples for each prompt."""

    samples: int
    max_tokens: int
    temperature: float
    top_p: float = 1.0


class Loss(ABC):
    examples: ExampleKind = "any"
    metrics: tuple[str, ...] = ()  # what it records in the context. All ranks share one reduction, so they need names
    reference: ReferenceKind = "none"  # the model whose `of_reference` it finds in `pack.extras["reference"]`
    capturable = False  # whether it reads only the pack's tensors, so that a CUDA graph can replay it
    group_size: int | None = None  # if set, so many examples are averaged together, and its packs have weights

    @property
    def answers(self) -> AnswerPlan | None:
        """If its examples are prompts."""
        return None

    def summary(self) -> list[tuple[str, str]]:
        """Its lines in the run's summary."""
        return []

    def denominator(self, batch: Batch) -> int:
        """What the step's summed loss and metrics are divided by."""
        return batch.trained_tokens

    def of_reference(self, head: Head, pack: Pack, context: LossContext | None) -> Any:
        """What it needs of the reference model."""
        return head.sequence_log_probabilities()

    @abstractmethod
    def __call__(self, head: Head, pack: Pack, context: LossContext | None) -> Tensor:
        """This rank's share of the micro-batch's summed loss."""
