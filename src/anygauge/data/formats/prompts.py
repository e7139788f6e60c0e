"""Reads a row as a question to answer. Its own last answer, if it has one, is no part of that."""

from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from anygauge.data.formats.columns import QUESTIONS, ColumnMap, ColumnNames, Fields, columns_found
from anygauge.data.formats.conversation import Conversation, Json, Message, RowError
from anygauge.data.formats.messages import read_messages, refuse_media
from anygauge.data.formats.row_formats import Unrecognised, completed, in_order, question_turns, recognise
from anygauge.data.formats.suggestion import suggested_columns
from anygauge.data.formats.values import as_json, is_empty, plain_name, text_of, with_messages

_ANY_ANSWER = {"output": "", "completion": "", "answers": {"text": [""]}}
_ASKING = ("messages", "conversations", "instruction", "prompt", "text")
_OTHER_QUESTIONS = {"messages", "conversations", "instruction", "text"}
# The likeliest first. A reward checks the bare answer, and not the worked solution beside it.
_BARE, _WORKED = ("answer", "ground_truth"), ("output", "completion", "solution", "response", "target", "label")
_RESERVED = ("prompt", "prompts", "completion", "completions", "completion_ids")  # in a call of a reward function


class Prompt(NamedTuple):
    """A row that a method samples answers to."""

    conversation: Conversation
    expected: str | None  # its own answer
    given: str | list[Json]  # the prompt as a reward function gets it
    columns: Json  # the rest of the row, under the file's names


def read_prompt_row(row: Any, names: ColumnNames) -> Prompt:
    """As in TRL, a `prompt` is the whole question, and stays a text if it is one. Any other is given as messages."""
    fields, given = Fields(row, names), None
    if not is_empty(fields.get("prompt")) and _OTHER_QUESTIONS.isdisjoint(names.columns):
        conversation, last, given = _prompt_alone(fields), None, with_messages(fields["prompt"], "prompt")
    else:
        conversation, last = _with_answer(row, names)
    if not isinstance(given, str | list):
        given = [{"role": each.role, "content": each.content} for each in conversation]
    named = [name for name in ("output", "completion") if name in names.columns]
    expected = _first_answer(fields, [*named, *_BARE]) or last or _first_answer(fields, _WORKED)
    columns = {name: as_json(value, name) for name, value in row.items() if name not in _RESERVED}
    return Prompt(conversation, expected, as_json(given, "prompt") if isinstance(given, list) else str(given), columns)


def _prompt_alone(fields: Fields) -> Conversation:
    refuse_media(fields, "the row")
    turns = question_turns(fields, "prompt")
    if turns[-1].role == "assistant":
        raise RowError("the prompt ends with the start of an answer, which can't be continued. Remove that message")
    if turns[-1].input:  # it may be a passage that only a reward should see
        beside = [name for name in ("input", "context") if fields.filled(name)]
        ways: dict[str, ColumnMap] = {
            "To ask with it": {"prompt": None, "instruction": fields.column("prompt")},
            "To give it only to the rewards": dict.fromkeys(beside),
        }
        fields.names.ask(f"the row has a {fields.column(beside[-1])!r} that its prompt does not hold", ways)
    return _as_asked(turns, "prompt", fields)


def _first_answer(fields: Fields, names: Sequence[str]) -> str | None:
    for name in names:
        if is_empty(value := fields.get(name)):
            continue
        if _are_messages(value):
            return read_messages(value, name, fields)[-1].content
        if not isinstance(value, list | dict):
            return text_of(value, name)
    return None


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def read_prompt(row: Any, names: ColumnNames) -> Conversation:
    """By the code that reads a training row, so that the prompt is the same. A plain text is the question itself."""
    return _with_answer(row, names)[0]


def _with_answer(row: Any, names: ColumnNames) -> tuple[Conversation, str | None]:
    """The question, and the answer that its messages end with."""
    fields = Fields(row, names)
    if not _has_a_question(fields.keys()):
        problem = "no column is plainly the question. Name it, as in data.columns.instruction=NAME"
        raise Unrecognised(f"{problem}.\n{columns_found(row)}")
    refuse_media(fields, "the row")
    fields.update(_ANY_ANSWER)
    found = recognise(fields)
    if (chat := found.needs[0]) in ("messages", "conversations") or isinstance(fields[chat], list):
        turns = read_messages(fields[chat], chat, fields)
    else:
        turns = [Message("user", content)] if isinstance(content := found.read(fields), str) else content
    answer = turns.pop().content if turns and turns[-1].role == "assistant" else None
    return _as_asked(turns, chat, fields), answer or None


def _as_asked(turns: Conversation, field: str, fields: Fields) -> Conversation:
    if not turns or not (turns[-1].content.strip() or turns[-1].role == "tool"):
        raise RowError("the row has no question. Fill it in or remove the row")
    return completed(in_order([*turns, Message("assistant", "")], field), fields)[:-1]


def question_columns(row: Any) -> ColumnMap:
    """A mapping for a row whose question is under another name than ours, or nothing."""
    fields = Fields(row, ColumnNames())
    if _has_a_question(fields.keys() - {"text"} if fields.keys() & set(QUESTIONS) else fields.keys()):
        return {}
    guess = suggested_columns(row, fields)
    if not guess.keys() & {"messages", "instruction", "prompt"}:  # without an answer, it sees no question
        answered = {name: row[name] for name in row if plain_name(name) != "output"} | {"output": "?"}
        guess = suggested_columns(answered, Fields(answered, ColumnNames()))
    return guess


def _has_a_question(names: Set[str]) -> bool:
    return not names.isdisjoint(_ASKING) or names >= {"context", "question"}
