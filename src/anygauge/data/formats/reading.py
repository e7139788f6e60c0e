"""One pass over a file's rows, as the job asks: under its names, up to its limit, with or without the bad ones."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from anygauge.data.formats.columns import ANSWERS, ColumnNames, Fields, Undecided, columns_found
from anygauge.data.formats.conversation import Conversation, Pair, RowError
from anygauge.data.formats.labelled_rows import LabelledRow, read_labelled
from anygauge.data.formats.marks import Unwanted
from anygauge.data.formats.pair_rows import is_pair, read_pair
from anygauge.data.formats.prompts import Prompt, read_prompt_row
from anygauge.data.formats.row_formats import Unrecognised, read_row
from anygauge.data.formats.suggestion import suggested_columns
from anygauge.data.formats.values import plain_name
from anygauge.data.readers.files import is_text_file, read_rows
from anygauge.data.readers.opening import Enough, Scan, kind_of
from anygauge.job.data_keys import SourceEntry
from anygauge.job.errors import InputError, did_you_mean
from anygauge.models.loss import ExampleKind

T = TypeVar("T")
Content = Conversation | Pair | LabelledRow | Prompt | str

SKIPPED_LIST = "skipped.txt"
_SKIPPED_SHOWN, _COLUMNS_SHOWN = 5, 20


@dataclass(frozen=True)
class FileReading:
    path: Path
    names: ColumnNames
    max_rows: int | None
    skips: bool
    kind: ExampleKind = "any"

    @property
    def recipe(self) -> list[Any]:
        kind = {"any": False, "pairs": True}.get(self.kind, self.kind)  # as existing entries are named
        return [kind_of(self.path), self.names.recipe, self.max_rows, self.skips, kind]


@dataclass
class Found:
    """What reading one file found."""

    rows_read: int = 0  # the skipped ones too
    counts_rows: bool = False  # its kind of file has no lines
    skipped: int = 0
    first_skipped: list[str] = field(default_factory=list)
    formats: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    unwanted: dict[str, int] = field(default_factory=dict)  # the rows that asked to be left out, by the column
    as_answers: dict[str, str | None] = field(default_factory=dict)  # a mapping for plain texts that seem to have one


class Pass:
    """Lists the rows that it skips in `folder`."""

    def __init__(self, reading: FileReading, found: Found, folder: Path) -> None:
        self._reading, self._found, self._list = reading, found, folder / SKIPPED_LIST
        self.kind = reading.kind
        names = ColumnNames() if is_text_file(reading.path) else reading.names  # its lines have no columns
        self.scan = Scan(reading.path, names, self._skip_unread if reading.skips else None)

    def contents(self, convert: Callable[[str, Content], T]) -> Iterator[tuple[int, T]]:
        """With its line or its number. `convert` gets the format's name too, and a RowError from it makes a bad row."""
        found, names = self._found, self.scan.names
        absent, columns = set(names.columns.values()), set[str]()
        try:
            for line, row in read_rows(self.scan):
                found.rows_read += 1
                if absent and isinstance(row, dict):
                    columns.update(map(plain_name, list(row)[:1000] if len(columns) < 1000 else ()))
                    absent.difference_update(map(plain_name, row))
                try:
                    kind, content, unused = self._read(row)
                    converted = convert(kind, content)
                except Unwanted as column:
                    found.unwanted[str(column)] = found.unwanted.get(str(column), 0) + 1
                except RowError as error:
                    self._skip(line, _with_hint(error, row, names, self.kind))
                else:
                    if kind == "text" and not found.formats and "text" not in names.columns and {*unused} & {*ANSWERS}:
                        found.as_answers = _working_suggestion(row, names)[0]
                    if kind not in found.formats:
                        found.formats.append(kind)
                    if unused:
                        found.unused_columns = sorted({*found.unused_columns, *unused})[:_COLUMNS_SHOWN]
                    found.counts_rows = line is None
                    yield line or found.rows_read, converted
                self._stop_at_the_limit()
        except Enough:
            pass
        if found.skipped and found.skipped == found.rows_read:
            raise InputError(f"Every row of {self.scan.path} is bad. The first is {found.first_skipped[0]}")
        if found.unwanted and not found.formats:
            raise InputError(
                f"Every row of {self.scan.path} is marked by {min(found.unwanted)!r} as one not to train on."
            )
        if absent and found.rows_read:
            name = min(absent)
            raise InputError(
                f"data.columns names the column {name!r}, which no row of {self.scan.path} has."
                f"{did_you_mean(name, columns)}\n{columns_found(sorted(columns))}."
            )

    def _read(self, row: Any) -> tuple[str, Content, list[str]]:
        if self.kind in ("pairs", "ranked"):
            return "pairs", *read_pair(row, self.scan.names)
        if self.kind == "labelled":
            return "labelled", *read_labelled(row, self.scan.names)
        if self.kind == "prompts":
            return "prompts", read_prompt_row(row, self.scan.names), []
        known, content, unused = read_row(row, self.scan.names)
        return known.name, content, unused

    def _stop_at_the_limit(self) -> None:
        if self._found.rows_read == self._reading.max_rows:
            raise Enough

    def _skip_unread(self, line: int | None, error: RowError) -> None:
        self._found.rows_read += 1
        self._skip(line, error)
        self._stop_at_the_limit()

    def _skip(self, line: int | None, error: RowError) -> None:
        found = self._found
        if isinstance(error, Undecided):
            raise InputError(error.at(self.scan.path, line, found.rows_read)) from None
        if not self._reading.skips:
            way_on = " data.skip_bad_rows=true would leave out such rows." if found.rows_read > 1 else ""
            raise InputError(error.at(self.scan.path, line, found.rows_read) + way_on) from None
        text = f"{f'line {line}' if line else f'row {found.rows_read}'}: {error}."
        found.skipped += 1
        found.first_skipped = [*found.first_skipped, text][:_SKIPPED_SHOWN]
        with self._list.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(text.replace("\n", " "), file=file)


def _with_hint(error: RowError, row: Any, names: ColumnNames, kind: ExampleKind) -> RowError:
    columns, unread = _working_suggestion(row, names) if isinstance(error, Unrecognised) else ({}, [])
    if kind == "prompts":  # the rewards get every other column, and want the bare answer
        columns, unread = {ours: columns[ours] for ours in columns if ours not in ("output", "completion")}, []
    if not columns:
        return error
    left = f".\nThe mapping below does not read {', '.join(map(repr, unread[:_COLUMNS_SHOWN]))}" * bool(unread)
    return RowError(f"{error}{left}.\nIf this is what they mean, add {names.setting(columns)} to the command")


def _working_suggestion(row: Any, names: ColumnNames) -> tuple[dict[str, str | None], list[str]]:
    """A mapping under which the row can be read, and the columns that it leaves unread. Or nothing."""
    with suppress(RowError):
        if columns := suggested_columns(row, Fields(row, names)):
            tried = ColumnNames((names.entry or SourceEntry(source="a file")).model_copy(update={"columns": columns}))
            with suppress(Unwanted):
                return columns, (read_pair if is_pair(row, tried) else read_row)(row, tried)[-1]
            return columns, []
    return {}, []
