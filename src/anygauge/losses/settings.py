"""What several losses read from a job alike."""

from anygauge.job.errors import InputError
from anygauge.job.train_keys import TrainSection
from anygauge.models.loss import ReferenceKind
from anygauge.models.spec import ModelSpec

REFERENCE_WORDS = {"base": "the base model", "start": "the model as the run starts"}


def choose_reference(train: TrainSection, spec: ModelSpec) -> ReferenceKind:
    """A new adapter starts as no change, so there the base model is the starting one, and needs no storing."""
    whole_modules = spec.lora is not None and bool(spec.lora.extra_modules)
    if train.dpo_reference == "base" and spec.adapter and whole_modules:
        raise InputError("train.dpo_reference=base can't apply: the adapter replaces whole modules. Leave it out.")
    is_base = spec.lora is not None and not whole_modules and (train.dpo_reference == "base" or not spec.adapter)
    return "base" if is_base else "start"


def refuse_other_objectives(train: TrainSection, method: str) -> None:
    if train.mtp_weight or train.indexer == "warmup" or train.z_loss_weight:
        raise InputError(
            f"This job trains by {method} alone. Leave out train.mtp_weight, train.z_loss_weight and "
            "train.indexer=warmup."
        )
    routing = ("sinkhorn_routing", "forced_routing", "expert_capacity_factor", "routing_group_size")
    for key in ("loss", *routing):  # a reference model and a sampler route as usual
        if getattr(train, key):
            raise InputError(f"train.{key} is for next-token training, and this job trains by {method}. Leave it out.")
