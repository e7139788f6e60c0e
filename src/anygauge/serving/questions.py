"""Reads the rows that `generate` is to answer, and makes each one's prompt."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from anygauge.data.formats.columns import ColumnNames
from anygauge.data.formats.conversation import Conversation, RowError
from anygauge.data.formats.prompts import question_columns, read_prompt
from anygauge.data.formats.values import as_json, fields_of, plain_name
from anygauge.data.readers.files import read_rows
from anygauge.data.readers.opening import Scan
from anygauge.data.readers.sources import DataSource
from anygauge.job.data_keys import SourceEntry
from anygauge.job.errors import InputError
from anygauge.serving.answer_file import ADDED_FIELDS, Row
from anygauge.training.reporting.reporter import Reporter

_OF_A_PROMPT = ("instruction", "prompt", "input", "context", "system", "history", "tools")


class Asked(NamedTuple):
    row: Row
    prompt: Any  # an array of ids, which takes a tenth of a list's memory


def read_questions(
    source: DataSource,
    trained_on: SourceEntry | None,
    prompt_of: Callable[[Conversation], list[int]],
    limit: int | None,
    reporter: Reporter,
) -> list[Asked]:
    """All of them, so that a bad row is found before any is answered. `limit` is the model's number of positions."""
    asked: list[Asked] = []
    names = None
    for scan, line, row in _rows(source):
        try:
            names = names or _names_for(row, source, trained_on, reporter)
            prompt = prompt_of(read_prompt(row, names))
            if len(prompt) >= (limit or math.inf):
                raise RowError(f"the prompt has {len(prompt):,} tokens, and the model takes {limit:,}. Shorten it")
            own = {name: as_json(value, name) for name, value in row.items() if name not in ADDED_FIELDS}
        except RowError as error:
            raise scan.stop(line, error, len(asked) + 1) from None
        asked.append(Asked(own, np.array(prompt, np.int32)))
        reporter.working(f"Reading {scan.path.name}: {len(asked):,} rows", min(scan.share_read(), 0.99))
        if len(asked) == source.entry.max_rows:
            break
    reporter.working("", 1)
    if not asked:
        raise InputError(f"{source.name} has no rows. Check it.")
    return asked


def _rows(source: DataSource) -> Iterator[tuple[Scan, int | None, Any]]:
    for path in source.files:
        if path.suffix == ".idx":
            raise InputError(f"{source.name} has no rows, only running text. Give a file of questions.")
        scan = Scan(path, source.names)
        yield from ((scan, line, row) for line, row in read_rows(scan))


def _names_for(row: Any, source: DataSource, trained_on: SourceEntry | None, reporter: Reporter) -> ColumnNames:
    """The command's own mapping, or else the run's as far as this file has its columns, or else a guess."""
    present, entry = fields_of(row, "the row"), source.entry
    columns = dict(entry.columns or {})
    for theirs in columns.values():
        if theirs and plain_name(theirs) not in present and theirs not in (columns.get("role"), columns.get("content")):
            raise RowError(f"data.columns names the column {theirs!r}, which is missing. Correct it")
    if any(name in row for name in ADDED_FIELDS):
        reporter.warn(
            f"The rows have {' or '.join(ADDED_FIELDS)} already. In the output, the new answers replace that."
        )
    if trained_on and not columns:
        pairs = (trained_on.columns or {}).items()
        columns = {
            ours: theirs
            for ours, theirs in pairs
            if theirs is None or ours in ("role", "content") or plain_name(theirs) in present
        }
        asking = [theirs for ours, theirs in pairs if theirs and ours in _OF_A_PROMPT]
        if 0 < len(lacking := [each for each in asking if plain_name(each) not in present]) < len(asking):
            raise RowError(f"the run's prompts had the column {lacking[0]!r} too. Add it, or set data.columns")
        entry = entry.model_copy(update={"roles": entry.roles or trained_on.roles})
    if not any(columns.values()) and (guess := question_columns(row)):
        columns |= guess
        reporter.note(f"Reading the columns as {source.names.setting(columns)}")
    return ColumnNames(entry.model_copy(update={"columns": columns}), source.names.setting)
