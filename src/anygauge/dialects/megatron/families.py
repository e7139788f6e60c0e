"""Which of our families a model is. Its options come in the keys of `gpt`, which can express the most."""

from collections.abc import Collection
from typing import Any

from anygauge.dialects.megatron.special_layers import SWITCHES

# What `gpt` takes where a key is absent, for those keys that a job need not repeat.
DEFAULTS: dict[str, Any] = {
    "norm_type": "layer_norm",
    "qk_norm": False,
    "position_embedding_type": "learned_absolute",
    "partial_rotary_factor": 1.0,
    "rope_interleave": False,
    "sliding_window": None,
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    "num_experts": 0,
    "shared_expert_intermediate_size": 0,
    "moe_layer_freq": 1,
    "scoring_func": "softmax",
    "routed_scaling_factor": 1.0,
    "expert_bias": False,
    "router_bias": False,
}
# The options that only some families have, under Megatron's names, each with the value at which it is off.
_SPECIAL = {name: off for name, (_, off) in SWITCHES.items()} | {
    "moe_router_group_topk": None,
    "mtp_num_layers": 0,
    "mtp_layer_pattern": None,
    "qk_norm_all_heads": False,
}

_EVERY_FAMILY = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "init_style"),
    *("max_position_embeddings", "rope_theta", "rope_scaling", "initializer_range", "tie_word_embeddings"),
)
_HEADS = ("num_key_value_heads", "head_dim")
_UNBIASED = {"qkv_bias": False, "attention_bias": False, "mlp_bias": False}
_PLAIN = (
    DEFAULTS
    | _SPECIAL
    | {
        "norm_type": "rms_norm",
        "position_embedding_type": "rope",
        "hidden_act": "silu",
        "gated_mlp": True,
    }
)
_MIXTURE = ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob")

# The options that each family has fixed, and its own keys for those that it leaves open.
_FAMILIES: tuple[tuple[str, dict[str, Any], tuple[str, ...]], ...] = (
    ("llama", _UNBIASED, ()),
    ("llama", {"qkv_bias": True, "attention_bias": True}, ("attention_bias", "mlp_bias")),
    ("mistral", _UNBIASED, ("sliding_window",)),
    ("qwen2", _UNBIASED | {"qkv_bias": True}, ()),
    ("qwen3", _UNBIASED | {"qk_norm": True}, ()),
    ("qwen3_moe", _UNBIASED | {"qk_norm": True}, _MIXTURE),
)
_ROUTING = ("shared_expert_intermediate_size", "moe_layer_freq", "scoring_func", "routed_scaling_factor", "expert_bias")
_DEEPSEEKS = (*_MIXTURE, *_ROUTING, "moe_router_group_topk", "mtp_num_layers")

_ROPE = "partial_rotary_factor"
_DELTA_NET = f"""{_ROPE} layer_types=linear_attention_freq linear_conv_kernel_dim linear_key_head_dim
    linear_value_head_dim linear_num_key_heads linear_num_value_heads"""
