"""The keys that say what a job trains on."""

import datetime
import itertools
import json
import os
import shlex
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from anygauge.job.places import user_path
from anygauge.job.python_rows import is_table, rows_file
from anygauge.job.section import Fraction, Section, Text, split_commas

TrainOn = Literal["answers", "last_answer", "all", "trl", "axolotl", "llamafactory_v1"]
Column = Literal[
    "instruction", "input", "output", "system", "history", "messages", "tools", "text", "prompt", "completion",
    "reasoning_content", "chosen", "rejected", "context", "label", "weight", "chat_template_kwargs", "role", "content",
]  # fmt: skip
Role = Literal["user", "assistant", "system", "tool", "tool_call"]
TemplateName = Literal[
    "auto", "default", "alpaca", "alpaca_lora", "plain", "empty", "chatml", "chatml_de", "baichuan", "deepseek",
    "deepseek3", "deepseekcoder", "deepseekr1", "llama2", "llama2_zh", "llama3", "ministral", "mistral",
    "mistral_small", "qwen", "qwen3", "qwen3_nothink", "smollm", "smollm2", "vicuna", "yi", "zephyr",
    "alpaca_axolotl", "gemma", "gemma2", "gemma4", "glm4", "glm4_7", "glm4_moe", "gpt_oss", "granite3", "granite4",
    "moonlight", "olmo", "phi", "phi4", "phi4_mini", "qwen3_5", "qwen3_5_nothink", "bailing_v2", "cpm",
    "gemma_mindspeed", "qwen_mindspeed",
]  # fmt: skip
TEMPLATES: tuple[str, ...] = get_args(TemplateName)
SOURCE_KEYS = ("train", "val", "test")
MAX_SEQ_LEN = 2**24
NOT_A_SOURCE = (
    "a mapping needs `source`, and may have `columns`, `roles`, `max_rows`, `share`, `sample`, `revision`, `config` "
    "and `split`"
)


