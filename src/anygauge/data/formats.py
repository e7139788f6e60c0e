"""Recognises a row by its columns and turns it into a conversation or a plain text."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any


class RowError(Exception):
    """What is wrong with one row, and the remedy. The caller adds the place."""

    def at(self, path: Path, line: int | None, number: int) -> str:
        return f"{path}, line {line} (row {number}): {self}." if line else f"{path}, row {number}: {self}."


@dataclass(frozen=True)
class Message:
    role: str  # system, user or assistant
    content: str
    trained: bool = True  # false for an assistant turn that is only context


Conversation = list[Message]
Fields = dict[str, Any]

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
# Training on a row without these would teach something other than what it says.
_UNSUPPORTED = ("tools", "functions", "tool_calls", "function_call", "reasoning_content", "image", "images", "videos")
_UNSUPPORTED_IN_A_MESSAGE = ("thinking", "reasoning")
_FORMATS_HELP = (
    "A row needs instruction and output (Alpaca), conversations (ShareGPT), messages (OpenAI), "
    "prompt and completion, context, question and answers (SQuAD), or text. Rename its columns to match"
)


@dataclass(frozen=True)
class Format:
    name: str
    needs: tuple[str, ...]
    may_have: tuple[str, ...]
    read: Callable[[Fields], Conversation | str]


def read_row(row: Any) -> tuple[Format, Conversation | str, list[str]]:
    """The row's format, its content, and the columns that were not used."""
    fields = _fields(row, "the row")
    try:
        found = _recognise(fields)
        return found, found.read(fields), [name for name in fields if name not in found.needs + found.may_have]
    except RowError as error:
        raise RowError(f"{error}.\nColumns found: {', '.join(map(repr, list(row)[:30])) or 'none'}") from None


def _recognise(fields: Fields) -> Format:
    for known in FORMATS:
        absent = [name for name in known.needs if fields.get(name) is None]
        if not absent:
            # Some Alpaca sets carry a rendered `text` too; a row of one that lost its answer is not plain text.
            if known.name == "text" and {"instruction", "output"} <= fields.keys():
                break
            return known
    for known in FORMATS:
        # Many other sets have a question, or a context.
        if "answers" in fields if known.name == "SQuAD" else any(name in fields for name in known.needs):
            name = next(name for name in known.needs if fields.get(name) is None)
            remedy = "Fill it in or remove the row" if name in fields else _FORMATS_HELP
            raise RowError(f"the field {name!r} is {'null' if name in fields else 'missing'}. {remedy}")
    raise RowError(f"the row is in no known format. {_FORMATS_HELP}")


def _fields(value: Any, what: str, refused: tuple[str, ...] = _UNSUPPORTED) -> Fields:
    if not isinstance(value, dict):
        raise RowError(f"{what} should be an object with named fields, not {reprlib.repr(value)}. Correct it")
    fields = {name.strip().lower(): content for name, content in value.items()}
    if len(fields) < len(value):
        raise RowError(f"{what} has two fields that differ only in case or spaces: {list(value)}. Keep one")
    for name in refused:
        if fields.get(name) not in (None, "", "[]", []):
            raise RowError(f"{what} has the field {name!r}, which this version can't train on. Remove it")
    return fields


