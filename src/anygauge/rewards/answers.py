"""What a reward is given, and what it returns."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anygauge.data.datasets.prompts import PromptRow


class SampledAnswer(NamedTuple):
    row: PromptRow
    ids: list[int]  # with the stop token, unless it was cut
    text: str  # without special tokens
    final: str  # without its reasoning, and the spaces around it


@dataclass
class Scoring:
    """One call of the rewards. The three numbers are named as in transformers' `TrainerState`."""

    global_step: int  # those before this one
    max_steps: int
    epoch: float
    # What a user's function has logged: numbers, and a value for each answer.
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)


# A number for each answer, or None where it does not apply.
Reward = Callable[[Sequence[SampledAnswer], Scoring], Sequence[Any] | Awaitable[Sequence[Any]]]
