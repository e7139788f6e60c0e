"""Mixtures of experts, multi-token prediction and latent attention."""

from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from anygauge.dialects.megatron import routing_groups
from anygauge.dialects.megatron.fine_tuning import lacks_padding
from anygauge.dialects.megatron.layer_patterns import listed
from anygauge.dialects.megatron.rotary import has_position_table
from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import Renamed, into, plain, table

_FORCING = {"fix_router": "masked", "moe_router_force_load_balancing": "random"}

KEYS = table(
    {
        "num_experts": into("model.overrides.num_experts", NonNegativeInt),
        "num_moe_experts": Renamed("num_experts"),
        "moe_router_topk": into("model.overrides.num_experts_per_tok", PositiveInt, 2),
        "moe_ffn_hidden_size": into("model.overrides.moe_intermediate_size", PositiveInt),
        "moe_intermediate_size": Renamed("moe_ffn_hidden_size"),
        "moe_shared_expert_intermediate_size": into("the shared experts in model.overrides", NonNegativeInt),
        "n_shared_experts": into("the shared experts in model.overrides", NonNegativeInt, 0),
        "moe_layer_freq": into("the layers with experts in model.overrides", Any, 1),
        "first_k_dense_replace": into("the layers with experts in model.overrides", int, 0),
        "moe_router_score_function": into("model.overrides.scoring_func", str, "softmax"),
        "moe_router_pre_softmax": into("model.overrides.norm_topk_prob", bool, False),
        "norm_topk_prob": into("model.overrides.norm_topk_prob", bool, False),
        "moe_router_topk_scaling_factor": into("model.overrides.routed_scaling_factor", PositiveFloat, 1.0),
        "routed_scaling_factor": Renamed("moe_router_topk_scaling_factor"),
        "moe_router_num_groups": into("model.overrides.n_group", PositiveInt),
        "n_group": Renamed("moe_router_num_groups"),
        "moe_router_group_topk": into("model.overrides.topk_group", PositiveInt),
        "topk_group": Renamed("moe_router_group_topk"),
        "moe_router_enable_expert_bias": into("train.balance_bias_rate", bool, False),
        "moe_router_bias_update_rate": into("train.balance_bias_rate", NonNegativeFloat, 1e-3),
        "moe_router_load_balancing_type": into("train.balance_loss_weight", str, "aux_loss"),
        "moe_aux_loss_coeff": into("train.balance_loss_weight", NonNegativeFloat, 0.0),
        "moe_z_loss_coeff": into("train.router_z_loss_weight", NonNegativeFloat, 0.0),
        "seq_aux": into("train.mindspeed_seq_aux_weight", bool, False),
        **dict.fromkeys(_FORCING, into("train.forced_routing", bool, False)),
        "moe_expert_capacity_factor": into("train.expert_capacity_factor", float, 0.0),
        "moe_token_drop_policy": into("train.expert_capacity_factor", str, "probs"),
        "multi_latent_attention": into("model.source", bool, False),
        "multi_head_latent_attention": Renamed("multi_latent_attention"),
        "q_lora_rank": into("model.overrides.q_lora_rank", NonNegativeInt, 0),
        "kv_lora_rank": into("model.overrides.kv_lora_rank", PositiveInt, 32),
        "qk_head_dim": into("model.overrides.qk_nope_head_dim", PositiveInt, 128),
        "qk_nope_head_dim": Renamed("qk_head_dim"),
        "qk_pos_emb_head_dim": into("model.overrides.qk_rope_head_dim", PositiveInt, 64),
        "qk_rope_head_dim": Renamed("qk_pos_emb_head_dim"),
        "v_head_dim": into("model.overrides.v_head_dim", PositiveInt, 128),
        "mtp_num_layers": into("model.overrides.num_nextn_predict_layers", NonNegativeInt, 0),
        "mtp_loss_scaling_factor": into("train.mtp_weight", NonNegativeFloat, 0.1),
    }
)

# What each type's loss pools, if it has one.
_BALANCING = {
    "none": "",
    "seq_aux_loss": "example",
    "aux_loss": "micro-batch",
    "softmax_topk": "micro-batch",
    "pai_megatron_aux_loss": "micro-batch",
    "sinkhorn": "",
    "global_aux_loss": "step",
}
# There the norm goes by the tokens that are kept, and a capacity spans the padding of a row.
_NOT_WITH_CAPACITY = (*_FORCING, "norm_topk_prob", "stage", "is_instruction_dataset", "sft")
_LATENT_SIZES = {
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_nope_head_dim": "qk_head_dim",
    "qk_rope_head_dim": "qk_pos_emb_head_dim",
    "v_head_dim": "v_head_dim",
}


