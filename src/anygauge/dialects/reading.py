"""One job on its way from a dialect's keys to ours."""

import fnmatch
import functools
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError

from anygauge.dialects.account import KeyVerdict
from anygauge.dialects.rules import KeyKind, Renamed, Rule, Table, plain
from anygauge.job.errors import InputError, did_you_mean
from anygauge.job.key_hints import likely_key
from anygauge.job.origin import RankBatch
from anygauge.job.places import user_path

T = TypeVar("T")

_MOST_HINTS = 20  # each searches the whole table
# An unknown key with such a word may choose the method or the model, unless it also has a word of speed or logging.
_DECIDING = re.compile(
    r"(^|[._])((?!repo)[a-z]{1,3}po|kto|rl|rlhf|rloo|rewards?|rollout|teacher|distill\w*|kd|algorithm|objective|"
    r"loss|beta|gamma|\w*lora|dora|peft|adapter|freeze|frozen|quant\w*|optimizer|arch|architecture|vision|vit|bert|"
    r"layers|hidden|heads|experts|rope|vocab|parallel_size|batch_size)($|[._])"
)
_HARMLESS = re.compile(
    r"(^|[._])(log\w*|wandb|tensorboard|print|plot|profil\w*|save|fus\w+|kernels?|overlap|offload|recompute|swap)($|[._])"
)


@dataclass(frozen=True)
class Surroundings:
    """All that a dialect may know beside its own keys and the files that they name."""

    overrides: dict[str, Any] = field(default_factory=dict)  # by native key, and still as they were typed
    environment: Mapping[str, str] = field(default_factory=dict)
    launched_ranks: int | None = None  # under torchrun, mpirun or srun
    ignore_unknown: bool = False
    file_names: tuple[str, ...] = ()  # the job file's own, and its folder's


@dataclass(frozen=True)
class ExportRequest:
    """The arguments of `anygauge export`."""

    run: str
    out: str
    dtype: str
    base: str | None
    template: str

    @property
    def arguments(self) -> list[str]:
        options = {"dtype": self.dtype, "base": self.base, "template": self.template}
        return [*(f"--{name}={value}" for name, value in options.items() if value), "--", self.run, self.out]


@dataclass
class Findings:
    """What the readings of a job and of its side files add to."""

    title: str  # the dialect's
    settings: dict[str, Any] = field(default_factory=dict)  # by native key
    verdicts: dict[str, KeyVerdict] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    lacks: list[str] = field(default_factory=list)
    rank_batch: RankBatch | None = None
    has_file: bool = False  # or only flags
    dry_run: bool = False
    schedule_by_length: bool = False
    first_balance_weight: float | None = None
    export: ExportRequest | None = None  # if that is what the file asks for


