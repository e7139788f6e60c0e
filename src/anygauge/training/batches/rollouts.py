"""Sampled answers to some prompts, and how they become examples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from anygauge.checkpoint.store import Checkpoint, Tensors
from anygauge.data.examples import Segment
from anygauge.data.order import Indices
from anygauge.generation.sampler import Completion
from anygauge.models.pack import UNTRAINED
from anygauge.parallel.placement import Piece

ROLE = "rollouts"  # in a checkpoint

Floats = NDArray[np.float64]
Extras = Mapping[str, float | Floats]  # of one answer: a value for all of its tokens, or one for each


@dataclass
class Rollouts:
    """Each prompt has as many answers, which are neighbours. Their tokens lie end to end."""

    step: Indices  # [1]: that which they were sampled for
    rows: Indices  # the prompts, in their data set
    lengths: Indices  # [answers]
    ids: Indices  # [tokens]
    sampled: Floats  # [tokens]: their log-probabilities, as the sampler gave them
    entropies: Floats  # [answers], summed over the tokens
    rewards: Floats = field(default_factory=lambda: np.zeros(0))  # [answers, rewards]
    old: Floats = field(default_factory=lambda: np.zeros(0))  # [tokens]: our log-probabilities, before any update

    @classmethod
    def of(cls, step: int, rows: Indices, written: Sequence[Completion]) -> Self:
        return cls(
            np.array([step]),
            rows,
            np.array([len(each.ids) for each in written]),
            np.concatenate([each.ids for each in written]),
            np.concatenate([each.log_probabilities for each in written]),
            np.array([each.entropy for each in written]),
        )

    @classmethod
    def restored(cls, checkpoint: Checkpoint) -> Self | None:
        pieces = [Piece.whole(name, *shape) for name, shape in checkpoint.shapes_of(ROLE).items()]
        types = dict.fromkeys(("step", "rows", "lengths", "ids"), torch.int64)
        held = [(each, torch.empty(each.shape, dtype=types.get(each.name, torch.float64))) for each in pieces]
        checkpoint.restore({ROLE: held})
        return cls(**{piece.name: tensor.numpy() for piece, tensor in held}) if held else None

    def tensors(self) -> Tensors:
        arrays = ((each.name, getattr(self, each.name)) for each in fields(self))
        return {ROLE: [(Piece.whole(name, *each.shape), torch.tensor(each)) for name, each in arrays if each.size]}

    @property
    def count(self) -> int:
        """Of answers to each prompt."""
        return len(self.lengths) // len(self.rows)

    @cached_property
    def ends(self) -> Indices:
        return np.cumsum(self.lengths)

    def span(self, answer: int) -> slice:
        return slice(self.ends[answer] - self.lengths[answer], self.ends[answer])

    def examples(
        self, prompt: Indices, answers: Sequence[int], extras: Callable[[int], Extras], room: int
    ) -> Iterator[list[Segment]]:
        """As many answers as fit in `room` tokens share one copy of their prompt. Each keeps its last token.

        A segment's `example` is its answer's number, or -1.
        """
        for together in self._runs(answers, room - len(prompt) + 1):
            shared = len(prompt) - 1 if len(together) > 1 else 0
            segments = [self._segment(prompt, answer, extras(answer), shared) for answer in together]
            blank = dict.fromkeys(segments[0].extras, np.zeros(shared))
            yield [Segment(prompt[:shared], np.full(shared, UNTRAINED), -1, blank)] * bool(shared) + segments

    def _runs(self, answers: Sequence[int], room: int) -> list[list[int]]:
        runs, left = list[list[int]](), 0
        for answer in answers:
            if self.lengths[answer] > left:
                runs, left = [*runs, []], room
            runs[-1].append(answer)
            left -= self.lengths[answer]
        return runs

    def _segment(self, prompt: Indices, answer: int, extras: Extras, shared: int) -> Segment:
        ids, untrained = self.ids[self.span(answer)], len(prompt) - 1 - shared
        by_token = {name: np.pad(np.broadcast_to(each, len(ids)), (untrained, 0)) for name, each in extras.items()}
        targets = np.pad(ids, (untrained, 0), constant_values=UNTRAINED)
        return Segment(np.concatenate((prompt[shared:], ids[:-1])), targets, answer, by_token, shared)
