"""Conversations as Axolotl labels them, for `data.train_on=axolotl`."""

from dataclasses import dataclass
from os.path import commonprefix

from anygauge.data.formats.conversation import Conversation, Message, RowError, tools_of
from anygauge.data.templates.model_template import ModelTemplate, with_jinja
from anygauge.data.templates.rendering import NO_TOOLS
from anygauge.data.templates.template import Example, RowEncoder, Template
from anygauge.data.templates.tokenizer import Encoded
from anygauge.job.errors import InputError

_STAND_IN = Message("assistant", "[[dummy_message]]")
_FARTHEST_END = 3  # tokens that may stand between an answer and its end token


@dataclass
class AxolotlRow(RowEncoder):
    """An answer is the tokens that change when another text takes its place."""

    texts: list[str]  # the whole, and then the chat as far as each answer: as it is, and with the stand-in
    ends: list[set[int]]  # of each set, the first token after an answer trains

    @classmethod
    def of(cls, conversation: Conversation, template: Template, eot_tokens: list[str]) -> "AxolotlRow":
        own, tokenizer = with_jinja(template, "axolotl"), template.tokenizer
        texts = [own.text(conversation)]
        if not all(tool["function"]["name"] in texts[0] for tool in tools_of(conversation)):
            raise RowError(NO_TOOLS)
        for turn, message in enumerate(conversation):
            if message.role == "assistant" and message.trained:
                chats = ([*conversation[:turn], last] for last in (message, _STAND_IN))
                texts += [own.text(chat, real_last_index=len(conversation) - 1) for chat in chats]
        return cls(texts, [{tokenizer.eos_id}, {_id_of(own, token) for token in eot_tokens}])

    def example(self, encoded: list[Encoded], seq_len: int) -> Example:
        ids, *parts = (each.ids for each in encoded)
        trained = [False] * len(ids)
        for real, other in zip(parts[::2], parts[1::2], strict=True):
            start, stop = len(commonprefix([real, other])), len(real) - len(commonprefix([real[::-1], other[::-1]]))
            if start >= stop:
                continue
            near = range(stop, min(stop + _FARTHEST_END + 1, len(ids)))
            ends = [next((place for place in near if ids[place] in tokens), None) for tokens in self.ends]
            self.has_odd_labels |= not any(ends) or real[:stop] != ids[:stop]
            for place in (*range(start, min(stop, len(ids))), *filter(None, ends)):
                trained[place] = True
        return Example(ids[:seq_len], trained[:seq_len], len(ids))


def _id_of(template: ModelTemplate, token: str) -> int:
    if (found := template.tokenizer.id_of(token)) is None:
        raise InputError(f"data.eot_tokens: this tokenizer has no token {token!r}. Correct it, or leave it out.")
    return found
