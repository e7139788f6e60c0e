"""Recognises a row by its columns and turns it into a conversation or a plain text."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from anygauge.data.formats.columns import ColumnNames, Fields, columns_found
from anygauge.data.formats.conversation import Conversation, Message, RowError
from anygauge.data.formats.marks import check_label, check_weight
from anygauge.data.formats.messages import check_order, read_messages, read_tools, refuse_media
from anygauge.data.formats.values import fields_of, is_empty, optional_text, structure_of, text_of, with_messages

_AS_THEY_ARE = ColumnNames()
_FORMATS_HELP = (
    "A row needs instruction and output (Alpaca), conversations (ShareGPT), messages (OpenAI), "
    "prompt and completion, context, question and answers (SQuAD), or text. Name its columns with data.columns"
)


class Unrecognised(RowError):
    """A mapping of the columns may cure it."""


@dataclass(frozen=True)
class Format:
    name: str
    needs: tuple[str, ...]
    may_have: tuple[str, ...]
    read: Callable[[Fields], Conversation | str]


def read_row(
    row: Any, names: ColumnNames = _AS_THEY_ARE, heeds_label: bool = True
) -> tuple[Format, Conversation | str, list[str]]:
    """The row's format, its content, and the columns that were not used."""
    fields = Fields(row, names)
    try:
        found = recognise(fields)
        fields.used.update(found.needs, found.may_have)
        if "text" not in names.columns:
            refuse_media(fields, "the row")
        if not isinstance(content := found.read(fields), str):
            content = completed(content, fields)
            _ask_about_a_lone_rejection(fields, found)
    except RowError as error:
        raise type(error)(f"{error}.\n{columns_found(row)}") from None
    if not isinstance(content, str):
        if heeds_label:
            check_label(fields, content[-1].content, numbers_are_classes=found.name in ("Alpaca", "SQuAD"))
        check_weight(fields)
    return found, content, fields.unused


def recognise(fields: Fields) -> Format:
    """A mapping that names one of a format's columns has chosen that format."""
    names = fields.names
    for name in ("instruction", "prompt"):  # a table has no empty text, and the question may be all in the input
        if name in fields and fields[name] is None and not is_empty(fields.get("input")):
            fields[name] = ""
    chosen = [known for known in FORMATS if (names.columns.keys() - {"context"}) & set(known.needs)]
    candidates = chosen[-1:] if "text" in names.columns else chosen or FORMATS
    for known in candidates:
        if all(fields.get(name) is not None for name in known.needs):
            # Some Alpaca sets carry a rendered `text` too; a row of one that lost its answer is not plain text.
            if known.name == "text" and not chosen and {"instruction", "output"} <= fields.keys():
                break
            return known
    for known in candidates:
        # Many other sets have a question, or a context.
        if chosen or ("answers" in fields if known.name == "SQuAD" else any(name in fields for name in known.needs)):
            name = next(name for name in known.needs if fields.get(name) is None)
            if name in fields:
                raise Unrecognised(_empty(fields, name))
            if name in names.columns:
                raise RowError(f"the column {names.columns[name]!r} is missing. Correct the row or data.columns.{name}")
            raise Unrecognised(f"the field {name!r} is missing. {_FORMATS_HELP}")
    raise Unrecognised(f"the row is in no known format. {_FORMATS_HELP}")


def _empty(fields: Fields, name: str) -> str:
    return f"the field {fields.column(name)!r} is null or empty. Fill it in or remove the row"


def _ask_about_a_lone_rejection(fields: Fields, found: Format) -> None:
    """ms-swift writes a pair as an ordinary row with one more answer."""
    for name in fields.filled("rejected") if fields.get("chosen") is None else ():
        if isinstance(fields[name], str | list | dict) and str(fields[name]).lower() not in ("true", "false", "0", "1"):
            pair = {"chosen": fields.column(found.needs[-1]), "rejected": fields.column(name)}
            problem = f"the row has a worse answer in {fields.column(name)!r}"
            fields.names.ask(problem, {"To train on pairs": pair, "To train without it": {"rejected": None}})


def completed(conversation: Conversation, fields: Fields) -> Conversation:
    """With what the row says of the conversation as a whole."""
    own_system = conversation[0].role == "system"
    systems = {name: text_of(fields[name], name) for name in fields.filled("system")}
    system = conversation[0].content if own_system else next(iter(systems.values()), "")
    fields.used.update(name for name, text in systems.items() if text in system)
    turns = conversation[own_system:]
    if tools := tuple(tool for key in ("tools", "functions") for tool in read_tools(fields.take(key), key)):
        turns[0] = replace(turns[0], tools=tools)
    if reasoning := optional_text(fields.take("reasoning_content"), "reasoning_content"):
        turns[-1] = replace(turns[-1], reasoning=reasoning)
    whole = [Message("system", system), *turns] if system else turns
    if not all(any(passage in message.content for message in whole) for passage in _passages(fields)):
        problem = f"the row has a {fields.column('context')!r} that none of its messages holds"
        fields.names.ask(problem, {"To train without it": {"context": None}})
    for name in fields.filled("chat_template_kwargs"):
        options = fields_of(structure_of(fields[name], name), f"the field {name!r}")
        if given := [key for key, value in options.items() if key != "enable_thinking" and not is_empty(value)]:
            problem = f"the field {name!r} gives the chat template {given[0]!r}, and a row can't set such options"
            fields.names.ask(problem, {"To train without them": {name: None}})
        if asked := optional_text(options.get("enable_thinking"), f"{name}.enable_thinking").lower():
            whole[bool(system)] = replace(turns[0], enable_thinking=asked not in ("false", "0"))
    return whole


