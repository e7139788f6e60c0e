"""The mean of some of a run's checkpoints, as a model."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from anygauge.checkpoint.model_files import MODEL_CARD
from anygauge.checkpoint.run_folder import RunFolder, record_of
from anygauge.checkpoint.store import WEIGHTS, Checkpoint
from anygauge.job.errors import InputError
from anygauge.job.places import user_path
from anygauge.job.step_ranges import Steps, asked_ranges
from anygauge.parallel.placement import Piece
from anygauge.serving.export import drafted_folder
from anygauge.serving.saved_model import passing_folder
from anygauge.training.reporting.model_card import ModelCard
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.checkpoint_model import CheckpointModel
from anygauge.training.steering.finding import open_run, whole_checkpoint


class _Mean(Checkpoint):
    """The last of the checkpoints, with the mean of all as its weights. It holds one tensor at a time."""

    def __init__(self, checkpoints: list[Checkpoint]) -> None:
        super().__init__(checkpoints[-1].folder)
        self._all = checkpoints

    def weight(self, piece: Piece) -> Tensor:
        total = torch.zeros(piece.shape, dtype=torch.float64)
        for each in self._all:
            total += each.weight(piece)
        return total.div_(len(self._all)).float()


@contextmanager
def averaged(name: str, steps: Steps, out: Path, reporter: Reporter) -> Iterator[str]:
    """Yields the model's folder, which goes afterwards."""
    drafted_folder(out)  # an `out` that is taken is refused before the long work
    run, record = open_run(user_path(name))
    if record.job.lora:
        raise InputError(
            f"{name} trained an adapter, whose factors' mean is not the mean of its models. Leave out --average."
        )
    chosen = _chosen(run, asked_ranges(steps, "--average"))
    checkpoints = [whole_checkpoint(run, step, WEIGHTS) for step in chosen]
    listed = ", ".join(map(str, chosen))
    reporter.note(f"Averaging the checkpoints of the steps {listed}.")
    with passing_folder() as folder:
        CheckpointModel(run, record_of(name) or record, _Mean(checkpoints)).write(nullcontext(folder))
        card = ModelCard.parse((folder / MODEL_CARD).read_text(encoding="utf-8"), MODEL_CARD)
        card.remove_scores()  # they are the last checkpoint's
        card.add("Averaged", f"The weights are the mean of those after the steps {listed}.\n")
        (folder / MODEL_CARD).write_text(str(card), encoding="utf-8")
        yield str(folder)


def _chosen(run: RunFolder, ranges: list[range]) -> list[int]:
    """A range takes the checkpoints that lie in it."""
    saved = run.checkpoints.steps()
    for each in ranges:
        if not any(step in each for step in saved):
            asked = f"of step {each.start}" if len(each) == 1 else f"from step {each.start} to {each[-1]}"
            raise InputError(f"{run.path} has no checkpoint {asked}. {run.checkpoints.listing()}")
    if len(chosen := [step for step in saved if any(step in each for each in ranges)]) < 2:
        raise InputError(f"--average takes two or more steps, such as 800,900 or 800-1000. {run.checkpoints.listing()}")
    return chosen