def _with_keys(*known: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        for key in value if isinstance(value, dict) else ():
            if key not in known:
                raise ValueError(f"{key!r} is not one of {', '.join(known)}")
        return value

    return BeforeValidator(check)


def _within_the_limit(seq_len: int) -> int:
    if seq_len > MAX_SEQ_LEN:
        raise ValueError(f"a job takes a data.seq_len of at most {MAX_SEQ_LEN:,}")
    return seq_len


def is_jinja(template: str) -> bool:
    return "{%" in template


def _like_a_path(name: str) -> str:
    """Anything else, such as qwen2.5, is a mistyped name."""
    is_path = name.lower().endswith((".jinja", ".jinja2", ".j2")) or "/" in name or os.sep in name
    if not (is_path or is_jinja(name) or os.path.isfile(user_path(name))):  # noqa: PTH113 (Path raises on a long name)
        raise ValueError("the path of a Jinja file")
    return name


def is_rows(value: Any) -> bool:
    """A list of mappings is a list of sources if each has `source`, and no key that a source can't have."""
    if not isinstance(value, list | tuple):
        return is_table(value)
    if any(isinstance(each, str | os.PathLike | SourceEntry) for each in value):
        return False
    mappings = (each for each in value if isinstance(each, Mapping))
    return any("source" not in each or each.keys() - SourceEntry.model_fields.keys() for each in mappings)


def _with_rows_named(value: Any) -> Any:
    return str(rows_file(value)) if is_rows(value) else value


TemplateFile = Annotated[str, AfterValidator(_like_a_path), Field(json_schema_extra={"pattern": r"[./\\%]"})]
Columns = Annotated[dict[Column, Text | None], _with_keys(*get_args(Column))]
Roles = Annotated[dict[Role, Text], _with_keys(*get_args(Role))]


class SourceEntry(Section):
    """A source with settings of its own. Those that it leaves out are the data section's."""

    source: Annotated[Text, BeforeValidator(_with_rows_named)]
    columns: Columns | None = None
    roles: Roles | None = None
    max_rows: PositiveInt | None = None
    revision: Text | None = None
    config: Text | None = None
    split: Text | None = None
    share: Annotated[float, Field(gt=0, lt=1)] | None = None
    sample: PositiveInt | Annotated[float, Field(gt=0, lt=1)] | None = None


def _checked_entries(value: Any) -> Any:
    """A union would tell of each of its members, where a mapping can only be meant as one."""
    if isinstance(value := _with_rows_named(value), list):
        return [_checked_entries(each) if isinstance(each, dict) else _with_rows_named(each) for each in value]
    try:
        return SourceEntry.model_validate(value) if isinstance(value, dict) else value
    except ValidationError as error:
        problem = error.errors()[-1]
        if problem["type"] in ("extra_forbidden", "missing"):
            raise ValueError(NOT_A_SOURCE) from None
        raise ValueError(f"in its {problem['loc'][0]}, {problem['msg'].removeprefix('Value error, ')}") from None


Sources = Annotated[
    Text | SourceEntry | Annotated[list[Text | SourceEntry], Field(min_length=1)], BeforeValidator(_checked_entries)
]


def _not_all_zero(weights: list[float]) -> list[float]:
    if not any(weights):
        raise ValueError("at least one weight should be greater than 0")
    return weights


Weights = Annotated[list[NonNegativeFloat], BeforeValidator(split_commas), AfterValidator(_not_all_zero)]


class MixturePhase(Section):
    after_step: PositiveInt
    weights: Weights


def _checked_phases(value: Any) -> Any:
    phases = [value] if isinstance(value, dict) else value
    for each in phases if isinstance(phases, list) else [None]:
        if not isinstance(each, MixturePhase) and not (
            isinstance(each, dict) and each.keys() == {"after_step", "weights"}
        ):
            raise ValueError("write each phase as {after_step: 1000, weights: [0.5, 0.5]}")
    return phases


class DataSection(Section):
    train: Sources
    """A file, folder or glob, a hub data set, the prefix of a `.bin` and `.idx` pair, `mock`, or a list of these.

    In place of a name, `{source: NAME}` may have its own `columns`, `roles` and `max_rows`, and a hub data set's
    [`config`, `split` and `revision`](data.md#hub-data-sets). With `share: 0.2`, the first fifth of its rows is read.
    With `sample: 500`, or a fraction, that many of its rows are drawn at random.
    In Python it may also be [the rows](python.md#data)."""
    weights: Weights | None = None
    """Each source's share of the examples, one number for each entry of `data.train`. Default: its size."""
    phases: Annotated[list[MixturePhase], BeforeValidator(_checked_phases)] = []
    """[Later mixtures](steering.md#changing-the-mixture), each as `{after_step: 1000, weights: [0.5, 0.5]}`."""
    val: Sources | None = None
    """Held-out data, given like `data.train`."""
    val_size: NonNegativeInt | Fraction = 0
    """Examples to split off `data.train` as held-out data: a count, or a fraction (rounded up)."""
    test: Sources | None = None
    """Data that is evaluated once, on the final model."""
    test_size: NonNegativeInt | Fraction = 0
    """Examples to split off `data.train` as test data."""
    columns: Columns = {}
    """The file's own name for each field, such as `{instruction: question, output: answer}`. Null leaves it out."""
    roles: Roles = {}
    """The file's own word for `user`, `assistant`, `system`, `tool` or `tool_call`."""
    max_rows: PositiveInt | None = None
    """Read only this many rows from the start of each source, before any split."""
    skip_bad_rows: bool = False
    """Leave out the rows that can't be read, and list them. Otherwise the first one stops the job."""
    mode: Literal["auto", "rows", "pairs", "packs", "windows", "blocks", "joined"] = "auto"
    """An example is a row, a [pair of answers](preferences.md), a pack of rows, or a window or block of running text.

    `auto` takes windows for plain text, pairs where rows have `chosen` and `rejected`, and otherwise rows.
    `joined` is [torchtitan's running text](data.md#joined-documents)."""
    pack_factor: Annotated[int, Field(ge=1, le=2**12)] = 1
    """An example of `packs` or `joined` has room for this many times `data.seq_len`. No row or piece is longer."""
    pack_bins: Annotated[int, Field(ge=1, le=2**20)] | None = None
    """Fill this many packs at once by [first fit](data.md#filling-packs). Default: the longest rows go first."""
    pad_packs_to: Annotated[int, Field(ge=2, le=MAX_SEQ_LEN)] | None = None
    """Pad each pack to this many tokens, which routers then count. Packs are filled from all rows at once."""
    windows_overlap: bool = True
    """Whether a window's last target is the next window's first token. If not, each takes `seq_len` + 1 tokens."""
    add_bos: bool = False
    """Start each plain text with the BOS token, even where the tokenizer or `data.mode=blocks` adds none."""
    add_eos: bool = True
    """End each document of running text with the end token."""
    attend_across_documents: bool = True
    """Whether a token in a window, block or pack sees the documents before its own. If not, positions restart."""
    attention_span: PositiveInt | None = None
    """In running text, attention and positions restart after this many tokens, wherever the documents end."""
    reset_positions: bool | None = None
    """Whether positions restart with each document of running text, or run on. Default: they follow attention."""
    predict_across_documents: bool = True
    """Whether a window or block trains on the first token of a document, which follows the end of another."""
    template: TemplateName | TemplateFile = "auto"
    """`auto` is the model's own chat template, or `alpaca` where it has none.

    It may also be [a Jinja file, or Jinja itself](templates.md#your-own-template)."""
    eos_token: Text | None = None
    """One of the tokenizer's tokens, to take the place of its end token. It is saved with the model."""
    system: str | None = None
    """The system text for conversations that have none. It replaces the template's own, and is saved with it."""
    thinking: bool | Literal["mixed"] = True
    """`false` trains answers without their reasoning, and has the prompt of a reasoning template close that off.

    `mixed` does so only for the answers that have none. It needs a named template."""
    date: datetime.date | None = None
    """The date for a chat template that prints one. Default: the day on which the run starts."""
    seq_len: Annotated[int, Field(ge=2), AfterValidator(_within_the_limit)] = 2048
    """Tokens in a window, or in the longest row: at most 16,777,216. Longer rows are cut, and counted."""
    drop_long_rows: bool = False
    """Leave those rows out instead."""
    max_prompt_len: PositiveInt | None = None
    """A prompt to sample from keeps this many last tokens. So may [a pair's](templates.md#rows-as-in-trl)."""
    train_on: TrainOn = "answers"
    """What the loss covers: every answer, only the last one, the prompts too, or [another trainer's](templates.md)."""
    eot_tokens: Annotated[list[Text], BeforeValidator(split_commas)] = []
    """With `data.train_on=axolotl`: tokens that end an answer and train, as the end token does."""
    shuffle: bool = True
    """Take the examples in a new order each epoch. `false` keeps the order of the files."""
    drop_last: bool = False
    """Leave out an epoch's last step if it is short, unless it is the only one."""
    fill_last: bool = False
    """Make it whole instead: the first examples of the files then come twice in each epoch."""

    @property
    def example_len(self) -> int:
        """The most tokens that an example can have."""
        return self.seq_len * (self.pack_factor if self.mode in ("packs", "joined") else 1)

    @property
    def template_file(self) -> str | None:
        return None if self.template in TEMPLATES or is_jinja(self.template) else self.template

    def listed(self, key: str) -> list[str | SourceEntry]:
        """The sources of `train`, `val` or `test`, as they were given."""
        given = getattr(self, key) or []
        return list(given) if isinstance(given, list) else [given]

    def with_sources(self, change: Callable[[str, int, SourceEntry], dict[str, str]]) -> Self:
        """`change` gets each source with its key and its place there, and returns the fields to set in it."""

        def changed(key: str, place: int, given: str | SourceEntry) -> str | SourceEntry:
            entry = SourceEntry(source=given) if isinstance(given, str) else given
            entry = entry.model_copy(update=change(key, place, entry))
            return entry.source if isinstance(given, str) and entry.model_fields_set == {"source"} else entry

        update = {}
        for key in filter(self.listed, SOURCE_KEYS):
            sources = [changed(key, place, each) for place, each in enumerate(self.listed(key))]
            update[key] = sources if isinstance(getattr(self, key), list) else sources[0]
        return self.model_copy(update=update)

    def setting(self, key: str, place: int, changes: list[dict[str, Any]]) -> str:
        """For a shell: the key's sources, with a changed copy of the one at `place` for each of `changes`."""
        values: list[Any] = self._own_settings(key)
        copies = (values[place] | change for change in changes)
        values[place : place + 1] = [{name: each[name] for name in each if each[name] is not None} for each in copies]
        values = [each if len(each) > 1 else each["source"] for each in values]
        plain = len(values) == 1 and isinstance(values[0], str)
        return f"data.{key}={shlex.quote(values[0] if plain else json.dumps(values, ensure_ascii=False))}"

    def entries(self, key: str) -> list[SourceEntry]:
        """The sources of `train`, `val` or `test`, each with all of its settings."""
        shared = {"columns": self.columns, "roles": self.roles, "max_rows": self.max_rows}
        return [SourceEntry.model_validate(shared | each) for each in self._own_settings(key)]

    def _own_settings(self, key: str) -> list[dict[str, Any]]:
        return [
            {"source": each} if isinstance(each, str) else {name: value for name, value in each if value is not None}
            for each in self.listed(key)
        ]

    @model_validator(mode="after")
    def _sources_agree(self) -> Self:
        for key in ("val", "test"):
            if getattr(self, key) is not None and getattr(self, f"{key}_size"):
                raise ValueError(f"set data.{key} or data.{key}_size, not both")
        if self.pad_packs_to and (self.mode != "packs" or self.pad_packs_to < self.example_len):
            raise ValueError(
                f"data.pad_packs_to needs data.mode=packs, and at least a pack's {self.example_len} tokens"
            )
        if self.drop_last and self.fill_last:
            raise ValueError("set data.drop_last or data.fill_last, not both")
        sources = len(self.entries("train"))
        if self.weights is not None and len(self.weights) != sources:
            raise ValueError(f"data.weights has {len(self.weights)} numbers, but data.train has {sources} sources")
        for phase in self.phases:
            if len(phase.weights) != sources:
                raise ValueError(
                    f"one of data.phases has {len(phase.weights)} weights, but data.train {sources} sources"
                )
        if any(one.after_step >= other.after_step for one, other in itertools.pairwise(self.phases)):
            raise ValueError("each of data.phases needs a later after_step than the one before")
        return self
