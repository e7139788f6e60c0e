"""A conversation, whatever the layout that it came in."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

Json = dict[str, Any]

THINK, END_THINK = "<think>\n", "\n</think>\n\n"
THOUGHT = re.compile(r"(?s)<think>.*?</think>\s*")


class RowError(Exception):
    """What is wrong with one row, and the remedy. The caller adds the place."""

    def at(self, path: Path, line: int | None, number: int | None = None) -> str:
        if line and number:
            return f"{path}, line {line} (row {number}): {self}."
        return f"{path}, line {line}: {self}." if line else f"{path}, row {number}: {self}."


@dataclass(frozen=True)
class Message:
    """`calls` and `tools` are in OpenAI's layout, with a call's arguments as an object."""

    role: str  # system, user, assistant or tool
    content: str
    trained: bool = True  # false for an assistant turn that is only context
    input: str = ""  # Alpaca's, which `content` ends with
    reasoning: str = ""
    calls: tuple[Json, ...] = ()
    tools: tuple[Json, ...] = ()  # the first question has those of the whole conversation
    enable_thinking: bool | None = None  # on the first question, if the row says how the template is to be asked
    answers: Json = field(default_factory=dict)  # the `name` and `tool_call_id` of a tool's result
    is_bare: bool = field(default=False, compare=False)  # a `prompt` that is a text, and not a list of messages


Conversation = list[Message]


class Pair(NamedTuple):
    """They differ only in their last message."""

    chosen: Conversation
    rejected: Conversation


def thinking_asked(conversation: Conversation) -> bool | None:
    return conversation[conversation[0].role == "system"].enable_thinking


def tools_of(conversation: Conversation) -> list[Json]:
    return [tool for message in conversation for tool in message.tools]
