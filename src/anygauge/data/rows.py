"""Fine-tuning examples: one for each row."""

import hashlib

import numpy as np

from anygauge.data.examples import Examples, Segment, Tokens, as_segment
from anygauge.data.order import Indices
from anygauge.data.token_cache import TokenFile


class Rows(Examples):
    """The rows of each source's files, or a selection of them."""

    def __init__(self, name: str, sources: list[list[TokenFile]], selection: Indices | None = None) -> None:
        self.name, self.sources = name, sources
        self.files = [file for files in sources for file in files]
        self._starts = np.cumsum([0, *map(len, self.files)])
        self._selection = np.arange(self._starts[-1]) if selection is None else selection
        self.all_lengths: Indices = np.concatenate([np.diff(file.offsets) for file in self.files])[self._selection]
        self.longest = int(self.all_lengths.max(initial=0))
        self.tokens = int(self.all_lengths.sum())
        source_ends = np.cumsum([sum(map(len, files)) for files in sources])
        self.sizes = np.bincount(
            np.searchsorted(source_ends, self._selection, "right"), minlength=len(sources)
        ).tolist()
        self.has_conversations = any(file.tally.formats != ["text"] for file in self.files)

    def __getitem__(self, index: int) -> Tokens:
        row = self._selection[index]
        which = int(np.searchsorted(self._starts, row, side="right")) - 1
        file, row = self.files[which], row - self._starts[which]
        span = slice(file.offsets[row], file.offsets[row + 1])
        return file.ids[span], file.trained[span]

    def segments(self, index: int) -> list[Segment]:
        return [as_segment(self[index])]

    def lengths(self, indices: Indices) -> Indices:
        return self.all_lengths[indices]

    def trained_tokens(self, indices: Indices) -> int:
        return sum(int(np.count_nonzero(self[index][1])) for index in indices)

    def fingerprint(self) -> str:
        digests = "".join(file.tally.digest for file in self.files)
        return hashlib.sha256(digests.encode() + self._selection.astype("<i8").tobytes()).hexdigest()
