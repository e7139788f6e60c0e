"""A job's training, held-out and test examples, from its sources."""

import itertools
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from anygauge.data.datasets.cache import OnProgress, cached
from anygauge.data.datasets.indexed import IndexedFile
from anygauge.data.datasets.instruction_files import holds_rows, read_prepared
from anygauge.data.datasets.joined import JoinedDocuments, Joining
from anygauge.data.datasets.labelled import LabelledAnswers
from anygauge.data.datasets.packs import Packs
from anygauge.data.datasets.pairs import Pairs, RankedPairs
from anygauge.data.datasets.prompts import Prompts
from anygauge.data.datasets.rows import Rows
from anygauge.data.datasets.text_cache import DocumentFile, tokenize_documents
from anygauge.data.datasets.token_cache import TokenFile, tokenize
from anygauge.data.datasets.windows import Corpus, MockCorpus, Restarts, Stretch, Windowing, Windows
from anygauge.data.examples import Examples
from anygauge.data.formats.columns import ColumnNames
from anygauge.data.formats.conversation import RowError
from anygauge.data.formats.pair_rows import is_pair
from anygauge.data.formats.reading import FileReading
from anygauge.data.formats.row_formats import read_row
from anygauge.data.order import Indices, permute, share
from anygauge.data.readers.files import check_packed, is_packed, is_text_file, read_rows
from anygauge.data.readers.opening import Enough, Scan
from anygauge.data.readers.parts import Asking
from anygauge.data.readers.sources import DataSource, find_sources, short_names
from anygauge.data.templates.template import Template
from anygauge.job.data_keys import DataSection
from anygauge.job.errors import InputError
from anygauge.models.loss import ExampleKind

File = TypeVar("File", TokenFile, DocumentFile)

_MOCK_WINDOWS = {"data.train": 2**20, "data.val": 256, "data.test": 256}
_ROWS_TO_TRY = 100
_SPLIT_NAMES = ("train", "held-out split", "test split")
_OF_A_KIND: dict[str, Callable[[Rows], Rows]] = {"pairs": Pairs, "labelled": LabelledAnswers, "prompts": Prompts}


@dataclass(frozen=True)
class Datasets:
    train: Examples
    held_out: list[Examples]
    test: list[Examples]
    train_files: list[Path]
    evaluation_files: list[Path]
    passed_over: list[Path]

    @property
    def all(self) -> list[Examples]:
        return [self.train, *self.held_out, *self.test]

    @property
    def token_files(self) -> list[TokenFile]:
        return [file for file in files_read(self.all) if isinstance(file, TokenFile)]


def files_read(sets: list[Examples]) -> list[TokenFile | DocumentFile]:
    rows = [file for each in sets if isinstance(each, Rows) for file in each.files]
    corpora = [stretch.corpus for each in sets if isinstance(each, Windows) for stretch in each.stretches]
    documents = [file for corpus in corpora for file in corpus.files if isinstance(file, DocumentFile)]
    files: list[TokenFile | DocumentFile] = [*rows, *documents]
    return list({(file.path, file.entry): file for file in files}.values())


