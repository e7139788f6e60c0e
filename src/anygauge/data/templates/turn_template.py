"""A template from the table of styles, with LLaMA-Factory's ids, labels and cuts."""

import datetime
import functools
import itertools
import sys
from dataclasses import dataclass, fields, replace
from typing import Any

import jinja2

from anygauge.data.formats.conversation import (
    Conversation,
    Message,
    RowError,
    thinking_asked,
    tools_of,
)
from anygauge.data.templates.jinja import Jinja
from anygauge.data.templates.reasoning import ReasoningMarkers
from anygauge.data.templates.style_jinja import gap, style_jinja
from anygauge.data.templates.styles import BOS, CONTENT, EOS, STYLES, Style, StyleParts
from anygauge.data.templates.template import Choice, Example, RowEncoder, Template, trained_answers
from anygauge.data.templates.tokenizer import Encoded, Tokenizer
from anygauge.job.data_keys import TrainOn
from anygauge.job.errors import InputError, first_line

Turn = list[str | list[int]]  # texts to tokenize, and the ids of the parts that never change


class TurnTemplate(Template):
    def __init__(self, tokenizer: Tokenizer, choice: Choice, date: datetime.date) -> None:
        super().__init__(tokenizer, choice)
        self.name, style = choice.name, STYLES[choice.name]
        self._ids = {token: [_needed(tokenizer, token, self.name)] for token in style.needs}
        eos = tokenizer.decode([tokenizer.eos_id])
        self.end_token = style.end or eos
        if style.end:  # some tokenizers have it as an ordinary added token
            tokenizer.markers.setdefault(style.end, self._ids[style.end][0])
        self.eos_token = self.end_token if style.end_becomes_eos else eos
        self.document_end = style.document_end if style.document_end in tokenizer.markers else self.eos_token
        self._style = style = self._fitted(style)
        self.reasoning_markers = (style.thought[0].strip(), style.thought[1].strip())
        self.before_answer = style.assistant[0].partition(CONTENT)[0]
        self.jinja = choice.header + style_jinja(style, tokenizer, choice.thinking)
        self.date = date if "strftime_now" in self.jinja else None
        self._compiled = functools.cache(lambda source: Jinja(source, date))

    def _fitted(self, style: Style) -> Style:
        # With `empty`, the rows spell out their own markers.
        if self.tokenizer.needs_bos and BOS not in style.prefix + style.user and self.name != "empty":
            style = replace(style, prefix=(BOS, *style.prefix))
        spelled = {BOS: self.tokenizer.named.get("bos_token"), EOS: self.eos_token}
        changes: dict[str, Any] = {
            name: tuple(filter(None, (spelled.get(part, part) for part in parts)))
            for name in (each.name for each in fields(style))
            if isinstance(parts := getattr(style, name), tuple)
        }
        if self.name == "plain" and gap(self.tokenizer, ":"):  # SentencePiece puts the space there by itself
            changes["assistant"] = (CONTENT, self.eos_token)
        changes |= {"call": changes["call"] or changes["assistant"], "result": changes["result"] or changes["user"]}
        system = style.default_system if self.choice.system is None else self.choice.system
        return replace(style, default_system=system, **changes)

    def prompt(self, conversation: Conversation) -> list[int]:
        parts = [part for turn in self._turns(conversation, "answers") for part in turn]
        return [token for part in parts for token in (self.tokenizer.encode(part) if isinstance(part, str) else part)]

    def lay_out(self, conversation: Conversation, train_on: TrainOn, seq_len: int = sys.maxsize) -> RowEncoder:
        turns = self._turns(conversation, train_on)
        texts = [part for turn in turns for part in turn if isinstance(part, str)]
        end = [self.tokenizer.eos_id] * self._style.ends_once
        return _Turns(texts, turns, trained_answers(conversation, train_on), train_on, end)

    def _turns(self, conversation: Conversation, train_on: TrainOn) -> list[Turn]:
        """Questions and answers by turns. The system text belongs to the first question."""
        style, own_system = self._style, conversation[0].role == "system"
        system = conversation[0].content if own_system else style.default_system
        if tools := tools_of(conversation):
            system += self._written("offer", tools=tools)
        opening, lead = self._filled(style.prefix), ""
        if system and style.system_in_question:
            lead = style.system[0].replace(CONTENT, system)
        elif system:
            opening += self._filled(style.system, system)
        turns: list[Turn] = []
        thinking = self.choice.thinking and thinking_asked(conversation) is not False
        for role, group in itertools.groupby(conversation[own_system:], lambda message: message.role):
            messages = list(group)
            if role == "assistant":
                forgotten = style.reasons and train_on == "last_answer" and messages[0] is not conversation[-1]
                self._add_answer(turns, messages[0], thinking, forgotten)
            elif role == "tool":
                between = style.tools.between_results if style.tools else self._written("calls")
                turns.append(opening + self._filled(style.result, between.join(each.content for each in messages)))
            else:
                turns.append(opening + self._filled(style.user, lead + messages[0].content))
                opening, lead = self._filled(style.separator), ""
        if len(turns) % 2 and style.reasons and not thinking:
            turns[-1] += self._filled((style.empty_thought,))
        return turns

    def _add_answer(self, turns: list[Turn], message: Message, thinking: bool, forgotten: bool) -> None:
        style = self._style
        markers = ReasoningMarkers(style.thought[0], style.thought[1], own=style.reasons)
        text = markers.as_the_template_takes(message, thinking and not forgotten, message.trained).content
        turns.append([])
        if style.reasons and not forgotten and not any(each.strip() in text for each in style.thought):
            turns[-1 if thinking and not self.choice.mixed else -2] += self._filled((style.empty_thought,))
        if message.calls:
            turns[-1] += self._filled(style.call, text + self._written("calls", calls=message.calls))
        else:
            turns[-1] += self._filled(style.assistant, text)

    def _filled(self, parts: StyleParts, content: str = "") -> Turn:
        for part in parts:
            if CONTENT not in part and part not in self._ids:
                self._ids[part] = self.tokenizer.encode(part)
        return [part.replace(CONTENT, content) if CONTENT in part else self._ids[part] for part in parts]

    def _written(self, what: str, **values: Any) -> str:
        if self._style.tools is None:
            raise self.no_place_for_tools()
        try:
            return self._compiled(getattr(self._style.tools, what)).render(**values)
        except (jinja2.TemplateError, TypeError) as error:
            raise RowError(f"a tool's parameters are not a JSON Schema ({first_line(error)}). Correct them") from None