def translate_balancing(reading: Reading) -> None:
    if reading["mtp_num_layers"]:
        reading.settings["train.mtp_weight"] = reading["mtp_loss_scaling_factor"]
        how = "a layer's loss is divided by all trained tokens, though it predicts one fewer in each sequence"
        reading.change("mtp_loss_scaling_factor", how)
    if not reading["num_experts"]:
        return reading.pass_over("the model has no experts", "fix_router", *(key for key in KEYS if key[:4] == "moe_"))
    _translate_capacity(reading)
    pool = reading.choose("moe_router_load_balancing_type", _BALANCING)
    weight = _loss_weight(reading) if pool else 0.0
    rate = reading["moe_router_bias_update_rate"] if _bias_sways(reading) else 0.0
    reading.settings |= {"train.balance_loss_weight": weight, "train.balance_bias_rate": rate}
    reading.settings["train.router_z_loss_weight"] = reading["moe_z_loss_coeff"] or None
    _translate_forcing(reading)
    _translate_seq_aux(reading)
    reading.settings["train.sinkhorn_routing"] = reading["moe_router_load_balancing_type"] == "sinkhorn"
    routing_groups.translate(reading, pool if weight else None)
    if lacks_padding(reading):
        for key in _counting_padding(reading, bool(weight or reading.settings.get("train.mindspeed_seq_aux_weight"))):
            reading.differ(key, "it goes by the step's real tokens, where each micro-batch's counted with its padding")
    return None


def _bias_sways(reading: Reading) -> bool:
    """Beside a softmax, only the type softmax_topk reads it."""
    is_read = (
        reading["moe_router_score_function"] != "softmax" or reading["moe_router_load_balancing_type"] == "softmax_topk"
    )
    if not is_read:
        reading.pass_over("this router's choice does not read the bias", "moe_router_enable_expert_bias")
    return bool(is_read and reading["moe_router_enable_expert_bias"])


def _counting_padding(reading: Reading, has_loss: bool) -> list[str]:
    """The keys whose effect depends on how rows are padded."""
    moves_bias = _bias_sways(reading) and reading["moe_router_bias_update_rate"]
    on = {"moe_aux_loss_coeff": has_loss, "moe_z_loss_coeff": reading["moe_z_loss_coeff"]}
    return [key for key, is_on in (on | {"moe_router_enable_expert_bias": moves_bias}).items() if is_on]


def _translate_forcing(reading: Reading) -> None:
    if len(keys := [key for key in _FORCING if reading[key]]) > 1:
        reading.refuse(keys[1], f"it is Megatron's, and {keys[0]} is MindSpeed's. Keep one")
    reading.settings["train.forced_routing"] = _FORCING[keys[0]] if keys else None


def _translate_seq_aux(reading: Reading) -> None:
    if reading["moe_router_load_balancing_type"] != "none" or not reading["moe_aux_loss_coeff"]:
        return reading.pass_over("it needs the type none, and moe_aux_loss_coeff", "seq_aux")
    if reading["seq_aux"]:  # MindSpeed divides both the weight and the counts by the context ranks
        weight = reading["moe_aux_loss_coeff"] / reading["context_parallel_size"] ** 2
        reading.settings["train.mindspeed_seq_aux_weight"] = weight
    return None


def _loss_weight(reading: Reading) -> float:
    weight: float = reading["moe_aux_loss_coeff"]
    if reading["moe_router_load_balancing_type"] != "softmax_topk" or reading["use_global_aux_loss"]:
        return weight
    reading.pass_over("under softmax_topk, MindSpeed adds no such loss", "moe_aux_loss_coeff")
    if not reading.overridden("train.balance_loss_weight"):
        reading.found.first_balance_weight = weight
    return 0.0


def _translate_capacity(reading: Reading) -> None:
    key = "moe_expert_capacity_factor"
    if reading[key] <= 0:
        return reading.pass_over("no token is dropped", key, "moe_token_drop_policy")
    reading.choose("moe_token_drop_policy", {"probs": True})
    others = [each for each in _NOT_WITH_CAPACITY if reading[each]]
    if reading["moe_router_load_balancing_type"] not in ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"):
        others.append("this moe_router_load_balancing_type")
    if reading["moe_router_enable_expert_bias"] and plain(reading["moe_pad_expert_input_to_capacity"]):
        others.append("moe_pad_expert_input_to_capacity beside a router's bias")
    if others:
        return reading.refuse(key, f"dropping tokens is not supported with {', '.join(others)}")
    reading.settings["train.expert_capacity_factor"] = reading[key]
    return None


