"""Reads data files: rows, each with the line that it starts on, or running text."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from anygauge.job.documents import unique_keys
from anygauge.job.errors import InputError, first_line

MAX_ROW_CHARACTERS = 16 * 2**20

# Numbers stay as they were typed: an answer of 1.50 must not train as 1.5.
_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys, parse_float=str, parse_int=str)
_SPACE = re.compile(r"[\s\ufeff]*")  # joining files leaves byte-order marks between rows
# The training set is one line of 30 MB, so its articles are read as if each were a row.
_NESTED_SQUAD = re.compile(
    r'(?is)\s*\{\s*("version"\s*:[^,]*,\s*)?"data"\s*:\s*(?P<articles>\[)\s*\{\s*("title"\s*:.*?)?"paragraphs"\s*:'
)

Row = tuple[int | None, Any]  # a table has no lines


def is_text_file(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


def read_text(path: Path, characters: int) -> Iterator[str]:
    with _opened(path) as file:
        yield from iter(lambda: file.read(characters), "")


def read_rows(path: Path) -> Iterator[Row]:
    """Parquet and JSON Lines are streamed. A JSON list, or objects spread over lines, is read whole."""
    if path.suffix.lower() == ".parquet":
        yield from _parquet_rows(path)
        return
    with _opened(path) as file:
        start = file.read(2**16)
        file.seek(0)
        if nested := _NESTED_SQUAD.match(start):
            yield from _Text(path, file.read(), 1).questions(nested.start("articles"))
            return
        opening = start[:4096].lstrip().partition("\n")[0].rstrip()
        # Past the first 4,096 characters of a line, it is a long row and not a row spread over lines.
        unclosed = path.suffix.lower() == ".json" and not opening.endswith("}") and len(opening) < 4000
        spread = opening.startswith("[") or opening == "{" or unclosed
        yield from _Text(path, file.read(), 1).rows() if spread else _lines(path, file)


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({first_line(error)}). Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(256, use_threads=False):
                yield from ((None, row) for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({first_line(error)}). Copy it again.") from None


def _lines(path: Path, file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise _too_long(path, number)
        yield from _Text(path, line.rstrip("\n"), number).rows()


def _too_long(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: the row has over {MAX_ROW_CHARACTERS:,} characters. Split it.")


class _Text:
    """Walks JSON values one by one, because `json.loads` on a list would lose each row's line."""

    def __init__(self, path: Path, text: str, line: int) -> None:
        self.path, self.text, self.line, self.place = path, text, line, 0

    def rows(self) -> Iterator[Row]:
        while character := self._next_character():
            if character == "[":
                yield from self._list()
            else:
                yield self._value()
                self._skip(",")

    def questions(self, articles: int) -> Iterator[Row]:
        """SQuAD's, each with its paragraph, at the line of its article."""
        self._move(articles)
        for line, article in self._list():
            try:
                rows = [
                    {"context": each["context"], **asked} for each in article["paragraphs"] for asked in each["qas"]
                ]
            except (KeyError, TypeError):
                raise InputError(
                    f"{self.path}, line {line}: a SQuAD article needs a list of paragraphs, each with a context and a "
                    "list of qas. Correct it."
                ) from None
            yield from ((line, row) for row in rows)
        if not re.fullmatch(r'(?i)\s*(,\s*"version"\s*:[^,{}]*)?\}\s*', self.text[self.place :]):
            raise self._invalid("only the version and a closing brace may follow SQuAD's list of articles")

    def _list(self) -> Iterator[Row]:
        self._skip("[")
        while not self._skip("]"):
            if not self._next_character():
                raise self._invalid("the file ends inside the list of rows")
            yield self._value()
            if not self._skip(",") and self._next_character() not in ("]", ""):
                raise self._invalid("a comma is missing before this row")

    def _value(self) -> Row:
        line = self.line
        try:
            value, end = _DECODER.raw_decode(self.text, self.place)
        except json.JSONDecodeError as error:
            self._move(error.pos)
            raise self._invalid(f"{error.msg.removesuffix(' at')} at column {error.colno}") from None
        except ValueError as error:
            raise self._invalid(str(error)) from None
        except RecursionError:
            raise self._invalid("the row is nested hundreds of levels deep") from None
        if end - self.place > MAX_ROW_CHARACTERS:
            raise _too_long(self.path, line)
        self._move(end)
        return line, value

    def _next_character(self) -> str:
        space = _SPACE.match(self.text, self.place)
        self._move(space.end() if space else self.place)
        return self.text[self.place : self.place + 1]

    def _skip(self, character: str) -> bool:
        found = self._next_character() == character
        self.place += found
        return found

    def _move(self, place: int) -> None:
        self.line += self.text.count("\n", self.place, place)
        self.place = place

    def _invalid(self, reason: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: not valid JSON: {reason}. Correct that line.")
