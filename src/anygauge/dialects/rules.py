"""What a dialect's table can say of a key."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

KeyKind = Literal["mapped", "no effect", "changed", "refused"]

# How train.precision=fp8 differs from the other trainers' recipes.
OUR_FP8 = "projections take e4m3 and their gradients e5m2, with one scale a tensor. Experts and all else are in bf16"

_WORDS = {"true": True, "yes": True, "false": False, "no": False, "none": None, "null": None, "": None}


@dataclass(frozen=True)
class Rule:
    kind: KeyKind
    detail: str  # the native keys that it goes into, or the reason
    type: Any = Any
    default: Any = None
    copied: bool = False  # its value is that of the native key
    off: tuple[Any, ...] | None = None  # the values, beside null, at which it has no effect
    another_run: bool = False


@dataclass(frozen=True)
class Renamed:
    """Another spelling of a key."""

    key: str
    convert: Callable[[Any], Any] = lambda value: value


Table = dict[str, Rule | Renamed]  # a name may be a pattern with `*`


def to(native: str, type: Any, default: Any = None) -> Rule:
    """The same thing under another name. An override of the native key counts in all that is derived from it."""
    return Rule("mapped", native, type, default, copied=True)


def into(natives: str, type: Any, default: Any = None) -> Rule:
    """The dialect's own code reads it."""
    return Rule("mapped", natives, type, default)


def no_effect(reason: str, names: str) -> Table:
    return dict.fromkeys(names.split(), Rule("no effect", reason))


def changed(how: str, names: str, *off: Any) -> Table:
    """By default such a key is off when it is false, zero or empty."""
    return dict.fromkeys(names.split(), Rule("changed", how, off=off or (False,)))


def differs(how: str, names: str, *off: Any) -> Table:
    """As `changed`, where that makes it another run: see `Reading.differ`."""
    return dict.fromkeys(names.split(), Rule("changed", how, off=off or (False,), another_run=True))


def refused(feature: str, names: str, *off: Any) -> Table:
    """`feature` is what we lack, as a noun. By default such a key is off when it is false, zero or empty."""
    return dict.fromkeys(names.split(), Rule("refused", f"{feature} is not supported", off=off or (False,)))


def inverse(key: str) -> Renamed:
    return Renamed(key, lambda value: not plain(value))


def within(section: str, keys: Table) -> Table:
    return {f"{section}.{name}": rule for name, rule in keys.items()}


def with_defaults(keys: Table, **defaults: Any) -> Table:
    """For a program that takes another's keys, and has its own defaults for some."""
    own = {key: rule for key in defaults if isinstance(rule := keys[key], Rule)}
    return keys | {key: replace(rule, default=defaults[key]) for key, rule in own.items()}


def table(*parts: Table) -> Table:
    """A key that stood in two parts would silently lose one of its rules."""
    names = [name for part in parts for name in part]
    assert len(names) == len(set(names)), sorted({name for name in names if names.count(name) > 1})
    return {name: rule for part in parts for name, rule in part.items()}


def plain(value: Any) -> Any:
    """What a value means however it was typed, since flags are all text and people quote numbers."""
    if not isinstance(value, str):
        return None if value in ([], {}) else value
    word = value.strip().lower()
    for number in (int, float):
        with suppress(ValueError):
            return number(word)
    return None if word in ("[]", "{}") else _WORDS.get(word, word)
