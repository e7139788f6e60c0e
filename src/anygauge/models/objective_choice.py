"""Settles the job's keys for balancing, the indexer and multi-token prediction, and refuses those that can't apply."""

from anygauge.job.errors import InputError
from anygauge.job.train_keys import TrainSection
from anygauge.models.families import Family
from anygauge.models.layers.mla import MLAConfig
from anygauge.models.layers.moe import MoEConfig
from anygauge.models.objective import Objective

_USUAL_BALANCING = 1e-3  # DeepSeek-V3's bias rate, and Qwen3's loss weight


def choose_objective(train: TrainSection, family: Family, pretrained: bool, lora: bool) -> Objective:
    configs = family.architecture().sublayer_configs
    routings = [each.routing for each in configs if isinstance(each, MoEConfig)]
    has_bias = any(routing.has_bias for routing in routings)
    has_groups = any(routing.groups_per_token < routing.groups for routing in routings)
    has_indexer = any(isinstance(each, MLAConfig) and each.indexer for each in configs)
    warms_up = train.indexer == "warmup"
    frozen = "the weights that LoRA freezes" if lora else "the weights that the indexer's warm-up freezes"
    balancing = "balance_bias_rate" if train.balance_bias_rate else "balance_loss_weight"
    for key, problem, applies in (
        (balancing, "this model has no experts that our own decoder runs", not routings),
        ("balance_bias_rate", "this model's routers have no bias; train.balance_loss_weight needs none", not has_bias),
        ("balance_bias_rate", f"the biases are among {frozen}", lora or warms_up),
        ("balance_loss_weight", f"the routers are among {frozen}", warms_up),
        ("z_loss_weight", f"the head and the layers are among {frozen}", warms_up),
        ("loss", f"the head and the layers are among {frozen}", warms_up),
        ("router_z_loss_weight", "this model has no experts that our own decoder runs", not routings),
        ("router_z_loss_weight", f"the routers are among {frozen}", warms_up),
        ("sinkhorn_routing", "this model has no experts that our own decoder runs", not routings),
        ("sinkhorn_routing", "this model's routers choose groups of experts first", has_groups),
        ("balance_bias_rate", "train.sinkhorn_routing chooses without the routers' biases", train.sinkhorn_routing),
        ("routing_group_size", "this model has no experts that our own decoder runs", not routings),
        ("mindspeed_seq_aux_weight", "this model has no experts that our own decoder runs", not routings),
        ("mindspeed_seq_aux_weight", f"the routers are among {frozen}", warms_up),
        ("forced_routing", "this model has no experts that our own decoder runs", not routings),
        ("sinkhorn_routing", "train.forced_routing chooses the experts", train.forced_routing is True),
        ("expert_capacity_factor", "this model has no experts that our own decoder runs", not routings),
        ("expert_capacity_factor", "train.forced_routing keeps the load even", train.forced_routing),
        ("mtp_weight", "this model has no multi-token prediction", not family.predictors()),
        ("mtp_weight", f"the predicting layers are among {frozen}", lora or warms_up),
    ):
        if applies and getattr(train, key):
            raise InputError(f"train.{key} can't apply: {problem}. Leave it out.")
    if warms_up and (lora or not has_indexer):
        problem = "LoRA leaves the indexer frozen" if has_indexer else "this model has no indexer"
        raise InputError(f"train.indexer=warmup can't apply: {problem}. Leave it out.")
    indexer = train.indexer if has_indexer and not lora else "frozen"
    if train.indexer_loss_weight != 1 and indexer == "frozen":
        raise InputError("train.indexer_loss_weight can't apply: no indexer learns in this job. Set it to 1.")

    by_default = (
        _USUAL_BALANCING if routings and not (pretrained or lora or warms_up or train.sinkhorn_routing) else 0.0
    )
    rate, weight = train.balance_bias_rate, train.balance_loss_weight
    rate = by_default * has_bias if rate is None else rate
    weight = by_default * (not has_bias) if weight is None else weight
    return Objective(
        bias_rate=rate,
        balance_weight=weight,
        indexer=indexer,
        indexer_weight=train.indexer_loss_weight,
        mtp_weight=train.mtp_weight,
        router_z_weight=train.router_z_loss_weight,
        sinkhorn=train.sinkhorn_routing,
        routing_group=train.routing_group_size,
        routing_parts=train.routing_parts,
        routing_zigzag=train.routing_zigzag,
        seq_aux_weight=train.mindspeed_seq_aux_weight,
    )
