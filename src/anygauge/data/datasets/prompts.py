"""The rows that a method samples answers to."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anygauge.data.datasets.rows import Rows
from anygauge.data.examples import Tokens
from anygauge.data.formats.conversation import Conversation, Json, Message
from anygauge.data.readers.opening import kind_of
from anygauge.data.readers.tables import column_types
from anygauge.job.errors import InputError


class PromptRow(NamedTuple):
    place: str  # for a message
    prompt: str | list[Json]  # as a reward function gets it
    conversation: Conversation
    expected: str | None
    columns: dict[str, Any]  # every one of the data set's, with None where this row lacks it


class Prompts(Rows):
    """An example is the prompt alone. Its segment has the row's own answer too, which the task metrics read."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows.name, rows.sources, rows.source_names, rows.selection)
        self.all_lengths = np.concatenate([file.splits() for file in self.files])[self.selection]
        self.longest, self.tokens = int(self.all_lengths.max(initial=0)), int(self.all_lengths.sum())
        self.columns = list(dict.fromkeys(name for file in self.files for name in file.tally.columns))

    def __getitem__(self, index: int) -> Tokens:
        ids, trained = super().__getitem__(index)
        return ids[: self.all_lengths[index]], trained[: self.all_lengths[index]]

    def row(self, index: int) -> PromptRow:
        file, row = self._in_file(index)
        line, note = file.note(row)
        conversation, columns = [Message(*each) for each in note["messages"]], dict.fromkeys(self.columns)
        place = f"{file.path}, {'row' if file.tally.counts_rows else 'line'} {line}"
        types = self._column_types.get(file.path, {})
        columns |= {
            name: value and types[name](value) if name in types else value for name, value in note["columns"].items()
        }
        return PromptRow(place, note["prompt"], conversation, note["expected"], columns)

    @cached_property
    def _column_types(self) -> dict[Path, dict[str, Callable[[str], Any]]]:
        """A table's cells are all text. As in `datasets`, a column of numbers or truth values is given as those."""
        tables = [file for file in self.files if kind_of(file.path) in (".csv", ".tsv", ".xlsx")]
        return {file.path: column_types(file.note(row)[1]["columns"] for row in range(len(file))) for file in tables}

    def answered(self) -> Rows:
        """As ordinary rows, each with its own answer."""
        return Rows(self.name, self.sources, self.source_names, self.selection)

    @cached_property
    def unanswered(self) -> PromptRow | None:
        """The first row that has no answer of its own."""
        return next((row for row in map(self.row, range(len(self))) if row.expected is None), None)

    def check_answers(self, needed_by: str) -> None:
        if self.unanswered:
            raise InputError(
                f"{self.unanswered.place}: the row has no answer, and {needed_by} needs one to compare with. "
                "Fill it in, or name its column, as in data.columns.output=NAME."
            )
