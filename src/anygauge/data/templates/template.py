"""What every template does: turn conversations into examples for training, and into prompts for chat."""

import datetime
import json
import re
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from anygauge.data.formats.conversation import Conversation, Pair, RowError
from anygauge.data.templates.tokenizer import Encoded, Tokenizer
from anygauge.job.data_keys import TrainOn

TEMPLATES_WITH_TOOLS = "default, qwen, llama3 or mistral"  # those that a message suggests
_HEADER = re.compile(r'\{# anygauge 1: (\["\w+", (?:null|".*?"), (?:true|false)\]) #\}')


@dataclass(frozen=True)
class Choice:
    """What a job asks of its template."""

    name: str
    system: str | None = None
    thinking: bool = True
    mixed: bool = False  # an empty block of reasoning is not trained. That changes no text, so the header lacks it

    @property
    def header(self) -> str:
        """A comment for the saved Jinja, from which the template can be chosen again."""
        return "{# anygauge 1: " + json.dumps([self.name, self.system, self.thinking]).replace("#", "\\u0023") + " #}"

    @staticmethod
    def in_header(jinja: str) -> "Choice | None":
        try:
            return Choice(*json.loads(found[1])) if (found := _HEADER.match(jinja)) else None
        except (ValueError, TypeError):
            return None


@dataclass(frozen=True)
class Example:
    ids: list[int]
    trained: list[bool]  # for each token, whether predicting it is in the loss
    full_length: int  # before any cut
    ends: list[int] = field(default_factory=list)  # places at which EOS is to be predicted, whatever stands there
    split: int = 0  # where a pair's second sequence starts, or a prompt ends
    note: Any = None  # JSON that is kept beside the tokens
    stays: bool = False  # beside its row's other examples, even if it trains nothing


class RowEncoder(ABC):
    """One row as texts to tokenize, so that many rows can go to the tokenizer in one call."""

    texts: list[str]
    omits_text = False  # the template left out some of the row
    has_odd_labels = False  # an answer trains without a token that ends it, or its labels are out of place
    switches_thinking_on = False  # its prompts are those of a request that asks for reasoning

    @abstractmethod
    def example(self, encoded: list[Encoded], seq_len: int) -> Example: ...

    def examples(self, encoded: list[Encoded], seq_len: int) -> list[Example]:
        """Several, where the answers can't share one sequence."""
        return [self.example(encoded, seq_len)]

    def room_for_prompt(self, prompt: int, answer: int, seq_len: int) -> int:
        """How much of a prompt stays, if it and its answer are too long together."""
        return min(prompt, seq_len)


class Template(ABC):
    name: str
    jinja: str  # the form that is saved with a model
    end_token: str  # the marker that closes an answer
    eos_token: str  # what the saved tokenizer calls its end token
    document_end: str  # the marker after a plain text
    before_answer = ""  # what it puts before an answer, and trains
    reasoning_markers = ("<think>", "</think>")
    thinking_by_default = ""  # Jinja to put before `jinja`, if most rows have switched thinking on
    file_text: str | None = None  # if `data.template` names a file
    date: datetime.date | None = None  # the one that it prints, if any

    def __init__(self, tokenizer: Tokenizer, choice: Choice) -> None:
        self.tokenizer, self.choice = tokenizer, choice

    @abstractmethod
    def lay_out(self, conversation: Conversation, train_on: TrainOn, seq_len: int = sys.maxsize) -> RowEncoder:
        """It may skip work on what lies beyond `seq_len` tokens."""

    def lay_out_pair(self, pair: Pair) -> list[RowEncoder]:
        return [self.lay_out(side, "last_answer") for side in pair]

    @abstractmethod
    def prompt(self, conversation: Conversation) -> list[int]:
        """The ids that ask for the answer to a conversation's last question."""

    def after_reasoning(self, prompt: list[int], text: str) -> str:
        """Of an answer. If its reasoning was cut short, that is nothing. The prompt may have opened the reasoning."""
        start, end = self.reasoning_markers
        is_open = start in text or self.tokenizer.decode(prompt[-16:]).rstrip().endswith(start)
        return "" if is_open and end not in text else text.rpartition(end)[2].strip()

    def no_place_for_tools(self) -> RowError:
        return RowError(f"data.template={self.name} has no place for tools. Set it to {TEMPLATES_WITH_TOOLS}")

    def document_opening(self, add_bos: bool) -> list[int]:
        if not add_bos:
            return self.tokenizer.opening
        bos = self.tokenizer.markers.get(self.tokenizer.named.get("bos_token", ""))
        return [] if bos is None else [bos]

    def as_document(self, ids: list[int], opening: list[int], closes: bool = True) -> list[int]:
        """A plain text, or a part of one, with the opening and an end token where it has none."""
        end = [self.tokenizer.markers[self.document_end]]
        return opening * (ids[:1] != opening) + ids + end * (closes and ids[-1:] != end)

    @property
    def pad_id(self) -> int:
        markers = self.tokenizer.markers
        return markers.get(self.tokenizer.named.get("pad_token", self.eos_token), self.tokenizer.eos_id)

    @property
    def stop_ids(self) -> list[int]:
        return list(dict.fromkeys([self.tokenizer.markers[self.end_token], self.tokenizer.eos_id]))


class TextLayout(RowEncoder):
    """A plain text has no turns: every token trains, up to an end token."""

    def __init__(self, text: str, template: Template, add_bos: bool = False) -> None:
        self.texts, self._template, self._opening = [text], template, template.document_opening(add_bos)

    def example(self, encoded: list[Encoded], seq_len: int) -> Example:
        ids = encoded[0].ids and self._template.as_document(encoded[0].ids, self._opening)
        return Example(ids[:seq_len], [True] * min(len(ids), seq_len), len(ids))


class PairLayout(RowEncoder):
    """Both answers follow the same prompt, so it is cut once, to suit the longer one."""

    def __init__(self, pair: Pair, template: Template) -> None:
        self._sides = template.lay_out_pair(pair)
        self.switches_thinking_on = self._sides[0].switches_thinking_on
        self.texts = [text for side in self._sides for text in side.texts]
        self.omits_text = any(side.omits_text for side in self._sides)

    def example(self, encoded: list[Encoded], seq_len: int) -> Example:
        first = len(self._sides[0].texts)
        whole = [
            side.example(own, sys.maxsize)
            for side, own in zip(self._sides, (encoded[:first], encoded[first:]), strict=True)
        ]
        longest, prompt = max(len(each.ids) for each in whole), min([*each.trained, True].index(True) for each in whole)
        kept = prompt if longest <= seq_len else self._sides[0].room_for_prompt(prompt, longest - prompt, seq_len)
        stop = prompt + seq_len - kept
        ids = [each.ids[:kept] + each.ids[prompt:stop] for each in whole]
        trained = [[False, *(each.trained[:kept] + each.trained[prompt:stop])[1:]] for each in whole]
        usable = all(map(any, trained))
        return Example(
            ids[0] + ids[1], [usable and flag for side in trained for flag in side], longest, split=len(ids[0])
        )


def trained_answers(conversation: Conversation, train_on: TrainOn) -> list[bool]:
    """For each assistant turn, whether it trains."""
    answers = [message.trained for message in conversation if message.role == "assistant"]
    if train_on == "last_answer":
        return [False] * (len(answers) - 1) + answers[-1:]
    return answers if train_on == "answers" else [True] * len(answers)
