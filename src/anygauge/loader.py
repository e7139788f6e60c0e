"""Turns what a user names as a job into a Job: a file in any dialect, another program's flags, or a recipe."""

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anygauge.dialects import catalogue
from anygauge.dialects.dialect import Dialect, Translation, translate
from anygauge.dialects.flags import Arguments, split_arguments
from anygauge.dialects.reading import Surroundings, find_rule
from anygauge.dialects.rules import plain
from anygauge.job.data_keys import NOT_A_SOURCE, SOURCE_KEYS, is_rows
from anygauge.job.documents import read_json_object
from anygauge.job.errors import InputError
from anygauge.job.load import (
    Overrides,
    build_job,
    native_values,
    nested,
    parse_overrides,
    read_document,
    with_rivals_cleared,
)
from anygauge.job.places import PathLike, user_path
from anygauge.job.python_rows import source_name
from anygauge.job.run_inputs import RunInputs
from anygauge.job.schema import KEYS, SECTIONS, Job
from anygauge.launch.launchers import rank_seat, starter_seat
from anygauge.recipes.catalogue import looks_like_a_recipe, recipe_job

_DATA_KEYS = [f"data.{key}" for key in SOURCE_KEYS]


def load_job(
    path: PathLike | None = None, overrides: Overrides = (), *, dialect: str | None = None, ignore_unknown: bool = False
) -> Job:
    """Read a job file in any dialect or take a recipe by name, if one is given, and apply overrides to it.

    Overrides are `"key=value"` strings as on the command line, or a mapping such as `{"lora.rank": 8}`. The strings may
    include the original program's flags; with no file, `dialect` names that program.
    """
    return read(path, overrides, dialect, ignore_unknown).only_job()


def read(path: PathLike | None, overrides: Overrides, dialect_name: str | None, ignore_unknown: bool) -> Translation:
    words = [] if isinstance(overrides, Mapping) else [overrides] if isinstance(overrides, str) else list(overrides)
    has_flags = any(word.startswith("--") for word in words)
    arguments = split_arguments(words) if has_flags else Arguments({}, words)
    changes = parse_overrides(overrides if isinstance(overrides, Mapping) else arguments.overrides)
    if isinstance(overrides, Mapping):
        changes |= {key: source_name(changes[key]) for key in _DATA_KEYS if is_rows(changes.get(key))}
    else:
        _refuse_rows(nested(changes))
    dialect = catalogue.named(dialect_name) if dialect_name else None
    if dialect and dialect.file_flag in arguments.flags:
        path = _named_file(path, dialect.file_flag, arguments.flags.pop(str(dialect.file_flag)))
    if path is not None and Path(path).suffix == ".py":
        raise InputError(
            f"{path} is Python, which is no job file. For a config of torchtitan, give "
            "--dialect torchtitan --module FILE.py --config NAME. For functions of your own, give --code FILE.py."
        )
    is_recipe = not dialect and isinstance(path, str) and looks_like_a_recipe(path) and not Path(path).is_file()
    document = None if path is None or is_recipe else read_document(path)
    dialect = dialect.variant(document or {}) or dialect if dialect else catalogue.recognised(document or {})
    if dialect:
        own = _own_keys(dialect, changes)
        native = {key: value for key, value in changes.items() if key not in own}
        names = (Path(path).name, Path(path).parent.name) if path else ()
        around = Surroundings(native, os.environ, _launched_ranks(native), ignore_unknown, names)
        return translate(dialect, document, arguments.flags | own, around)
    if has_flags:
        flag = next(word for word in words if word.startswith("--")).partition("=")[0]
        raise InputError(
            f"No such option: {flag}. Settings are written key=value; another program's flags go after --dialect NAME."
        )
    if is_recipe:
        job = build_job(recipe_job(str(path)).model_dump(exclude_unset=True), with_rivals_cleared(changes))
    else:
        _refuse_rows(values := native_values(document or {}, path or ""))
        # The file's train.steps would win over that.
        values = nested(({"train.steps": None} if changes.get("train.tokens") else {}) | changes, onto=values)
        job = build_job(values, _adapters_base(values))
        job = _in_its_folder(job, user_path(path)) if path and "output" not in changes else job
    return Translation("anygauge", [], job)


def _refuse_rows(values: dict[str, Any]) -> None:
    """Only Python gives rows. In a file or on a command line, such a list is one of sources with a mistyped key."""
    for key in SOURCE_KEYS:
        if is_rows(given := _section(values, "data").get(key)):
            raise InputError(f"data.{key} can't be {reprlib.repr(given)}: {NOT_A_SOURCE}.")


def _adapters_base(given: dict[str, Any]) -> dict[str, Any]:
    """For a job that names an adapter and no model: the keys of the adapter's base that it has not set itself."""
    adapter = _section(given, "lora").get("adapter")
    if not adapter or not isinstance(adapter, str | os.PathLike) or _section(given, "model").get("source"):
        return {}
    from anygauge.serving.saved_model import base_settings

    own = {f"{section}.{key}" for section in ("model", "train") for key in _section(given, section)} - {"model.source"}
    return {key: value for key, value in base_settings(os.fspath(adapter)).items() if key not in own}


def _in_its_folder(job: Job, file: Path) -> Job:
    """The job.yaml of a run that was branched, rewound or set aside means the folder that it lies in, wherever that is.

    Any other job keeps its `output`, and so does one in which the user has edited that.
    """
    folder = file.absolute().parent
    try:
        record = read_json_object(folder / "run.json") if file.name == "job.yaml" else {}
        is_steered = any(map(record.get, ("parent", "rewinds", "set_aside"))) and record["job"]["output"] == job.output
    except (InputError, KeyError, TypeError):  # no run's folder
        return job
    if not is_steered:
        return job
    if job.launch.groups > 1 and not folder.name.startswith("group-"):
        raise InputError(f"{folder} holds one group of a run, and can't go on under that name. Branch from it instead.")
    output = folder.parent if job.launch.groups > 1 else folder
    return RunInputs(folder).with_own(job.model_copy(update={"output": str(output)}))


def _section(values: dict[str, Any], name: str) -> dict[str, Any]:
    return values[name] if isinstance(values.get(name), dict) else {}


def _named_file(path: PathLike | None, flag: str | None, value: Any) -> str:
    if path is not None or not isinstance(value, str):
        raise InputError(f"Give one job file, after --{flag} or by itself.")
    return value


def _own_keys(dialect: Dialect, changes: dict[str, Any]) -> dict[str, Any]:
    """LLaMA-Factory takes its own keys as key=value too."""
    foreign = (key for key in changes if key not in KEYS and key not in SECTIONS)
    return {key: changes[key] for key in foreign if find_rule(dialect.keys, key)}


def _launched_ranks(changes: dict[str, Any]) -> int | None:
    if seat := rank_seat():
        return seat.count
    seat, procs = starter_seat(1), plain(changes.get("launch.procs"))
    starts_several = seat.local_count == 1 and type(procs) is int
    return seat.count * (procs if starts_several else 1) if seat.launcher else None
