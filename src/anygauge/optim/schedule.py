"""The learning rate as a function of the step."""

import math
from collections.abc import Callable

from anygauge.data.order import Order, share
from anygauge.job.schedule_keys import ScheduleSection
from anygauge.job.schema import Job

Clock = Callable[[int], int]  # how far a run is after so many steps

_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "sqrt": lambda done: 1 - math.sqrt(done),
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 * math.pow(0.5, done) - 1,
}


def steps_of_epochs(job: Job, order: Order, examples: int) -> int:
    epochs, batch = job.train.epochs, job.train.batch_size
    if job.schedule.rounding == "up":
        return order.steps_for(epochs)
    if job.data.mode == "packs":
        return max(1, int(max(1, examples // batch) * epochs))
    return math.ceil(examples * epochs / batch)


def warmup_fills_run(schedule: ScheduleSection, steps: int, examples_after: Clock) -> bool:
    clock = _clock(schedule, examples_after)
    return clock(steps - 1) < _warmup(schedule, steps, clock)


def learning_rate(schedule: ScheduleSection, peak: float, step: int, steps: int, examples_after: Clock = int) -> float:
    """The rate of `step`, counted from 1, in a run of `steps`."""
    clock = _clock(schedule, examples_after)
    before, warmup = clock(step - 1), _warmup(schedule, steps, clock)
    if before < warmup:
        ahead = 0 if schedule.warmup_from_zero else clock(step) - before
        return schedule.start_lr + (peak - schedule.start_lr) * (before + ahead) / (warmup + ahead)
    if schedule.shape == "constant":
        return peak
    end = schedule.end_examples or clock(schedule.end_step or steps)
    if before > end or end <= warmup:
        return schedule.min_lr
    asked = schedule.decay_steps or 0
    last_steps = asked * (clock(steps) - clock(steps - 1)) if asked >= 1 else share(asked, math.ceil(end - warmup))
    decay = min(schedule.decay_examples or last_steps or end, end - warmup)
    if schedule.shape == "inverse_sqrt":
        return max(schedule.min_lr, peak * min(1, math.sqrt(max(end - decay, 1) / max(before, 1))))
    done = max(0, before - (end - decay)) / decay
    return peak - (peak - schedule.min_lr) * (1 - _SHAPES[schedule.shape](min(done, 1)))


def _clock(schedule: ScheduleSection, examples_after: Clock) -> Clock:
    return examples_after if schedule.warmup_examples or schedule.decay_examples or schedule.end_examples else int


def _warmup(schedule: ScheduleSection, steps: int, clock: Clock) -> float:
    return schedule.warmup_examples or clock(schedule.warmup_steps or _share_to_warm_up(schedule, steps))


def _share_to_warm_up(schedule: ScheduleSection, steps: int) -> int:
    if schedule.rounding == "up":
        count = share(schedule.warmup_ratio, steps)
    else:
        count = 2 if (count := int(schedule.warmup_ratio * steps)) == 1 else count
    return min(count, schedule.max_warmup_steps or count)
