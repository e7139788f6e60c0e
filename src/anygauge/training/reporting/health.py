"""Signs that a run goes wrong, each with the key to change. A false alarm teaches users to ignore the rest."""

import bisect
import math
from collections import deque
from collections.abc import Callable, Iterable
from statistics import fmean, stdev, variance

from anygauge.job.schema import Job
from anygauge.training.reporting.metrics import Line

ENOUGH_STEPS = 20

# The loss of a few examples is mostly chance, so a level is judged on at least this many lines and examples.
_LINES, _EXAMPLES, _EXAMPLES_AT_THE_START = 10, 64, 8
_LOWER_THE_RATE = "Lower optimizer.lr to a tenth or add schedule.warmup_ratio=0.1, and start again with --overwrite."
_REWARD_LINES = 5
# By metric: the mean over that many lines which is too high, and what it means.
_REWARD_SIGNS = {
    "equal_group_share": (
        0.97,
        "The answers to each prompt all get the same reward, so there is nothing to learn from. Read samples.jsonl. "
        "If all are wrong, fine-tune on a few right answers first, or add a reward for a part of the task. If all are "
        "right, the prompts are too easy.",
    ),
    "cut_share": (0.95, "Nearly every answer is cut before its end. If they need more room, raise grpo.max_tokens."),
    "server_gap": (
        0.2,
        "The server's log-probabilities are far from ours. Check that it serves model.source, and that it was started "
        "with --logprobs-mode processed_logprobs.",
    ),
}


def too_short(job: Job, steps: int | None) -> list[str]:
    """A warning, unless the user counted the steps out."""
    is_counted = job.train.steps or job.train.tokens or job.train.examples
    if steps is None or steps >= ENOUGH_STEPS or is_counted or not job.optimizer.lr:
        return []
    return [
        f"The run has only {steps} step{'s' * (steps > 1)}, which is too few to learn much. Raise train.epochs or "
        "lower train.batch_size, and try a higher optimizer.lr. `anygauge tune MODEL DATA` chooses all three."
    ]


