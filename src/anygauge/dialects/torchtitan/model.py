"""The model, and the weights that it starts from."""

import json
from dataclasses import replace
from typing import Any

from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import OUR_FP8
from anygauge.dialects.torchtitan.flavours import (
    FLAVOURS,
    LATER_FLAVOURS,
    LATER_TRANSFORMERS_FLAVOURS,
    NPU_FLAVOURS,
    TRANSFORMERS_FLAVOURS,
    Flavour,
)
from anygauge.dialects.torchtitan.lora import CONVERTER
from anygauge.models.source import presets

_FASTER_KERNELS = """npu_rms_norm npu_rope npu_permute npu_gmm npu_dsa npu_fusion_attention npu_expert_parallel
npu_bypass_triton_codegen""".split()  # noqa: SIM905
_FLOAT8 = (
    *("quantize.linear.float8", "float8", "Float8LinearConverter", "Float8GroupedExpertsConverter"),
    *("MXFP8LinearConverter", "MXFP8GroupedExpertsConverter"),
)
_BACKEND = "transformers_modeling_backend"
_NOT_SIZES = ("architectures", "model_type", "bos_token_id", "eos_token_id", "max_position_embeddings")
_UNSCALED_POSITIONS = 4096
_BIAS_RATE = 1e-3
_MASKING = {"flex": True, "flex_flash": True, "varlen": True}
# Qwen3's mixture as a `gpt`, whose routers can have a bias.
_QWEN_AS_GPT = {
    **dict.fromkeys(("attention_bias", "mlp_bias"), False),
    **{"norm_type": "rms_norm", "norm_eps": 1e-6, "qk_norm": True, "hidden_act": "silu"},
    **{"position_embedding_type": "rope", "max_position_embeddings": 40_960},
    **{"num_experts_per_tok": 8, "expert_bias": True},
}


def read_model(reading: Reading) -> Flavour | None:
    """None if the flavour is refused, or `model.source` takes its place."""
    assets = reading["model.tokenizer_path"] or reading["model.hf_assets_path"]
    weights = _initial_weights(reading, assets)
    reading.settings |= {"model.tokenizer": assets, "model.init": "pretrained" if weights else "random"}
    flavour, config = None, dict[str, Any]()
    if reading.overridden("model.source"):
        reading.pass_over("model.source overrides it", "model.name", "model.flavor", "checkpoint.initial_load_path")
    elif reading["model.name"] == _BACKEND:
        reading.require("hf_transformers.model")
        reading.settings["model.source"] = weights or reading["hf_transformers.model"]
        config = _backend_config(reading, bool(weights))
    elif flavour := _flavour(reading, bool(weights)):
        reading.settings["model.source"] = weights or flavour.preset
        always_scaled = reading["version"] == "2026-08"
        config = _config(flavour, always_scaled or reading["training.seq_len"] > _UNSCALED_POSITIONS, bool(weights))
    if config.get("expert_bias") and reading.settings["model.source"] != "gpt":
        reading.change("the routers' bias", "it is saved with the model, and other libraries route without it")
    if reading.native("model.init") == "random":
        usual = "torchtitan_transformers" if config.get("expert_bias") else "torchtitan"
        config["init_style"] = flavour.init_style if flavour else usual
        how = "they have torchtitan's distributions, but not its random numbers"
        if flavour and flavour.preset == "gpt_oss":
            how += (
                ". Biases start at 0" if _is_later(reading) else ". Biases start at 0, and Q, K and V unscaled by depth"
            )
        reading.change("new weights", how)
    reading.settings["model.overrides"] = config | _predictors(reading)
    _read_converters(reading)
    _read_balancing(reading, flavour)
    _read_forcing(reading, flavour)
    return flavour


def joins_attention(reading: Reading, flavour: Flavour | None) -> bool:
    """Whether a token sees all of a micro-batch before it, though positions start again with each document."""
    return not flavour.masks_documents if flavour else bool(reading["model.name"] == _BACKEND)


def _backend_config(reading: Reading, is_loaded: bool) -> dict[str, Any]:
    if reading["version"] not in (None, "2026-08"):
        reading.refuse("model.name", "its Python configs are read only as of August 2026, with GrainDataLoader")
    config = reading.choose(
        "model.flavor", LATER_TRANSFORMERS_FLAVOURS if reading["version"] else TRANSFORMERS_FLAVOURS
    )
    if config and config.get("expert_bias") and is_loaded:
        reading.refuse("model.flavor", "torchtitan gives its routers a bias, which only new weights can have here")
    if reading["version"]:  # an override would stop every family that lacks these keys
        reading.change(
            "hf_transformers.model", "attention_bias and mlp_bias stay as it has them, and are not set to false"
        )
    return dict(config or {})


def _is_later(reading: Reading) -> bool:
    return reading["version"] in ("2026-06", "2026-08")


