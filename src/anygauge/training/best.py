"""Which evaluation was the best, and when a run has waited long enough for a better one."""

import math

from anygauge.checkpoint.store import Progress
from anygauge.job.train_keys import TrainSection
from anygauge.training.reporting.metrics import Line


def count_evaluation(progress: Progress, line: Line, train: TrainSection) -> None:
    """A task metric often ties on a small set, and then the loss decides. The untrained model is no candidate."""
    if progress.step == 0 or not (train.keep_best or train.patience):
        return
    loss, score = line["eval_loss"], None if train.best_metric == "loss" else line[f"eval_{train.best_metric}"]
    to_beat = (-math.inf,) if progress.best_loss is None else (progress.best_score or 0, -progress.best_loss)
    if math.isfinite(loss) and (score or 0, -loss) > to_beat:
        progress.best_loss, progress.best_score, progress.evaluations_since_best = loss, score, 0
        progress.best_step = progress.step if train.keep_best else None
    else:
        progress.evaluations_since_best += 1


def forget_best(progress: Progress) -> None:
    progress.best_step = progress.best_loss = progress.best_score = None
    progress.evaluations_since_best = 0


def is_out_of_patience(progress: Progress, train: TrainSection) -> bool:
    return progress.evaluations_since_best >= (train.patience or math.inf)


def describe_best(progress: Progress, train: TrainSection) -> str:
    if progress.best_score is None:
        return f"the lowest held-out loss: {progress.best_loss:.4f}"
    return f"the highest held-out {train.best_metric}: {progress.best_score:.4f}"
