"""Reads a row as answers that are each good or bad, for KTO. A pair gives one of each."""

from typing import Any, NamedTuple

from anygauge.data.formats.columns import ColumnNames, Fields, columns_found
from anygauge.data.formats.conversation import Conversation, RowError
from anygauge.data.formats.marks import verdict_of
from anygauge.data.formats.pair_rows import is_pair, read_pair
from anygauge.data.formats.row_formats import read_row


class LabelledRow(NamedTuple):
    conversations: list[Conversation]
    are_good: list[bool]


def read_labelled(row: Any, names: ColumnNames) -> tuple[LabelledRow, list[str]]:
    """With the columns that were not used."""
    if is_pair(row, names):
        pair, unused = read_pair(row, names)
        return LabelledRow(list(pair), [True, False]), unused
    fields = Fields(row, names)
    if not (labels := fields.filled("label")):
        raise RowError(
            "KTO needs a label that is true for a good answer and false for a bad one, and the row has none. "
            f"Fill it in, or name its column, as in data.columns.label=NAME.\n{columns_found(row)}"
        )
    column, label = fields.column(labels[0]), fields[labels[0]]
    if (verdict := verdict_of(label)) not in (1, 0, -1):
        raise RowError(
            f"the field {column!r} is {label!r}, and should be true for a good answer or false for a bad one"
        )
    _, conversation, unused = read_row(row, names, heeds_label=False)
    if isinstance(conversation, str):
        raise RowError(f"the row is a plain text, and KTO needs a question and its answer.\n{columns_found(row)}")
    return LabelledRow([conversation], [verdict == 1]), [name for name in unused if name != column]
