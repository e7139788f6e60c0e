"""How the commands take a job: a file or a recipe, another program's flags, and settings."""

import glob
import os
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from anygauge.dialects.dialect import Translation
    from anygauge.job.schema import Job

TAKES_FLAGS = {"ignore_unknown_options": True}
_DIALECTS = "Take the flags of trl, axolotl, llamafactory, torchtitan, megatron or bigdl."


def _completions(incomplete: str) -> list[str]:
    """Keys, recipes and paths. After a `=` there are none, and the shell offers its own paths."""
    from anygauge.job.schema import KEYS
    from anygauge.recipes.catalogue import descriptions

    paths = glob.glob(f"{glob.escape(incomplete)}*")  # noqa: PTH207
    names = [*(f"{key}=" for key in KEYS), *descriptions(), *(path + os.sep * os.path.isdir(path) for path in paths)]  # noqa: PTH112
    found = [name for name in names if name.startswith(incomplete)]
    unfinished = len(found) == 1 and found[0].endswith(("=", os.sep))
    return [*found, f"{found[0]}..."] if unfinished else found  # a shell puts a space after a lone match


JobArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[JOB] [key=value ...]",
        help="A job file in any dialect or a recipe, settings, or both.",
        show_default=False,
        autocompletion=_completions,
    ),
]
DialectName = Annotated[
    str | None,
    typer.Option("--dialect", metavar="NAME", help=_DIALECTS),
]
CodeFiles = Annotated[
    list[str] | None, typer.Option("--code", metavar="FILE.py", help="A Python file with code of your own.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Delete the run in `output` and start again.")]
Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[key=value ...]", help="Keys of a job.", show_default=False, autocompletion=_completions),
]
IgnoreUnknown = Annotated[bool, typer.Option("--ignore-unknown", help="Pass over keys that a dialect does not know.")]


def read_arguments(arguments: list[str] | None, dialect: str | None, ignore_unknown: bool) -> "Translation":
    from anygauge import loader

    words = arguments or []
    first = words[0] if words else ""
    names_a_job = first and not first.startswith("--") and ("=" not in first or os.path.isfile(first))  # noqa: PTH113 (Path raises on a long setting)
    return loader.read(first if names_a_job else None, words[bool(names_a_job) :], dialect, ignore_unknown)


def job_from(arguments: list[str] | None, dialect: str | None, ignore_unknown: bool) -> "Job":
    return read_arguments(arguments, dialect, ignore_unknown).only_job()
