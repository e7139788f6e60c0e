"""A model with special options that is none of the published families, in the keys of `gpt`."""

from typing import Any

from anygauge.dialects.megatron import experts, families, rotary, special_layers
from anygauge.dialects.reading import Reading

# Ours, by Megatron's.
_KEYS = {
    "hybrid_layer_pattern": "hybrid_layer_pattern",
    "attention_output_gate": "attention_output_gate",
    "qk_norm_all_heads": "qk_norm_all_heads",
    "moe_shared_expert_gate": "shared_expert_gate",
    "moe_latent_size": "moe_latent_size",
    "post_norm": "post_norm",
    "embedding_multiplier_scale": "embedding_multiplier",
    "output_multiplier_scale": "logits_multiplier",
    "mtp_num_layers": "num_nextn_predict_layers",
    "mtp_layer_pattern": "mtp_layer_pattern",
    "mtp_use_repeated_layer": "mtp_shares_weights",
}


def lacking(options: dict[str, Any]) -> list[str]:
    return [key for key in families.special_options(options) if key not in (*_KEYS, "linear_attention_freq")]


def config(reading: Reading, plain: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """`plain` are those of the options that are not special."""
    letters = f"{options['hybrid_layer_pattern'] or ''}{options['mtp_layer_pattern'] or ''}"
    linear = [layer for layer, kind in enumerate(options["linear_attention_freq"] or ()) if kind == "linear_attention"]
    found = families.as_gpt(plain) | {
        _KEYS[key]: options[key] for key in families.special_options(options) if key in _KEYS
    }
    if "M" in letters:
        found |= _mamba(reading, options)
    if linear or "G" in letters:
        found |= {key: options[key] for key in special_layers.DELTA_NET} | {"linear_attention_layers": linear or None}
        reading.change("new weights", "those of Gated DeltaNet's convolution and decay are drawn as in transformers")
        if options["hidden_act"] != "silu":
            reading.refuse("experimental_attention_variant", "Gated DeltaNet is supported only with swiglu")
    if reading["multi_latent_attention"]:
        found |= _latent_attention(reading)
    if options["mtp_num_layers"] and rotary.has_position_table(reading):
        reading.refuse("mtp_num_layers", "as in Megatron, it needs rope or none as position_embedding_type")
    return found


def _mamba(reading: Reading, options: dict[str, Any]) -> dict[str, Any]:
    sizes = {key: options[key] for key in ("mamba_num_heads", "mamba_head_dim", "mamba_state_dim", "mamba_num_groups")}
    if special_layers.spec_name(reading) != "mamba":
        return sizes
    reading.change("new weights", "Mamba's projections are drawn as in Megatron's latest version")
    return sizes | {"mamba_conv_kernel": options["linear_conv_kernel_dim"], "time_step_limit": [0.001, 0.1]}


def _latent_attention(reading: Reading) -> dict[str, Any]:
    if reading["hybrid_layer_pattern"]:
        reading.refuse("multi_latent_attention", "it is not supported in a hybrid")
    if switch := special_layers.shared_indexers(reading) and special_layers.indexer_switch(reading):
        reading.refuse(switch, "layers can share an indexer only in a model that is otherwise GLM-5")
    found = experts.latent_sizes(reading)
    if rotary.has_position_table(reading):
        found["position_embedding_type"] = "learned_absolute"
    return found | (special_layers.indexer_sizes(reading) if special_layers.indexer_switch(reading) else {})
