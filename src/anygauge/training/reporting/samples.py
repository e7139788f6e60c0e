"""samples.jsonl: the first group of each round of GRPO. Now and then the terminal shows its best and worst answer."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from anygauge.job.places import write_atomically
from anygauge.rewards.answers import SampledAnswer
from anygauge.training.reporting.reporter import Reporter

_TIMES_SHOWN, _CHARACTERS_SHOWN = 10, 200


class SampleLog:
    def __init__(self, path: Path, steps: int, reporter: Reporter) -> None:
        self._path, self._between, self._reporter = path, steps / _TIMES_SHOWN, reporter
        self._written, self._shown = math.inf, -math.inf

    def write(
        self,
        step: int,
        answers: Sequence[SampledAnswer],
        totals: list[float],
        rewards: list[dict[str, float]],
        extras: dict[str, list[Any]],
    ) -> None:
        """`extras` are what reward functions logged, from these answers on."""
        if step <= self._written:
            self._forget_from(step)
        with self._path.open("a", encoding="utf-8") as file:
            for number, (answer, total, own) in enumerate(zip(answers, totals, rewards, strict=True)):
                line = {name: each[number] for name, each in extras.items() if number < len(each)}
                line |= {"step": step, "prompt": answer.row.prompt, "answer": answer.text, "reward": _known(total)}
                line |= {f"reward/{name}": _known(value) for name, value in own.items()}
                print(json.dumps(line, ensure_ascii=False, default=str), file=file)
        self._written = step
        if step >= self._shown + self._between:
            self._shown = step
            self._show(answers, totals)

    def _show(self, answers: Sequence[SampledAnswer], totals: list[float]) -> None:
        ranked = sorted(range(len(answers)), key=totals.__getitem__)
        shown = {"best": ranked[-1], "worst": ranked[0]}
        facts = [(f"  {name}", f"{totals[at]:.3g}: {_short(answers[at].text)}") for name, at in shown.items()]
        self._reporter.facts([("Prompt", _short(answers[0].row.conversation[-1].content)), *facts])

    def _forget_from(self, step: int) -> None:
        """A resume takes again the steps after its checkpoint."""
        kept = []
        for text in self._path.read_bytes().splitlines() if self._path.is_file() else ():
            with suppress(ValueError, KeyError, TypeError):  # a kill may have cut the last line
                kept += [text.decode() + "\n"] * (json.loads(text)["step"] < step)
        write_atomically(self._path, "".join(kept))


def _known(value: float) -> float | None:
    return None if math.isnan(value) else value


def _short(text: str) -> str:
    line = text.replace("\n", "\\n")
    return line if len(line) <= _CHARACTERS_SHOWN else f"{line[:_CHARACTERS_SHOWN]} ..."
