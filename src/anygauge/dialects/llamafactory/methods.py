"""LLaMA-Factory's losses on pairs, and its freeze tuning. Both of its trainers have them."""

import re
from pathlib import Path

from anygauge.dialects.reading import Reading, is_there
from anygauge.job.documents import read_json_object
from anygauge.job.places import user_path


def read_pair_loss(job: Reading, loss: str | None = None) -> None:
    method = loss or job.choose("pref_loss", {"sigmoid": "dpo", "orpo": "orpo", "simpo": "simpo"}) or "dpo"
    job.settings |= {"data.mode": "pairs", f"train.{method}_beta": job["pref_beta"]}
    job.settings["train.method"] = None if method == "dpo" else method
    job.settings["train.simpo_gamma"] = job["simpo_gamma"] if method == "simpo" else None


def read_freezing(job: Reading, model: str) -> None:
    """A positive count is of the last layers, and a negative one of the first."""
    count, depth = job["freeze_trainable_layers"], 0
    if job.overridden("optimizer.param_groups"):
        return job.pass_over("optimizer.param_groups overrides it", "freeze_trainable_layers")
    if count > 0 and not (depth := _depth(job, model)):
        return job.refuse(
            "freeze_trainable_layers", "the model's depth is unknown. Add model.overrides.num_hidden_layers=N"
        )
    layers = range(max(0, depth - count), depth) if count > 0 else range(min(-count, 2048))
    modules = ["" if each == "all" else each for each in job["freeze_trainable_modules"]]
    trained = [f"*layers.{layer}.{module}*" for layer in layers for module in modules]
    trained += [f"*{module}*" for module in job["freeze_extra_modules"] or ()]
    job.settings["optimizer.param_groups"] = [{"match": trained}, {"match": ["*"], "frozen": True}]
    return None


def _depth(job: Reading, model: str) -> int:
    """From a folder, or from what the hub's cache has."""
    from huggingface_hub import try_to_load_from_cache

    depth = job.native("model.overrides.num_hidden_layers")
    file = user_path(model) / "config.json" if is_there(model) else None
    if not depth and not file and re.fullmatch(r"\w[\w.-]{0,90}/\w[\w.-]{0,90}", model):
        cached = try_to_load_from_cache(model, "config.json")
        file = Path(cached) if isinstance(cached, str) else None
    if not depth and file and is_there(file):
        config = read_json_object(file)
        text = config.get("text_config")
        depth = (text if isinstance(text, dict) else config).get("num_hidden_layers")
    return depth if type(depth) is int else 0
