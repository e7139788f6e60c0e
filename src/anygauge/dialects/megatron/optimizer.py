"""Adam or Muon, and the tensors that have a rate or a decay of their own."""

from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from anygauge.dialects.megatron.rotary import has_position_table
from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import Renamed, Rule, into, no_effect, refused, table, to

_GROUPS = "optimizer.param_groups"
_OFFSETS = ("apply_layernorm_1p", "layernorm_zero_centered_gamma", "add_rmsnorm_offset")
_GAINS_LESS_ONE = ("qwen3_next", "qwen3_5_text", "gemma2")
_SIMPLE = 3.4445, -4.775, 2.0315
# As in NVIDIA's Emerging-Optimizers 0.3.0. After the last, those in `_CYCLING` start again, and the others repeat it.
# fmt: off
_COEFFICIENTS = {
    "simple": [_SIMPLE],
    "quintic": [(4.0848, -6.8946, 2.927), (3.9505, -6.3029, 2.6377), (3.7418, -5.5913, 2.3037),
                (2.8769, -3.1427, 1.2046), (2.8366, -3.0525, 1.2012)],
    "polar_express": [(8.2051, -22.9019, 16.4607), (4.0664, -2.8612, 0.5184), (3.9096, -2.8234, 0.525),
                      (3.2856, -2.4153, 0.4853), (2.2779, -1.6198, 0.3985), (1.8726, -1.2307, 0.3585),
                      (1.8564, -1.2132, 0.3568), (1.875, -1.25, 0.375)],
    "cans": [(8.4703, -25.1081, 18.6293), (4.1828, -3.1087, 0.5806), (3.9619, -2.9541, 0.563),
             (3.2866, -2.4647, 0.5074), (2.2737, -1.6447, 0.4162)],
    "aol": [(4.0098, -7.0585, 2.4635), (3.4585, -5.5479, 2.5959), (2.7573, -3.2939, 1.4254), (2.7215, -3.0494, 1.3169)],
    "deepseekv4": [_SIMPLE] * 8 + [(2.0, -1.5, 0.5)],
}
# fmt: on
_CYCLING = ("quintic", "aol")
_MOST_CYCLES = 100  # so that a huge number of iterations is refused before it fills the memory
_OF_OTHER_MATRICES = (
    "multi_latent_attention",
    "hybrid_layer_pattern",
    "linear_attention_freq",
    "attention_output_gate",
    "lora_target_modules",
)
_MUON = table(
    {
        "muon_momentum": into("optimizer.muon_momentum", float, 0.9),
        "muon_nesterov": into("optimizer.muon_nesterov", bool, False),
        "muon_num_ns_steps": into("optimizer.muon_steps", PositiveInt, 5),
        "muon_scale_mode": into("optimizer.muon_rms", str, "spectral"),
        "muon_extra_scale_factor": into("optimizer.muon_rms", PositiveFloat, 1.0),
        "muon_coefficient_type": into("optimizer.muon_coefficients", str, "quintic"),
        "muon_tp_mode": into("optimizer.kind", str, "duplicated"),
    },
    refused("Muon on Q, K and V together", "muon_no_split_qkv"),
    refused("Muon on Q, K and V together", "muon_split_qkv", True),
    refused("another optimizer than Adam beside Muon", "muon_scalar_optimizer", "adam"),
    no_effect("it changes only the rounding", "muon_fp32_matmul_prec muon_use_syrk"),
)

KEYS = table(
    _MUON,
    {
        "optimizer": into("optimizer.kind", str, "adam"),
        "lr": to("optimizer.lr", NonNegativeFloat),
        "weight_decay": to("optimizer.weight_decay", NonNegativeFloat, 0.01),
        "clip_grad": to("optimizer.clip_norm", NonNegativeFloat, 1.0),
        "adam_eps": to("optimizer.eps", PositiveFloat, 1e-8),
        "adam_beta1": into("optimizer.betas", float, 0.9),
        "adam_beta2": into("optimizer.betas", float, 0.999),
        "decoupled_lr": into(_GROUPS, NonNegativeFloat),
        "decoupled_min_lr": into(_GROUPS, NonNegativeFloat),
        "apply_wd_to_qk_layernorm": into(_GROUPS, bool, False),
        "muon_use_nesterov": Renamed("muon_nesterov"),
    },
    dict.fromkeys(_OFFSETS, Rule("no effect", "a gain that is stored less one is the same maths", bool)),
    refused("an average of the weights", "optimizer_selection", "fused_adamw", "fused_torch_adamw"),
    refused("a changing weight decay", "weight_decay_incr_style", "constant"),
    refused("weight decay on only some norms", "no_weight_decay_cond_type"),
)