def _text(value: Any, field: str) -> str:
    if type(value) in (int, float):  # from a table; JSON's numbers arrive as they were typed
        return str(value)
    if not isinstance(value, str):
        found = "missing or null" if value is None else reprlib.repr(value)
        raise RowError(f"the field {field!r} should be text, but is {found}. Write it as a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        broken = ascii(value[error.start])
        raise RowError(f"the field {field!r} has half of a character, {broken}. Remove it") from None
    return value


def _optional_text(fields: Fields, name: str) -> str:
    value = fields.get(name)
    empty = value is None or value != value  # pandas writes an empty cell as NaN
    return "" if empty else _text(value, name)


def _system(fields: Fields) -> Conversation:
    text = _optional_text(fields, "system")
    return [Message("system", text)] if text else []


def _messages(value: Any, field: str) -> Conversation:
    if not isinstance(value, list):
        raise RowError(f"the field {field!r} should be a list of messages, not {reprlib.repr(value)}. Correct it")
    messages = []
    for index, item in enumerate(value):
        place = f"{field}[{index}]"
        fields = _fields(item, place, _UNSUPPORTED + _UNSUPPORTED_IN_A_MESSAGE)
        role_key, content_key = ("from", "value") if "from" in fields else ("role", "content")
        role = _text(fields.get(role_key), f"{place}.{role_key}")
        if role.strip().lower() not in _ROLES:
            raise RowError(f"the field '{place}.{role_key}' is {role!r}. Use one of {', '.join(_ROLES)}")
        content = _text(fields.get(content_key), f"{place}.{content_key}")
        messages.append(Message(_ROLES[role.strip().lower()], content, fields.get("weight") not in ("0", "0.0", False)))
    return messages


def _in_order(messages: Conversation, fields: Fields, field: str) -> Conversation:
    """Every template assumes an optional system turn, and then user and assistant by turns."""
    if messages and messages[0].role == "system":
        system, turns = messages[:1] if messages[0].content else [], messages[1:]
    else:
        system, turns = _system(fields), messages
    for index, message in enumerate(turns):
        if message.role != (expected := ("user", "assistant")[index % 2]):
            raise RowError(
                f"message {index + 1 + len(messages) - len(turns)} of the field {field!r} has the role {message.role}, "
                f"where {expected} is due. After an optional system message, user and assistant must alternate"
            )
    if not turns or turns[-1].role != "assistant":
        raise RowError(f"the field {field!r} does not end with an assistant message. Add the answer or end it earlier")
    return system + turns


def _alpaca(fields: Fields) -> Conversation:
    messages = _system(fields)
    history = fields.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RowError("the field 'history' should be a list of [question, answer] pairs. Correct it")
    for question, answer in history:
        messages += [Message("user", _text(question, "history")), Message("assistant", _text(answer, "history"))]
    parts = (_text(fields["instruction"], "instruction"), _optional_text(fields, "input"))
    question = "\n".join(part for part in parts if part)
    return [*messages, Message("user", question), Message("assistant", _text(fields["output"], "output"))]


def _chat(field: str) -> Callable[[Fields], Conversation]:
    return lambda fields: _in_order(_messages(fields[field], field), fields, field)


def _prompt_completion(fields: Fields) -> Conversation:
    def side(field: str, role: str) -> Conversation:
        value = fields[field]
        return _messages(value, field) if isinstance(value, list) else [Message(role, _text(value, field))]

    context = [replace(message, trained=False) for message in side("prompt", "user")]
    return _in_order(context + side("completion", "assistant"), fields, "prompt")


def _squad(fields: Fields) -> Conversation:
    """With NeMo's prompt, and the first answer. The hub has a list of texts where the nested file has objects."""
    answers = fields["answers"]
    if isinstance(answers, list):
        answers = {"text": [_fields(answer, "an answer").get("text") for answer in answers]}
    texts = _fields(answers, "the field 'answers'").get("text")
    if texts == []:
        raise RowError("the question has no answer, as some of SQuAD 2.0's have none. Remove those")
    context, question = _text(fields["context"], "context"), _text(fields["question"], "question")
    answer = _text(texts[0] if isinstance(texts, list) else texts, "answers.text")
    return [Message("user", f"Context: {context} Question: {question} Answer:"), Message("assistant", answer)]


FORMATS = (
    Format("messages", ("messages",), ("system",), _chat("messages")),
    Format("ShareGPT", ("conversations",), ("system",), _chat("conversations")),
    Format("Alpaca", ("instruction", "output"), ("input", "system", "history"), _alpaca),
    Format("prompt/completion", ("prompt", "completion"), ("system",), _prompt_completion),
    Format("SQuAD", ("context", "question", "answers"), ("id", "title", "is_impossible"), _squad),
    Format("text", ("text",), (), lambda fields: _text(fields["text"], "text")),
)
