"""A model's own Jinja chat template. Each answer trains after exactly the prompt that a server would build for it.

It learns each template by running it. `rendering` finds how one takes a message, `reasoning` its reasoning markers,
`stops` what ends an answer, `answers` what the model must write, and `sequences` which answers can share a sequence.
"""

import datetime
import functools
import itertools
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jinja2

from anygauge.data.formats.conversation import Conversation, Pair, RowError, thinking_asked, tools_of
from anygauge.data.templates.answers import REMEDY, AnswerWriter, holds
from anygauge.data.templates.jinja import Jinja, literal
from anygauge.data.templates.reasoning import find_markers
from anygauge.data.templates.rendering import NO_TOOLS, Renderer
from anygauge.data.templates.sequences import Sequencer
from anygauge.data.templates.template import Choice, Example, RowEncoder, Template, trained_answers
from anygauge.data.templates.tokenizer import Encoded, Tokenizer
from anygauge.job.data_keys import TrainOn
from anygauge.job.errors import InputError, first_line

_SWITCHES = ("enable_thinking", "thinking")  # the variables by which a request asks for reasoning
_EFFORT = "reasoning_effort"  # the only switch of some templates


@dataclass(frozen=True)
class _Modes:
    """A template as a server uses it, either with tools or without."""

    usual: Sequencer
    on: Sequencer  # with thinking switched on
    off: Sequencer
    usually_off: bool


class ModelTemplate(Template):
    name = "the model's own"

    def __init__(self, tokenizer: Tokenizer, choice: Choice, jinja: str, date: datetime.date) -> None:
        super().__init__(tokenizer, choice)
        file = None if choice.name == "auto" else choice.name
        self.name = "from a file" if file else self.name
        self._sources = {False: jinja, True: tokenizer.other_templates.get("tool_use", jinja)}
        self.eos_token = self.document_end = tokenizer.decode([tokenizer.eos_id])
        self.date = date if any("strftime_now" in each for each in self._sources.values()) else None
        self._modes: dict[bool, _Modes] = {}
        self._errors: dict[bool, str] = {}
        compiled = functools.cache(lambda source: Jinja(_with_system(choice.system) + source, date))
        for with_tools, source in self._sources.items():
            try:
                self._modes[with_tools] = self._probed(compiled(source), source, with_tools)
            except (jinja2.TemplateError, RecursionError, RowError) as error:
                line = f" (line {error.lineno})" if isinstance(error, jinja2.TemplateSyntaxError) else ""
                self._errors[with_tools] = first_line(error) + line
        if not self._modes:
            place, remedy = (file, "Correct it") if file else (tokenizer.file.parent, REMEDY)
            raise InputError(f"Can't use the chat template in {place}: {self._errors[False]}. {remedy}.")
        writers = [each.usual.writer for each in self._modes.values()]
        self.end_token, self.before_answer = writers[0].stops.after_text, writers[0].before_answer
        self.reasoning_markers = (writers[0].markers.start, writers[0].markers.end)
        self._stops = {text: index for writer in writers for text, index in writer.stops.tokens.items()}
        tokenizer.markers.setdefault(self.end_token, self._stops[self.end_token])  # it may be an ordinary added token
        switches = [_SWITCHES[0], *(name for name in _SWITCHES[1:] if name in writers[0].renderer.jinja.names)]
        off = "".join(f"{{% set {name} = {name} | default(false) %}}\n" for name in switches if not choice.thinking)
        self.jinja = _with_system(choice.system) + off + jinja
        if asked := next((each.on for each in self._modes.values() if each.usually_off), None):
            values = {name: asked.writer.renderer.variables.get(name) for name in (*switches, _EFFORT)}
            self.thinking_by_default = "".join(
                f"{{% set {name} = {name} | default({value!r}) %}}\n" for name, value in values.items() if value
            )

    @property
    def stop_ids(self) -> list[int]:
        return list(dict.fromkeys([*super().stop_ids, *self._stops.values()]))

    def prompt(self, conversation: Conversation) -> list[int]:
        writer = self._modes_for(conversation).usual.writer
        taken = [
            writer.markers.as_the_template_takes(each, self.choice.thinking, strict=False) for each in conversation
        ]
        return self.tokenizer.encode(writer.renderer.render(taken, ask=True))

    def text(self, conversation: Conversation, ask: bool = False, **variables: Any) -> str:
        """As `apply_chat_template` gives it, with nothing checked."""
        modes, asked = self._modes_for(conversation), thinking_asked(conversation)
        renderer = {None: modes.usual, True: modes.on, False: modes.off}[asked].writer.renderer
        return replace(renderer, variables={**renderer.variables, **variables}).render(conversation, ask)

    def lay_out(self, conversation: Conversation, train_on: TrainOn, seq_len: int = sys.maxsize) -> RowEncoder:
        return self._lay_out_alike([conversation], train_on, seq_len)[0]

    def lay_out_pair(self, pair: Pair) -> list[RowEncoder]:
        return self._lay_out_alike(list(pair), "last_answer", sys.maxsize)

    def _lay_out_alike(self, conversations: list[Conversation], train_on: TrainOn, seq_len: int) -> list[RowEncoder]:
        """If any of their answers reasons, all are asked to."""
        modes, asked = self._modes_for(conversations[0]), thinking_asked(conversations[0])
        markers, thinking = modes.usual.writer.markers, self.choice.thinking and asked is not False
        turns = [turn for turn, message in enumerate(conversations[0]) if message.role == "assistant"]
        turns = list(itertools.compress(turns, trained_answers(conversations[0], train_on)))
        trained, take = set(turns), markers.as_the_template_takes
        taken = [[take(each, thinking, turn in trained) for turn, each in enumerate(one)] for one in conversations]
        reasons = asked or any(markers.split(each[turn])[1] for each in taken for turn in turns)
        switched = bool(thinking and reasons and modes.usually_off)
        sequencer = modes.on if switched else modes.usual if thinking else modes.off
        return [_Sequences(sequencer, each, turns, train_on, seq_len, switched) for each in taken]

    def _modes_for(self, conversation: Conversation) -> _Modes:
        with_tools = bool(tools_of(conversation))
        if with_tools in self._errors:
            raise RowError(
                f"{self._errors[with_tools]}, as it does any chat {'with' if with_tools else 'without'} tools"
            )
        return self._modes[with_tools]

    def _probed(self, jinja: Jinja, source: str, with_tools: bool) -> _Modes:
        variables = self.tokenizer.template_variables
        on = Renderer(jinja, variables | dict.fromkeys(_SWITCHES, True), with_tools).fitted()
        off, usual = (
            replace(on, variables=variables | dict.fromkeys(_SWITCHES, False)),
            replace(on, variables=variables),
        )
        markers = find_markers(on, off, source, self.tokenizer.added)

        def sequencer(renderer: Renderer) -> Sequencer:
            return Sequencer(AnswerWriter(markers.without_doubling(renderer), markers, self.tokenizer), self.tokenizer)

        if _EFFORT in jinja.names and (sequencer(on).writer.is_closed(on.probe(ask=True)) or _makes_no_effort(on)):
            on = replace(on, variables={**on.variables, _EFFORT: "high"})
        prompts = [each.render([each.question], ask=True) for each in (usual, off, on)]
        is_off = self.choice.thinking and prompts[0] == prompts[1] != prompts[2]
        return _Modes(sequencer(usual if self.choice.thinking else off), sequencer(on), sequencer(off), is_off)