def translate(reading: Reading) -> None:
    reading.settings["optimizer.betas"] = [reading["adam_beta1"], reading["adam_beta2"]]
    if reading.choose("optimizer", {"adam": False, "muon": True, "dist_muon": True}):
        _muon(reading)
    else:
        reading.pass_over("the optimizer is not Muon", *_MUON)
    if not reading["lora_target_modules"]:  # which freezes the tables and the norms
        reading.settings[_GROUPS] = [*_tables(reading), *_qk_norms(reading)] or None


def _muon(reading: Reading) -> None:
    scale = reading["muon_extra_scale_factor"]
    rms = reading.choose("muon_scale_mode", {"spectral": scale} | ({"shape_scaling": None} if scale == 1 else {}))
    reading.settings["optimizer"] = {"muon_rms": rms}  # under a dotted key, None would set nothing
    reading.settings |= {
        "optimizer.kind": "muon",
        "optimizer.muon_momentum": reading["muon_momentum"],
        "optimizer.muon_nesterov": reading["muon_nesterov"],
        "optimizer.muon_steps": reading["muon_num_ns_steps"],
    }
    if coefficients := reading.choose("muon_coefficient_type", _COEFFICIENTS):
        each = (coefficients * _MOST_CYCLES) if reading["muon_coefficient_type"] in _CYCLING else coefficients
        reading.settings["optimizer.muon_coefficients"] = each[: reading["muon_num_ns_steps"]]
    _compare_matrices(reading)


def _compare_matrices(reading: Reading) -> None:
    """Megatron orthogonalises every stored matrix but the tokens' tables, and takes only Q, K and V apart."""
    is_gated = reading.native("model.source") != "gpt" or reading.native("model.overrides.gated_mlp")
    if is_gated or any(reading[key] for key in _OF_OTHER_MATRICES):
        reading.differ("optimizer", "gate and up are orthogonalised apart, as is each part of any other fused matrix")
    if has_position_table(reading) and reading.native("model.source") == "gpt":
        reading.settings["optimizer.muon_positions"] = not reading["lora_target_modules"]
    elif has_position_table(reading):
        reading.differ("position_embedding_type", "a table of positions takes AdamW, without optimizer.muon_positions")
    if reading["muon_tp_mode"] == "blockwise" and reading["tensor_model_parallel_size"] > 1:
        reading.differ("muon_tp_mode", "each matrix is orthogonalised whole")


def _tables(reading: Reading) -> list[dict[str, Any]]:
    if reading["decoupled_lr"] is None:
        reading.pass_over("decoupled_lr is not set", "decoupled_min_lr")
        return []
    floor = reading["min_lr"] if reading["decoupled_min_lr"] is None else reading["decoupled_min_lr"]
    embedding = "model.embeddings.weight" if reading["hybrid_layer_pattern"] else "model.embed_tokens.weight"
    return [{"match": [embedding, "lm_head.weight"], "lr": reading["decoupled_lr"], "min_lr": floor}]


def _qk_norms(reading: Reading) -> list[dict[str, Any]]:
    if not (reading["apply_wd_to_qk_layernorm"] and reading["qk_layernorm"]):
        reading.pass_over("the model has no such norms", "apply_wd_to_qk_layernorm")
        return []
    ours_are_offset = reading["attention_output_gate"] or reading.native("model.source") in _GAINS_LESS_ONE
    if reading["multi_latent_attention"] or ours_are_offset != any(reading[key] for key in _OFFSETS):
        reading.refuse("apply_wd_to_qk_layernorm", "these norms are stored otherwise here, and would decay elsewhere")
    return [{"match": ["*.q_norm.*", "*.k_norm.*"], "weight_decay": reading["weight_decay"]}]
