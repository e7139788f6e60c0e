"""One objective per file. Each is a `models.loss.Loss`, which reads its own job keys in `of`."""

from collections.abc import Callable

from anygauge.job.train_keys import TrainSection
from anygauge.losses.dpo import DPO
from anygauge.losses.supervised import Supervised
from anygauge.models.loss import Loss
from anygauge.models.spec import ModelSpec

LOSSES: dict[str, Callable[[TrainSection, ModelSpec], Loss]] = {"sft": Supervised.of, "dpo": DPO.of}


def choose_loss(train: TrainSection, spec: ModelSpec, on_pairs: bool) -> Loss:
    """The data decides."""
    return LOSSES["dpo" if on_pairs else "sft"](train, spec)
