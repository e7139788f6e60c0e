"""KTO's batch source. It adds the step's baseline, which no single micro-batch could work out."""

from dataclasses import replace

import torch

from anygauge.data.datasets.labelled import LabelledAnswers
from anygauge.data.datasets.segment_list import SegmentList
from anygauge.models.pack import Batch
from anygauge.parallel.collectives import all_reduce
from anygauge.parallel.mesh import Group
from anygauge.training.batches.prefetch import PrefetchLoader
from anygauge.training.reference import with_reference


class LabelledLoader(PrefetchLoader):
    def batch(self, step: int, replicas: Group) -> Batch:
        batch, baseline = super().batch(step, replicas), self._baseline(step)
        packs = [replace(pack, extras=pack.extras | {"baseline": baseline}) for pack in batch.packs]
        return replace(batch, packs=packs, figures={"kl": baseline})

    def _baseline(self, step: int) -> float:
        """The mean of log p - log p_reference over answers that are given other rows' prompts, and at least 0."""
        assert isinstance(self._dataset, LabelledAnswers)
        engine, total = self._engine, torch.zeros((), device=self._engine.device)
        mismatched = SegmentList([[each] for each in self._dataset.mismatched(self._order.at(step))])
        packs = list(engine.micro_batches(mismatched, mismatched.indices, self._budget))
        with engine.in_evaluation():
            for pack in with_reference(engine, packs):
                scores = engine.forward(pack, engine.loss.of_reference)
                if scores is not None and engine.mesh.tensor.rank == engine.mesh.context.rank == 0:
                    total += (scores - pack.extras["reference"]).sum()
        return max(all_reduce(total, engine.mesh.world).item() / len(mismatched.indices), 0.0)
