"""The model, from its sizes and options."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from anygauge.dialects.megatron import experts, families, gpt_variants, rotary, special_layers, vocabulary
from anygauge.dialects.megatron.lacking_keys import LACKING_LAYERS
from anygauge.dialects.megatron.layer_patterns import MAX_LAYERS
from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import Renamed, into, inverse, plain, table, to

_CONFIG = "model.overrides."
_Rate = Annotated[float, Field(ge=0, lt=1)]

KEYS = table(
    {
        "num_layers": to(f"{_CONFIG}num_hidden_layers", Annotated[int, Field(gt=0, le=MAX_LAYERS)]),
        "encoder_num_layers": Renamed("num_layers"),
        "noop_layers": into(f"{_CONFIG}num_hidden_layers", list[NonNegativeInt]),
        "hidden_size": to(f"{_CONFIG}hidden_size", PositiveInt),
        "ffn_hidden_size": to(f"{_CONFIG}intermediate_size", PositiveInt),
        "num_attention_heads": to(f"{_CONFIG}num_attention_heads", PositiveInt),
        "kv_channels": to(f"{_CONFIG}head_dim", PositiveInt),
        "max_position_embeddings": to(f"{_CONFIG}max_position_embeddings", PositiveInt),
        "init_method_std": to(f"{_CONFIG}initializer_range", PositiveFloat, 0.02),
        "attention_dropout": to(f"{_CONFIG}attention_dropout", _Rate, 0.1),
        "hidden_dropout": to(f"{_CONFIG}hidden_dropout", _Rate, 0.1),
        "group_query_attention": into(f"{_CONFIG}num_key_value_heads", bool, False),
        "num_query_groups": into(f"{_CONFIG}num_key_value_heads", PositiveInt),
        "untie_embeddings_and_output_weights": into(f"{_CONFIG}tie_word_embeddings", bool, False),
        "normalization": into("model.source", str, "LayerNorm"),
        "norm_epsilon": into("the norms' epsilon in model.overrides", PositiveFloat, 1e-5),
        "layernorm_epsilon": into("the norms' epsilon in model.overrides", PositiveFloat),
        "qk_layernorm": into("model.source", bool, False),
        "add_bias_linear": into("the biases in model.overrides", bool, True),
        "disable_bias_linear": inverse("add_bias_linear"),
        "add_qkv_bias": into("the biases in model.overrides", bool, False),
        "add_dense_bias": into("the biases in model.overrides", bool, False),
        "activation_func": into(f"{_CONFIG}hidden_act", str),
        "gated_linear_unit": into(f"{_CONFIG}gated_mlp", bool, False),
        "fc_type": into(f"{_CONFIG}gated_mlp", str),
        "bias_gelu_fusion": into(f"{_CONFIG}hidden_act, since the fused GELU is the one with tanh", bool, True),
        "window_size": into(f"{_CONFIG}sliding_window", list[int]),
        "sliding_window": into(f"{_CONFIG}sliding_window", PositiveInt),
        "spec": into("model.source", list[str]),
    },
    dict.fromkeys(
        ("swiglu", "squared_relu", "geglu", "openai_gelu", "gelu_tanh"), into(f"{_CONFIG}hidden_act", bool, False)
    ),
)

_NAMED_ACTIVATIONS = {"swiglu": "silu", "squaredrelu": "relu2", "gelu": "gelu"}
_ACTIVATION_FLAGS = {
    "swiglu": "silu",
    "quick_geglu": "silu",  # with gpt-oss's factor
    "squared_relu": "relu2",
    "geglu": "gelu",
    "openai_gelu": "gelu_pytorch_tanh",
    "gelu_tanh": "gelu_pytorch_tanh",
}
_LONGCATS = {
    "n_routed_experts": "num_experts",
    "zero_expert_num": "num_zero_experts",
    "moe_topk": "num_experts_per_tok",
    "expert_ffn_hidden_size": "moe_intermediate_size",
    "routed_scaling_factor": "routed_scaling_factor",
}
_NOT_NEMOTRONS = ("rms_norm_eps", "rope_theta", "rope_scaling", "init_style")


def translate(reading: Reading) -> None:
    if reading["use_checkpoint_args"] and not reading["num_layers"]:
        reading.refuse(
            "use_checkpoint_args", "Megatron's checkpoints can't be read. Set model.source to a converted one"
        )
    depth = () if reading["hybrid_layer_pattern"] else ("num_layers",)
    reading.require(*depth, "hidden_size", "num_attention_heads", "max_position_embeddings")
    if reading.has("layernorm_epsilon"):
        reading.pass_over("layernorm_epsilon decides", "norm_epsilon")
    vocabulary.translate_size(reading)
    options = _options(reading)
    whole, switch = options | special_layers.options(reading, options), special_layers.indexer_switch(reading)
    if switch and not (reading["multi_latent_attention"] and reading["q_lora_rank"]):
        return reading.refuse(switch, "sparse attention is supported only with multi_latent_attention and q_lora_rank")
    source, config = _family(reading, options, whole)
    if whole["mtp_num_layers"] and special_layers.is_mindspeeds(reading):
        config["mtp_from_stream"] = True
    _clear_config(reading)
    reading.settings |= {"model.source": source, "model.init": "random"}
    if source == "gemma2":  # its caps and its window are on by default, and a dotted key can't be set to null
        reading.settings["model.overrides"] = {key: None for key, value in config.items() if value is None}
    reading.settings |= {_CONFIG + key: value for key, value in config.items()}
    return None


def _family(reading: Reading, usual: dict[str, Any], whole: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A published one if the model is that, since other libraries can then open the result."""
    if special_layers.spec_name(reading) == "longcat":
        return "longcat_flash", _longcat(reading, whole)
    if reading["multi_latent_attention"]:
        source, unlike = "deepseek_v3", families.unlike_deepseek(whole)
        if not unlike:
            return _deepseek(reading, whole)
    elif families.special_options(whole):
        source, config, unlike = families.nearest_special(whole)
        if not unlike and (finished := _special(reading, whole, source, config)):
            return source, finished
    else:
        overridden = [key.removeprefix(_CONFIG) for key in reading.around.overrides if key.startswith(_CONFIG)]
        return families.nearest(usual, overridden)
    if lacking := gpt_variants.lacking(whole):
        differences = ", ".join(unlike or ["its layers"])
        reading.refuse(
            lacking[0], f"the nearest family with such options is {source}, and this model differs in {differences}"
        )
    return "gpt", gpt_variants.config(reading, usual, whole)


