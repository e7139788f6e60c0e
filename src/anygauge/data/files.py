"""Finds data files and reads their rows, each with the line that it starts on."""

import glob
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from anygauge.job.documents import unique_keys
from anygauge.job.errors import InputError, did_you_mean, first_line

SUFFIXES = (".json", ".jsonl", ".ndjson")
MAX_ROW_CHARACTERS = 16 * 2**20

# Numbers stay as they were typed: an answer of 1.50 must not train as 1.5.
_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys, parse_float=str, parse_int=str)
_SPACE = re.compile(r"[\s\ufeff]*")  # joining files leaves byte-order marks between rows

Row = tuple[int, Any]


def find_files(sources: str | list[str], key: str) -> list[Path]:
    files: list[Path] = []
    for source in [sources] if isinstance(sources, str) else sources:
        path = Path(source).expanduser()
        if path.is_dir():
            found = [file for file in path.iterdir() if file.suffix.lower() in SUFFIXES and file.name[0] != "."]
        elif path.exists():
            found = [path]
        else:
            found = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        found = sorted(file.absolute() for file in found if file.is_file())
        if not found:
            raise InputError(f"{key}: {_why_nothing(path)}")
        for file in found:
            if file.suffix.lower() not in SUFFIXES:
                raise InputError(f"{key}: {file} is not a .json or .jsonl file. Convert it to JSON Lines.")
        files += found
    return files


def _why_nothing(path: Path) -> str:
    if path.is_dir():
        return f"the folder {path} holds no .json or .jsonl file. Check the path."
    if path.exists():
        return f"{path} is not a regular file. Save the rows to a .jsonl file."
    neighbours = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
    return f"no file matches {path.absolute()}.{did_you_mean(path.name, neighbours) or ' Check the path.'}"


def read_rows(path: Path) -> Iterator[Row]:
    """JSON Lines are streamed. A list, or objects spread over lines, is read whole. The content tells which it is."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    try:
        with path.open(encoding=encoding) as file:
            opening = file.read(4096).lstrip().partition("\n")[0].rstrip()
            file.seek(0)
            spread = opening.startswith("[") or (path.suffix.lower() == ".json" and not opening.endswith("}"))
            yield from _Text(path, file.read(), 1).rows() if spread or opening == "{" else _lines(path, file)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({first_line(error)}). Save it as UTF-8.") from None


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
            if character != "[":
                yield self._value()
                self._skip(",")
                continue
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
