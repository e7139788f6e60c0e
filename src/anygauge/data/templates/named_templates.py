"""From `data.template` and the keys beside it to a template."""

import copy
import datetime
from dataclasses import replace
from typing import Literal

from anygauge.data.templates.alpaca_axolotl import AlpacaAxolotlTemplate
from anygauge.data.templates.alpaca_lora import AlpacaLoraTemplate
from anygauge.data.templates.model_template import ModelTemplate
from anygauge.data.templates.styles import STYLES
from anygauge.data.templates.template import Choice, Template
from anygauge.data.templates.template_file import read_template_file
from anygauge.data.templates.tokenizer import Tokenizer
from anygauge.data.templates.turn_template import TurnTemplate
from anygauge.job.data_keys import TEMPLATES, is_jinja
from anygauge.job.errors import InputError

_ALPACAS = {each.name: each for each in (AlpacaLoraTemplate, AlpacaAxolotlTemplate)}


def choose_template(
    name: str,
    tokenizer: Tokenizer,
    date: datetime.date | None = None,
    system: str | None = None,
    thinking: bool | Literal["mixed"] = True,
    eos_token: str | None = None,
) -> Template:
    choice, date = Choice(name, system, bool(thinking), thinking == "mixed"), date or datetime.date.today()
    if eos_token is not None:
        _end_with(tokenizer, eos_token)
    if name in TEMPLATES:
        return _own(tokenizer, choice, date) if name == "auto" else _named(tokenizer, choice, date)
    tokenizer = copy.copy(tokenizer)  # a file takes the place of all the templates that came with it
    tokenizer.chat_template, tokenizer.other_templates = name if is_jinja(name) else read_template_file(name), {}
    if is_jinja(name):
        template = _own(tokenizer, replace(choice, name="data.template"), date)
        template.name = "the job's own"
    else:
        template = _own(tokenizer, choice, date)
        template.file_text = tokenizer.chat_template
    return template


def _end_with(tokenizer: Tokenizer, token: str) -> None:
    if (found := tokenizer.id_of(token)) is None:
        raise InputError(f"data.eos_token: this tokenizer has no token {token!r}. List it in model.added_tokens.")
    tokenizer.named["eos_token"], tokenizer.markers[token] = token, found


def _own(tokenizer: Tokenizer, choice: Choice, date: datetime.date) -> Template:
    own, system, thinking = tokenizer.chat_template, choice.system, choice.thinking
    if own is None:
        return _named(tokenizer, replace(choice, name="alpaca"), date)
    # A model that was saved with a named template goes on being tokenized part by part, unless that has been edited.
    saved = Choice.in_header(own)
    if saved and saved.name in (*STYLES, *_ALPACAS):
        kept = Choice(saved.name, saved.system if system is None else system, thinking and saved.thinking, choice.mixed)
        for each in (tokenizer, tokenizer.without_forced_bos()):
            if _named(each, saved, date).jinja == own:
                return _named(each, kept, date)
    if choice.mixed:
        raise InputError("data.thinking=mixed needs a named template. Set data.template, to qwen3 for example.")
    return ModelTemplate(tokenizer, choice, own, date)


def _named(tokenizer: Tokenizer, choice: Choice, date: datetime.date) -> Template:
    if choice.name in _ALPACAS:
        return _ALPACAS[choice.name](tokenizer, choice)
    return TurnTemplate(tokenizer, choice, date)
