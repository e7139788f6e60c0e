"""Pre-training examples: windows or blocks of `seq_len` tokens over documents laid end to end.

A window's place is arithmetic, so there is no index of windows to build or to hold.
"""

import bisect
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anygauge.data.datasets.indexed import IndexedFile
from anygauge.data.examples import Examples, Segment, Tokens, as_segment
from anygauge.data.order import Indices, mix
from anygauge.job.errors import InputError
from anygauge.job.hashes import name_of, with_content
from anygauge.models.pack import POSITION


class Excerpt(NamedTuple):
    """What a window holds of one document."""

    file: IndexedFile | None
    document: int  # its place in the file
    start: int  # in the document
    ids: Indices


class Corpus:
    """One source's shards, as one run of tokens."""

    def __init__(self, name: str, files: list[IndexedFile]) -> None:
        self.name, self.files = name, [file for file in files if file.tokens]
        self._starts = [0, *itertools.accumulate(file.tokens for file in self.files)]
        self.tokens = self._starts[-1]

    def read(self, start: int, stop: int) -> Indices:
        return np.concatenate([file.read(low, high) for file, _, low, high in self._parts(start, stop)], dtype=np.int64)

    def document_starts(self, start: int, stop: int) -> list[int]:
        parts = self._parts(start, stop)
        return [first + place for file, first, low, high in parts for place in file.document_starts(low, high)]

    def excerpts(self, start: int, stop: int) -> Iterator[Excerpt]:
        for file, _, low, high in self._parts(start, stop):
            for begin, end in itertools.pairwise(sorted({low, high, *file.document_starts(low, high)})):
                document, first = file.document_at(begin)
                yield Excerpt(file, document, begin - first, file.read(begin, end).astype(np.int64))

    def fingerprint(self) -> str:
        return "".join(file.fingerprint() for file in self.files)

    def _parts(self, start: int, stop: int) -> Iterator[tuple[IndexedFile, int, int, int]]:
        for which in range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)):
            file, first = self.files[which], self._starts[which]
            yield file, first, max(0, start - first), min(file.tokens, stop - first)


class MockCorpus(Corpus):
    """Random tokens, with low ids more likely so that there is something to learn."""

    def __init__(self, name: str, key: str, tokens: int, vocabulary: int) -> None:
        super().__init__(name, [])
        self.tokens, self._vocabulary = tokens, vocabulary
        self._key = np.frombuffer(hashlib.sha256(key.encode()).digest()[:8], "<u8")[0]

    def read(self, start: int, stop: int) -> Indices:
        bits = mix(mix(np.arange(start, stop, dtype=np.uint64) + self._key))
        uniform = (bits >> np.uint64(40)) / 2**24
        return (uniform * uniform * uniform * self._vocabulary).astype(np.int64)

    def document_starts(self, start: int, stop: int) -> list[int]:
        return []

    def excerpts(self, start: int, stop: int) -> Iterator[Excerpt]:
        yield Excerpt(None, 0, start, self.read(start, stop))

    def fingerprint(self) -> str:
        return f"mock {self._key} {self._vocabulary}"


@dataclass(frozen=True)
class Stretch:
    corpus: Corpus
    windows: range


@dataclass(frozen=True)
class Windowing:
    """How a corpus becomes examples. A window also needs the token after it, as its last target; a block does not."""

    seq_len: int
    overlap: bool = True  # whether that token starts the next window
    blocks: bool = False
    first_token: int | None = None  # takes the place of each block's own
    predicts_across: bool = True  # from the end of one document to the start of the next

    @property
    def beyond(self) -> int:
        return 0 if self.blocks else 1

    @property
    def stride(self) -> int:
        return self.seq_len + (0 if self.overlap else self.beyond)

    def room(self, corpus: Corpus) -> int:
        """The most that an example of it could hold."""
        return corpus.tokens - self.beyond

    def count(self, corpus: Corpus) -> int:
        """A corpus that is too short for one is one short example."""
        if corpus.tokens < 2:
            raise InputError(f"{corpus.name} has no text to train on. Check it.")
        return max(0, corpus.tokens - self.seq_len - self.beyond) // self.stride + 1

    def left_over(self, corpus: Corpus) -> int:
        return max(0, corpus.tokens - self.seq_len - self.beyond) % self.stride


class Restarts(NamedTuple):
    """Of attention and of positions within an example, as the job's keys give them."""

    across_documents: bool = True
    span: int | None = None
    reset_positions: bool | None = None


