"""Examples of `data.mode=joined`, as torchtitan makes them since August 2026.

Each document is shifted by itself, so its last token is only a target and takes no place. The documents are then laid
end to end, and cut into examples of equally many places.
"""

from dataclasses import dataclass

import numpy as np

from anygauge.data.datasets.windows import Corpus, Windowing, Windows
from anygauge.data.examples import as_segment
from anygauge.data.order import Indices
from anygauge.job.errors import InputError


@dataclass(frozen=True)
class Joining(Windowing):
    """Its `seq_len` is the places in an example."""

    predicts_across: bool = False
    context: int = 0  # a document's attention and positions restart after so many tokens

    def room(self, corpus: Corpus) -> int:
        return corpus.tokens - max(1, sum(file.documents for file in corpus.files))

    def count(self, corpus: Corpus) -> int:
        if self.room(corpus) < 1:
            raise InputError(f"{corpus.name} has no text to train on. Check it.")
        return max(1, self.room(corpus) // self.seq_len)

    def left_over(self, corpus: Corpus) -> int:
        return max(0, self.room(corpus) - self.seq_len) % self.seq_len


class JoinedDocuments(Windows):
    cut: Joining

    @property
    def longest_sequence(self) -> int:
        span, resets = self._restarts.span, self._restarts.reset_positions
        limits = {True: self.cut.context, False: self.longest, None: span or self.cut.context}
        return min(self.longest, limits[resets])

    def trained_tokens(self, indices: Indices) -> int:
        return int(self.lengths(indices).sum())

    def _laid_out(self, index: int) -> tuple[Indices, Indices, list[int]]:
        ids, targets, *_ = as_segment(self[index])
        starts, lasts, first, context = [], list[int](), 0, self.cut.context
        for excerpt in self.documents(index):
            places = len(excerpt.ids) - 1
            starts += [first + each for each in (0, *range(-excerpt.start % context, places, context)) if places]
            first += places
            lasts.append(first + len(lasts))
        return np.delete(ids, lasts), np.delete(targets, lasts), sorted(set(starts))

    def _place(self, index: int) -> tuple[Corpus, int, int]:
        corpus, start, stop = super()._place(index)
        return corpus, _token_at(corpus, start), _token_at(corpus, stop - 1) + 1


def _token_at(corpus: Corpus, place: int) -> int:
    before = 0
    for file in corpus.files:
        if place < file.tokens - file.documents:
            return before + place + file.documents_before_place(place)
        before, place = before + file.tokens, place - (file.tokens - file.documents)
    return place  # mock data is one document
