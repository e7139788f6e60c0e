"""A user's function as a reward. It is called as TRL calls it."""

import copy
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from anygauge.job.errors import InputError
from anygauge.rewards.answers import SampledAnswer, Scoring

_GIVEN = ("prompts", "completions", "completion_ids")
_OFFERED = ("trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class OwnReward:
    function: Callable[..., Any]

    def check(self, name: str, columns: Collection[str]) -> None:
        """Without calling it, since a call may cost money or change its state."""
        try:
            inspect.signature(self.function).bind(**self._taken(dict.fromkeys((*_GIVEN, *_OFFERED, *columns))))
        except TypeError as error:
            raise InputError(
                f"Can't call the reward {name}: {error}. It is given prompts, completions, completion_ids and the "
                f"data's other columns by name: {', '.join(columns) or 'there are none'}."
            ) from None

    def __call__(self, answers: Sequence[SampledAnswer], scoring: Scoring) -> Any:
        values: dict[str, Any] = {name: [each.row.columns[name] for each in answers] for name in answers[0].row.columns}
        values["prompts"] = [each.row.prompt for each in answers]
        values["completion_ids"] = [each.ids for each in answers]
        values["completions"] = [
            each.text if isinstance(each.row.prompt, str) else [{"role": "assistant", "content": each.text}]
            for each in answers
        ]
        values = copy.deepcopy(self._taken(values))  # a function may change what it is given
        values["trainer_state"] = scoring
        values["log_metric"] = lambda name, value: scoring.metrics.setdefault(str(name), []).append(float(value))
        values["log_extra"] = lambda column, values: scoring.extras.update({str(column): list(values)})
        return self.function(**self._taken(values))

    def _taken(self, values: dict[str, Any]) -> dict[str, Any]:
        """A function without `**kwargs` gets only what it names."""
        parameters = inspect.signature(self.function).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return {name: value for name, value in values.items() if takes_all or name in parameters}