class Health:
    """Reads a run's metrics as they are written.

    `vocabulary` is None unless the loss is a cross-entropy that training should lower. `followed` names the score that
    the user cares for. `earlier` has the lines from before a resume, or is None if those were of other data.
    """

    def __init__(
        self,
        job: Job,
        vocabulary: int | None,
        earlier: Iterable[Line] | None,
        warn: Callable[[str], None],
        followed: str = "loss",
    ) -> None:
        self._job, self._warn, self._followed, self._is_whole = job, warn, followed, earlier is not None
        self._chance = math.log(vocabulary) if vocabulary else None  # the loss of a uniform guess
        self._window = max(_LINES, math.ceil(_EXAMPLES / job.train.batch_size))
        self._first_lines = math.ceil(_EXAMPLES_AT_THE_START / job.train.batch_size)
        self._few = max(3, self._first_lines)
        self._losses: list[float] = []
        self._steps: list[int] = []  # of those
        self._evaluations: list[Line] = []
        self._first_step = self._step = 0
        self._lowest_level = math.inf  # that a whole window of losses stayed under
        self._has_warned = False
        for line in earlier or ():
            self._add(line)

    def see(self, line: Line) -> None:
        """Warns once, as soon as the run diverges."""
        self._add(line)
        if not self._has_warned and len(self._losses) > self._few and (rise := self._divergence()):
            self._has_warned = True
            self._warn(f"The run is diverging at step {self._step:,}: {rise}. Ctrl-C stops it. {_LOWER_THE_RATE}")

    def conclude(self) -> None:
        if not self._losses or not self._job.optimizer.lr:
            return
        if rise := self._divergence() or self._held_out_divergence():
            self._warn(f"The run diverged: {rise}. {_LOWER_THE_RATE}")
        elif problem := self._overfitting() or self._flatness():
            self._warn(problem)

    def _add(self, line: Line) -> None:
        if line.get("eval_loss") is not None:
            self._evaluations.append(line)
        if line.get("loss") is not None:
            if line["step"] <= self._step:  # the run has been rewound
                del self._losses[(kept := bisect.bisect_left(self._steps, line["step"])) :], self._steps[kept:]
                self._evaluations = [each for each in self._evaluations if each["step"] < line["step"]]
            self._losses.append(line["loss"])
            self._steps.append(line["step"])
            self._first_step, self._step = self._first_step or line["step"], line["step"]
            if len(self._losses) % self._window == 0:
                self._lowest_level = min(self._lowest_level, max(self._losses[-self._window :]))

    def _divergence(self) -> str | None:
        """A spike that passes is none: every one of the latest losses must be far too high."""
        losses, start = self._losses, max(self._losses[: self._first_lines])
        if not self._job.optimizer.lr:
            return None
        if self._chance:
            # New weights may start above chance. A first line that was logged late may have diverged already.
            starts_higher = self._first_step == 1 and losses[0] > 1.1 * self._chance
            count = min(self._few, len(losses) // 2 or 1)
            limit = 3 * losses[0] if starts_higher else (1.5 if count == self._few else 3) * self._chance
            if min(losses[-count:]) > limit:
                before = f"rose from {losses[0]:.3g} to" if losses[0] < limit else "is"
                return f"the loss {before} {losses[-1]:.3g}, where guessing scores {self._chance:.3g}"
        if self._job.data.shuffle and len(losses) > self._window:  # rows in their own order may just get harder
            for level, factor in ((start, 2), (self._lowest_level, 1.5)):
                if min(losses[-self._window :]) > factor * abs(level) + 1:
                    return f"the loss rose from {level:.3g} to {losses[-1]:.3g}"
        return None

    def _held_out_divergence(self) -> str | None:
        """The same rows each time, so this needs no long run."""
        scores = [line["eval_loss"] for line in self._evaluations]
        if scores and scores[-1] > 1.5 * abs(scores[0]) + 0.5 and self._losses[-1] > self._losses[0]:
            return f"the held-out loss rose from {scores[0]:.3g} to {scores[-1]:.3g}, and the training loss rose too"
        return None

    def _overfitting(self) -> str | None:
        if not self._evaluations or self._job.train.keep_best:
            return None
        first, last = self._evaluations[0], self._evaluations[-1]
        lowest = min(self._evaluations, key=lambda line: line["eval_loss"])
        # A preference loss rises with the margins even while more pairs are ranked right.
        to_beat = (lowest if self._chance else first)["eval_loss"]
        if last["eval_loss"] <= 1.1 * abs(to_beat) + 0.05 or self._fall()[0] < 0.1:
            return None
        tasks = [key for key in last if key.startswith("eval_") and key != "eval_loss" and "/" not in key]
        for key in tasks if self._followed == "loss" else [f"eval_{self._followed}"]:
            began, then, now = (line.get(key) or 0 for line in (first, lowest, last))
            if now >= then and now > began:
                return None
        keeping = "train.keep_best=true" + " train.eval_every=0.1" * (self._job.train.eval_every is None)
        length = next((key for key in ("steps", "tokens", "examples") if getattr(self._job.train, key)), "epochs")
        return (
            f"The run overfits: the training loss fell, but the held-out loss rose from {lowest['eval_loss']:.3g} at "
            f"step {lowest['step']:,} to {last['eval_loss']:.3g}. Lower train.{length}, set {keeping}, or add data."
        )

    def _flatness(self) -> str | None:
        losses, scores = self._losses, [line["eval_loss"] for line in self._evaluations]
        if not (self._chance and self._is_whole and self._step >= ENOUGH_STEPS) or losses[0] < 0.1:
            return None
        fall, error = self._fall()
        if len(scores) > 1:
            after = scores[-1]
            is_flat = all(abs(score - scores[0]) < 0.01 * scores[0] for score in scores) and fall < 0.01 + 2 * error
        else:
            after = fmean(last := losses[-len(losses) // 4 :])
            # Most of a fine-tune's fall may come in its first few steps, where noise can hide it.
            began_level = self._first_step == 1 and len(last) > 2 and max(losses[:3]) + 2 * stdev(last) < 1.1 * after
            is_flat = self._job.data.shuffle and began_level and fall < 0.01 and abs(fall) + 2 * error < 0.05
        if not is_flat:
            return None
        return (
            f"The loss stayed flat, at about {after:.3g}, so the model has learned little. Raise optimizer.lr three to "
            "ten times, and check with `anygauge prepare` that the right tokens train."
        )

    def _fall(self) -> tuple[float, float]:
        """From the first quarter of the losses to the last, as a share of the first, and its standard error."""
        count = len(self._losses) // 4 or 1
        first, last = self._losses[:count], self._losses[-count:]
        level = abs(fmean(first)) or 1.0
        error = math.sqrt((variance(first) + variance(last)) / count) if count > 2 else math.inf
        return (fmean(first) - fmean(last)) / level, error / level


def reward_health(warn: Callable[[str], None]) -> Callable[[Line], None]:
    """A listener for the metrics, which tells each sign that GRPO can't learn once."""
    recent = {key: deque[float](maxlen=_REWARD_LINES) for key in _REWARD_SIGNS}

    def see(line: Line) -> None:
        for key in [each for each in recent if line.get(each) is not None]:
            recent[key].append(line[key])
            if len(recent[key]) == _REWARD_LINES and fmean(recent[key]) > _REWARD_SIGNS[key][0]:
                warn(_REWARD_SIGNS[key][1])
                del recent[key]

    return see
