"""Positions, and the ways in which Megatron and MindSpeed stretch RoPE."""

import math
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import Renamed, into, no_effect, table

_SCALING = "model.overrides.rope_scaling"

KEYS = table(
    {
        "position_embedding_type": into("model.overrides.position_embedding_type", str, "learned_absolute"),
        "use_rotary_position_embeddings": into("model.overrides.position_embedding_type", bool, False),
        "rotary_base": into("model.overrides.rope_theta", PositiveFloat, 10000.0),
        "dynamic_factor": into("model.overrides.rope_theta", NonNegativeFloat, 1.0),
        "rotary_percent": into("model.overrides.partial_rotary_factor", Annotated[float, Field(gt=0, le=1)], 1.0),
        "rotary_interleaved": into("model.overrides.rope_interleave", bool, False),
        "use_glm_rope": into("model.overrides.rope_interleave", bool, False),
        "partial_rotary_factor": into("model.overrides.partial_rotary_factor", Annotated[float, Field(gt=0, le=1)]),
        "rotary_seq_len_interpolation_factor": into(_SCALING, PositiveFloat),
        "use_rope_scaling": into(_SCALING, bool, False),
        "rope_scaling_type": into(_SCALING, str),
        "rope_type": into(_SCALING, str, "yarn"),
        "rope_scaling_factor": into(_SCALING, PositiveFloat),
        "yarn_scaling_factor": into(_SCALING, PositiveFloat),
        "rotary_scaling_factor": into(_SCALING, PositiveFloat, 1.0),
        "original_max_position_embeddings": into(_SCALING, PositiveInt),
        "low_freq_factor": into(_SCALING, PositiveFloat, 1.0),
        "high_freq_factor": into(_SCALING, PositiveFloat, 4.0),
        "beta_fast": into(_SCALING, PositiveFloat, 32.0),
        "beta_slow": into(_SCALING, PositiveFloat, 1.0),
        "mscale": into(_SCALING, NonNegativeFloat, 1.0),
        "mscale_all_dim": into(_SCALING, NonNegativeFloat, 1.0),
        "rope_scaling_mscale": into(_SCALING, NonNegativeFloat, 1.0),
        "rope_scaling_mscale_all_dim": into(_SCALING, NonNegativeFloat, 0.0),
        **dict.fromkeys(("short_factor", "long_factor"), into(_SCALING, list[PositiveFloat])),
        **dict.fromkeys(("short_mscale", "long_mscale"), into(_SCALING, NonNegativeFloat)),
    },
    {
        f"{prefix}_{name}": Renamed(name)
        for prefix in ("rope_scaling", "yarn")
        for name in ("original_max_position_embeddings", "beta_fast", "beta_slow")
    },
    no_effect("it changes only the rounding", "longrope_freqs_type"),
    no_effect("position_embedding_type decides", "add_position_embedding no_position_embedding"),
)

_KINDS = ("learned_absolute", "rope", "none")
_STRETCHES = {"llama3": "llama3", "yarn": "yarn", "longrope": "longrope", "plm": None}  # PLM's is plain RoPE


def has_position_table(reading: Reading) -> bool:
    return reading["position_embedding_type"] == "learned_absolute" and not reading["use_rotary_position_embeddings"]


def options(reading: Reading) -> dict[str, Any]:
    rotates = reading["use_rotary_position_embeddings"]
    kind = "rope" if rotates else reading.choose("position_embedding_type", dict(zip(_KINDS, _KINDS, strict=True)))
    if kind != "rope" and not reading["multi_latent_attention"]:
        return {"position_embedding_type": kind}
    return {
        "position_embedding_type": "rope",
        "rope_theta": _base(reading),
        "rope_scaling": _scaling(reading),
        "partial_rotary_factor": reading["partial_rotary_factor"] or reading["rotary_percent"],
        "rope_interleave": reading["rotary_interleaved"] or reading["use_glm_rope"],
    }


