"""The rows that MindSpeed-LLM's preprocess_data.py writes for fine-tuning: an indexed pair for each of their fields.

PREFIX_packed_input_ids_document has `labels` and `attention_mask` beside it. Pairs of answers have `chosen_input_ids`,
`chosen_labels`, and the same for `rejected`.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from anygauge.data.datasets.cache import cached
from anygauge.data.datasets.indexed import IndexedFile
from anygauge.data.datasets.token_cache import Tally, TokenFile, write_examples
from anygauge.data.templates.template import Example
from anygauge.data.templates.turn_template import room_for_answer
from anygauge.job.data_keys import DataSection
from anygauge.job.errors import InputError
from anygauge.job.hashes import content_hashes

PREPARED = "MindSpeed"  # as the format of their rows

_Ids = NDArray[np.integer]
_IGNORED = -100
_FIELDS = {
    "rows": ("input_ids", "labels"),
    "packs": ("input_ids", "labels", "attention_mask"),
    "pairs": ("chosen_input_ids", "chosen_labels", "rejected_input_ids", "rejected_labels"),
}


def holds_rows(index: Path, mode: str) -> bool:
    return mode in _FIELDS and index.name.endswith(_ending(_FIELDS[mode][0]))


def read_prepared(index: Path, data: DataSection, max_rows: int | None, eos_id: Callable[[], int]) -> TokenFile:
    """Only packs whose rows attend apart, and are not numbered, need a tokenizer for its `eos_id`."""
    fields = _FIELDS[data.mode]
    files = [
        IndexedFile(index.with_name(index.name.removesuffix(_ending(fields[0])) + _ending(each))) for each in fields
    ]
    hashes = content_hashes(path for file in files for path in (file.index, file.tokens_file))
    is_plain = data.mode == "packs" and _holds_plain_packs(*files[1:])
    end = eos_id() if is_plain and not data.attend_across_documents else None

    def write(folder: Path) -> None:
        tally = Tally(formats=[PREPARED], holds_packs=is_plain)
        write_examples(folder, index, _examples(files, data, max_rows, end, tally), tally, data)

    return cached(
        index,
        [*hashes, PREPARED, data.mode, data.seq_len, data.drop_long_rows, max_rows, end],
        write,
        lambda entry: TokenFile(index, entry),
    )


def _ending(field: str) -> str:
    return f"_packed_{field}_document.idx"


def _documents(file: IndexedFile) -> Iterator[_Ids]:
    bounds = itertools.pairwise(itertools.chain(file.document_starts(0, file.tokens), [file.tokens]))
    return (file.read(start, stop) for start, stop in bounds if start < stop)


def _holds_plain_packs(labels: IndexedFile, mask: IndexedFile) -> bool:
    """Those of --pack without --neat-pack have one length, end in padding, and don't number their rows."""
    first, numbers = (next(_documents(each), np.zeros(1)) for each in (labels, mask))
    return bool(labels.tokens == labels.documents * len(first) and first[-1] == _IGNORED and (numbers == 1).all())


def _examples(
    files: list[IndexedFile], data: DataSection, max_rows: int | None, end: int | None, tally: Tally
) -> Iterator[tuple[int, list[Example]]]:
    rows = itertools.zip_longest(*map(_documents, files))
    for number, row in enumerate(itertools.islice(rows, max_rows), start=1):
        tally.rows_read, where = number, f"{files[0].index}, row {number}"
        sides = (row[:2], row[2:]) if data.mode == "pairs" else (row,)
        if any(each is None or len(each) != len(side[0]) for side in sides for each in side):
            raise InputError(f"{where}: the files beside it have other lengths. Prepare them again.")
        if any(side[0].min(initial=0) < 0 for side in sides):
            raise InputError(f"{where}: it has a negative token id. Prepare the files again.")
        if data.mode == "pairs":
            yield number, [_pair(row, data.seq_len)]
            continue
        starts = _starts(row, end, where) if data.mode == "packs" else []
        limit = data.seq_len if len(row[0]) > data.seq_len else None
        parts = zip(np.split(row[0], starts), np.split(row[1], starts), strict=True)
        yield number, [_row(ids, labels, limit, tally, where) for ids, labels in parts]


def _starts(pack: tuple[_Ids, ...], end: int | None, where: str) -> list[int]:
    """Of its rows after the first. With --neat-pack the mask numbers them, and else each follows the token `end`."""
    ids, labels, mask = pack
    if end is None:
        return list(np.flatnonzero(np.diff(mask)) + 1)
    starts, trained = np.flatnonzero(ids[:-1] == end) + 1, labels != _IGNORED
    starts = starts[starts <= np.flatnonzero(trained).max(initial=0) + 1]  # EOS may be the padding too
    if trained[starts].any() or not all(each.any() for each in np.split(trained, starts)[:-1]):
        raise InputError(f"{where}: in this template, EOS does not end a row. Prepare the files with --neat-pack.")
    return list(starts)


def _row(ids: _Ids, labels: _Ids, limit: int | None, tally: Tally, where: str) -> Example:
    """With no `limit` it stays whole, since a router counts its padding too."""
    trained = labels != _IGNORED
    kept = _within(trained, limit) if limit else list(range(len(ids)))
    # Some templates teach EOS at the place of the next turn's first token.
    ends = np.flatnonzero((trained & (labels != ids))[kept])
    for label in set(labels[kept][ends].tolist()):
        if label < 0 or tally.eos_id not in (0, label):
            raise InputError(f"{where}: its labels are not its tokens. Prepare the files again.")
        tally.eos_id, tally.highest_id = label, max(label, tally.highest_id)
    full_length = int(np.flatnonzero(trained).max(initial=-1)) + 1
    return Example(ids[kept].tolist(), trained[kept].tolist(), full_length, ends.tolist(), stays=not limit)


def _within(trained: NDArray[np.bool_], limit: int) -> list[int]:
    """The places to keep. Each turn is cut to suit the room that is left, and nothing follows the last answer."""
    edges = [0, *(np.flatnonzero(np.diff(trained, prepend=False, append=False))).tolist()]
    kept: list[int] = []
    for start, answer, stop in zip(edges[::2], edges[1::2], edges[2::2], strict=False):
        room = limit - len(kept)
        written = min(stop - answer, room_for_answer(answer - start, stop - answer, room))
        kept += [*range(start, min(answer, start + room - written)), *range(answer, answer + written)]
    return kept


def _pair(row: tuple[_Ids, ...], seq_len: int) -> Example:
    """Both answers follow the same prompt, so it is cut once, to suit the longer one."""
    chosen, labels, rejected, _ = (each.tolist() for each in row)
    prompt = next((place for place, label in enumerate(labels) if label != _IGNORED), len(labels))
    longest = max(len(chosen), len(rejected))
    written = min(longest - prompt, room_for_answer(prompt, longest - prompt, seq_len))
    asked = min(prompt, seq_len - written)
    first, second = (chosen[:asked] + side[prompt : prompt + written] for side in (chosen, rejected))
    usable = min(len(first), len(second)) > asked > 0
    trained = [usable and place >= asked for side in (first, second) for place in range(len(side))]
    return Example(first + second, trained, longest, split=len(first))
