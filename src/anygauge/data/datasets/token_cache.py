"""Tokenizes a file of rows once, and maps the result from disk."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from anygauge.data.datasets.cache import OnProgress, cached
from anygauge.data.formats.prompts import Prompt
from anygauge.data.formats.reading import Content, FileReading, Found, Pass
from anygauge.data.templates.row_layouts import RowLayouts
from anygauge.data.templates.stops import any_of
from anygauge.data.templates.template import Example, RowEncoder, Template
from anygauge.job.data_keys import DataSection
from anygauge.job.documents import write_json
from anygauge.job.errors import InputError

T = TypeVar("T")

TRAINS_EOS = 2  # in place of true, where the target is EOS and not the token that stands there
_BATCH_CHARACTERS = 2**16
_LINES_LISTED = 5


@dataclass
class Tally(Found):
    """What tokenizing one file found."""

    rows: int = 0
    cut: int = 0
    dropped: int = 0  # left with nothing to train
    dropped_lines: list[int] = field(default_factory=list)
    with_omissions: int = 0
    with_odd_labels: int = 0
    with_special_tokens: int = 0
    first_special_token: str = ""  # and its line
    thinking_switched_on: int = 0
    split: int = 0  # rows that became several examples
    continuations: int = 0  # their examples after the first
    tokens: int = 0
    trained_tokens: int = 0
    longest_uncut: int = 0
    highest_id: int = 0
    eos_id: int = 0
    digest: str = ""
    columns: list[str] = field(default_factory=list)  # that any of its prompts has
    drops_long_rows: bool = False
    holds_packs: bool = False  # each of its rows is one already


class TokenFile:
    """The examples of one data file."""

    def __init__(self, path: Path, entry: Path) -> None:
        self.path, self.entry = path, entry
        self.tally = Tally(**json.loads((entry / "tally.json").read_bytes()))
        self.offsets = np.fromfile(entry / "offsets", "<i8")

    @property
    def ids(self) -> NDArray[np.uint32]:
        return _mapped(self, "ids", "<u4")

    @property
    def trained(self) -> NDArray[np.uint8]:
        return _mapped(self, "trained", "u1")

    def __len__(self) -> int:
        return self.tally.rows - self.tally.dropped + self.tally.continuations

    def continuations(self) -> NDArray[np.int64]:
        """The examples that come from the same row as the one before."""
        return np.fromfile(self.entry / "continuations", "<i8")

    def splits(self) -> NDArray[np.int64]:
        """The length of each pair's first sequence, or of each prompt."""
        return np.fromfile(self.entry / "splits", "<i8")

    def note(self, example: int) -> tuple[int, Any]:
        """The line or the number of its row, and what its layout noted."""
        start, stop = _mapped(self, "note_offsets", "<i8")[example : example + 2]
        line, note = json.loads(_mapped(self, "notes", "u1")[start:stop].tobytes())
        return line, note


@functools.lru_cache(maxsize=128)  # each map holds a file open, and a process may have as few as 256
def _mapped(file: TokenFile, name: str, dtype: str) -> np.memmap:
    return np.memmap(str(file.entry / name), dtype, "r")


def tokenize(reading: FileReading, template: Template, data: DataSection, progress: OnProgress) -> TokenFile:
    tokenizer = template.tokenizer
    recipe = [tokenizer.fingerprint(), template.jinja, tokenizer.other_templates, template.stop_ids, str(template.date)]
    recipe += [tokenizer.opening] * (tokenizer.needs_bos and not tokenizer.adds_bos)  # its files don't show that
    recipe += ["drops long rows"] * data.drop_long_rows + ["mixed"] * template.choice.mixed + data.eot_tokens
    recipe += [f"prompts of {data.max_prompt_len}"] * bool(data.max_prompt_len)
    return cached(
        reading.path,
        [*recipe, data.seq_len, data.train_on, data.add_bos, reading.recipe],
        lambda folder: _write(folder, reading, template, data, progress),
        lambda entry: TokenFile(reading.path, entry),
    )