class Windows(Examples):
    def __init__(
        self, name: str, stretches: list[Stretch], cut: Windowing, restarts: Restarts, vocabulary: int
    ) -> None:
        self.name, self.stretches, self.cut, self.whole_epochs = name, stretches, cut, cut.blocks
        self._restarts, self._vocabulary = restarts, vocabulary
        self.source_names = [stretch.corpus.name for stretch in stretches]
        self.sizes = [len(stretch.windows) for stretch in stretches]
        self._starts = np.cumsum([0, *self.sizes])
        self._lengths = np.array([min(cut.seq_len, cut.room(stretch.corpus)) for stretch in stretches])
        self.longest, self.tokens = int(self._lengths.max()), int(self._lengths @ self.sizes)
        for start, size in zip(self._starts, self.sizes, strict=False):  # a wrong tokenizer shows at once
            if size:
                self[start]

    def __getitem__(self, index: int) -> Tokens:
        corpus, start, stop = self._place(index)
        ids = corpus.read(start, stop + self.cut.beyond)
        if self.cut.first_token is not None:
            ids[0] = self.cut.first_token
        if ids.max() >= self._vocabulary or ids.min() < 0:
            wrong = int(ids.max() if ids.min() >= 0 else ids.min())
            raise InputError(
                f"{corpus.name} has the token id {wrong:,} near token {start:,}, but the model has "
                f"{self._vocabulary:,} tokens. Use the model's own tokenizer, or raise model.overrides.vocab_size."
            )
        trained = np.arange(len(ids)) > 0
        trained[self._untrained(index)] = False
        return ids, trained

    def segments(self, index: int) -> list[Segment]:
        (across, span, resets), (inputs, targets, starts) = self._restarts, self._laid_out(index)
        size = len(inputs)
        cuts = range(0, size, span) if span else [0] if across else starts
        extras = {}
        if resets is not None:
            extras[POSITION] = np.arange(size) - (np.repeat(starts, np.diff([*starts, size])) if resets else 0)
        parts = itertools.starmap(slice, itertools.pairwise([*cuts, size]))
        return [
            Segment(inputs[part], targets[part], extras={name: each[part] for name, each in extras.items()})
            for part in parts
        ]

    def lengths(self, indices: Indices) -> Indices:
        return self._lengths[self.sources_of(indices)]

    def sources_of(self, indices: Indices) -> Indices:
        return np.searchsorted(self._starts, indices, "right") - 1

    def trained_tokens(self, indices: Indices) -> int:
        left_out = 0 if self.cut.predicts_across else sum(len(self._untrained(index)) for index in indices)
        return int(self.lengths(indices).sum()) - len(indices) * self.cut.blocks - left_out

    def fingerprint(self) -> str:
        parts = [(each.corpus.fingerprint(), each.windows.start, each.windows.stop) for each in self.stretches]
        cut = self.cut.seq_len if self.cut == Windowing(self.cut.seq_len) else astuple(self.cut)
        return with_content(hashlib.sha256(f"{parts} {cut}".encode()).hexdigest(), self.paths())

    def source_fingerprints(self) -> list[str]:
        """Of each corpus and its cut, whichever of its windows these are."""
        return [name_of([each.corpus.fingerprint(), astuple(self.cut)]) for each in self.stretches]

    def with_windows(self, windows: list[range]) -> "Windows":
        stretches = [Stretch(each.corpus, own) for each, own in zip(self.stretches, windows, strict=True)]
        return type(self)(self.name, stretches, self.cut, self._restarts, self._vocabulary)

    def documents(self, index: int) -> Iterator[Excerpt]:
        corpus, start, stop = self._place(index)
        return corpus.excerpts(start, stop + self.cut.beyond)

    def paths(self) -> list[Path]:
        files = (file for each in self.stretches for file in each.corpus.files)
        return [path for file in files for path in (file.index, file.tokens_file)]

    def _laid_out(self, index: int) -> tuple[Indices, Indices, list[int]]:
        """An example's inputs, its targets, and the places at which its documents start."""
        (corpus, start, stop), (ids, targets, *_) = self._place(index), as_segment(self[index])
        is_needed = self._restarts.reset_positions or not self._restarts.across_documents
        inside = corpus.document_starts(start + 1, stop) if is_needed else []
        return ids[: stop - start], targets[: stop - start], sorted({0, *(place - start for place in inside)})

    def _untrained(self, index: int) -> list[int]:
        corpus, start, stop = self._place(index)
        firsts = [] if self.cut.predicts_across else corpus.document_starts(start + 1, stop + self.cut.beyond)
        return sorted({place - start for place in firsts})

    def _place(self, index: int) -> tuple[Corpus, int, int]:
        which = int(np.searchsorted(self._starts, index, "right")) - 1
        stretch = self.stretches[which]
        start = stretch.windows[int(index - self._starts[which])] * self.cut.stride
        return stretch.corpus, start, start + int(self._lengths[which])
