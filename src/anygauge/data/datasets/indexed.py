"""Megatron's indexed format. PREFIX.bin is the tokens, end to end. PREFIX.idx is a header and three arrays: each
sequence's length (int32) and byte offset (int64), and each document's first sequence (int64, with one more at the end).
"""

import bisect
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anygauge.job.errors import InputError
from anygauge.job.hashes import sampled_hash

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, entries of the document array
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_TOKENS_PER_COPY = 2**22


class IndexedFile:
    """Keeps no file open and no array in memory, so a corpus of any size or number of shards costs the same."""

    def __init__(self, index: Path) -> None:
        self.index, self.tokens_file = index, index.with_suffix(".bin")
        for file in (self.index, self.tokens_file):
            if not file.is_file():
                raise InputError(f"{file} is missing. Indexed data needs both its .bin and its .idx file.")
        with index.open("rb") as opened:
            header = opened.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        magic, version, code, self._sequences, self._entries = _HEADER.unpack(header)
        if magic != _MAGIC or version != 1 or code not in _TYPES:
            raise InputError(f"{index} is not a Megatron index of token ids. Write it again with `anygauge prepare`.")
        self.dtype = np.dtype(_TYPES[code])
        self.tokens = 0
        whole = index.stat().st_size >= _HEADER.size + 12 * self._sequences + 8 * self._entries
        if whole and self._sequences:
            lengths, offsets, _ = self._arrays()
            self.tokens = int(offsets[-1]) // self.dtype.itemsize + int(lengths[-1])
        if not whole or self.tokens_file.stat().st_size != self.tokens * self.dtype.itemsize:
            raise InputError(f"{index} and {self.tokens_file.name} don't match; one is cut short. Copy them again.")

    @property
    def documents(self) -> int:
        return max(0, int(self._entries) - 1)

    def read(self, start: int, stop: int) -> NDArray[np.integer]:
        return np.fromfile(self.tokens_file, self.dtype, stop - start, offset=start * self.dtype.itemsize)

    def document_starts(self, start: int, stop: int) -> Iterator[int]:
        """The places in [start, stop) at which a document starts."""
        place = self._document_places()
        # The arrays are not aligned, and np.searchsorted would begin by copying them.
        document = bisect.bisect_left(range(self.documents), start, key=place)
        while document < self.documents and (found := place(document)) < stop:
            yield found
            document += 1

    def document_at(self, token: int) -> tuple[int, int]:
        """The number of the document that holds this place, and where that starts."""
        place = self._document_places()
        document = bisect.bisect_right(range(self.documents), token, key=place) - 1
        return (document, place(document)) if document >= 0 else (0, 0)

    def documents_before_place(self, place: int) -> int:
        """Where a document's last token takes no place."""
        start = self._document_places()
        return bisect.bisect_right(range(self.documents), place, key=lambda document: start(document) - document) - 1

    def copy_to(self, writer: "IndexedWriter") -> None:
        starts = self.document_starts(1, self.tokens)
        start = 0
        while start < self.tokens:
            stop = next(starts, self.tokens)
            for first in range(start, stop, _TOKENS_PER_COPY):
                writer.add(self.read(first, min(stop, first + _TOKENS_PER_COPY)))
            writer.end_document()
            start = stop

    def fingerprint(self) -> str:
        return sampled_hash([self.index, self.tokens_file])

    def _document_places(self) -> Callable[[int], int]:
        _, offsets, firsts = self._arrays()

        def place(document: int) -> int:
            sequence = int(firsts[document])
            return int(offsets[sequence]) // self.dtype.itemsize if sequence < self._sequences else self.tokens

        return place

    def _arrays(self) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.int64]]:
        raw, count = np.memmap(self.index, np.uint8, "r", _HEADER.size), self._sequences
        lengths, offsets, firsts = raw[: 4 * count], raw[4 * count : 12 * count], raw[12 * count :][: 8 * self._entries]
        return lengths.view("<i4"), offsets.view("<i8"), firsts.view("<i8")


class IndexedWriter:
    """Each `add` is one sequence. The index's arrays grow on disk."""

    def __init__(self, tokens: IO[bytes], arrays: list[IO[bytes]], dtype: str) -> None:
        self._tokens, (self._lengths, self._offsets, self._firsts), self._dtype = tokens, arrays, dtype
        self.sequences = self.entries = self._bytes = 0
        self._document_start = -1
        self.end_document()

    def add(self, ids: ArrayLike) -> None:
        values = np.asarray(ids, self._dtype)
        self._lengths.write(len(values).to_bytes(4, "little"))
        self._offsets.write(self._bytes.to_bytes(8, "little"))
        self._bytes += self._tokens.write(values.tobytes())
        self.sequences += 1

    def end_document(self) -> None:
        if self.sequences != self._document_start:
            self._firsts.write(self.sequences.to_bytes(8, "little"))
            self._document_start = self.sequences
            self.entries += 1


@contextmanager
def write_indexed(index: Path, vocabulary: int) -> Iterator[IndexedWriter]:
    code = 8 if vocabulary < 65500 else 4  # Megatron's own rule
    with ExitStack() as files:
        arrays: list[IO[bytes]] = [files.enter_context(tempfile.TemporaryFile(dir=index.parent)) for _ in range(3)]
        writer = IndexedWriter(files.enter_context(index.with_suffix(".bin").open("wb")), arrays, _TYPES[code])
        yield writer
        with index.open("wb") as out:
            out.write(_HEADER.pack(_MAGIC, 1, code, writer.sequences, writer.entries))
            for array in arrays:
                array.seek(0)
                shutil.copyfileobj(array, out)
