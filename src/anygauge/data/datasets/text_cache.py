"""Tokenizes a file of documents into an indexed shard, on every core and in constant memory."""

import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

from anygauge.data.datasets.cache import OnProgress, cached
from anygauge.data.datasets.indexed import IndexedFile, write_indexed
from anygauge.data.datasets.token_cache import batches
from anygauge.data.formats.conversation import RowError
from anygauge.data.formats.reading import Content, FileReading, Found, Pass
from anygauge.data.readers.files import is_text_file, read_text
from anygauge.data.readers.opening import Scan
from anygauge.data.templates.template import Template
from anygauge.job.data_keys import DataSection
from anygauge.job.documents import write_json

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


class DocumentFile(IndexedFile):
    """The documents of one data file."""

    def __init__(self, path: Path, entry: Path) -> None:
        self.path, self.entry = path, entry
        self.tally = Found(**json.loads((entry / "tally.json").read_bytes()))
        super().__init__(entry / "tokens.idx")


def tokenize_documents(
    reading: FileReading, template: Template, data: DataSection, progress: OnProgress
) -> DocumentFile:
    blocks = data.mode == "blocks"
    opening = [] if blocks and not data.add_bos else template.document_opening(data.add_bos)
    end = template.document_end if data.add_eos else None
    return cached(
        reading.path,
        ["documents", template.tokenizer.fingerprint(), opening, end, blocks, reading.recipe],
        lambda folder: _write(folder, reading, template, opening, data, progress),
        lambda entry: DocumentFile(reading.path, entry),
    )


def _write(
    folder: Path, reading: FileReading, template: Template, opening: list[int], data: DataSection, progress: OnProgress
) -> None:
    tokenizer, found, blocks = template.tokenizer, Found(), data.mode == "blocks"
    rows = Pass(reading, found, folder)
    if is_text_file(reading.path) and not blocks:
        # SentencePiece puts a space before each text, which then stands for the one that it was cut at.
        keeps_space = tokenizer.encode("a") + tokenizer.encode(" a") == tokenizer.encode("a a")
        parts, found.rows_read = _text_parts(rows.scan, keeps_space), 1
    else:
        parts = (_Part(text, True, True) for _, text in rows.contents(_document) if text or blocks)
    with write_indexed(folder / "tokens.idx", tokenizer.size) as writer, ThreadPoolExecutor(1) as helper:
        waiting = batches(parts, lambda part: [part.text], _BATCH_CHARACTERS)
        batch = next(waiting, None)
        while batch is not None:
            encoding = helper.submit(tokenizer.ids_of, [part.text for part in batch])
            following = next(waiting, None)  # read while the tokenizer's own threads work
            for part, ids in zip(batch, encoding.result(), strict=True):
                writer.add(template.as_document(ids, opening * part.opens, part.closes and data.add_eos))
                if part.closes:
                    writer.end_document()
            progress(reading.path, writer.sequences, rows.scan.share_read())
            batch = following
    write_json(folder / "tally.json", asdict(found))


def _text_parts(scan: Scan, keeps_space: bool) -> Iterator[_Part]:
    """A text file is one document, taken a block at a time."""
    rest, opens = "", True
    for block in read_text(scan, _BLOCK_CHARACTERS):
        if len(rest) >= _BLOCK_CHARACTERS:
            found = _BETWEEN_WORDS.match(rest) or _BEFORE_A_LINE_END.match(rest)
            cut = found.start(1) if found else len(rest)
            yield _Part(rest[:cut], opens, False)
            rest, opens = rest[cut:] if keeps_space else rest[cut:].removeprefix(" "), False
        rest += block
    if rest:
        yield _Part(rest, opens, True)


def _document(kind: str, content: Content) -> str:
    if not isinstance(content, str):
        raise RowError(f"windows and blocks are made of plain text, and this row is {kind}. Set data.mode=rows")
    return content
