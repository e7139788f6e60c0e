"""Train language models. The names here are public; every submodule is internal."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anygauge.api import chat, evaluate, export, prepare, train
    from anygauge.job.errors import InputError, RunError
    from anygauge.job.load import load_job
    from anygauge.job.schema import Job
    from anygauge.serving.chat import Chat

__all__ = ["Chat", "InputError", "Job", "RunError", "chat", "evaluate", "export", "load_job", "prepare", "train"]

# Imported on first use, so that `anygauge --help` waits for none of them.
_HOMES = {
    "Chat": "serving.chat",
    "InputError": "job.errors",
    "RunError": "job.errors",
    "Job": "job.schema",
    "load_job": "job.load",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'anygauge' has no attribute {name!r}")
    return getattr(importlib.import_module(f"anygauge.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
