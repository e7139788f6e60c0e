"""PEFT's LoraConfig, and the rates that LoRA+ gives its matrices."""

import math
import re
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import into, refused, table, to

LORA_KEYS = table(
    {
        "lora_r": to("lora.rank", PositiveInt, 16),
        "lora_alpha": into("lora.alpha", PositiveFloat, 32),
        "lora_dropout": into("lora.dropout", NonNegativeFloat, 0.05),
        "lora_target_modules": into("lora.targets", Any),
        "lora_target_parameters": into("lora.targets and lora.experts", list[str]),
        "lora_modules_to_save": into("lora.extra_modules", list[str]),
        "use_rslora": into("lora.alpha", bool),
        "load_in_4bit": into("model.quantization", bool),
        "load_in_8bit": into("model.quantization", bool),
    },
    refused("DoRA", "use_dora"),
)

# A pattern is tried on these, under each of the names that a text model has inside a checkpoint.
_TRUNKS = ("model", "model.language_model", "language_model.model", "model.text_model")
_USUAL = [f"self_attn.{each}_proj" for each in "qkvo"] + [f"mlp.{each}_proj" for each in ("gate", "up", "down")]
_OTHER_PROJECTIONS = re.compile(r"linear_attn|in_proj|out_proj|_[ab]_proj|qkv|gate_up|expert|embed|lm_head|\bw[123]\b")
_LAYERS_TRIED = 128
_EXPERTS = {"gate_up_proj": ["gate_proj", "up_proj"], "up_proj": ["up_proj"], "down_proj": ["down_proj"]}


def read_lora(job: Reading, every_linear: bool = False) -> None:
    """`every_linear` stands for the names of all of the model's linear modules."""
    rank, targets = job["lora_r"], "all" if every_linear else _targets(job)
    job.settings |= {
        "lora.alpha": job["lora_alpha"] * (math.sqrt(rank) if job["use_rslora"] else 1),
        "lora.dropout": job["lora_dropout"],
        "lora.targets": targets,
        "lora.experts": "peft",
        "lora.extra_modules": job["lora_modules_to_save"],
    }
    stacks = [re.fullmatch(r"(?:mlp\.)?experts\.(\w+)", each) for each in job["lora_target_parameters"] or ()]
    if not all(found and found[1] in _EXPERTS for found in stacks):
        job.refuse("lora_target_parameters", "only the experts of every layer can be named, as in experts.down_proj")
    elif stacks:
        named = [name for found in filter(None, stacks) for name in _EXPERTS[found[1]]]
        job.settings["lora.experts"] = "all"
        job.settings["lora.targets"] = targets if targets == "all" else list(dict.fromkeys([*targets, *named]))
        if targets != "all" and not set(named) <= set(targets):
            job.differ("lora_target_parameters", "a dense or shared MLP with projections of these names is adapted too")


def without_lora(job: Reading, why: str) -> None:
    job.settings["lora.rank"] = None
    job.pass_over(why, *(key for key in LORA_KEYS if not key.startswith("load_in")))


def read_8_bits(job: Reading, key: str = "load_in_8bit") -> None:
    if job.settings.get("model.quantization"):
        job.refuse(key, "the base can't be in both 4 and 8 bits. Keep one")
    else:
        job.settings["model.quantization"] = "int8"
        job.change(key, "the weights are bitsandbytes', and the products do not round their input to 8 bits too")


def read_lora_plus(job: Reading) -> None:
    """B learns faster than A."""
    if (ratio := job["loraplus_lr_ratio"]) in (None, 0, 1) or not job.settings.get("lora.alpha"):
        return job.pass_over("it is switched off, or no new adapter trains", "loraplus_lr_ratio")
    job.settings["optimizer.param_groups"] = [{"match": ["*.lora_B.*"], "lr_scale": ratio}]
    if job.settings.get("lora.extra_modules") or "embed_tokens" in job.settings["lora.targets"]:
        job.differ("loraplus_lr_ratio", "vectors that train in full, and LoRA on the embedding, keep the usual rate")
    return None


def _targets(job: Reading) -> Any:
    key, given = "lora_target_modules", job["lora_target_modules"]
    given = given[0] if given == ["all-linear"] else given
    if job.overridden("lora.targets"):
        job.pass_over("lora.targets overrides it", key)
        return "all"
    if not given and job["lora_target_parameters"]:
        return []
    if not given:
        job.change(key, "q_proj and v_proj, which is PEFT's choice for most families")
        return ["q_proj", "v_proj"]
    if given == "all-linear":
        how = "routers are left alone. So are the experts of Mixtral and Qwen3-MoE, unless you add lora.experts=all"
        job.judge(key, "mapped", f"lora.targets. In a mixture, {how}")
        return "all"
    if isinstance(given, str) and not given.isidentifier():
        return _matched(job, given)
    names = list(map(str, given if isinstance(given, list) else [given]))
    if any(re.search(r"(^|\.)\d+\.", name) for name in names):
        job.refuse(key, "adapting only some of the layers is not supported")
    elif any("." in name and not name.startswith(("self_attn.", "linear_attn.")) for name in names):
        job.differ(key, "every module is adapted whose name ends as one of these does")
    return list(dict.fromkeys(name.rpartition(".")[2] for name in names))


def _matched(job: Reading, pattern: str) -> list[str]:
    """The projections that a regular expression chooses, if they are the same in every layer."""
    key = "lora_target_modules"

    def chosen(layer: int) -> tuple[str, ...]:
        places = ((f"{trunk}.layers.{layer}.{name}", name) for name in _USUAL for trunk in _TRUNKS)
        return tuple({name.partition(".")[2]: 0 for path, name in places if re.fullmatch(pattern, path)})

    try:
        first, *others = {chosen(layer) for layer in range(_LAYERS_TRIED)}
    except (re.error, OverflowError, RecursionError):
        job.refuse(key, "it is not a usable regular expression. List the projections' names")
        return []
    if others or not first or _OTHER_PROJECTIONS.search(pattern):
        job.refuse(key, "a pattern must choose the same of the usual seven projections in each layer. List their names")
    else:
        job.change(key, f"{', '.join(first)} are adapted wherever the text model has them, and nothing else")
    return list(first)
