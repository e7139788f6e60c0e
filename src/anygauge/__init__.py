"""Train language models. The names here are public; every submodule but `recipes` is internal."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anygauge import recipes
    from anygauge.api import (
        branch,
        chat,
        compare,
        doctor,
        documents,
        evaluate,
        export,
        generate,
        plan,
        prepare,
        push,
        rewind,
        submit,
        train,
        tune,
    )
    from anygauge.job.errors import InputError, RunError, StopTraining
    from anygauge.job.schema import Job
    from anygauge.loader import load_job
    from anygauge.serving.chat import Chat

__all__ = [
    "Chat",
    "InputError",
    "Job",
    "RunError",
    "StopTraining",
    "branch",
    "chat",
    "compare",
    "doctor",
    "documents",
    "evaluate",
    "export",
    "generate",
    "load_job",
    "plan",
    "prepare",
    "push",
    "recipes",
    "rewind",
    "submit",
    "train",
    "tune",
]

# Imported on first use, so that `anygauge --help` waits for none of them.
_HOMES = {
    "Chat": "serving.chat",
    "InputError": "job.errors",
    "RunError": "job.errors",
    "StopTraining": "job.errors",
    "Job": "job.schema",
    "load_job": "loader",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'anygauge' has no attribute {name!r}")
    if name == "recipes":
        return importlib.import_module("anygauge.recipes")
    return getattr(importlib.import_module(f"anygauge.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
