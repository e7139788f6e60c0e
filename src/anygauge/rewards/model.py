"""A reward model as a reward. It reads each conversation through its own chat template."""

from collections.abc import Sequence

import numpy as np
import torch

from anygauge.data.datasets.pairs import scored_segment
from anygauge.data.datasets.segment_list import SegmentList
from anygauge.data.formats.conversation import Message
from anygauge.data.packing import micro_batches
from anygauge.data.templates.method_layouts import WholeChats
from anygauge.data.templates.template import Template
from anygauge.models.language_model import LanguageModel
from anygauge.rewards.answers import SampledAnswer, Scoring

_TOKENS_PER_PASS = 2048


class ModelReward:
    def __init__(self, model: LanguageModel, template: Template) -> None:
        self._model, self._chats, self._tokenizer = model, WholeChats(template), template.tokenizer

    @torch.no_grad()
    def __call__(self, answers: Sequence[SampledAnswer], scoring: Scoring) -> list[float]:
        model, scores = self._model, np.zeros(len(answers))
        texts = [self._chats.text([*each.row.conversation, Message("assistant", each.text)]) for each in answers]
        encoded = enumerate(self._tokenizer.encode_all(texts))
        chats = SegmentList([[scored_segment(np.array(each.ids), model.config.pad_id, at)] for at, each in encoded])
        for pack in micro_batches(chats, chats.indices, _TOKENS_PER_PASS):
            pack = pack.to(model.device)
            scores[list(pack.whole.examples)] = model(pack.tokens, pack, lambda head, *_: head.rewards()).tolist()
        return scores.tolist()