@dataclass(frozen=True)
class Reader:
    """`template` is called only if something needs tokenizing: indexed and mock data take no tokenizer."""

    data: DataSection
    template: Callable[[], Template]
    vocabulary: int
    progress: OnProgress
    asking: Asking
    _: KW_ONLY
    kind: ExampleKind = "any"  # that the job's method takes
    pad_id: int | None = None

    def sources(self, key: str, held_out: Collection[Path] = ()) -> list[DataSource]:
        if key != "train" and any(entry.sample for entry in self.data.entries(key)):
            raise InputError(f"Only the rows of data.train can be sampled. In data.{key}, use max_rows.")
        return find_sources(self.data.entries(key), f"data.{key}", held_out, self.asking)

    def datasets(self, seed: int) -> Datasets:
        val, test = self.sources("val"), self.sources("test")
        evaluation_files = _files(val + test)
        sources = self.sources("train", evaluation_files)
        if windows := self._takes_windows(sources):
            splits = self._split_windows(self._whole_windows("train", sources, "data.train"))
        else:
            splits = self._split_rows(sources, seed)
        for source, size in zip(sources, splits[0].sizes, strict=True):
            if not size and (self.data.weights or windows):
                raise InputError(f"data.val_size and data.test_size take all of {source.name}, leaving none to train.")
        return Datasets(
            splits[0],
            [splits[1]] if self.data.val_size else self.separate_sets(val, "data.val"),
            [splits[2]] if self.data.test_size else self.separate_sets(test, "data.test"),
            _files(sources),
            evaluation_files,
            [path for source in (*sources, *val, *test) for path in source.passed_over],
        )

    def separate_sets(self, sources: list[DataSource], key: str) -> list[Examples]:
        """A set for each file of rows, or for each source of windows."""
        if self._takes_windows(sources):
            names = short_names([source.name for source in sources])
            return [self._whole_windows(name, [each], key) for name, each in zip(names, sources, strict=True)]
        kind = self._kind_of(sources)
        files = [file for source in sources for file in self._read(source, self._rows, kind)]
        names = short_names([str(file.path) for file in files])
        return [self._packed(Rows(name, [[file]], [name]), kind) for name, file in zip(names, files, strict=True)]

    def _takes_windows(self, sources: list[DataSource]) -> bool:
        mode, tokenized = self.data.mode, [each for each in sources if _is_tokenized(each)]
        tokenized = [each for each in tokenized if not (each.files and all(holds_rows(f, mode) for f in each.files))]
        if self.kind != "any":
            if tokenized:
                raise InputError(f"{tokenized[0].name} has only running text, and this train.method needs rows.")
            if mode not in ("auto", "pairs" if self.kind in ("pairs", "ranked") else "rows"):
                raise InputError(f"data.mode={mode} does not suit this train.method. Leave it out.")
            return False
        if tokenized and mode in ("rows", "pairs", "packs"):
            raise InputError(f"{tokenized[0].name} has no rows, only running text. Leave out data.mode={mode}.")
        if mode != "auto":
            return mode in ("windows", "blocks", "joined")
        return (
            bool(tokenized)
            or any(map(is_text_file, _files(sources)))
            or all(_first_row_is(source, _is_plain_text) for source in sources)
        )

    def _kind_of(self, sources: list[DataSource]) -> ExampleKind:
        if self.kind != "any" or self.data.mode != "auto":
            return "pairs" if self.kind == "any" and self.data.mode == "pairs" else self.kind
        return "pairs" if any(_first_row_is(source, is_pair) for source in sources) else "any"

    def _read(self, source: DataSource, read: Callable[[FileReading], File], kind: ExampleKind = "any") -> list[File]:
        """A stored run is not stopped by a question that it was never asked: it reads on as it began."""
        try:
            return self._read_files(source, source.names, read, kind)
        except InputError:
            if not source.is_settled:
                raise
        return self._read_files(source, ColumnNames(source.entry, source.names.setting, strict=False), read, kind)

    def _read_files(
        self, source: DataSource, names: ColumnNames, read: Callable[[FileReading], File], kind: ExampleKind
    ) -> list[File]:
        """As far as the source's first `max_rows` reach."""
        files, left = [], source.entry.max_rows
        for path in source.files:
            if left != 0:
                _check_once(path)
                try:
                    files.append(read(FileReading(path, names, left, self.data.skip_bad_rows, kind)))
                finally:
                    self.progress(path, 0, 1.0)
                left = left and left - files[-1].tally.rows_read
        return files

    def _packed(self, rows: Rows, kind: ExampleKind) -> Rows:
        if kind == "ranked":
            return RankedPairs(rows, self.pad_id)
        if kind != "any":
            return _OF_A_KIND[kind](rows)
        if self.data.mode != "packs":
            return rows
        pad_id = self.template().pad_id if self.data.pad_packs_to else 0
        if pad_id >= self.vocabulary:
            raise InputError(f"The pad token is beyond the model's {self.vocabulary:,}. Leave out data.pad_packs_to.")
        return Packs(rows, self.data, pad_id)

    def _rows(self, reading: FileReading) -> TokenFile:
        if holds_rows(reading.path, self.data.mode):
            file = read_prepared(reading.path, self.data, reading.max_rows, lambda: self.template().tokenizer.eos_id)
        else:
            file = tokenize(reading, self.template(), self.data, self.progress)
        if file.tally.highest_id >= self.vocabulary:
            raise InputError(
                f"{file.path} uses token id {file.tally.highest_id:,}, but the model has {self.vocabulary:,} tokens. "
                "Set model.tokenizer to the model's own."
            )
        return file

    def _corpus(self, source: DataSource, key: str) -> Corpus:
        if source.entry.sample:
            raise InputError(f"{source.name} is read as running text, which can't be sampled. Use max_rows for it.")
        if not _is_tokenized(source):
            read = self._read(source, lambda each: tokenize_documents(each, self.template(), self.data, self.progress))
            return Corpus(source.name, list(read))
        if source.entry.max_rows:
            raise InputError(f"{source.name} has no rows, only running text. Leave out max_rows for it.")
        if source.files:
            return Corpus(source.name, [IndexedFile(path) for path in source.files])
        return MockCorpus(source.name, key, _MOCK_WINDOWS[key] * self.data.seq_len + 1, self.vocabulary)

    def _whole_windows(self, name: str, sources: list[DataSource], key: str) -> Windows:
        data, first_token = self.data, None
        if data.mode == "blocks" and not data.add_bos and not all(map(_is_tokenized, sources)):
            tokenizer = self.template().tokenizer  # LLaMA-Factory goes by this setting, not by what the tokenizer does
            first_token = next(iter(tokenizer.opening), None) if tokenizer.config.get("add_bos_token") else None
        cut = Windowing(
            data.seq_len, data.windows_overlap, data.mode == "blocks", first_token, data.predict_across_documents
        )
        cut = Joining(data.example_len, context=data.seq_len) if data.mode == "joined" else cut
        corpora = [self._corpus(source, key) for source in sources]
        return self._windows(name, [Stretch(each, range(cut.count(each))) for each in corpora], cut)

    def _windows(self, name: str, stretches: list[Stretch], cut: Windowing) -> Windows:
        data, joins = self.data, isinstance(cut, Joining)
        restarts = Restarts(data.attend_across_documents and not joins, data.attention_span, data.reset_positions)
        return (JoinedDocuments if joins else Windows)(name, stretches, cut, restarts, self.vocabulary)

    def _split_counts(self, sizes: list[int]) -> list[list[int]]:
        """How many of each source's examples are held out, and how many are for the test."""
        counts = []
        for asked in (self.data.val_size, self.data.test_size):
            total = asked if isinstance(asked, int) else share(asked, sum(sizes))
            counts.append(np.diff([total * end // sum(sizes) for end in (0, *itertools.accumulate(sizes))]).tolist())
        if (taken := sum(map(sum, counts))) >= sum(sizes):
            raise InputError(
                f"data.val_size and data.test_size take {taken:,} of {sum(sizes):,} examples, leaving none to train. "
                "Lower them."
            )
        return counts

    def _split_rows(self, sources: list[DataSource], seed: int) -> list[Examples]:
        kind = self._kind_of(sources)
        files, names = (
            [self._read(source, self._rows, kind) for source in sources],
            [source.name for source in sources],
        )
        bounds = _row_bounds([file for each in files for file in each])
        kept = _sampled_rows(sources, files, seed)
        (val,), (test,) = self._split_counts([len(kept)])
        taken = permute(np.arange(val + test), len(kept), f"{seed}/held out")
        selections = (
            _examples_of(bounds, rows) for rows in (np.delete(kept, taken), kept[taken[:val]], kept[taken[val:]])
        )
        return [
            self._packed(Rows(name, files, names, rows), kind)
            for name, rows in zip(_SPLIT_NAMES, selections, strict=True)
        ]

    def _split_windows(self, whole: Windows) -> list[Examples]:
        """From the end of each source: windows picked here and there would share documents with those that train."""
        splits: list[list[Stretch]] = [[], [], []]
        for stretch, val, test in zip(whole.stretches, *self._split_counts(whole.sizes), strict=True):
            end = len(stretch.windows)
            bounds = itertools.pairwise((0, max(0, end - val - test), max(0, end - test), end))
            for split, (low, high) in zip(splits, bounds, strict=True):
                split.append(Stretch(stretch.corpus, range(low, high)))
        return [self._windows(name, split, whole.cut) for name, split in zip(_SPLIT_NAMES, splits, strict=True)]


def _sampled_rows(sources: list[DataSource], files: list[list[TokenFile]], seed: int) -> Indices:
    """A sample that is larger than its source takes every row equally often, as far as it can."""
    rows, first = [], 0
    for source, own in zip(sources, files, strict=True):
        count = sum(file.tally.rows - file.tally.dropped for file in own)
        sample = max(1, int(count * asked)) if isinstance(asked := source.entry.sample, float) else asked
        drawn = np.sort(permute(np.arange(sample) % count, count, f"{seed}/sample")) if sample else np.arange(count)
        rows.append(first + drawn)
        first += count
    return np.concatenate(rows)


def _row_bounds(files: list[TokenFile]) -> Indices:
    """The example that each row starts with, and then the end. A row's examples share text, so they stay together."""
    starts = np.cumsum([0, *map(len, files)])
    later = [start + file.continuations() for start, file in zip(starts, files, strict=False) if file.tally.split]
    return np.delete(np.arange(starts[-1] + 1), np.concatenate(later) if later else [])


def _examples_of(bounds: Indices, rows: Indices) -> Indices:
    counts = bounds[rows + 1] - bounds[rows]
    return np.repeat(bounds[rows + 1] - counts.cumsum(), counts) + np.arange(counts.sum())


def _files(sources: list[DataSource]) -> list[Path]:
    return [file for source in sources for file in source.files]


def _is_tokenized(source: DataSource) -> bool:
    return all(path.suffix == ".idx" for path in source.files)


def _is_plain_text(row: Any, names: ColumnNames) -> bool:
    return not is_pair(row, names) and isinstance(read_row(row, names)[1], str)


def _check_once(path: Path) -> None:
    if is_packed(path):
        cached(path, ["unpacks", path.suffix], lambda _: check_packed(path), Path.stat)


def _first_row_is(source: DataSource, kind: Callable[[Any, ColumnNames], bool]) -> bool:
    """By its first good row. Reading it in earnest tells of the bad ones."""
    unread = itertools.count()

    def skip(line: int | None, error: RowError) -> None:
        if next(unread) == _ROWS_TO_TRY:
            raise Enough

    _check_once(source.files[0])
    scan = Scan(source.files[0], source.names, skip)
    with suppress(Enough):
        for _, row in itertools.islice(read_rows(scan), _ROWS_TO_TRY):
            with suppress(RowError):
                return kind(row, scan.names)
    return False
