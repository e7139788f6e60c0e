"""Axolotl's `type: alpaca`. It has alpaca-lora's words, but tokenizes a prompt and its answer apart."""

import sys
from dataclasses import dataclass

from anygauge.data.formats.conversation import Conversation
from anygauge.data.templates.alpaca_lora import AlpacaLoraTemplate
from anygauge.data.templates.template import Example, RowEncoder, trained_answers
from anygauge.data.templates.tokenizer import Encoded
from anygauge.job.data_keys import TrainOn


class AlpacaAxolotlTemplate(AlpacaLoraTemplate):
    name = "alpaca_axolotl"

    def lay_out(self, conversation: Conversation, train_on: TrainOn, seq_len: int = sys.maxsize) -> RowEncoder:
        texts = self._texts(conversation)
        texts[1::2] = [whole.removeprefix(prompt) for prompt, whole in zip(texts[::2], texts[1::2], strict=True)]
        return _Apart(texts, trained_answers(conversation, train_on), train_on == "all", self)


@dataclass
class _Apart(RowEncoder):
    texts: list[str]
    trained_answers: list[bool]
    trains_prompts: bool
    template: AlpacaLoraTemplate

    def example(self, encoded: list[Encoded], seq_len: int) -> Example:
        ids: list[int] = []
        trained: list[bool] = []
        opening = self.template.tokenizer.opening
        for prompt, answer, trains in zip(encoded[::2], encoded[1::2], self.trained_answers, strict=True):
            asked, said = opening + prompt.ids, self.template.closed(answer.ids)[len(opening) :]
            ids += asked + said
            trained += [self.trains_prompts] * len(asked) + [trains] * len(said)
        return Example(ids[:seq_len], trained[:seq_len], len(ids))
