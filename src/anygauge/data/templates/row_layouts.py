"""Chooses how each kind of row becomes tokens."""

from dataclasses import dataclass
from functools import cached_property

from anygauge.data.formats.conversation import Conversation, Pair, RowError
from anygauge.data.formats.labelled_rows import LabelledRow
from anygauge.data.formats.prompts import Prompt
from anygauge.data.formats.reading import Content
from anygauge.data.templates.axolotl_rows import AxolotlRow
from anygauge.data.templates.llamafactory_v1_rows import EachAnswer, pair_row
from anygauge.data.templates.method_layouts import LabelledLayout, PromptLayout, RankedLayout, WholeChats
from anygauge.data.templates.template import PairLayout, RowEncoder, Template, TextLayout
from anygauge.data.templates.trl_rows import PairWithCutPrompt, TrlRow
from anygauge.job.data_keys import DataSection, TrainOn


@dataclass
class RowLayouts:
    template: Template
    data: DataSection
    ranks_pairs: bool  # they are for a reward model

    def of(self, form: str, content: Content) -> tuple[RowEncoder, Conversation]:
        """With the row's messages. `form` is the name of its format."""
        template, seq_len = self.template, self.data.seq_len
        match content:
            case str():
                return TextLayout(content, template, self.data.add_bos), []
            case Pair(chosen, rejected):
                return self._pair(content), [*chosen, rejected[-1]]
            case LabelledRow(conversations, are_good):
                each = [self._conversation(one, "last_answer", has_prompt=True) for one in conversations]
                return LabelledLayout(each, are_good), conversations[0]
            case Prompt():
                ids = self._prompt(content)[-(self.data.max_prompt_len or 0) :]
                if len(ids) > seq_len and not self.data.drop_long_rows:  # a cut prompt would be another question
                    raise RowError(f"the prompt has {len(ids):,} tokens. Shorten it, or raise data.seq_len")
                return PromptLayout(content, ids, template.stop_ids[0]), content.conversation
        return self._conversation(content, self.data.train_on, form == "prompt/completion"), content

    def _conversation(self, conversation: Conversation, train_on: TrainOn, has_prompt: bool) -> RowEncoder:
        if self.data.train_on == "trl":
            return TrlRow.of(conversation, self.template, has_prompt)
        if train_on == "axolotl":
            return AxolotlRow.of(conversation, self.template, self.data.eot_tokens)
        if train_on == "llamafactory_v1":
            return EachAnswer.of(conversation, self.template)
        return self.template.lay_out(conversation, train_on, self.data.seq_len)

    def _pair(self, pair: Pair) -> RowEncoder:
        if self.data.train_on == "llamafactory_v1" and not self.ranks_pairs:
            return pair_row(pair, self.template)
        if self.data.train_on == "trl":
            row = TrlRow.of(pair, self.template, has_prompt=False)
            if self.ranks_pairs:
                return RankedLayout(row.texts[1:], row.opening)
            limit = self.data.max_prompt_len
            return PairWithCutPrompt.of(row, self.template, limit, pair.chosen[0].is_bare) if limit else row
        return (
            RankedLayout(list(map(self._chats.text, pair)), []) if self.ranks_pairs else PairLayout(pair, self.template)
        )

    def _prompt(self, prompt: Prompt) -> list[int]:
        """TRL gives the model a prompt that is a text as it is."""
        if self.data.train_on == "trl" and isinstance(prompt.given, str):
            return self.template.tokenizer.opening + self.template.tokenizer.encode(prompt.given)
        return self.template.prompt(prompt.conversation)

    @cached_property
    def _chats(self) -> WholeChats:
        return WholeChats(self.template)
