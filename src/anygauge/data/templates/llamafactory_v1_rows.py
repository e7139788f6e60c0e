"""Conversations as LLaMA-Factory's v1 trainer writes them, for `data.train_on=llamafactory_v1`."""

from dataclasses import dataclass, replace

from anygauge.data.formats.conversation import Conversation, Message, Pair
from anygauge.data.templates.model_template import with_jinja
from anygauge.data.templates.template import Example, RowEncoder, Template
from anygauge.data.templates.tokenizer import Encoded
from anygauge.data.templates.trl_rows import TrlRow


@dataclass
class EachAnswer(RowEncoder):
    """Each is an example of its own, and trains all that the template writes after its prompt."""

    texts: list[str]  # each answer's prompt, and then the same with the answer

    @classmethod
    def of(cls, conversation: Conversation, template: Template) -> "EachAnswer":
        turns = (turn for turn, message in enumerate(conversation) if message.role == "assistant" and message.trained)
        return cls([text for turn in turns for text in _texts([conversation[: turn + 1]], template)])

    def example(self, encoded: list[Encoded], seq_len: int) -> Example:
        return self.examples(encoded, seq_len)[-1]

    def examples(self, encoded: list[Encoded], seq_len: int) -> list[Example]:
        each = [TrlRow([], []).example(encoded[place : place + 2], seq_len) for place in range(0, len(encoded), 2)]
        return each or [Example([], [], 0)]


def pair_row(pair: Pair, template: Template) -> TrlRow:
    return TrlRow(_texts(list(pair), template), [])


def _texts(sides: list[Conversation], template: Template) -> list[str]:
    """The template is asked to reason only for an answer that does."""
    own, reasons = with_jinja(template, "llamafactory_v1"), any(side[-1].reasoning for side in sides)
    sides = [list(map(_joined, side)) for side in sides]
    return [
        own.text(sides[0][:-1], ask=True, enable_thinking=reasons),
        *(own.text(side, enable_thinking=reasons) for side in sides),
    ]


def _joined(message: Message) -> Message:
    """Alpaca's input follows its instruction with nothing between them."""
    if not message.input:
        return message
    return replace(message, content=message.content.removesuffix(message.input).removesuffix("\n") + message.input)
