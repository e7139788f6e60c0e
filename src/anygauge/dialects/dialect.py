"""What a dialect provides, and how its keys become a checked Job."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from anygauge.dialects.account import KeyVerdict
from anygauge.dialects.reading import ExportRequest, Findings, Reading, Surroundings, find_rule, raise_problems
from anygauge.dialects.rules import Table
from anygauge.job.errors import InputError
from anygauge.job.load import build_job, nested, with_rivals_cleared
from anygauge.job.origin import Origin
from anygauge.job.schema import Job

_NEEDS_DATA = {
    "train.eval_every": "val",
    "train.keep_best": "val",
    "train.patience": "val",
    "train.test_batches": "test",
}


@dataclass(frozen=True)
class Dialect:
    title: str
    keys: Table
    translate: Callable[[Reading], None]
    file_flag: str | None = None  # the flag that names its file
    file_replaces_flags: bool = False  # or flags win over the file
    with_named: Callable[[dict[str, Any]], dict[str, Any]] = lambda flags: flags  # adds the keys that flags name
    rearrange: Callable[[dict[str, Any]], dict[str, Any]] = lambda document: document
    expand: Callable[[dict[str, Any], Surroundings, Findings], dict[str, Any]] = lambda values, around, found: values
    variant: Callable[[dict[str, Any]], "Dialect | None"] = lambda document: None  # another format of the program's
    is_job: bool = True  # or a file that goes with one

    def keys_of(self, document: dict[str, Any]) -> dict[str, Any]:
        return flattened(self.rearrange(document), self.keys)


@dataclass(frozen=True)
class Translation:
    """It has a job, or the arguments of an export, or only the native keys that a side file stands for."""

    title: str
    verdicts: list[KeyVerdict]
    job: Job | None = None
    export: ExportRequest | None = None
    settings: dict[str, Any] | None = None

    def only_job(self) -> Job:
        if self.export:
            raise InputError("This file merges or exports a model, and trains nothing. Give it to anygauge export.")
        if self.job is None:
            raise InputError(f"This file is {self.title}, not a job. Give the job that goes with it.")
        return self.job

    @property
    def changes(self) -> tuple[str, ...]:
        changed = (each for each in self.verdicts if each.kind == "changed")
        return tuple(map(str, sorted(changed, key=lambda each: each.another_run)))

    @property
    def differences(self) -> tuple[str, ...]:
        """Those of the changes that make it another run."""
        return tuple(str(each) for each in self.verdicts if each.another_run)


def flattened(document: Mapping[Any, Any], keys: Table, prefix: str = "") -> dict[str, Any]:
    """With dotted names. A mapping stays whole where the table has a rule for it."""
    flat: dict[str, Any] = {}
    for name, value in document.items():
        key = prefix + str(name).strip()
        if "-" in key and not find_rule(keys, key) and find_rule(keys, key.replace("-", "_")):
            key = key.replace("-", "_")
        inner = flattened(value, keys, f"{key}.") if isinstance(value, dict) and key not in keys else {key: value}
        if repeated := flat.keys() & inner.keys():
            raise InputError(f"The key {min(repeated)} appears twice. Keep one.")
        flat |= inner
    return flat


def translate(
    dialect: Dialect, document: dict[str, Any] | None, flags: dict[str, Any], around: Surroundings
) -> Translation:
    found = Findings(dialect.title, has_file=document is not None)
    given = dialect.expand(dialect.keys_of(document or {}), around, found)
    flags = dialect.with_named(flags)
    if dialect.file_replaces_flags and document is not None:
        how = "passed over, since the file replaces all flags. Use a key=value override"
        found.verdicts |= {f"--{key}": KeyVerdict("changed", f"--{key}", value, how) for key, value in flags.items()}
    else:
        given = {key: value for key, value in given.items() if not {key, _negation(key)} & flags.keys()} | flags
    reading = Reading(dialect.keys, given, around, found)
    dialect.translate(reading)
    raise_problems(found)
    translation = Translation(dialect.title, list(found.verdicts.values()), export=found.export)
    settings = {key: value for key, value in found.settings.items() if value is not None}
    if found.export:
        return translation
    if not dialect.is_job:
        return Translation(dialect.title, translation.verdicts, settings=nested(settings))
    for key, split in _NEEDS_DATA.items():  # the original programs evaluate nothing where there is no data for it
        if not (reading.native(f"data.{split}") or reading.native(f"data.{split}_size")):
            settings.pop(key, None)
    job = build_job(nested(settings), with_rivals_cleared(around.overrides))
    job._origin = Origin(
        translation.changes,
        tuple(found.lacks),
        found.dry_run,
        found.schedule_by_length,
        found.rank_batch,
        found.first_balance_weight,
    )
    return Translation(dialect.title, translation.verdicts, job)


def _negation(key: str) -> str:
    section, dot, name = key.rpartition(".")
    return f"{section}{dot}no_{name}"
