"""The settings with which a server builds the trained prompt and stops after the answer.

A server renders the template, and may then add BOS and SentencePiece's spaces. The tokenizer's own settings don't say
whether it should, since a template overrides them, so that is read from the ids of a prompt as training built it.
"""

import datetime
import difflib
import re

import gguf

from anygauge.data.formats.conversation import Conversation, Message, RowError
from anygauge.data.templates.jinja import Jinja, literal
from anygauge.data.templates.template import Template
from anygauge.job.errors import InputError, first_line
from anygauge.serving.gguf.vocabulary import Vocabulary
from anygauge.training.reporting.reporter import Reporter

_SAMPLE = [Message("user", "one"), Message("assistant", "two"), Message("user", "three")]


class ServedPrompts:
    def __init__(self, template: Template, jinja: str | None, vocabulary: Vocabulary, reporter: Reporter) -> None:
        self._template, self._vocabulary, self._reporter = template, vocabulary, reporter
        tokenizer = template.tokenizer
        self._named = tokenizer.named | {"eos_token": template.eos_token}
        self.jinja, self._lead = jinja, ""
        if jinja is None:
            self._adds_bos = bool(tokenizer.opening)
            self._adds_spaces = not vocabulary.rules and vocabulary.spelled(tokenizer.encode("a")) == " a"
            return
        self._compiled = Jinja(jinja, template.date or datetime.date.today())
        try:
            text, ids = self._render(_SAMPLE), template.prompt(_SAMPLE)
        except RowError:  # it takes one question only
            text, ids = self._render(_SAMPLE[:1]), template.prompt(_SAMPLE[:1])
        self._adds_bos = bool(tokenizer.opening) and ids[:1] == tokenizer.opening
        self._adds_spaces, self._lead = self._spacing(text, ids)
        # llama.cpp gives a template only BOS and EOS, and picks a BOS of its own where the file names none.
        given = ("eos_token", "bos_token") if "bos_token" in self._named else ("eos_token",)
        lacking = [key for key in ("bos_token", "unk_token", "pad_token") if key in jinja and key not in given]
        settings = "".join(f"{{% set {key} = {literal(self._named.get(key, ''))} %}}" for key in lacking)
        self.jinja = settings + ('{{ " " }}' if self._lead else "") + jinja

    def for_ollama(self, conversation: Conversation) -> str:
        """Where the file adds BOS, llama.cpp takes the template's away, but Ollama would give the model both."""
        text = self._lead + self._render(conversation)
        return text.removeprefix(self._named["bos_token"]) if self._adds_bos else text

    def describe(self, writer: gguf.GGUFWriter, stop_ids: list[int]) -> None:
        self._vocabulary.describe(writer, writer.arch == "gemma4" and self._adds_bos and not self._adds_spaces)
        markers, known = self._template.tokenizer.markers, self._vocabulary.tokens
        ids = {key: markers[text] for key, text in self._named.items() if markers.get(text) in known}
        if "eos_token" not in ids:
            raise InputError(f"The model has no embedding for {self._named['eos_token']}, so it could never stop.")
        adders = {
            "bos_token": writer.add_bos_token_id,
            "eos_token": writer.add_eos_token_id,
            "unk_token": writer.add_unk_token_id,
            "pad_token": writer.add_pad_token_id,
        }
        for key, index in ids.items():
            adders[key](index)
        others = [each for each in stop_ids if each != ids["eos_token"] and each in known]
        for add, index in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
            add(index)
        if spare := ", ".join(known[each].text for each in others[2:]):
            self._reporter.warn(f"llama.cpp reads three stop tokens from a file. Give it these as well: {spare}")
        writer.add_array("tokenizer.ggml.eos_token_ids", [ids["eos_token"], *others])  # Ollama's own key
        writer.add_add_bos_token(self._adds_bos)
        writer.add_add_eos_token(False)
        writer.add_add_space_prefix(self._adds_spaces)
        if self.jinja:
            named = {"default": self.jinja} | self._template.tokenizer.templates_beside(self.jinja)
            writer.add_chat_template([{"name": name, "template": each} for name, each in named.items()])

    def _render(self, conversation: Conversation) -> str:
        messages = [{"role": message.role, "content": message.content} for message in conversation]
        try:
            return self._compiled.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, **self._named
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RowError(first_line(error)) from None

    def _spacing(self, text: str, ids: list[int]) -> tuple[bool, str]:
        """Whether llama.cpp is to put a space before each stretch between markers, and what the template must add."""
        if stripping := [re.escape(each) for each in self._vocabulary.stripping if each in text]:
            text = re.sub(rf"({'|'.join(stripping)})\s+", r"\1", text)
        if self._vocabulary.rules:
            trained, choices = self._template.tokenizer.decode(ids), {text: (False, "")}
        else:
            whole = sorted((each for each in self._vocabulary.whole_tokens if each in text), key=len, reverse=True)
            parts = re.split(f"({'|'.join(map(re.escape, whole))})", text) if whole else [text]
            spaced = "".join(f" {part}" if part and part not in whole else part for part in parts)
            trained = self._vocabulary.spelled(ids)
            choices = {f" {text}": (False, " "), text: (False, ""), spaced: (True, "")}
        if trained in choices:
            return choices[trained]
        closest = max(choices, key=lambda each: difflib.SequenceMatcher(None, each, trained, autojunk=False).ratio())
        self._reporter.warn(f"llama.cpp will read a prompt as {closest!r}, where training had {trained!r}.")
        return choices[closest]