def with_jinja(template: Template, train_on: TrainOn) -> ModelTemplate:
    if not isinstance(template, ModelTemplate):
        raise RowError(
            f"data.train_on={train_on} needs a Jinja chat template. Give one in data.template, or set data.train_on=all"
        )
    return template


class _Sequences(RowEncoder):
    """It tokenizes at once, since the tokens decide how the conversation is cut."""

    def __init__(
        self,
        sequencer: Sequencer,
        conversation: Conversation,
        turns: list[int],
        train_on: TrainOn,
        seq_len: int,
        switches_thinking_on: bool,
    ) -> None:
        self.texts, self.switches_thinking_on = [], switches_thinking_on
        system, tools = conversation[0].content * (conversation[0].role == "system"), tools_of(conversation)
        first = sequencer.writer.renderer.render(conversation[: 1 + bool(system)], ask=True) if system or tools else ""
        if not all(tool["function"]["name"] in first for tool in tools):
            raise RowError(f"{NO_TOOLS}, or leave their definitions out with data.columns.tools=null")
        self._whole, omits_text = sequencer.examples(conversation, turns[-1:] if train_on == "all" else turns, seq_len)
        self.omits_text = omits_text or not holds(first, system)
        if train_on == "all":
            (only,), whole = self._whole, sequencer.writer.renderer.render(conversation[:-1], ask=True)
            thoughts = (sequencer.writer.markers.split(conversation[turn])[1] for turn in turns[:-1])
            self.omits_text |= not all(holds(whole, each) for each in thoughts)
            end = len(only.ids) - only.trained[::-1].index(True)
            self._whole = [replace(only, trained=[place < end for place in range(len(only.ids))])]

    def example(self, encoded: list[Encoded], seq_len: int) -> Example:
        return self.examples(encoded, seq_len)[-1]

    def examples(self, encoded: list[Encoded], seq_len: int) -> list[Example]:
        cut = [replace(each, ids=each.ids[:seq_len], trained=each.trained[:seq_len]) for each in self._whole]
        return cut or [Example([], [], 0)]


def _makes_no_effort(renderer: Renderer) -> bool:
    """By default, as Mistral Medium 3.5's prompt says. Some templates take any word that they don't know as default."""

    def prompt(**setting: str) -> str | None:
        with suppress(RowError):
            return replace(renderer, variables={**renderer.variables, **setting}).render([renderer.question], ask=True)
        return None

    return prompt() == prompt(**{_EFFORT: "none"}) != prompt(**{_EFFORT: "unknown"})


def _with_system(text: str | None) -> str:
    """The job's system text as Jinja, so that it is saved with the template."""
    system = '{"role": "system", "content": ' + literal(text or "") + "}"
    adds = '{% if messages[0]["role"] != "system" %}{% set messages = [' + system + "] + messages %}{% endif %}\n"
    return adds * bool(text)
