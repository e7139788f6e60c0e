"""The values in a row: their limits, and how each is read as text or as JSON."""

import datetime
import decimal
import json
import math
import re
import reprlib
from dataclasses import dataclass
from typing import Any

from anygauge.data.formats.conversation import Json, RowError
from anygauge.job.documents import unique_keys

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_ROW_DEPTH = 100


class Number(str):
    """As it was typed: an answer of 1.50 must not train as 1.5."""


@dataclass(frozen=True)
class Unclear:
    """A cell that has no one reading. That matters only if its column is used."""

    reason: str


DECODER = json.JSONDecoder(object_pairs_hook=unique_keys, parse_float=Number, parse_int=Number)
_MESSAGES_AS_TEXT = re.compile(
    r"""(?s)\s*\[\s*\{(?=.*["'](role|from)["']\s*:)\s*["'](role|from|content|value)["']\s*:"""
)


def too_long() -> RowError:
    return RowError(f"the row has over {MAX_ROW_CHARACTERS:,} characters. Split it")


def too_deep() -> RowError:
    return RowError(f"the row is nested over {MAX_ROW_DEPTH} levels deep. Flatten it")


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_ROW_DEPTH + 1):
        if not (level := [each for each in level if isinstance(each, list | dict)]):
            return
        level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]
    raise too_deep()


def plain_name(name: str) -> str:
    return name.strip().lower()


def fields_of(value: Any, what: str) -> Json:
    if not isinstance(value, dict):
        raise RowError(f"{what} should be an object with named fields, not {reprlib.repr(value)}. Correct it")
    fields = {plain_name(name): content for name, content in value.items()}
    if len(fields) < len(value):
        raise RowError(f"{what} has two fields that differ only in case or spaces: {list(value)}. Keep one")
    return fields


def is_empty(value: Any) -> bool:
    return value in (None, "", "[]", "null", []) or value != value  # pandas writes an empty cell as NaN


def text_of(value: Any, field: str) -> str:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            broken = ascii(value[error.start])
            raise RowError(f"the field {field!r} has half of a character, {broken}. Remove it") from None
        return str(value)
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | decimal.Decimal | datetime.date) and value == value:
        return str(value)
    if isinstance(value, Unclear):
        raise RowError(f"the field {field!r} {value.reason}")
    found = "missing or null" if value is None or value != value else reprlib.repr(value)
    raise RowError(f"the field {field!r} should be text, but is {found}. Write it as a string")


def optional_text(value: Any, field: str) -> str:
    return "" if value is None or value != value else text_of(value, field)


def structure_of(value: Any, field: str) -> Any:
    """A list or an object, which tables and many data sets hold as JSON text, and some logs encode twice."""
    while isinstance(value, str) and not isinstance(value, Number):
        value = decoded(value, field)
    return value


def decoded(text: str, field: str) -> Any:
    try:
        parsed = DECODER.decode(text)
    except ValueError as error:
        raise RowError(
            f"the field {field!r} should be JSON, but is {reprlib.repr(text)} ({error}). Correct it"
        ) from None
    except RecursionError:
        raise too_deep() from None
    check_depth(parsed)
    return parsed


def with_messages(value: Any, field: str) -> Any:
    """For a field that takes a text or messages. A table's cell can hold those only as JSON text."""
    return structure_of(value, field) if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value) else value


def with_numbers(value: Any, field: str) -> Any:
    """For what a template writes out as JSON again."""
    if isinstance(value, dict):
        return {text_of(key, field): with_numbers(each, field) for key, each in value.items()}
    if isinstance(value, list):
        return [with_numbers(each, field) for each in value]
    if isinstance(value, Number):
        return int(value) if value.lstrip("-").isdigit() and len(value) < 1000 else float(value)
    return value if value is None or isinstance(value, int | float) else text_of(value, field)


def as_json(value: Any, name: str) -> Any:
    """Null stands for what JSON can't hold, such as a spreadsheet's error or an image."""
    if isinstance(value, dict):
        return {key: as_json(each, name) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each, name) for each in value]
    try:
        value = None if isinstance(value, Unclear | bytes) else with_numbers(value, name)
    except RowError:  # a time of day, say
        return str(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value
