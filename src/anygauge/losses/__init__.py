"""One objective per file. Each is a `models.loss.Loss`, which reads its own job keys in `of`."""

from collections.abc import Callable

from anygauge.job.errors import InputError
from anygauge.job.schema import Job
from anygauge.losses.distillation import Distillation
from anygauge.losses.dpo import DPO
from anygauge.losses.grpo import GRPO
from anygauge.losses.kto import KTO
from anygauge.losses.orpo import ORPO
from anygauge.losses.own import OwnLoss
from anygauge.losses.reward import RewardLoss
from anygauge.losses.simpo import SimPO
from anygauge.losses.supervised import Supervised
from anygauge.losses.z_loss import WithZLoss
from anygauge.models.loss import Loss
from anygauge.models.spec import ModelSpec


def _next_token_loss(job: Job, spec: ModelSpec) -> Loss:
    name, z_weight = job.train.loss, job.train.z_loss_weight
    if name and z_weight:
        raise InputError("train.loss replaces the cross-entropy, which train.z_loss_weight adds to: keep one.")
    if z_weight and job.train.loss_group_size:
        raise InputError(
            "train.z_loss_weight weighs every token the same, and train.loss_group_size doesn't: keep one."
        )
    if name:
        return OwnLoss(name, job.train.loss_group_size)
    return WithZLoss(z_weight) if z_weight else Supervised.of(job, spec)


LOSSES: dict[str, Callable[[Job, ModelSpec], Loss]] = {
    "sft": _next_token_loss,
    "dpo": DPO.of,
    "kto": KTO.of,
    "orpo": ORPO.of,
    "simpo": SimPO.of,
    "reward": RewardLoss.of,
    "distill": Distillation.of,
    "grpo": GRPO.of,
}


def choose_loss(job: Job, spec: ModelSpec, on_pairs: bool = False) -> Loss:
    """Under `auto`, the data decides."""
    method = job.train.method
    loss = LOSSES[("dpo" if on_pairs else "sft") if method == "auto" else method](job, spec)
    if on_pairs and loss.examples == "any":
        raise InputError(
            f"The rows are pairs of answers, and train.method={method} takes one answer. To train on the better ones, "
            "set data.mode=rows 'data.columns={completion: chosen, rejected: null}'."
        )
    if job.train.loss_group_size and not loss.group_size:
        raise InputError("train.loss_group_size is only for next-token training. Leave it out.")
    return loss
