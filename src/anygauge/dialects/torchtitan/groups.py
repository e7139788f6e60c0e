"""torchtitan's parameter groups, whose regular expressions are of its own names for the tensors."""

import re
from typing import Any

from anygauge.dialects.reading import Reading
from anygauge.dialects.torchtitan.flavours import Flavour

_KEY = "optimizer.param_groups"
_TRUNK = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm"}
_IN_A_LAYER = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention.wo": "self_attn.o_proj",
}
_OF_QWEN = {"attention.q_norm": "self_attn.q_norm", "attention.k_norm": "self_attn.k_norm"}
_DENSE = {"feed_forward.w1": "mlp.gate_proj", "feed_forward.w3": "mlp.up_proj", "feed_forward.w2": "mlp.down_proj"}
_ROUTER = {"moe.router.gate": "mlp.gate"}
# They are fused in some flavours, so a pattern must take all of these names or none.
_QKV = [f"attention.qkv_linear.{name}.weight" for name in ("wq", "wk", "wv", "wqkv")]
_EXPERTS = [f"moe.routed_experts.inner_experts.{name}" for name in ("w1_EFD", "w2_EDF", "w3_EFD")]


def read_groups(reading: Reading, flavour: Flavour | None) -> None:
    """The last group's settings are the optimizer's own."""
    if reading.overridden(_KEY):
        return reading.pass_over("our own groups override them", _KEY)
    if not (given := reading[_KEY]):
        return None
    try:
        if flavour is None or reading["model.name"] not in ("llama3", "qwen3"):
            raise ValueError("their names are known only for llama3 and qwen3")
        waiting = _tensors(flavour)
        groups = [_group(reading, each, waiting) for each in given]
        if waiting:
            raise ValueError(f"none takes {next(iter(waiting))}")
        reading.settings[_KEY] = [each for each in groups if len(each) > 1 and each["match"]]
    except (ValueError, re.error, TypeError, KeyError) as error:
        reading.refuse(_KEY, f"{error}. Write them as optimizer.param_groups=...")
    return None


def _tensors(flavour: Flavour) -> dict[str, list[str]]:
    """By our pattern for each kind, torchtitan's names."""
    inside = (
        _IN_A_LAYER | (_ROUTER if flavour.has_experts else _DENSE) | ({} if "llama" in flavour.preset else _OF_QWEN)
    )
    kinds = {f"{ours}.weight": [f"{theirs}.weight"] for theirs, ours in inside.items()}
    kinds |= {"self_attn.[qkv]_proj.weight": _QKV} | ({"mlp.experts.*": _EXPERTS} if flavour.has_experts else {})
    layers = range(flavour.config["num_hidden_layers"])
    outside = _TRUNK | ({} if flavour.config.get("tie_word_embeddings") else {"lm_head": "lm_head"})
    return {f"{ours}.weight": [f"{theirs}.weight"] for theirs, ours in outside.items()} | {
        f"*.layers.*.{ours}": [f"layers.{layer}.{name}" for layer in layers for name in names]
        for ours, names in kinds.items()
    }


def _group(reading: Reading, given: dict[str, Any], waiting: dict[str, list[str]]) -> dict[str, Any]:
    """It takes what it matches out of `waiting`."""
    taken = []
    for ours, names in list(waiting.items()):
        if len(found := {bool(re.search(given["pattern"], name)) for name in names}) > 1:
            raise ValueError(f"{given['pattern']} takes only some of {ours}")
        if True in found:
            taken.append(ours)
            del waiting[ours]
    is_adamw = given["name"] == "AdamW" or (given["name"] == "Adam" and not given["weight_decay"])
    if not is_adamw or any(given[key] != reading[f"optimizer.{key}"] for key in ("beta1", "beta2", "eps")):
        raise ValueError("groups of AdamW can differ only in their rate and weight decay")
    own = {key: given[key] for key in ("lr", "weight_decay") if given[key] != reading[f"optimizer.{key}"]}
    return {"match": taken} | own
