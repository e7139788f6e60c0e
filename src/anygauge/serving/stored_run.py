"""What a run's folder says about the run, finished or not, without opening any weights."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from anygauge.checkpoint.model_files import MODEL_CARD
from anygauge.checkpoint.run_folder import Record, RunFolder
from anygauge.checkpoint.store import Checkpoint, DamagedCheckpoint
from anygauge.training.reporting.metrics import Line, read_metrics
from anygauge.training.reporting.model_card import ModelCard
from anygauge.training.steering.finding import open_run


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    record: Record
    lines: list[Line]
    step: int  # of the weights in model/. With none there yet, the last that was logged
    tokens: int | None  # up to that step

    @classmethod
    def open(cls, path: Path) -> Self:
        folder, record = open_run(path)
        lines = list(read_metrics(folder))
        step, tokens = _in_model(folder) or (lines[-1]["step"] if lines else 0, None)
        each_step = [line["tokens"] for line in lines if "tokens" in line and line["step"] <= step]
        return cls(folder, record, lines, step, tokens or (sum(each_step) if len(each_step) == step else None))


def _in_model(run: RunFolder) -> tuple[int, int | None] | None:
    """The card comes first, since a run that goes on has later checkpoints, and one that is done may have none left."""
    if not run.model_files.exist():
        return None
    with suppress(OSError, ValueError):
        card = ModelCard(text=(run.model / MODEL_CARD).read_text(encoding="utf-8"))
        if step := card.trained("steps"):
            return step, card.trained("tokens")
    with suppress(DamagedCheckpoint, IndexError):
        progress = Checkpoint(run.checkpoints.path(run.checkpoints.steps()[-1])).progress
        return (progress.best_step, None) if progress.best_step else (progress.step, progress.tokens)
    return None