def in_order(messages: Conversation, field: str) -> Conversation:
    system = bool(messages) and messages[0].role == "system"
    check_order(messages[system:], field, 1 + system)
    return messages


def question_turns(fields: Fields, name: str) -> Conversation:
    """Up to the last question, which is in the field `name`. Its input and its context follow it."""
    given = fields.take(name) if name == "instruction" else with_messages(fields.take(name), name)
    if isinstance(given, list) and name != "instruction":
        return read_messages(given, name, fields)
    question, more = optional_text(given, name), optional_text(fields.take("input"), "input")
    # A prompt is often made from the columns beside it.
    parts = [more] if name == "instruction" or more.strip() not in question else []
    parts += [passage for passage in _passages(fields) if passage not in question and passage not in more]
    more = "\n".join(filter(None, parts))
    if not (question + more).strip() and fields.names.strict:
        raise RowError(_empty(fields, name))
    asked = "\n".join(filter(None, (question, more)))
    return [*_history(fields), Message("user", asked, input=more, is_bare=name == "prompt")]


def _passages(fields: Fields) -> list[str]:
    if not fields.filled("context"):
        return []
    passages = given if isinstance(given := fields["context"], list) else [given]
    if any(isinstance(each, list | dict) for each in passages):
        problem = f"the field {fields.column('context')!r} should be a text or a list of texts"
        fields.names.ask(problem, {"To train without it": {"context": None}})
        return []
    fields.used.add("context")
    return [optional_text(each, "context").strip() for each in passages]


def _history(fields: Fields) -> Conversation:
    history = [] if is_empty(fields.take("history")) else structure_of(fields["history"], "history")
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        said = ((role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True))
        return [Message(role, text_of(text, "history")) for role, text in said]
    if isinstance(history, list) and all(isinstance(message, dict) for message in history):
        return in_order(read_messages(history, "history", fields), "history")
    raise RowError("the field 'history' should be a list of [question, answer] pairs, or of messages. Correct it")


def _alpaca(fields: Fields) -> Conversation:
    return [*question_turns(fields, "instruction"), Message("assistant", text_of(fields["output"], "output"))]


def _chat(field: str) -> Callable[[Fields], Conversation]:
    return lambda fields: in_order(read_messages(fields[field], field, fields), field)


def _prompt_completion(fields: Fields) -> Conversation:
    context = [replace(message, trained=False) for message in question_turns(fields, "prompt")]
    answer = fields["completion"]
    if isinstance(with_messages(fields["prompt"], "prompt"), list):  # else the answer may be meant to be JSON
        answer = with_messages(answer, "completion")
    if isinstance(answer, list):
        return in_order(context + read_messages(answer, "completion", fields), "prompt")
    return in_order([*context, Message("assistant", text_of(answer, "completion"))], "prompt")


def _squad(fields: Fields) -> Conversation:
    """With NeMo's prompt, and the first answer. The hub has a list of texts where the nested file has objects."""
    answers = structure_of(fields["answers"], "answers")
    if isinstance(answers, list):
        answers = {"text": [fields_of(answer, "an answer").get("text") for answer in answers]}
    texts = fields_of(answers, "the field 'answers'").get("text")
    if texts == []:
        raise RowError("the question has no answer, as some of SQuAD 2.0's have none. Remove those")
    context, question = text_of(fields["context"], "context"), text_of(fields["question"], "question")
    if not question.strip() and fields.names.strict:
        raise RowError(_empty(fields, "question"))
    answer = text_of(texts[0] if isinstance(texts, list) else texts, "answers.text")
    return [Message("user", f"Context: {context} Question: {question} Answer:"), Message("assistant", answer)]


FORMATS = (
    Format("messages", ("messages",), (), _chat("messages")),
    Format("ShareGPT", ("conversations",), (), _chat("conversations")),
    Format("Alpaca", ("instruction", "output"), (), _alpaca),
    Format("prompt/completion", ("prompt", "completion"), (), _prompt_completion),
    Format("SQuAD", ("context", "question", "answers"), ("id", "title", "is_impossible"), _squad),
    Format("text", ("text",), (), lambda fields: text_of(fields["text"], "text")),
)