def _deepseek(reading: Reading, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    config = families.common(options) | experts.latent_attention(reading, options)
    config |= experts.deepseek_mixture(reading, options)
    if not special_layers.indexer_switch(reading):
        return "deepseek_v3", config
    shared = special_layers.shared_indexers(reading)
    source = "glm_moe_dsa" if shared or reading["apply_rope_no_in_complex"] else "deepseek_v32"
    return source, config | special_layers.indexer_sizes(reading) | shared


def _longcat(reading: Reading, options: dict[str, Any]) -> dict[str, Any]:
    unlike = families.unlike_longcat(options)
    unlike += [key for key in ("multi_latent_attention", "q_lora_rank", "num_experts") if not reading[key]]
    unlike += filter(None, [special_layers.indexer_switch(reading)])
    if unlike:
        reading.refuse("spec", f"it is supported only as LongCat-Flash, and this model differs in {', '.join(unlike)}")
    config = families.common(options) | experts.latent_attention(reading, options)
    halves = 2 if reading.overridden(f"{_CONFIG}num_hidden_layers") else 1  # that key counts its attentions
    config["num_layers"] = config.pop("num_hidden_layers") // halves
    config["ffn_hidden_size"] = config.pop("intermediate_size")
    return config | {own: options.get(option) for own, option in _LONGCATS.items()}


def _special(reading: Reading, options: dict[str, Any], source: str, config: dict[str, Any]) -> dict[str, Any] | None:
    if source == "glm4_moe":
        return config | experts.deepseek_mixture(reading, options)
    if source != "nemotron_h":
        return config
    has_experts = options.get("scoring_func") == "sigmoid" and options["shared_expert_intermediate_size"]
    is_mindspeeds = special_layers.spec_name(reading) == "mamba"
    if is_mindspeeds or set(options["hybrid_layer_pattern"]) - set("M*-E" if has_experts else "M*-"):
        return None
    reading.change("new weights", "they have the distributions of transformers' Nemotron-H")
    return {key: value for key, value in config.items() if key not in _NOT_NEMOTRONS}


def leave_to_source(reading: Reading) -> None:
    _clear_config(reading)
    reading.pass_over("the model comes from model.source", *KEYS, *rotary.KEYS, *special_layers.KEYS, *LACKING_LAYERS)
    reading.change("the model", "its sizes, options and dropout are those of model.source's config.json")


def _clear_config(reading: Reading) -> None:
    for key in [key for key in reading.settings if key.startswith(_CONFIG)]:
        del reading.settings[key]


def _options(reading: Reading) -> dict[str, Any]:
    """In the keys of the family `gpt`."""
    hidden, heads, biased = reading["hidden_size"], reading["num_attention_heads"], reading["add_bias_linear"]
    activation, layers = _activation(reading), _layers(reading)
    width = reading["ffn_hidden_size"] or (8 * hidden // 3 // 64 * 64 if activation == "silu" else 4 * hidden)
    is_gated = activation == "silu" or any(reading[key] for key in ("gated_linear_unit", "geglu", "gelu_tanh"))
    copied = {key.removeprefix(_CONFIG): value for key, value in reading.settings.items() if key.startswith(_CONFIG)}
    return {
        **copied,
        "num_hidden_layers": layers,
        "intermediate_size": width,
        "num_key_value_heads": _key_value_heads(reading) or heads,
        "head_dim": reading["kv_channels"] or hidden // heads,
        "tie_word_embeddings": not reading["untie_embeddings_and_output_weights"],
        "init_style": "megatron",
        "norm_type": reading.choose("normalization", {"LayerNorm": "layer_norm", "RMSNorm": "rms_norm"}),
        "norm_eps": reading["layernorm_epsilon"] or reading["norm_epsilon"],
        "qk_norm": reading["qk_layernorm"] or special_layers.spec_name(reading) == "plm",
        "hidden_act": activation,
        "gated_mlp": is_gated and reading["fc_type"] != "up_down",
        "qkv_bias": biased or reading["add_qkv_bias"],
        "attention_bias": biased or reading["add_dense_bias"],
        "mlp_bias": biased,
        "sliding_window": _window(reading),
        **rotary.options(reading),
        **experts.options(reading, layers, width),
    }


def _layers(reading: Reading) -> int:
    layers: int = len(special_layers.hybrid_pattern(reading) or "") or reading["num_layers"]
    if not reading["noop_layers"] or reading.overridden(f"{_CONFIG}num_hidden_layers"):
        return layers
    reading.change("noop_layers", "these layers are left out, and the others numbered without them")
    left, dense = set(range(layers)) - set(reading["noop_layers"]), reading["first_k_dense_replace"]
    periodic = ("linear_attention_freq", "interleave_sliding_window", "window_attn_skip_freq", "index_topk_pattern")
    by_number = any(reading[key] for key in periodic) or plain(reading["moe_layer_freq"]) not in (1, -1)
    by_number = by_number or reading["index_topk_freq"] > 1
    if min(reading["noop_layers"]) < (len(left) if by_number else dense):
        reading.differ("noop_layers", "each layer's kind goes by its number among those that are left")
    return len(left)


def _activation(reading: Reading) -> str | None:
    if reading["activation_func"]:
        reading.pass_over("activation_func decides", *_ACTIVATION_FLAGS, "bias_gelu_fusion")
        if reading["activation_func"] == "swiglu":
            reading.pass_over("swiglu is always gated", "gated_linear_unit")
        return reading.choose("activation_func", _NAMED_ACTIVATIONS)
    fused = reading["bias_gelu_fusion"] and reading["add_bias_linear"]
    chosen = (ours for theirs, ours in _ACTIVATION_FLAGS.items() if reading[theirs])
    return next(chosen, "gelu_pytorch_tanh" if fused else "gelu")


def _key_value_heads(reading: Reading) -> int | None:
    """A file's number of groups always counts, and the flag only with its switch."""
    groups: int | None = reading["num_query_groups"]
    if reading.found.has_file:
        reading.pass_over("in a file, num_query_groups decides", "group_query_attention")
        return groups
    if reading["group_query_attention"]:
        return groups or 1
    reading.pass_over("it needs group_query_attention", "num_query_groups")
    return None


def _window(reading: Reading) -> int | None:
    match reading["window_size"]:
        case None | [] | [-1, 0]:
            window: int | None = reading["sliding_window"]
            return window
        case [int(earlier), 0] if earlier >= 0:
            return earlier + 1
    reading.refuse("window_size", "only a number of earlier tokens and no later ones is supported, such as 4095,0")
    return None