def _needed(tokenizer: Tokenizer, token: str, name: str) -> int:
    if (found := tokenizer.id_of(token)) is None:
        raise InputError(
            f"data.template={name} needs the token {token}, which this tokenizer lacks. "
            "Set data.template to auto, default or alpaca, or list the template's markers in model.added_tokens."
        )
    return found


@dataclass
class _Turns(RowEncoder):
    texts: list[str]
    turns: list[Turn]
    trained_answers: list[bool]
    train_on: TrainOn
    end: list[int]  # of a style that ends only once

    def example(self, encoded: list[Encoded], seq_len: int) -> Example:
        texts = iter(encoded)
        turns = [
            [token for part in turn for token in (next(texts).ids if isinstance(part, str) else part)]
            for turn in self.turns
        ]
        exchanges = list(zip(turns[::2], turns[1::2], self.trained_answers, strict=True))
        order = -1 if self.train_on == "last_answer" else 1  # the answer that trains gets its room first
        kept, room = [], seq_len - len(self.end)
        for question, answer, trains in exchanges[::order]:
            if room > 0:
                answer = answer[: room_for_answer(len(question), len(answer), room)]
                question = question[: room - len(answer)]
                room -= len(question) + len(answer)
                kept.append((question, answer, trains))
        ids: list[int] = []
        trained: list[bool] = []
        ends = []
        for question, answer, trains in kept[::order]:
            ids += question + answer
            trained += [self.train_on == "all"] * len(question) + [trains] * len(answer)
            ends += [len(ids)] * (trains and bool(self.end))
        ids, trained = ids + self.end, trained + [False] * len(self.end)
        for place in ends:
            trained[place] = True
        return Example(ids, trained, sum(map(len, turns)) + len(self.end), ends)

    def room_for_prompt(self, prompt: int, answer: int, seq_len: int) -> int:
        return min(prompt, seq_len - min(answer, room_for_answer(prompt, answer, seq_len)))


def room_for_answer(question: int, answer: int, room: int) -> int:
    """A side that needs under half of the room stays whole. Otherwise both lose in proportion."""
    if 2 * answer < room:
        return answer
    return room - question if 2 * question < room else int(room * (answer / (question + answer)))
