"""Tokenizes a file of documents into an indexed shard, on every core and in constant memory."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from anygauge.data.cache import Progress, cached
from anygauge.data.files import is_text_file, read_rows, read_text
from anygauge.data.formats import RowError, read_row
from anygauge.data.indexed import IndexedFile, write_indexed
from anygauge.data.template import Template
from anygauge.job.errors import InputError

_BLOCK_CHARACTERS = 2**16
_BATCH_CHARACTERS = 2**20
# No tokenizer joins two words across a single space, so a text that is cut there has the ids of the whole.
_BETWEEN_WORDS = re.compile(r"(?s).*[^\W_]()(?= [^\W_])")
_BEFORE_A_LINE_END = re.compile(r"(?s).*\S()(?=\n)")


@dataclass(frozen=True)
class _Part:
    text: str
    opens: bool
    closes: bool


def tokenize_documents(path: Path, template: Template, progress: Progress) -> IndexedFile:
    recipe = ["documents", is_text_file(path), template.tokenizer.fingerprint(), template.eos_token]
    return cached(
        path,
        recipe,
        lambda folder: _write(folder / "tokens.idx", path, template, progress),
        lambda entry: IndexedFile(entry / "tokens.idx"),
    )


def _write(index: Path, path: Path, template: Template, progress: Progress) -> None:
    tokenizer = template.tokenizer
    # SentencePiece puts a space before each text, which then stands for the one that it was cut at.
    keeps_space = tokenizer.encode("a") + tokenizer.encode(" a") == tokenizer.encode("a a")
    parts = _text_parts(path, keeps_space) if is_text_file(path) else _row_parts(path)
    with write_indexed(index, tokenizer.size) as writer, ThreadPoolExecutor(1) as helper:
        batches = _batches(parts)
        batch = next(batches, None)
        while batch is not None:
            encoding = helper.submit(tokenizer.ids_of, [part.text for part in batch])
            following = next(batches, None)  # read while the tokenizer's own threads work
            for part, ids in zip(batch, encoding.result(), strict=True):
                writer.add(template.as_document(ids, part.opens, part.closes))
                if part.closes:
                    writer.end_document()
            progress(path, writer.sequences)
            batch = following


def _batches(parts: Iterator[_Part]) -> Iterator[list[_Part]]:
    batch, size = [], 0
    for part in parts:
        batch.append(part)
        size += len(part.text) + 100  # a short text costs more than its characters
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _text_parts(path: Path, keeps_space: bool) -> Iterator[_Part]:
    """A text file is one document, taken a block at a time."""
    rest, opens = "", True
    for block in read_text(path, _BLOCK_CHARACTERS):
        if len(rest) >= _BLOCK_CHARACTERS:
            found = _BETWEEN_WORDS.match(rest) or _BEFORE_A_LINE_END.match(rest)
            cut = found.start(1) if found else len(rest)
            yield _Part(rest[:cut], opens, False)
            rest, opens = rest[cut:] if keeps_space else rest[cut:].removeprefix(" "), False
        rest += block
    if rest:
        yield _Part(rest, opens, True)


def _row_parts(path: Path) -> Iterator[_Part]:
    for number, (line, row) in enumerate(read_rows(path), start=1):
        try:
            found, content, _ = read_row(row)
            if not isinstance(content, str):
                raise RowError(f"windows are made of plain text, and this row is {found.name}. Set data.mode=rows")
        except RowError as error:
            raise InputError(error.at(path, line, number)) from None
        if content:
            yield _Part(content, True, True)
