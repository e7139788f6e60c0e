"""Fine-tuning examples: one for each row."""

import hashlib

import numpy as np

from anygauge.data.datasets.token_cache import TRAINS_EOS, TokenFile
from anygauge.data.examples import Examples, Segment, Tokens, as_segment
from anygauge.data.order import Indices


class Rows(Examples):
    """The rows of each source's files, or a selection of them."""

    def __init__(
        self, name: str, sources: list[list[TokenFile]], names: list[str], selection: Indices | None = None
    ) -> None:
        self.name, self.sources, self.source_names = name, sources, names
        self.files = [file for files in sources for file in files]
        self._starts = np.cumsum([0, *map(len, self.files)])
        self.selection = np.arange(self._starts[-1]) if selection is None else selection
        self.all_lengths: Indices = np.concatenate([np.diff(file.offsets) for file in self.files])[self.selection]
        self.longest = int(self.all_lengths.max(initial=0))
        self.tokens = int(self.all_lengths.sum())
        self._source_ends = np.cumsum([sum(map(len, files)) for files in sources])
        self.sizes = np.bincount(
            np.searchsorted(self._source_ends, self.selection, "right"), minlength=len(sources)
        ).tolist()
        self.has_conversations = any(file.tally.formats != ["text"] for file in self.files)

    def __getitem__(self, index: int) -> Tokens:
        file, span = self._place(index)
        return np.array(file.ids[span]), file.trained[span] > 0  # a view would hold the file open

    def segments(self, index: int) -> list[Segment]:
        file, span = self._place(index)
        trained = file.trained[span]
        segment = as_segment((file.ids[span], trained > 0))
        segment.targets[:-1][trained[1:] == TRAINS_EOS] = file.tally.eos_id
        return [segment]

    def sources_of(self, indices: Indices) -> Indices:
        return np.searchsorted(self._source_ends, self.selection[indices], "right")

    def lengths(self, indices: Indices) -> Indices:
        return self.all_lengths[indices]

    def trained_tokens(self, indices: Indices) -> int:
        return sum(int(np.count_nonzero(self[index][1])) for index in indices)

    def fingerprint(self) -> str:
        digests = "".join(file.tally.digest for file in self.files)
        return hashlib.sha256(digests.encode() + self.selection.astype("<i8").tobytes()).hexdigest()

    def _in_file(self, index: int) -> tuple[TokenFile, int]:
        row = self.selection[index]
        which = int(np.searchsorted(self._starts, row, side="right")) - 1
        return self.files[which], row - self._starts[which]

    def _place(self, index: int) -> tuple[TokenFile, slice]:
        file, row = self._in_file(index)
        return file, slice(file.offsets[row], file.offsets[row + 1])