def options(reading: Reading, layers: int, dense_width: int) -> dict[str, Any]:
    """In the keys of the family `gpt`."""
    if not reading["num_experts"]:
        return {}
    width, chosen = reading["moe_ffn_hidden_size"] or dense_width, reading["moe_router_topk"]
    scoring = reading.choose("moe_router_score_function", {"softmax": "softmax", "sigmoid": "sigmoid"})
    balancing, scale = reading["moe_router_load_balancing_type"], reading["moe_router_topk_scaling_factor"]
    softmax_first = reading["moe_router_pre_softmax"] or balancing == "softmax_topk"
    normalised = reading["norm_topk_prob"] or (chosen > 1 if scoring == "sigmoid" else not softmax_first)
    groups, kept = (reading[f"moe_router_{key}"] for key in ("num_groups", "group_topk"))
    if balancing in ("sinkhorn", "pai_megatron_aux_loss"):  # these two read none of the router's other keys
        scoring = "sigmoid" if (balancing, chosen) == ("sinkhorn", 1) else "softmax"
        normalised, scale, kept = False, 1.0, None
    if reading["add_bias_linear"]:
        reading.change("add_bias_linear", "the routers have a bias too, as in Megatron's latest version. 0.12 has none")
    routed = _routed_layers(reading, layers)
    return {
        "num_experts": reading["num_experts"],
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": reading["moe_shared_expert_intermediate_size"]
        or reading["n_shared_experts"] * width,
        "moe_layer_freq": 1 if all(routed) else routed,
        "scoring_func": scoring,
        "norm_topk_prob": normalised,
        "routed_scaling_factor": scale,
        "router_bias": reading["add_bias_linear"],
        "moe_router_group_topk": (groups, kept) if 0 < (kept or 0) < (groups or 0) else None,
        "expert_bias": reading["moe_router_enable_expert_bias"],
    }


def latent_sizes(reading: Reading) -> dict[str, Any]:
    return {ours: reading[theirs] for ours, theirs in _LATENT_SIZES.items()}


def latent_attention(reading: Reading, gpt: dict[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = latent_sizes(reading)
    if has_position_table(reading):
        reading.differ("position_embedding_type", "the table of positions is left out, and attention has RoPE")
    config["rope_scaling"] = gpt.get("rope_scaling") or {"rope_type": "default"}  # the preset has YaRN
    if gpt["norm_eps"] != 1e-6:
        config["latent_norm_eps"] = gpt["norm_eps"]
    return config


def deepseek_mixture(reading: Reading, gpt: dict[str, Any]) -> dict[str, Any]:
    layers, config = gpt["num_hidden_layers"], {"num_nextn_predict_layers": reading["mtp_num_layers"]}
    if not gpt.get("num_experts"):
        return config | {"first_k_dense_replace": layers}
    routed = [1] * layers if gpt["moe_layer_freq"] == 1 else gpt["moe_layer_freq"]
    if routed != sorted(routed):
        reading.refuse("moe_layer_freq", "in this kind of model, dense layers must come before all others")
    shared, rest = divmod(gpt["shared_expert_intermediate_size"], gpt["moe_intermediate_size"])
    if rest:
        reading.refuse("moe_shared_expert_intermediate_size", "it must be a multiple of moe_ffn_hidden_size")
    groups, kept = gpt["moe_router_group_topk"] or (1, 1)
    if kept < groups and (gpt["num_experts_per_tok"] // kept != 2 or gpt["scoring_func"] != "sigmoid"):
        reading.differ("moe_router_group_topk", "a group is ranked by the sum of its two best scores")
    same = ("num_experts_per_tok", "moe_intermediate_size", "scoring_func", "norm_topk_prob", "routed_scaling_factor")
    return config | {
        "first_k_dense_replace": routed.count(0),
        "n_routed_experts": gpt["num_experts"],
        "n_shared_experts": shared,
        "n_group": groups,
        "topk_group": kept,
        **{key: gpt[key] for key in same},
    }


def _routed_layers(reading: Reading, layers: int) -> list[int]:
    if type(every := plain(reading["moe_layer_freq"])) is int and every:  # MindSpeed-LLM writes -1 for every layer
        return [int(layer % every == 0 and layer >= reading["first_k_dense_replace"]) for layer in range(layers)]
    return listed(reading, "moe_layer_freq", layers)
