"""Optimizers, one per file, and learning-rate schedules."""

from anygauge.job import user_code
from anygauge.job.errors import InputError, did_you_mean
from anygauge.optim.adamw import AdamW
from anygauge.optim.muon import Muon
from anygauge.optim.optimizer import Optimizer
from anygauge.optim.own import OwnOptimizer


class _Optimizers(dict[str, type[Optimizer]]):
    def __getitem__(self, kind: str) -> type[Optimizer]:
        """The user's own function wins, so that a name that we add later changes no job."""
        own = user_code.registered()
        if kind in own and kind != "adamw":  # which a job need not have asked for
            return OwnOptimizer.of(kind, own[kind])
        if kind not in self:
            raise InputError(
                f"optimizer.kind: there is no optimizer {kind!r}.{did_you_mean(kind, [*self, *own])} "
                f"Ours are {' and '.join(self)}. For a function of your own, name its file with --code."
            )
        return super().__getitem__(kind)


OPTIMIZERS = _Optimizers(adamw=AdamW, muon=Muon)  # by `optimizer.kind`
