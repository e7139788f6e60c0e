"""Rows as TRL's trainers write them, for `data.train_on=trl`."""

import os
from dataclasses import dataclass

from anygauge.data.formats.conversation import Conversation, Pair, RowError
from anygauge.data.templates.model_template import ModelTemplate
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
        if not isinstance(template, ModelTemplate):
            raise RowError(
                "data.train_on=trl needs a Jinja chat template. Give one in data.template, or set data.train_on=all"
            )
        prompt = template.text(sides[0][:-1], ask=True) if has_prompt or len(sides) > 1 else ""
        return cls([prompt, *map(template.text, sides)], [])

    def example(self, encoded: list[Encoded], seq_len: int) -> Example:
        prompt, *whole = (self.opening + each.ids for each in encoded)
        masked = len(os.path.commonprefix([prompt, *whole]))  # its last token may have merged with an answer
        kept = [each[:seq_len] for each in whole]
        usable = all(len(each) > masked for each in kept)
        trained = [usable and place >= max(masked, 1) for each in kept for place in range(len(each))]
        ids = [token for each in kept for token in each]
        return Example(ids, trained, max(map(len, whole)), split=len(kept[0]) * (len(kept) > 1))
