"""The reference model's log-probabilities, where training changes the model that gives them. The run keeps them."""

import zipfile
from contextlib import suppress

import numpy as np
import torch

from anygauge.checkpoint.run_folder import RunFolder
from anygauge.checkpoint.store import Checkpoint
from anygauge.data.datasets.pairs import Pairs
from anygauge.job.places import new_files
from anygauge.optim import Optimizer
from anygauge.parallel.collectives import all_reduce
from anygauge.parallel.world import World
from anygauge.training.engine import Engine
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.preflight import Checked

_FORMAT = 1
_PAIRS_PER_RANK_AT_ONCE = 256


class References:
    def __init__(self, checked: Checked, run: RunFolder) -> None:
        self._checked, self._run, self._are_new = checked, run, False
        stores = checked.inputs.loss.reference == "start"
        sets = (each for each in checked.inputs.datasets.all if isinstance(each, Pairs) and stores)
        self._sets = [(f"{_FORMAT}-{each.fingerprint()}", each) for each in sets]

    def fill(
        self,
        engine: Engine,
        optimizer: Optimizer,
        checkpoint: Checkpoint | None,
        budget: int,
        world: World,
        reporter: Reporter,
    ) -> None:
        """A resume that lacks some goes back to the starting weights for them."""
        stored = world.from_leader(self._read) if checkpoint and self._sets else {}
        for key, pairs in self._sets:
            if key in stored:
                pairs.references = stored[key]
        if lacking := [pairs for key, pairs in self._sets if key not in stored]:
            if checkpoint is not None:
                self._checked.weights.load(engine.modules)
                world.gather(None)  # reading has no time limit
            for pairs in lacking:
                _measure(engine, pairs, budget, reporter)
            if checkpoint is not None:
                checkpoint.restore(optimizer.tensors())
            self._are_new = True

    def store(self) -> None:
        if self._are_new:
            with new_files(self._run.path) as draft:
                np.savez(
                    draft / self._run.references.name,
                    allow_pickle=False,
                    **{key: each.references for key, each in self._sets},
                )

    def _read(self) -> dict[str, np.ndarray]:
        with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(self._run.references) as file:
            return dict(file)
        return {}


def _measure(engine: Engine, pairs: Pairs, budget: int, reporter: Reporter) -> None:
    mesh, table = engine.mesh, torch.zeros((len(pairs), 2), device=engine.device)
    at_once = _PAIRS_PER_RANK_AT_ONCE * mesh.data.size
    engine.evaluating(True)
    for first in range(0, len(pairs), at_once):
        reporter.note(f"Scoring {pairs.name} with the reference model: {first:,} of {len(pairs):,} pairs")
        indices = np.arange(first, min(first + at_once, len(pairs)))
        for pack in engine.micro_batches(pairs, indices, budget):
            scores = engine.forward(pack.to(engine.device), engine.loss.of_reference)
            if scores is not None and mesh.tensor.rank == mesh.context.rank == 0:
                table[list(pack.whole.examples[::2])] = scores.view(-1, 2)
    engine.evaluating(False)
    pairs.references = all_reduce(table, mesh.world).cpu().numpy()
