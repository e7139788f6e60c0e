"""torchtitan's `LoRAConverter`."""

from anygauge.dialects.reading import Reading
from anygauge.dialects.torchtitan.flavours import Flavour
from anygauge.dialects.torchtitan.keys import keys_in

CONVERTER = "LoRAConverter"

_TARGETS = "model_spec.lora.target_modules"
_FUSED = {"wqkv": ["q_proj", "k_proj", "v_proj"]}
_APART = {"wq": ["q_proj"], "wkv": ["k_proj", "v_proj"]}
_OTHERS = {"wo": ["o_proj"], "w1": ["gate_proj"], "w3": ["up_proj"], "w2": ["down_proj"]}


def read_lora(reading: Reading, flavour: Flavour | None) -> None:
    if CONVERTER not in reading["model.converters"]:
        return reading.pass_over(f"there is no {CONVERTER}", *keys_in("model_spec.lora."))
    is_known = flavour and not flavour.has_experts and reading["version"] == "2026-08"
    if not is_known or reading[_TARGETS] is None or "lm_head" in reading[_TARGETS]:
        why = "its targets are read only for the layers of llama3 and dense qwen3, as of August 2026. Name them"
        return reading.refuse(_TARGETS, why)
    names = (_APART if "non_fused" in reading["model.flavor"] else _FUSED) | _OTHERS
    if not (targets := [name for name in reading[_TARGETS] if name in names]):
        return reading.refuse(_TARGETS, f"this model has none of them. It has {', '.join(names)}")
    if absent := [name for name in reading[_TARGETS] if name not in names]:
        reading.change(_TARGETS, f"as in torchtitan, {', '.join(absent)} is left out: the model has {', '.join(names)}")
    if {"wqkv", "w1", "w3"} <= set(targets):
        reading.differ(_TARGETS, "w1 and w3 share one A, as the parts of wqkv do")
    reading.settings |= {
        "lora.rank": reading["model_spec.lora.rank"],
        "lora.alpha": reading["model_spec.lora.alpha"],
        "lora.targets": [each for name in targets for each in names[name]],
        "lora.shared_a": "wqkv" in targets,
    }
    return None
