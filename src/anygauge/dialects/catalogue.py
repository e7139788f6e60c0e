"""The dialects, and which of them a file is written in."""

import importlib
from typing import Any

from anygauge.dialects.dialect import Dialect, flattened
from anygauge.dialects.other_formats import other_format
from anygauge.dialects.reading import find_rule
from anygauge.job.errors import InputError, did_you_mean
from anygauge.job.schema import KEYS

PROGRAMS = ("axolotl", "bigdl", "llamafactory", "megatron", "torchtitan", "trl")
# BigDL has only flags, and other trainers' files share many of their names.
_WITH_FILES = ("llamafactory", "llamafactory.v1", "trl", "axolotl", "megatron", "torchtitan")
_SIDE_FILES = ("hf_trainer.deepspeed", "llamafactory.datasets", "hf_trainer.accelerate")
_WAY_ON = "Write it in our own keys: `anygauge schema` lists them."


def named(name: str) -> Dialect:
    simple = name.lower().replace("-", "").replace("_", "")
    if simple not in PROGRAMS:
        raise InputError(
            f"There is no dialect {name!r}.{did_you_mean(simple, PROGRAMS)} There are {', '.join(PROGRAMS)}."
        )
    return _dialect(simple)


def recognised(document: dict[str, Any]) -> Dialect | None:
    """The one that knows the most of its keys, or None if our own format knows as many."""
    written = flattened(document, {})
    best, total, most = "", 0, sum(key in KEYS or key.startswith("model.overrides.") for key in written)
    if 2 * most >= len(written) or "model.source" in written:
        return None
    for name in (*_WITH_FILES, *_SIDE_FILES):
        keys = _dialect(name).keys_of(document)
        known = sum(find_rule(_dialect(name).keys, key) is not None for key in keys)
        best, most, total = (name, known, len(keys)) if known > max(most, 1) else (best, most, total)
    if other := other_format(written):
        raise InputError(f"This is a job for {other}, whose format is not supported. {_WAY_ON}")
    if best in _WITH_FILES and 2 * most < total:
        raise InputError(
            f"This file is in no format that is supported. {_WAY_ON}\nThe nearest is {_dialect(best).title}, which has "
            f"{most} of its {total} keys. If it is for a fork of that, add --dialect {best.partition('.')[0]}."
        )
    return _dialect(best) if best else None


def _dialect(module: str) -> Dialect:
    dialect: Dialect = importlib.import_module(f"anygauge.dialects.{module}").DIALECT
    return dialect
