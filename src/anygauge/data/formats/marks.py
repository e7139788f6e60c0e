"""The labels and weights by which a row or a message says whether it should train."""

import reprlib
from contextlib import suppress
from typing import Any

from anygauge.data.formats.columns import ColumnNames, Fields
from anygauge.data.formats.conversation import Json, RowError
from anygauge.data.formats.values import is_empty

_WEIGHTS = {
    "weight",
    "loss_weight",
    "loss_scale",
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
    "loss",
}
_UNREADABLE = {"train_detail", "training_detail", "mask"}  # two are spans, and trainers disagree on what a mask is
MESSAGE_MARKS = {*_WEIGHTS, *_UNREADABLE, "masked"}
_WORDS = {
    **dict.fromkeys(("true", "yes", "good", "desirable", "chosen", "correct"), 1.0),
    **dict.fromkeys(("false", "no", "bad", "undesirable", "rejected", "incorrect"), 0.0),
}


class Unwanted(RowError):
    """The row is sound, and asks to be left out. The message is the column that says so."""


def trains(message: Json, place: str, names: ColumnNames, usual: bool = True) -> bool:
    """A message, or a part of one. `usual` is whether it would train without a mark."""
    wanted = usual
    for key in sorted(MESSAGE_MARKS.intersection(message)):
        if not is_empty(value := message[key]):
            weight = None if key in _UNREADABLE else verdict_of(value)
            weight = 1 - weight if key == "masked" and weight is not None else weight
            if weight not in (0, usual):
                ask_about_weight(f"the field '{place}.{key}' is {reprlib.repr(value)}", names)
            wanted &= weight is None or weight > 0
    return wanted


def ask_about_weight(problem: str, names: ColumnNames) -> None:
    if names.given.get("weight", "") is not None:
        problem += ", but only answers train, and each in full or not at all"
        names.ask(problem, {"To train in full every answer whose own weight is not 0": {"weight": None}})


def check_weight(fields: Fields) -> None:
    for name in fields.filled("weight"):
        weight = verdict_of(fields[name])
        if weight in (0, 1):
            fields.used.add(name)
        elif weight is not None or fields.column(name) != "weight":  # a weight in words is that of a thing
            ask_about_weight(f"the field {fields.column(name)!r} is {reprlib.repr(fields[name])}", fields.names)
        if weight == 0:
            raise Unwanted(fields.column(name))


def check_label(fields: Fields, answer: str, numbers_are_classes: bool) -> None:
    """Unpaired preference data marks an answer to avoid with a false label. Other data has a class there."""
    for name in fields.filled("label"):
        verdict, column = verdict_of(fields[name]), fields.column(name)
        problem = f"the field {column!r} is {reprlib.repr(fields[name])}"
        unread = {"To train on every row": {"label": None}}
        is_switch = _word(fields[name]) in ("true", "false")
        is_declared = name != "label" or name in fields.names.columns
        if verdict is None:
            if is_declared:
                fields.names.ask(f"{problem}, and should be true for a good answer or false for a bad one", unread)
        elif is_declared or (is_switch and (verdict or verdict_of(answer) != 0)):
            fields.used.add(name)
            if verdict <= 0:
                raise Unwanted(column)
        elif verdict <= 0 and (is_switch or not numbers_are_classes):
            ways = {"To leave out such rows": {"label": column}} | unread
            fields.names.ask(f"{problem}, which may be a class, or may mark a bad answer", ways)


def _word(value: Any) -> str:
    return str(value).strip().rstrip(".").lower()


def verdict_of(value: Any) -> float | None:
    with suppress(ValueError):
        return float(_word(value).replace(",", "."))
    return _WORDS.get(_word(value))