def _flavour(reading: Reading, is_loaded: bool) -> Flavour | None:
    if reading["version"] in ("2026-02", "2026-06"):
        then = "August 2026, but for YaRN" if _is_later(reading) else "0.2.2"
        reading.change("version", f"the config does not say its version. Its model is read as that of {then}")
    models = NPU_FLAVOURS if reading["version"] == "npu" else LATER_FLAVOURS if _is_later(reading) else FLAVOURS
    flavours = reading.choose("model.name", models)
    if not (flavours and (flavour := reading.choose("model.flavor", flavours))):
        return None
    if reading["model_spec.attn_backend"]:
        sdpa = {} if reading["version"] == "2026-06" else {"sdpa": False}
        masks = reading.choose("model_spec.attn_backend", _MASKING | sdpa)
        flavour = replace(flavour, masks_documents=bool(masks))
    if _is_later(reading) and flavour.preset == "qwen3_moe" and not is_loaded:
        reading.change("model.flavor", "it is saved as a `gpt`, since Qwen3's routers have no bias to balance by")
        return replace(flavour, preset="gpt", config=flavour.config | _QWEN_AS_GPT)
    if flavour.preset == "gpt_oss" and not (is_loaded or reading.overridden("train.balance_loss_weight")):
        return replace(flavour, config=flavour.config | {"expert_bias": True})
    return flavour


def _initial_weights(reading: Reading, assets: str) -> str | None:
    path = reading["checkpoint.initial_load_path"]
    if not reading["checkpoint.enable"]:
        return None
    if reading["checkpoint.initial_load_in_hf"]:
        return str(path or assets)
    if path:
        reading.refuse(
            "checkpoint.initial_load_path",
            "torchtitan's own checkpoints can't be read. Convert it with torchtitan's convert_to_hf.py, "
            "and set checkpoint.initial_load_in_hf",
        )
    return None


def _config(flavour: Flavour, is_scaled: bool, in_full: bool) -> dict[str, Any]:
    """What differs from the preset; or every size, since torchtitan never reads the config beside loaded weights."""
    preset = json.loads(presets()[flavour.preset].read_text())
    config = preset | flavour.config
    if flavour.is_deepseek:
        yarn = preset["rope_scaling"] | {"mscale": flavour.mscale, "mscale_all_dim": flavour.mscale}
        config["rope_scaling"] = yarn if is_scaled else None
    if in_full and flavour.preset == "gpt_oss":  # its own YaRN stays
        return flavour.config.copy()
    if in_full:
        return {"rope_scaling": None} | {key: value for key, value in config.items() if key not in _NOT_SIZES}
    return {key: value for key, value in config.items() if key not in preset or value != preset[key]}


def _predictors(reading: Reading) -> dict[str, int]:
    if not (count := reading["training.num_mtp_modules"]):
        reading.pass_over("training.num_mtp_modules is 0", "training.mtp_loss_weight")
        return {}
    reading.settings["train.mtp_weight"] = reading["training.mtp_loss_weight"]
    if reading["version"] == "2026-08":
        how = "their loss is logged as mtp_loss, apart from loss"
        if count > 1:
            reading.differ("training.num_mtp_modules", f"{how}. Each takes states before a norm")
        else:
            reading.change("training.num_mtp_modules", how)
        return {"num_nextn_predict_layers": count, "mtp_from_stream": True}
    reading.differ(
        "training.num_mtp_modules",
        "as in the published model, each has a final norm of its own and predicts only within the window. "
        "Their loss is logged as mtp_loss, apart from loss",
    )
    return {"num_nextn_predict_layers": count}


def asks_for_fp8(reading: Reading) -> bool:
    return any(name in _FLOAT8 for name in reading["model.converters"])


def _read_converters(reading: Reading) -> None:
    if not all(name.startswith("torchtitan.overrides.") for name in reading["override.imports"]):
        reading.refuse("override.imports", "no code is imported, and only torchtitan's own are known to be kernels")
    else:
        reading.pass_over("the kernels are our own", "override.imports")
    if others := [name for name in reading["model.converters"] if name not in (*_FASTER_KERNELS, *_FLOAT8, CONVERTER)]:
        reading.refuse(
            "model.converters",
            f"{', '.join(others)}: of the converters, only those for FP8 and LoRA, and torchtitan-npu's, are supported",
        )
    elif asks_for_fp8(reading):
        reading.change("model.converters", OUR_FP8)
    elif CONVERTER not in reading["model.converters"]:
        reading.pass_over("the kernels are our own", "model.converters")


def _read_forcing(reading: Reading, flavour: Flavour | None) -> None:
    if flavour and not flavour.has_experts:
        reading.pass_over("this model has no experts", "debug.moe_force_load_balance")
    elif reading["debug.moe_force_load_balance"]:
        reading.settings["train.forced_routing"] = True
        reading.differ(
            "debug.moe_force_load_balance",
            "the experts' turns start again with each example, where torchtitan's run through a rank's micro-batch",
        )


def _read_balancing(reading: Reading, flavour: Flavour | None) -> None:
    if flavour is None or not flavour.has_experts or flavour.config.get("expert_bias"):
        return
    lora = any(key.startswith("lora") for key in reading.around.overrides)
    has_bias = flavour.preset == "gpt_oss" or (_is_later(reading) and not flavour.is_deepseek)
    if has_bias and not reading.overridden("train.balance_loss_weight"):
        why = "torchtitan balances its experts by a bias, which loaded weights lack here"
        reading.refuse("model.name", f"{why}. Set train.balance_loss_weight, to 0.001 for a loss in its place, or to 0")
    elif not flavour.is_deepseek:  # torchtitan gives Qwen3's routers a bias, and never moves it
        reading.settings["train.balance_loss_weight"] = 0.0
    elif reading.native("model.init") == "pretrained" and not lora:
        reading.settings["train.balance_bias_rate"] = _BIAS_RATE
