"""Rows as TRL's trainers write them, for `data.train_on=trl`."""

import os
from dataclasses import dataclass

from anygauge.data.formats.conversation import Conversation, Pair
from anygauge.data.templates.model_template import with_jinja
from anygauge.data.templates.template import Example, RowEncoder, Template
from anygauge.data.templates.tokenizer import Encoded


@dataclass
class TrlRow(RowEncoder):
    texts: list[str]  # the prompt, which may be empty, and then the whole text of each answer
    opening: list[int]

    @classmethod
    def of(cls, content: Conversation | Pair, template: Template, has_prompt: bool) -> "TrlRow":
        """Without a prompt of its own, all of a conversation trains."""
        sides = list(content) if isinstance(content, Pair) else [content]
        if [message.is_bare for message in sides[0]] == [True, False]:
            prompt, end = sides[0][0].content, template.eos_token
            whole = [prompt + answer.content.removesuffix(end) + end for _, answer in sides]
            return cls([prompt, *whole], template.tokenizer.opening)
        own = with_jinja(template, "trl")
        prompt = own.text(sides[0][:-1], ask=True) if has_prompt or len(sides) > 1 else ""
        return cls([prompt, *map(own.text, sides)], [])

    def example(self, encoded: list[Encoded], seq_len: int) -> Example:
        prompt, *whole = (self.opening + each.ids for each in encoded)
        masked = len(os.path.commonprefix([prompt, *whole]))  # its last token may have merged with an answer
        kept = [each[:seq_len] for each in whole]
        usable = all(len(each) > masked for each in kept)
        trained = [usable and place >= max(masked, 1) for each in kept for place in range(len(each))]
        ids = [token for each in kept for token in each]
        return Example(ids, trained, max(map(len, whole)), split=len(kept[0]) * (len(kept) > 1))


@dataclass
class PairWithCutPrompt(RowEncoder):
    """As TRL wrote a pair while it cut prompts: in parts, with an EOS more. A long sequence keeps its end."""

    texts: list[str]  # the prompt, and each answer
    eos_id: int
    limit: int

    @classmethod
    def of(cls, row: TrlRow, template: Template, limit: int, is_text: bool) -> "PairWithCutPrompt":
        prompt, added = os.path.commonprefix(row.texts), template.eos_token * is_text
        answers = (each.removeprefix(prompt).removesuffix(added) for each in row.texts[1:])
        return cls([prompt, *answers], template.tokenizer.eos_id, limit)

    def example(self, encoded: list[Encoded], seq_len: int) -> Example:
        prompt, answers = encoded[0].ids[-self.limit :], [[*each.ids, self.eos_id] for each in encoded[1:]]
        kept = [(prompt + answer)[-seq_len:] for answer in answers]
        starts = [max(1, len(each) - len(answer)) for each, answer in zip(kept, answers, strict=True)]
        trained = [place >= start for each, start in zip(kept, starts, strict=True) for place in range(len(each))]
        return Example(kept[0] + kept[1], trained, len(prompt) + max(map(len, answers)), split=len(kept[0]))
