"""The recipes by the names that the commands take."""

from typing import Any

from anygauge import recipes
from anygauge.job.errors import InputError, did_you_mean
from anygauge.job.schema import Job

_KINDS = ("pretrain", "finetune")
_DEEPSEEK = {
    "pretrain": {"expert": 16, "shard": 256, "micro_batch_tokens": "auto"},
    "finetune": {"tensor": 2, "sequence": True, "micro_batch_tokens": "auto"},
}
# What `plan --hardware H100 --search` finds, where that beats the defaults of the recipe's Python functions.
_FASTEST: dict[str, dict[str, dict[str, Any]]] = {
    "baichuan_7b": {"pretrain": {"micro_batch_tokens": 12288}},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "llama3_70b": {"pretrain": {"tensor": 4}, "finetune": {"sharding": "optimizer", "micro_batch_tokens": "auto"}},
}


def looks_like_a_recipe(name: str) -> bool:
    return name in recipes.__all__ or (name.rpartition(".")[2] in _KINDS and "/" not in name)


def recipe_job(name: str) -> Job:
    if name not in (known := [f"{module}.{kind}" for module in recipes.__all__ for kind in _KINDS]):
        raise InputError(
            f"{name} is neither a file nor a recipe.{did_you_mean(name, known)} `anygauge recipes` lists them."
        )
    module, _, kind = name.partition(".")
    job: Job = getattr(getattr(recipes, module), f"{kind}_recipe")()
    for key, value in _FASTEST.get(module, {}).get(kind, {}).items():
        setattr(job.parallel, key, value)
    return job


def descriptions() -> dict[str, str]:
    listed = {}
    for module in recipes.__all__:
        for kind in _KINDS:
            job, title = recipe_job(f"{module}.{kind}"), getattr(recipes, module).__doc__.rstrip(".")
            start = "from random weights" if kind == "pretrain" else f"from {job.model.source}"
            listed[f"{module}.{kind}"] = (
                f"{title} {start}, on {job.data.train}; ranks: {job.launch.nodes} x {job.launch.procs}"
            )
    return listed
