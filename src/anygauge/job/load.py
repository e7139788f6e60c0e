"""A job file and `key=value` overrides to a checked Job, and back to YAML."""

import os
import reprlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from anygauge.job.documents import read_job_file, yaml_text
from anygauge.job.errors import InputError, validation_reason
from anygauge.job.key_hints import unknown_key
from anygauge.job.places import user_path
from anygauge.job.schedule_keys import ALTERNATIVES, ScheduleSection
from anygauge.job.schema import SECTIONS, Job
from anygauge.job.typed_values import typed_value

Overrides = Iterable[str] | Mapping[str, Any]

_MAX_PROBLEMS = 6
_EXAMPLES = {"model.source": "HuggingFaceTB/SmolLM2-135M-Instruct", "data.train": "rows.jsonl"}
_RIVALS: dict[str, dict[str, Any]] = {
    "data.train": {"data.weights": None, "data.phases": []},
    "data.val": {"data.val_size": 0},
    "data.val_size": {"data.val": None},
    "data.test": {"data.test_size": 0},
    "data.test_size": {"data.test": None},
    "train.epochs": {"train.steps": None, "train.tokens": None, "train.examples": None},
    "train.examples": {"train.steps": None, "train.tokens": None},
    "train.tokens": {"train.steps": None},
    **{
        f"schedule.{key}": {f"schedule.{each}": ScheduleSection.model_fields[each].default for each in keys}
        for keys in ALTERNATIVES
        for key in keys
    },
}


def read_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    written = read_job_file(user_path(path))
    if not isinstance(written, dict):
        raise InputError(f"{path} is not a job: it should hold keys such as `model:` and `data:`.")
    return written


def native_values(written: dict[str, Any], path: str | os.PathLike[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in written.items():
        if key == "lora" and value is None:
            raise InputError(
                f"{path}: `lora:` is empty. Write `lora: {{}}` for LoRA, or remove it to train every weight."
            )
        if value is not None or key not in SECTIONS:  # a section whose lines are all commented out
            _assign(values, str(key), value)
    return values


def with_rivals_cleared(changes: dict[str, Any]) -> dict[str, Any]:
    """For a job whose keys the user has not seen: setting one of them clears the job's other way of saying the same."""
    given = {key for key, value in changes.items() if value is not None}
    return {rival: cleared for key in given for rival, cleared in _RIVALS.get(key, {}).items()} | changes


def nested(settings: Mapping[str, Any], onto: Mapping[str, Any] | None = None) -> dict[str, Any]:
    values = dict(onto or {})
    for key, value in settings.items():
        _assign(values, key, value)
    return values


def build_job(values: dict[str, Any], overrides: Overrides = ()) -> Job:
    for key, value in parse_overrides(overrides).items():
        _assign(values, key, value)
    try:
        return Job.model_validate({"model": {}, "data": {}, **values})
    except ValidationError as error:
        raise InputError(_explain(error)) from None


def build_command_job(values: dict[str, Any], changed: dict[str, Any], command: str, keys: Collection[str]) -> Job:
    """For a command that heeds only some of the keys."""
    job = build_job(values, changed)
    for key in changed:
        if ".".join(key.split(".")[:2]) not in keys:
            raise InputError(f"{key} has no effect on {command}. It takes {', '.join(keys)}.")
    return job


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return dict(overrides)
    parsed: dict[str, Any] = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not equals or not (key := key.strip()):
            raise InputError(f"Can't read {override!r}. Write settings as key=value, with no spaces: lora.rank=16.")
        parsed.pop(key, None)
        parsed[key] = typed_value(key, text)
    return parsed


def run_folder(job: Job) -> Path:
    """Each fault-tolerant group has its own, inside `output`."""
    launch = job.launch
    if job.output is None:
        raise InputError("output is missing. Name the run's folder, for example output=runs/mine.")
    if launch.groups > 1 and launch.group is None:
        raise InputError(
            f"Start each of the {launch.groups} groups by itself, from launch.group=0 to {launch.groups - 1}."
        )
    return user_path(job.output) / (f"group-{launch.group}" if launch.groups > 1 else "")


def job_yaml(job: Job) -> str:
    values = job.model_dump(mode="json")
    if job.lora is None:
        del values["lora"]
    return yaml_text(values)


def short_job_yaml(job: Job) -> str:
    """Without the keys that are at their defaults, but for two that a reader always looks for."""
    stated = {"optimizer.lr": job.optimizer.lr, "data.seq_len": job.data.seq_len}
    values = nested({"version": job.version} | job.model_dump(mode="json", exclude_defaults=True) | stated)
    # No key holds these, and without them the file would quietly train something else.
    notes = [f"Before it trains: {lack}" for lack in job.origin.lacks]
    notes += ["The original is a dry run: give this to anygauge plan --dry-run."] * job.origin.dry_run
    comments = "".join(f"# {''.join(filter(str.isprintable, note))}\n" for note in notes)
    return comments + yaml_text({key: values[key] for key in Job.model_fields if key in values})


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        existing = values.get(parent)
        values[parent] = dict(existing) if isinstance(existing, dict) else {}
        values = values[parent]
    if key in SECTIONS and isinstance(value, dict) and isinstance(values.get(name), dict):
        value = values[name] | value
    values[name] = value


def _explain(error: ValidationError) -> str:
    unknown: list[str] = []
    problems: dict[str, str] = {}
    for detail in error.errors():
        place = [str(part) for part in detail["loc"]]
        key = ".".join(place[: 2 if place[:1] and place[0] in SECTIONS else 1])
        value, reason = detail["input"], detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "model_type" and key not in SECTIONS:
            continue  # a source that is no mapping, of which the other members of its union tell
        if detail["type"] in ("extra_forbidden", "invalid_key"):
            unknown.append(unknown_key(key, value))
        elif detail["type"] == "missing" and key in _EXAMPLES:
            problems[key] = f"{key} is missing. Set it, for example {key}={_EXAMPLES[key]}"
        elif detail["type"] == "model_type":
            first = next(iter(SECTIONS[key].model_fields))
            problems[key] = f"{key} is a section, not a value. Set its keys, for example {key}.{first}=.."
        elif not key or key in SECTIONS:
            problems[key] = reason
        elif key in problems:  # each member of a union gives its own reason
            problems[key] += "; or " + reason.removeprefix("Input should be ")
        else:
            problems[key] = f"{key} can't be {reprlib.repr(value)}: {validation_reason(reason)}"
    lines = [*unknown, *(f"{problem}." for problem in problems.values())]
    if len(lines) > _MAX_PROBLEMS:
        lines[_MAX_PROBLEMS:] = [f"... and {len(lines) - _MAX_PROBLEMS} more."]
    return "\n".join(lines)
