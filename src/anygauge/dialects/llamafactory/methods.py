"""LLaMA-Factory's losses on pairs, and its freeze tuning. Both of its trainers have them."""

from anygauge.dialects.reading import Reading

_MOST_LAYERS = 2048


def read_pair_loss(job: Reading, loss: str | None = None) -> None:
    method = loss or job.choose("pref_loss", {"sigmoid": "dpo", "orpo": "orpo", "simpo": "simpo"}) or "dpo"
    job.settings |= {"data.mode": "pairs", f"train.{method}_beta": job["pref_beta"]}
    job.settings["train.method"] = None if method == "dpo" else method
    job.settings["train.simpo_gamma"] = job["simpo_gamma"] if method == "simpo" else None


def read_freezing(job: Reading) -> None:
    """A positive count is of the last layers, and a negative one of the first."""
    count = max(-_MOST_LAYERS, min(job["freeze_trainable_layers"], _MOST_LAYERS))
    if job.overridden("optimizer.param_groups"):
        return job.pass_over("optimizer.param_groups overrides it", "freeze_trainable_layers")
    layers = range(-count, 0) if count > 0 else range(-count)
    modules = ["" if each == "all" else each for each in job["freeze_trainable_modules"]]
    trained = [f"*layers.{layer}.{module}*" for layer in layers for module in modules]
    trained += [f"*{module}*" for module in job["freeze_extra_modules"] or ()]
    job.settings["optimizer.param_groups"] = [{"match": trained}, {"match": ["*"], "frozen": True}]
    return None
