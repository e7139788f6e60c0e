"""Rows from CSV and TSV files, and what they share with spreadsheets: cells under a header."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from anygauge.data.formats import values
from anygauge.data.formats.conversation import RowError
from anygauge.data.formats.values import plain_name
from anygauge.data.readers.opening import MAX_EMPTY_LINES, Row, Scan, check_text, kind_of, opened, pieces_of, too_empty

Cells = list[Any]

HEADER_WITHIN = 50
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}
_TYPES: list[tuple[re.Pattern[str], Callable[[str], Any]]] = [
    (re.compile(r"[+-]?[0-9]{1,18}"), int),
    (re.compile(r"[+-]?([0-9]{1,18}(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?"), float),
    (re.compile("true|false", re.IGNORECASE), lambda cell: cell.strip().lower() == "true"),
]
_QUOTING = 'Put a cell that holds the separator, a line end or a quote in quotes, and write each quote in it as ""'


def find_header(records: list[Cells], headings: set[str]) -> tuple[tuple[int, int], int]:
    """How good the best header is, by its known names and its width, and its place. A title above it is narrower."""
    best, place, widest = (0, 0), 0, 0
    for index, cells in enumerate(records):
        names = [plain_name(cell) for cell in cells if isinstance(cell, str) and cell.strip()]
        known = len(headings.intersection(names))
        if known and (known > 1 or known == len(names) >= widest or len(names) > widest):
            if (known, len(names)) > best:
                best, place = (known, len(names)), index
            if known > 1:
                break
        elif best[1] < min(2, len(names)) and not best[0]:
            best, place = (0, len(names)), index
        widest = max(widest, len(names))
    return best, place


def rows_under_header(scan: Scan, records: Iterable[tuple[int, Cells]]) -> Iterator[Row]:
    """The first record is the header. An empty cell is a null."""
    names: list[str] = []
    header: Cells = []
    last_row = 0
    for line, cells in records:
        if not any(map(_is_filled, cells)) or (header and _opening(cells) == header):  # joined files repeat it
            if line - last_row > MAX_EMPTY_LINES:
                raise scan.stop(line, too_empty())
            continue
        last_row = line + sum(cell.count("\n") for cell in cells if isinstance(cell, str))
        if not header:
            header, names = _opening(cells), [cell.strip() if isinstance(cell, str) else "" for cell in cells]
            while names and not names[-1]:
                names.pop()
            given = [plain_name(name) for name in names if name]
            if twice := next((name for name in given if given.count(name) > 1), None):
                raise scan.stop(line, RowError(f"the header has the column {twice!r} twice. Keep one"))
        elif any(map(_is_filled, cells[len(names) :])):
            remedy = _QUOTING if kind_of(scan.path) in _DELIMITERS else "Give each column a name"
            scan.bad_row(line, RowError(f"the row has more cells than the header's {len(names)}. {remedy}"))
        else:
            yield line, {name: cell or None for name, cell in itertools.zip_longest(names, cells) if name}


def column_types(rows: Iterable[dict[str, str | None]]) -> dict[str, Callable[[str], Any]]:
    """For each column whose filled cells are all whole numbers, numbers or truth values: what makes one of a cell."""
    possible: dict[str, list[tuple[re.Pattern[str], Callable[[str], Any]]]] = {}
    for name, cell in (each for row in rows for each in row.items()):
        if cell is not None:
            possible[name] = [each for each in possible.get(name, _TYPES) if each[0].fullmatch(cell.strip())]
    return {name: types[0][1] for name, types in possible.items() if types}


def delimited_rows(scan: Scan) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), values.MAX_ROW_CHARACTERS))
    with opened(scan) as file:
        start = file.read(2**16)
    tried = {delimiter: _first_records(start, delimiter) for delimiter in _DELIMITERS[kind_of(scan.path)]}
    found = {each: find_header([cells for _, cells in tried[each]], scan.names.headings) for each in tried}
    delimiter = max(found, key=lambda each: found[each][0])
    opening = [record for record in tried[delimiter][found[delimiter][1] :] if record[1]][:2]
    # A file that was typed by hand has a space after each separator, in its header and its rows alike.
    starts = [{cell[:1] for cell in cells[1 : None if row else 2]} for row, (_, cells) in enumerate(opening)]
    spaced = all(" " in each or each <= {""} for each in starts)
    yield from rows_under_header(scan, _records(scan, delimiter, spaced, opening[0][0] if opening else 1))


def _first_records(text: str, delimiter: str) -> list[tuple[int, Cells]]:
    reader, records, line = csv.reader(io.StringIO(text), delimiter=delimiter), [], 1
    with suppress(csv.Error):  # reading it in earnest tells of that
        for cells in itertools.islice(reader, HEADER_WITHIN):
            records.append((line, cells))
            line = reader.line_num + 1
    return records


def _records(scan: Scan, delimiter: str, spaced: bool, first_line: int) -> Iterator[tuple[int, Cells]]:
    record: list[tuple[int, str]] = []  # the lines of the row that is being read

    def lines(pieces: Iterator[tuple[int, str]]) -> Iterator[str]:
        size = 0
        for piece in pieces:
            size = len(piece[1]) + (size if record else 0)
            record.append(piece)
            if size > values.MAX_ROW_CHARACTERS:
                raise values.too_long()
            yield piece[1]

    with opened(scan) as file:
        pieces = itertools.dropwhile(lambda piece: piece[0] < first_line, pieces_of(scan, file))
        while True:
            try:
                for cells in csv.reader(lines(pieces), delimiter=delimiter, skipinitialspace=spaced, strict=True):
                    check_text("".join(cells))
                    yield record[0][0], cells
                    record.clear()
                return
            except RowError as error:
                line, texts = record[0][0], (text for _, text in itertools.chain(record, pieces))
                if line == first_line or not scan.skip or not _read_to_its_end(texts, delimiter):
                    raise scan.stop(line, error) from None
                scan.bad_row(line, error)
                record.clear()
            except csv.Error as error:  # it can't be skipped, since nothing says where the next row starts
                problem = f"a quote in this row is not closed where its cell ends ({error}). {_QUOTING}"
                raise scan.stop(record[0][0], RowError(problem)) from None


def _read_to_its_end(texts: Iterator[str], delimiter: str) -> bool:
    """Passes over a row without holding it. False if a quote is still open at the end of the file."""
    quoted, may_open = False, True
    for text in texts:
        for index, between in enumerate(text.split('"')):
            if index:  # a quote opens a cell, closes it, or is doubled. In a cell with none around it, it is text
                quoted, may_open = not quoted and may_open, quoted
            if between:
                may_open = between.rstrip(" ").endswith(delimiter)
        if text.endswith("\n") and not quoted:
            return True
    return not quoted


def _is_filled(cell: Any) -> bool:
    return bool(cell.strip() if isinstance(cell, str) else cell)


def _opening(cells: Cells) -> Cells:
    """Without the byte-order mark that a second file brings."""
    return [cells[0].lstrip("\ufeff") if isinstance(cells[0], str) else cells[0], *cells[1:]]