def _base(reading: Reading) -> float:
    """MindSpeed applies dynamic NTK scaling once, for seq_length."""
    base: float = reading["rotary_base"]
    factor, stretch = reading["dynamic_factor"], (reading["seq_length"] or 0) / reading["max_position_embeddings"]
    if factor <= 1 or stretch <= 1:
        reading.pass_over("it needs a factor above 1, and seq_length above max_position_embeddings", "dynamic_factor")
        return base
    size = reading["kv_channels"] or reading["hidden_size"] // reading["num_attention_heads"]
    if reading["multi_latent_attention"] or size <= 2:
        reading.refuse("dynamic_factor", "it is supported only with ordinary attention")
        return base
    return float(base * (factor * (stretch - 1) + 1) ** (size / (size - 2)))


def _scaling(reading: Reading) -> dict[str, Any] | None:
    kind = reading["rope_scaling_type"] and reading.choose("rope_scaling_type", _STRETCHES)
    scaling = None
    if kind != "longrope":
        reading.pass_over("it is for LongRoPE", "short_factor", "long_factor", "short_mscale", "long_mscale")
    if kind == "longrope":
        scaling = _longrope(reading)
    elif kind == "yarn":
        factor = reading["yarn_scaling_factor"] or reading["rope_scaling_factor"] or 1.0
        scaling = _yarn(reading, factor, reading["rope_scaling_mscale"], reading["rope_scaling_mscale_all_dim"])
    elif kind or reading["use_rope_scaling"]:
        scaling = {
            "rope_type": "llama3",
            "factor": reading["rope_scaling_factor"] or (1.0 if kind else 8.0),
            "original_max_position_embeddings": reading["original_max_position_embeddings"] or 8192,
            **{key: reading[key] for key in ("low_freq_factor", "high_freq_factor")},
        }
    elif reading["multi_latent_attention"] and reading["rope_type"] == "yarn" and reading["rotary_scaling_factor"] > 1:
        scaling = _yarn(reading, reading["rotary_scaling_factor"], reading["mscale"], reading["mscale_all_dim"])
        reading.change(
            "rotary_scaling_factor", "YaRN is DeepSeek's, as in Megatron's latest version; earlier ones differ"
        )
    slower = reading["rotary_seq_len_interpolation_factor"]
    if slower and slower != 1 and scaling:
        reading.refuse("rotary_seq_len_interpolation_factor", "two scalings of RoPE at once are not supported")
    return scaling or ({"rope_type": "linear", "factor": slower} if slower and slower != 1 else None)


def _longrope(reading: Reading) -> dict[str, Any]:
    """MindSpeed chooses the factors by seq_length. We go by each example, so a long job has the long ones twice."""
    reading.require("short_factor", "long_factor", "original_max_position_embeddings", "seq_length")
    original = reading["original_max_position_embeddings"]
    used = "long" if reading["seq_length"] > original else "short"
    stretch = max(1.0, reading["max_position_embeddings"] / original)
    is_stated = reading["short_mscale"] and reading["long_mscale"]
    usual = math.sqrt(1 + math.log(stretch) / math.log(max(original, 2)))
    return {
        "rope_type": "longrope",
        "factor": stretch,
        "original_max_position_embeddings": original,
        "short_factor": reading[f"{used}_factor"],
        "long_factor": reading["long_factor"],
        "attention_factor": reading[f"{used}_mscale"] if is_stated else usual,
    }


def _yarn(reading: Reading, factor: float, mscale: float, all_dim: float) -> dict[str, Any]:
    scaling = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": reading["original_max_position_embeddings"] or 4096,
        **{key: reading[key] for key in ("beta_fast", "beta_slow")},
    }
    if all_dim:
        return scaling | {"mscale": mscale, "mscale_all_dim": all_dim}
    return scaling | {"attention_factor": 1 + 0.1 * mscale * math.log(max(factor, 1))}
