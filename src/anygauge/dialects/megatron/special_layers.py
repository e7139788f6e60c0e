"""The options that only a few of our families have."""

import re
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from anygauge.dialects.megatron.layer_patterns import listed
from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import Renamed, Table, changed, into, no_effect, plain, refused, table

_CONFIG = "model.overrides."

# Each is an option under its own name, which is off unless it differs from its default.
SWITCHES: dict[str, tuple[Any, Any]] = {
    "post_norm": (bool, False),
    "input_embeds_norm": (bool, False),
    "output_logit_softcapping": (PositiveFloat, None),
    "attn_logit_softcapping": (PositiveFloat, None),
    "query_pre_attn_scalar": (PositiveFloat, None),
    "interleave_sliding_window": (PositiveInt, None),
    "window_attn_skip_freq": (Any, None),
    "softmax_type": (str, "vanilla"),
    "quick_geglu": (bool, False),
    "glu_linear_offset": (float, 0.0),
    "activation_func_clamp_value": (PositiveFloat, None),
    "attention_output_gate": (bool, False),
    "linear_attention_freq": (Any, None),
    "moe_shared_expert_gate": (bool, False),
    "hybrid_layer_pattern": (str, None),
    "embedding_multiplier_scale": (PositiveFloat, 1.0),
    "output_multiplier_scale": (PositiveFloat, None),
    "mtp_use_repeated_layer": (bool, False),
    "moe_latent_size": (PositiveInt, None),
    "num_zero_experts": (NonNegativeInt, 0),
    "enable_mla_scale_q_lora": (bool, False),
    "enable_mla_scale_kv_lora": (bool, False),
}
DELTA_NET = {
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_SIZES = DELTA_NET | {
    "mamba_expand": None,
    "mamba_state_dim": 128,
    "mamba_head_dim": 64,
    "mamba_num_groups": 8,
    "mamba_num_heads": None,
}
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
_OF_GLM: Table = {
    "index_topk_freq": into(f"{_CONFIG}index_topk_freq", PositiveInt, 1),
    "index_skip_topk_offset": into(f"{_CONFIG}index_skip_topk_offset", NonNegativeInt),
    "index_topk_pattern": into(f"{_CONFIG}index_topk_pattern", str),
    "apply_rope_no_in_complex": into("model.source, since the indexer's RoPE is then GLM-5's", bool, False),
}

KEYS = table(
    {name: into("model.source, model.overrides", kind, off) for name, (kind, off) in SWITCHES.items()},
    {name: into(f"the mixers' sizes in {_CONFIG[:-1]}", PositiveInt, size) for name, size in _SIZES.items()},
    {name: into(_CONFIG + name, PositiveInt, size) for name, size in _INDEXER.items()},
    {name.replace("index", "dsa_indexer"): Renamed(name) for name in _INDEXER},
    {
        "experimental_attention_variant": into("model.source", str),
        "enable_dsa_indexer": into("model.source", bool, False),
        "full_attention_interval": Renamed("linear_attention_freq"),
        "mamba_d_conv": Renamed("linear_conv_kernel_dim"),
        "shared_expert_gate": Renamed("moe_shared_expert_gate"),
        "hybrid_override_pattern": Renamed("hybrid_layer_pattern"),
    },
    no_effect("hybrid_layer_pattern decides", "is_hybrid_model"),
    _OF_GLM,
    {f"dsa_indexer_{name}": Renamed(f"index_{name}") for name in ("topk_freq", "skip_topk_offset")},
    no_effect("MindSpeed does not read it", "index_share_for_mtp_iteration"),
    refused("this kind of indexer", "indexer_qk_quant_scheme index_quant_scheme"),
    refused("this kind of indexer", "dsa_indexer_scoring_relu", True),
    changed("the indexer's norm has an epsilon of 1e-6, or in gpt the model's", "dsa_indexer_k_norm_epsilon", 1e-6),
)
# They say how the indexer learns, so they count even where the model comes from elsewhere.
INDEXER_LOSS: Table = {
    "indexer_loss_coeff": into("train.indexer_loss_weight", NonNegativeFloat, 1.0),
    "dsa_indexer_loss_coeff": into("train.indexer_loss_weight", NonNegativeFloat, 0.0),
    "dsa_indexer_use_sparse_loss": into("train.indexer", bool, False),
}

_MINDSPEED = "mindspeed_llm.tasks.models.spec."
_MINDSPEEDS = "qwen3 deepseek bailing gemma2 grok qwen2_moe qwen3_next longcat mamba minimax plm"
# These put together what the other keys describe, with only the differences that `options` knows.
_SPECS = {
    "local": "local",
    "megatron.core.models.hybrid.hybrid_layer_specs": "hybrid",
    "megatron.core.models.mamba.mamba_layer_specs": "hybrid",
    **{f"{_MINDSPEED}{name}_spec": name for name in _MINDSPEEDS.split()},
}
_STACKS = ("hybrid_stack_spec", "mamba_stack_spec")


def options(reading: Reading, gpt: dict[str, Any]) -> dict[str, Any]:
    spec, layers = spec_name(reading), gpt["num_hidden_layers"]
    if spec is None or (spec == "hybrid" and reading["spec"][-1] not in _STACKS):
        reading.refuse("spec", "layers from a Python module are not supported")
    found = {name: reading[name] for name in (*SWITCHES, *_SIZES)}
    if spec not in ("gemma2", "grok"):
        reading.pass_over(
            "only the layers of gemma2_spec and grok_spec read it", "post_norm", "interleave_sliding_window"
        )
        found |= {"post_norm": False, "interleave_sliding_window": None}
    if reading["experimental_attention_variant"]:
        reading.choose("experimental_attention_variant", {"dsa": True, "gated_delta_net": True})
    if spec == "qwen3_next":
        found["attention_output_gate"] = True
    elif reading["experimental_attention_variant"] != "gated_delta_net":
        reading.pass_over("no layer has linear attention", "linear_attention_freq")
        found["linear_attention_freq"] = None
    for key, kind in (("window_attn_skip_freq", "sliding_attention"), ("linear_attention_freq", "linear_attention")):
        every = plain(found[key])
        if every and type(every) is int:
            found[key] = [kind if (layer + 1) % every else "full_attention" for layer in range(layers)]
        else:
            found[key] = [kind if on else "full_attention" for on in listed(reading, key, layers)] if every else None
    expansion = found["mamba_expand"] or (1 if spec == "mamba" else 2)
    return found | {
        "hybrid_layer_pattern": hybrid_pattern(reading) or ("M" * layers if spec in ("hybrid", "mamba") else None),
        "mamba_num_heads": found["mamba_num_heads"] or expansion * gpt["hidden_size"] // found["mamba_head_dim"],
        "qk_norm_all_heads": spec == "minimax" and gpt["qk_norm"],
        **_predictors(reading),
        "query_scale": found["query_pre_attn_scalar"] or gpt["head_dim"],
    }


def spec_name(reading: Reading) -> str | None:
    return _SPECS.get((reading["spec"] or ["local"])[0])


def is_mindspeeds(reading: Reading) -> bool:
    """As far as a job shows it."""
    return (reading["spec"] or [""])[0].startswith(_MINDSPEED) or reading["tokenizer_type"] == "PretrainedFromHF"


def _predictors(reading: Reading) -> dict[str, Any]:
    """A hybrid's pattern has them after its slashes, and then decides their number."""
    patterns = (reading["hybrid_layer_pattern"] or "").split("/")[1:]
    if len(set(patterns)) > 1 or (patterns and not re.fullmatch(r"[MG*][E-]?|[E-]", patterns[0])):
        reading.refuse("hybrid_layer_pattern", "the parts after slashes must be alike: a mixer, an MLP, or one of each")
    if reading["hybrid_layer_pattern"]:
        reading.replace("mtp_num_layers", len(patterns))
    layers = reading["mtp_num_layers"]
    shared = layers > 1 and reading["mtp_use_repeated_layer"]
    return {"mtp_num_layers": layers, "mtp_layer_pattern": next(iter(patterns), None), "mtp_use_repeated_layer": shared}


def hybrid_pattern(reading: Reading) -> str | None:
    """Without the marks between pipeline stages, and the layers of multi-token prediction."""
    return (reading["hybrid_layer_pattern"] or "").partition("/")[0].replace("|", "") or None


def indexer_switch(reading: Reading) -> str | None:
    """The key that asks for sparse attention."""
    if reading["experimental_attention_variant"] == "dsa":
        return "experimental_attention_variant"
    return "enable_dsa_indexer" if reading["enable_dsa_indexer"] else None


def indexer_sizes(reading: Reading) -> dict[str, int]:
    return {name: reading[name] for name in _INDEXER}


def shared_indexers(reading: Reading) -> dict[str, Any]:
    """In GLM-5's keys. Nothing, if every layer has an indexer."""
    if pattern := reading["index_topk_pattern"]:
        reading.pass_over("index_topk_pattern decides", "index_topk_freq", "index_skip_topk_offset")
        return {"index_topk_pattern": pattern.replace("C", "F")}
    if reading["index_topk_freq"] == 1:
        reading.pass_over("every layer has an indexer", "index_skip_topk_offset")
        return {}
    offset = reading["index_skip_topk_offset"]
    offset = (2 if reading["enable_dsa_indexer"] else 1) if offset is None else max(offset, 1)
    return {"index_topk_freq": reading["index_topk_freq"], "index_skip_topk_offset": offset}


def translate_indexer_loss(reading: Reading) -> None:
    if not (switch := indexer_switch(reading)):
        return reading.pass_over("attention is dense", *INDEXER_LOSS, *_INDEXER, *_OF_GLM)
    key = "indexer_loss_coeff" if switch == "enable_dsa_indexer" else "dsa_indexer_loss_coeff"
    on_selected = switch == "enable_dsa_indexer" or reading["dsa_indexer_use_sparse_loss"]
    if not reading[key]:
        reading.settings["train.indexer"] = "frozen"
    elif not on_selected and (reading["seq_length"] or 0) > reading["index_topk"]:
        reading.refuse("dsa_indexer_use_sparse_loss", "the indexer learns only from the selected keys. Set it")
    elif not reading["lora_target_modules"]:
        reading.settings["train.indexer_loss_weight"] = reading[key]
    return None