class Reading:
    """Gives each key its table's verdict and type. Every problem is collected, so that one message can name them all.

    `reading[key]` is the key's value, else its default. `reading.settings` takes the native keys; None sets nothing.
    """

    def __init__(
        self, keys: Table, given: Mapping[str, Any], around: Surroundings, found: Findings, prefix: str = ""
    ) -> None:
        self.around, self.found, self.settings = around, found, found.settings
        self._keys, self._prefix = keys, prefix
        self._values: dict[str, Any] = {}
        self._spellings: dict[str, str] = {}
        self._hints_left = _MOST_HINTS
        for written, value in given.items():
            self._take(written, value)
        for key, rule in keys.items():
            if isinstance(rule, Rule) and rule.copied:
                self._copy(key, rule)

    def __getitem__(self, key: str) -> Any:
        return self._values[key] if key in self._values else self._rule(key).default

    def has(self, key: str) -> bool:
        return key in self._values

    def is_null(self, key: str) -> bool:
        """Whether it is written with no value, which to some keys means something else than being absent."""
        verdict = self.found.verdicts.get(self._prefix + key)
        return verdict is not None and verdict.given and verdict.value in (None, "None", "null")

    def default(self, key: str, value: Any) -> None:
        """For a default that depends on other keys."""
        if not self.has(key):
            self.replace(key, value)

    def replace(self, key: str, value: Any) -> None:
        self._values[key] = value
        if (rule := self._rule(key)).copied:
            self.settings[rule.detail] = value

    def spelling(self, key: str) -> str:
        return self._spellings.get(key, key)

    def require(self, *keys: str) -> None:
        """Ends the reading at once if one is absent, or has a value that could not be read."""
        if absent := [key for key in keys if self[key] is None]:
            unwritten = (key for key in absent if not any(f"{key}=" in each for each in self.found.problems))
            self.found.problems += [f"{self._prefix}{key} is missing. Set it." for key in unwritten]
            raise_problems(self.found)

    def choose(self, key: str, choices: Mapping[Any, T]) -> T | None:
        """What the key's value stands for. Any other value is refused."""
        value = self[key]
        for choice, meaning in choices.items():
            if plain(choice) == plain(value):
                return meaning
        names = [choice for choice in choices if isinstance(choice, str)]
        hint = did_you_mean(str(value), names)
        self.refuse(key, f"it is not supported.{hint} These are: {', '.join(names)}")
        return None

    def change(self, key: str, how: str) -> None:
        """`key` may also be a subject that has no key, such as "the prompt"."""
        self.judge(key, "changed", how)

    def differ(self, key: str, how: str) -> None:
        """A change that makes it another run: other tokens, batch, rates, trained modules or loss."""
        self.judge(key, "changed", how, another_run=True)

    def refuse(self, key: str, why: str) -> None:
        self.judge(key, "refused", why)

    def pass_over(self, why: str, *keys: str) -> None:
        """Those of these keys that were given have no effect in this job."""
        for key in filter(self._spellings.__contains__, keys):
            self.judge(key, "no effect", why)

    def judge(self, key: str, kind: KeyKind, detail: str, another_run: bool = False) -> None:
        name = self._prefix + self.spelling(key)
        default = rule.default if isinstance(rule := find_rule(self._keys, key), Rule) else None
        earlier = self.found.verdicts.get(name) or KeyVerdict(kind, name, default, detail, given=False)
        if earlier.another_run and kind == "changed":  # a later change of the same key must not hide it
            detail = earlier.detail if detail in earlier.detail else f"{earlier.detail}. Also, {detail}"
            another_run = True
        self.found.verdicts[name] = replace(earlier, kind=kind, detail=detail, another_run=another_run)

    def side_file(self, keys: Table, given: Mapping[str, Any], label: str) -> "Reading":
        return Reading(keys, given, self.around, self.found, f"{label}: ")

    def overridden(self, *native_keys: str) -> bool:
        """Whether any of them is."""
        return not self.around.overrides.keys().isdisjoint(native_keys)

    def native(self, key: str) -> Any:
        """A native key's value so far, overrides included."""
        overrides = self.around.overrides
        return plain(overrides[key]) if key in overrides else self.settings.get(key)

    def ranks(self) -> int | None:
        """As far as the launcher or `launch` says."""
        nodes, procs = (self.native(f"launch.{key}") for key in ("nodes", "procs"))
        stated = [each for each in (nodes, procs) if type(each) is int and each > 0]
        return self.around.launched_ranks or (math.prod(stated) if stated else None)

    def data_ranks(self, model_ranks: int = 1, fewest: int = 1) -> int:
        """`model_ranks` share one example in the file's own layout: an override of ours changes only the speed."""
        return max(fewest, (self.ranks() or 0) // model_ranks)

    def batch_by_ranks(self, per_rank: int, data_ranks: int, group: int = 1) -> None:
        """Sets a batch size that depends on the number of ranks, and reports it. `group` answers are one example."""
        if self.overridden("train.batch_size"):
            return
        self.settings["train.batch_size"] = total = max(1, per_rank * data_ranks // group)
        self.found.rank_batch = RankBatch(per_rank, total)
        counted = f"{data_ranks} data-parallel rank{'s' * (data_ranks > 1)}"
        if not self.ranks():
            counted += ", the fewest that this job allows. Set launch.procs to the number that you used to run it on"
        each = f"{per_rank} answers, in groups of {group}," if group > 1 else per_rank
        self.change("examples a step", f"{total}, which is {each} for each of {counted}")

    def _take(self, written: str, value: Any) -> None:
        key, rule = written, find_rule(self._keys, written)
        if rule is None and (positive := _negated(written, self._keys)):
            key, rule, value = positive, find_rule(self._keys, positive), not plain(value)
        shown = value
        while isinstance(rule, Renamed):
            key, value = rule.key, None if value is None else rule.convert(value)
            rule = find_rule(self._keys, key)
        name = self._prefix + written
        if rule is None and value is None and any(each.startswith(f"{written}.") for each in self._keys):
            return None  # a section with nothing in it
        if rule is None:
            return self._unknown(written, value)
        verdict = KeyVerdict(rule.kind, name, shown, rule.detail, another_run=rule.another_run)
        if rule.off is not None and (plain(value) is None or plain(value) in map(plain, rule.off)):
            verdict = replace(verdict, kind="no effect", detail="it is switched off", another_run=False)
        self.found.verdicts[name] = verdict
        if value is None or (value in ("None", "null") and rule.type is not Any):
            return None
        try:
            typed = _typed(rule.type, value)
        except ValueError as error:
            return self.found.problems.append(f"{replace(verdict, detail=str(error))}.")
        if key in self._values and plain(self._values[key]) != plain(typed):
            self.found.problems.append(f"{name} and {self._spellings[key]} are the same setting, and differ. Keep one.")
        self._values[key], self._spellings[key] = typed, written
        return None

    def _unknown(self, written: str, value: Any) -> None:
        name = self._prefix + written
        self._hints_left -= 1
        hint = likely_key(written, (key for key in self._keys if "*" not in key)) if self._hints_left >= 0 else ""
        decides = _DECIDING.search(written.lower()) and not _HARMLESS.search(written.lower()) and plain(value)
        if decides:
            self.found.problems.append(
                f"Unknown key {ascii(name)[1:-1]}.{hint} It may choose the method or the model, so remove it only if "
                "it does not."
            )
        elif self.around.ignore_unknown:
            self.found.verdicts[name] = KeyVerdict(
                "changed", name, value, f"unknown, and passed over.{hint}".rstrip(".")
            )
        else:
            self.found.unknown.append(f"Unknown key {ascii(name)[1:-1]}.{hint}")

    def _copy(self, key: str, rule: Rule) -> None:
        if self.overridden(rule.detail):
            with suppress(ValueError):  # only the native key takes such a value, and it is checked there
                self._values[key] = _typed(rule.type, self.around.overrides[rule.detail])
            self.pass_over(f"{rule.detail} overrides it", key)
        self.settings[rule.detail] = self[key]

    def _rule(self, key: str) -> Rule:
        rule = find_rule(self._keys, key)
        assert isinstance(rule, Rule), key
        return rule


def find_rule(keys: Table, key: str) -> Rule | Renamed | None:
    return keys.get(key) or next((keys[each] for each in keys if "*" in each and fnmatch.fnmatchcase(key, each)), None)


def is_there(*parts: str | os.PathLike[str]) -> bool:
    """A job from another machine may name a folder that is closed to us, where Path.exists would raise."""
    return os.path.exists(user_path(Path(*parts)))  # noqa: PTH110


def raise_problems(found: Findings) -> None:
    refusals = [f"  {each}" for each in found.verdicts.values() if each.kind == "refused"]
    lines = ["This job can't run as it is written:", *refusals] if refusals else []
    lines += found.problems + found.unknown
    if found.unknown:
        which = "the other " * any(each.startswith("Unknown key") for each in found.problems)
        lines.append(f"If they have no effect on the result, --ignore-unknown passes over {which}unknown keys.")
    if found.has_file and (found.problems or found.unknown):  # it may be some other program's
        lines.append(f"The file was read as {found.title}.")
    if lines:
        raise InputError("\n".join(lines))


def _negated(written: str, keys: Table) -> str | None:
    """The switch that `--no-x`, `--nox` or `--section.no-x` turns off."""
    section, dot, name = written.rpartition(".")
    positive = section + dot + name.removeprefix("no").removeprefix("_")
    return positive if positive in keys else None


def _typed(kind: Any, value: Any) -> Any:
    if kind is Any:
        return value
    if get_origin(kind) is list:
        if isinstance(value, str):  # a,b from a file, or [a, b] from a flag
            value = [part.strip(" '\"") for part in value.strip(" []()").split(",") if part.strip()]
        value = value if isinstance(value, list) else [value]
    if isinstance(value, bool) and kind is not bool:
        raise ValueError("it needs a value, and is not a switch")
    if isinstance(value, float) and kind is str:
        raise ValueError("a name that looks like a number needs quotes")
    try:
        typed = _adapter(kind).validate_python(value if kind is str or isinstance(value, list) else _number(value))
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"].replace("Input should", "it should")) from None
    if isinstance(typed, int) and abs(typed) >= 2**63:
        raise ValueError("it is too large")
    return typed


def _number(value: Any) -> Any:
    """pydantic reads neither 1e3 as an integer nor ` True ` as a switch."""
    return meaning if isinstance(meaning := plain(value), int | float) else value


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))