_GATED = _UNBIASED | {"qk_norm": True, "attention_output_gate": True}
_GPT_OSS = {"quick_geglu": True, "glu_linear_offset": 1.0, "softmax_type": "learnable", "router_bias": True}
# The same for the families with special options. A key of their own that has another name is written KEY=OPTION.
_SPECIAL_FAMILIES: dict[str, tuple[dict[str, Any], str]] = {
    "glm4": (
        {"post_norm": True, "rope_interleave": True, "attention_bias": False, "mlp_bias": False},
        f"{_ROPE} attention_bias=qkv_bias",
    ),
    "glm4_moe": (
        {"attention_bias": False, "mlp_bias": False, "scoring_func": "sigmoid"},
        f"{_ROPE} attention_bias=qkv_bias use_qk_norm=qk_norm",
    ),
    "gemma2": (
        _UNBIASED | {"post_norm": True, "input_embeds_norm": True, "hidden_act": "gelu_pytorch_tanh"},
        """final_logit_softcapping=output_logit_softcapping attn_logit_softcapping query_pre_attn_scalar=query_scale
        sliding_window=interleave_sliding_window""",
    ),
    "gpt_oss": (
        dict.fromkeys(_UNBIASED, True) | _GPT_OSS | {"norm_topk_prob": True},
        """num_local_experts=num_experts num_experts_per_tok intermediate_size=moe_intermediate_size sliding_window
        layer_types=window_attn_skip_freq swiglu_limit=activation_func_clamp_value""",
    ),
    "qwen3_5_text": (_GATED, _DELTA_NET),
    "qwen3_next": (
        _GATED | {"moe_shared_expert_gate": True},
        f"{_DELTA_NET} {' '.join(_MIXTURE)} shared_expert_intermediate_size",
    ),
    "nemotron_h": (
        _UNBIASED | {"position_embedding_type": "none", "gated_mlp": False, "norm_eps": 1e-5},
        """hybrid_override_pattern=hybrid_layer_pattern layer_norm_epsilon=norm_eps ssm_state_size=mamba_state_dim
        n_groups=mamba_num_groups mamba_head_dim mamba_num_heads mlp_hidden_act=hidden_act n_routed_experts=num_experts
        num_experts_per_tok moe_intermediate_size moe_shared_expert_intermediate_size=shared_expert_intermediate_size
        norm_topk_prob routed_scaling_factor moe_latent_size""",
    ),
}
# What else each leaves open, and what it can't do without.
_ALSO_OPEN = {
    "glm4_moe": _DEEPSEEKS,
    "gemma2": ("query_pre_attn_scalar",),
    "nemotron_h": ("scoring_func", "expert_bias"),
}
_NEEDED = {
    "glm4_moe": ("num_experts",),
    "gpt_oss": ("num_experts", "window_attn_skip_freq", "activation_func_clamp_value"),
    "qwen3_5_text": ("linear_attention_freq",),
    "qwen3_next": ("linear_attention_freq", "shared_expert_intermediate_size"),
    "nemotron_h": ("hybrid_layer_pattern", "untied"),
}


def special_options(options: dict[str, Any]) -> list[str]:
    """Those that are on."""
    return [key for key, off in _SPECIAL.items() if options.get(key, off) != off]


def nearest_special(options: dict[str, Any]) -> tuple[str, dict[str, Any], list[str]]:
    """The preset, its config, and the options in which the model is not that family's."""
    found, stated = [], options | {"untied": not options["tie_word_embeddings"]}
    for name, (fixed, written) in _SPECIAL_FAMILIES.items():
        own = {word.partition("=")[0]: word.rpartition("=")[2] for word in (*_HEADS, *written.split())}
        unlike = _differences(options, fixed, {*own.values(), *_ALSO_OPEN.get(name, ())} - set(fixed))
        unlike += [key for key in _NEEDED.get(name, ()) if not stated.get(key)]
        config = common(options) | {key: options.get(option) for key, option in own.items()}
        found.append((len(set(unlike) & set(SWITCHES)), len(unlike), name, config, unlike))
    return min(found)[2:]


def nearest(options: dict[str, Any], overridden: Collection[str]) -> tuple[str, dict[str, Any]]:
    """The preset and its config. A family is passed over if it lacks a key that the user overrides."""
    for name, fixed, own in _FAMILIES:
        keys = (*_HEADS, *own)
        only_gpt = {*DEFAULTS, "hidden_act", "gated_mlp", *_UNBIASED, "norm_eps", "embedding_dropout"} - {
            *keys,
            "attention_dropout",
        }
        if not _differences(options, fixed, set(own) - set(fixed)) and only_gpt.isdisjoint(overridden):
            return name, common(options) | {key: options[key] for key in keys}
    return "gpt", as_gpt(options)


def as_gpt(options: dict[str, Any]) -> dict[str, Any]:
    usual = DEFAULTS | _SPECIAL
    return {key: value for key, value in options.items() if key not in usual or value != usual[key]}


def common(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options.get(key) for key in _EVERY_FAMILY} | {"rms_norm_eps": options["norm_eps"]}


def unlike_deepseek(options: dict[str, Any]) -> list[str]:
    return _differences(options, _UNBIASED | {"qk_norm": True}, {*_DEEPSEEKS, "rope_interleave"})


def unlike_longcat(options: dict[str, Any]) -> list[str]:
    on = dict.fromkeys(("qk_norm", "enable_mla_scale_q_lora", "enable_mla_scale_kv_lora"), True)
    free = {"num_experts", "num_zero_experts", "routed_scaling_factor", "expert_bias", "rope_interleave"}
    return _differences(options, _UNBIASED | on | {"norm_topk_prob": False}, free)


def _differences(options: dict[str, Any], fixed: dict[str, Any], free: set[str]) -> list[str]:
    stated = DEFAULTS | _SPECIAL | options
    return [key for key, value in (_PLAIN | fixed).items() if key not in free and stated.get(key) != value]