def batches(items: Iterable[T], texts: Callable[[T], list[str]], characters: int) -> Iterator[list[T]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += sum(map(len, texts(item))) + 100  # a short text costs more than its characters
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _write(folder: Path, reading: FileReading, template: Template, data: DataSection, progress: OnProgress) -> None:
    tally = Tally(eos_id=template.tokenizer.eos_id, drops_long_rows=reading.kind == "ranked")
    rows = _examples(Pass(reading, tally, folder), template, data, tally, progress)
    write_examples(folder, reading.path, rows, tally, data)


def write_examples(
    folder: Path, path: Path, rows: Iterable[tuple[int, list[Example]]], tally: Tally, data: DataSection
) -> None:
    digest = hashlib.sha256()
    tally.drops_long_rows |= data.drop_long_rows
    with (
        (folder / "ids").open("wb") as ids_file,
        (folder / "trained").open("wb") as trained_file,
        (folder / "offsets").open("wb") as offsets_file,
        (folder / "splits").open("wb") as splits_file,
        (folder / "continuations").open("wb") as continuations_file,
        (folder / "notes").open("wb") as notes_file,
        (folder / "note_offsets").open("wb") as note_offsets_file,
    ):
        offsets_file.write(bytes(8))
        note_offsets_file.write(bytes(8))
        for line, examples in rows:
            kept = [(each, trained) for each in examples if any(trained := _mask(each)) or each.stays]
            is_too_long = tally.drops_long_rows and any(each.full_length > data.seq_len for each in examples)
            if is_too_long or not any(any(trained) for _, trained in kept):
                kept = []
            first = tally.rows - tally.dropped + tally.continuations
            _count(tally, line, examples, len(kept), data.seq_len)
            continuations_file.write(np.arange(first + 1, first + len(kept), dtype="<i8").tobytes())
            for example, trained in kept:
                tally.tokens += len(example.ids)
                tally.trained_tokens += len(trained) - trained.count(0)
                tally.highest_id = max(tally.highest_id, *example.ids)
                for file, content in (
                    (ids_file, np.array(example.ids, "<u4").tobytes()),
                    (trained_file, bytes(trained)),
                    (offsets_file, tally.tokens.to_bytes(8, "little")),
                    (splits_file, example.split.to_bytes(8, "little") if example.split else b""),
                ):
                    file.write(content)
                    digest.update(content)
                if example.note is not None:
                    notes_file.write(json.dumps([line, example.note]).encode())
                    note_offsets_file.write(notes_file.tell().to_bytes(8, "little"))
                    digest.update(json.dumps(example.note, sort_keys=True).encode())
    if not tally.rows:
        raise InputError(f"{path} has no rows. Check the file.")
    if not tally.tokens:
        remedy = f"Raise data.seq_len: the longest row has {tally.longest_uncut:,} tokens" if tally.cut else "Check it"
        raise InputError(f"{path}: none of its {tally.rows:,} rows has a token to train on. {remedy}.")
    tally.digest = digest.hexdigest()
    write_json(folder / "tally.json", asdict(tally))


def _mask(example: Example) -> bytearray:
    trained = bytearray([False, *example.trained[1:]])  # nothing comes before the first token to predict it
    for place in filter(None, example.ends):
        trained[place] = TRAINS_EOS
    return trained


def _count(tally: Tally, line: int, examples: list[Example], kept: int, seq_len: int) -> None:
    tally.rows += 1
    tally.cut += any(each.full_length > min(len(each.ids), seq_len) for each in examples)
    tally.longest_uncut = max(tally.longest_uncut, *(each.full_length for each in examples))
    tally.split += kept > 1
    tally.continuations += max(0, kept - 1)
    if not kept:
        tally.dropped += 1
        tally.dropped_lines = [*tally.dropped_lines, line][:_LINES_LISTED]


def _examples(
    rows: Pass, template: Template, data: DataSection, tally: Tally, progress: OnProgress
) -> Iterator[tuple[int, list[Example]]]:
    special = any_of({*template.tokenizer.special, template.end_token} - set(template.reasoning_markers))
    layouts = RowLayouts(template, data, ranks_pairs=rows.kind == "ranked")

    def lay_out(form: str, content: Content) -> tuple[RowEncoder, str | None]:
        """With a special token that its messages spell out."""
        layout, messages = layouts.of(form, content)
        if isinstance(content, Prompt):
            tally.columns += [name for name in content.columns if name not in tally.columns]
        texts = (text for each in messages for text in (each.content, each.reasoning, str(each.calls or "")))
        return layout, next((found[0] for text in texts if (found := special.search(text))), None)

    for batch in batches(rows.contents(lay_out), lambda item: item[1][0].texts, _BATCH_CHARACTERS):
        encoded = iter(template.tokenizer.encode_all([text for _, (layout, _) in batch for text in layout.texts]))
        for line, (layout, spelled) in batch:
            tally.with_omissions += layout.omits_text
            tally.thinking_switched_on += layout.switches_thinking_on
            if spelled:
                tally.with_special_tokens += 1
                tally.first_special_token = tally.first_special_token or f"{spelled} in line {line}"
            examples = layout.examples([next(encoded) for _ in layout.texts], data.seq_len)
            tally.with_odd_labels += layout.has_odd_labels
            yield line, examples
        progress(rows.scan.path, tally.rows, rows.scan.share_read())
