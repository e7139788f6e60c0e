"""Talking to a model: one token at a time, over a cache that carries from turn to turn."""

import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any

import torch

from anygauge.checkpoint.run_folder import record_of
from anygauge.data.formats.columns import ColumnNames, Fields
from anygauge.data.formats.conversation import Conversation, Json, Message, RowError
from anygauge.data.formats.messages import check_order, read_messages, read_tools
from anygauge.devices.device import choose_compute
from anygauge.generation import sampler
from anygauge.job.errors import InputError
from anygauge.job.python_rows import as_json
from anygauge.job.schema import LaunchSection
from anygauge.models.kv_cache import KVCache
from anygauge.serving.saved_model import SavedModel
from anygauge.training.run.model_folder import stop_ids
from anygauge.training.trials.table import switched_on

Objects = Sequence[Mapping[str, Any]]  # messages or tools, in OpenAI's layout


class Chat:
    """A conversation with a run, a checkpoint, an adapter or a model. One with no chat template continues the text.

    Temperature 0 takes the likeliest token each time. `tools` are offered to the model in every prompt.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        *,
        system: str | None = None,
        tools: Objects | None = None,
        max_tokens: int = 512,
        temperature: float = 0.0,
    ) -> None:
        if max_tokens < 1 or not temperature >= 0:
            raise InputError("The token limit must be at least 1, and the temperature 0 or more.")
        try:
            self._tools = read_tools(as_json(tools), "tools")
        except RowError as error:
            raise InputError(f"Can't read the tools: {error}.") from None
        saved = SavedModel.find(os.fspath(run))
        saved.check_writes_text()
        self._template = saved.template()
        self._tokenizer = self._template.tokenizer
        if (system or tools) and self._tokenizer.chat_template is None:
            given = "a system message" if system else "tools"
            raise InputError(f"{run} has no chat template, so it can't take {given}. Leave that out.")
        if self._tools:
            self._check_tools(run)
        self._sampling = sampler.Sampling(max_tokens, temperature, stop_ids(saved.spec, self._template))
        compute, record = choose_compute(LaunchSection(), "auto"), record_of(run)
        saved, paths = saved.with_fast_paths(compute, record.job.parallel.kernels if record else "auto", warnings.warn)
        self._paths = paths.on
        self._model = saved.load(compute, self._paths)
        self._opening = [Message("system", system)] if system else []
        self.reset()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the conversation so far, in OpenAI's layout."""
        return [as_json(_as_openai(message)) for message in self._conversation]

    def reset(self) -> None:
        """Forget the conversation. The model, the system message and the tools stay."""
        self._conversation: Conversation = self._opening
        self._cache = KVCache()
        self._cached_ids: list[int] = []

    def ask(self, text: str | Objects) -> str:
        """The whole answer, to the user's next text or to a list of messages.

        A list replaces the conversation so far, unless it starts with a tool's result, which continues it.
        """
        return "".join(self.stream(text))

    def stream(self, text: str | Objects) -> Iterator[str]:
        """The same answer as it is written."""
        if isinstance(text, str):
            text = text.encode(errors="replace").decode()  # a terminal in another encoding leaves half characters
            conversation = [*self._conversation, Message("user", text)]
        else:
            conversation = self._read(text)
        prompt = self._prompt(conversation)
        # A continued text keeps the space before its first word, which is lost when that word is decoded alone.
        ids = prompt[-1:] if self._tokenizer.chat_template is None else []
        lead = shown = len(self._tokenizer.decode(ids))
        for token in self._generate(prompt):
            ids.append(token)
            whole = self._tokenizer.decode(ids).rstrip("\ufffd")  # the rest of that character is still to come
            if not shown and self._tokenizer.chat_template:
                if whole.startswith(before_answer := self._template.before_answer):
                    lead = shown = len(before_answer)  # the next prompt adds it again
                elif before_answer.startswith(whole):
                    continue
            if len(whole) > shown:
                yield whole[shown:]
                shown = len(whole)
        answer = self._tokenizer.decode(ids)
        if answer[shown:]:
            yield answer[shown:]
        self._conversation = [*conversation, Message("assistant", answer[lead:])]

    def _read(self, messages: Objects) -> Conversation:
        try:
            read = read_messages(as_json(messages), "messages", Fields({}, ColumnNames(strict=False)))
            if not read or read[-1].role not in ("user", "tool"):
                raise RowError("they should end with a message of the user or a tool's result")
            before = {"system": [], "tool": self._conversation}.get(read[0].role, self._opening)
            conversation = [*before, *read]
            system = conversation[0].role == "system"
            check_order([*conversation[system:], Message("assistant", "")], "messages", 1 + system - len(before))
        except RowError as error:
            raise InputError(f"Can't read the messages: {error}.") from None
        if len(conversation) > 1 and self._tokenizer.chat_template is None:
            raise InputError("This model has no chat template, so it can only continue one text. Give that text.")
        return conversation

    def _check_tools(self, run: str | os.PathLike[str]) -> None:
        """A template that has no place for them would leave them out in silence."""
        prompt = self._tokenizer.decode(self._templated([Message("user", "?")]))
        if not all(tool["function"]["name"] in prompt for tool in self._tools):
            raise InputError(f"The chat template of {run} has no place for tools. Leave them out.")

    def _templated(self, conversation: Conversation) -> list[int]:
        first = int(conversation[0].role == "system")
        question = replace(conversation[first], tools=self._tools)
        try:
            return self._template.prompt([*conversation[:first], question, *conversation[first + 1 :]])
        except RowError as error:
            raise InputError(f"Can't build the prompt: {error}.") from None

    def _prompt(self, conversation: Conversation) -> list[int]:
        if self._tokenizer.chat_template is None:
            ids = self._tokenizer.opening + self._tokenizer.encode(conversation[-1].content)
            ids = ids or [self._tokenizer.eos_id]
        else:
            ids = self._templated(conversation)
        if len(ids) >= (limit := self._model.config.max_positions or math.inf):
            raise InputError(f"The conversation has {len(ids):,} tokens and the model takes {limit:,}. Start anew.")
        return ids

    def _generate(self, prompt: list[int]) -> Iterator[int]:
        known = self._cache.rewind(min(len(commonprefix([self._cached_ids, prompt])), len(prompt) - 1))
        self._cached_ids, unread = prompt[:known], prompt[known:]
        seed = int(torch.randint(2**62, ())) if self._sampling.temperature else 0  # so that torch.manual_seed decides
        tokens = sampler.stream(self._model, [prompt], self._sampling, [seed], self._cache)
        while True:
            with switched_on(self._paths, self._model.device):
                token = next(tokens, None)
            if token is None:
                return
            self._cached_ids, unread = self._cached_ids + unread, [token.id]
            if token.id not in self._sampling.stop_ids:
                yield token.id


def _as_openai(message: Message) -> Json:
    more = {"reasoning_content": message.reasoning, "tool_calls": message.calls} | message.answers
    return {"role": message.role, "content": message.content} | {key: value for key, value in more.items() if value}
