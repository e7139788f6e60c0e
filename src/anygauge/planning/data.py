"""What a plan knows of the data: its real lengths where they are quick to find, and otherwise the worst case."""

from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from anygauge.data.datasets.pairs import Pairs
from anygauge.data.order import EpochOrder, Indices
from anygauge.data.readers.sources import MOCK, find_sources, is_local
from anygauge.job.data_keys import SourceEntry
from anygauge.job.errors import InputError, first_line
from anygauge.job.schema import Job
from anygauge.losses import choose_loss
from anygauge.memory.step_size import StepSize
from anygauge.models.source import Source
from anygauge.models.spec import ModelSpec
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import Inputs, gather_inputs

_MOST_TEXT_BYTES = 32 * 2**20  # some seconds of tokenizing
_STEPS_SAMPLED, _EXAMPLES_SAMPLED = 16, 2**16
_STEPS_COUNTED = 1000
_LIMITS = {
    "train.batch_size": 2**20,
    "train.steps": 10**12,
    "train.tokens": 10**18,
    "train.examples": 10**12,
    "train.epochs": 10**6,
}


@dataclass(frozen=True)
class Data:
    largest: StepSize
    typical: StepSize
    lengths: Indices  # of some steps' examples
    trained_share: float
    steps: int | None
    tokens: int | None  # of the whole run
    pairs: bool
    unchecked: tuple[str, ...]


def check_sizes(job: Job) -> None:
    """A plan lays out an example and a step, and counts examples in 64 bits."""
    for key, most in _LIMITS.items():
        if (attrgetter(key)(job) or 0) > most:
            raise InputError(f"A plan takes a {key} of at most {most:,}. Lower it.")


def read_data(job: Job, spec: ModelSpec, reporter: Reporter) -> Data:
    """The spec is without `model.tokenizer`, which is looked for only if there is text to read."""
    data = _as_given(job, spec, reporter)
    if (answers := choose_loss(job, spec).answers) is None:
        return data
    largest, typical, lengths = data.largest.with_answers(answers), data.typical.with_answers(answers), data.lengths
    shared = (answers.samples - 1) * data.typical.tokens * spec.shares_prompts
    typical, written = replace(typical, tokens=typical.tokens - shared), typical.examples * answers.max_tokens
    tokens, share = data.steps and data.steps * typical.tokens, written / typical.tokens
    return Data(largest, typical, lengths + answers.max_tokens, share, data.steps, tokens, False, data.unchecked)


def _as_given(job: Job, spec: ModelSpec, reporter: Reporter) -> Data:
    problems = {key: _why_unread(job.data.entries(key), f"data.{key}") for key in ("train", "val", "test")}
    if problem := problems["train"]:
        return _assumed(job, spec, problem)
    absent = {key: None for key, problem in problems.items() if problem}
    job = job.model_copy(update={"data": job.data.model_copy(update=absent)})
    if any(_text_bytes(job.data.entries(key), key) for key in problems):
        try:
            source = Source.of_tokenizer(job.model.tokenizer) if job.model.tokenizer else spec.tokenizer_source
        except InputError as error:
            return _assumed(job, spec, first_line(error))
        if not source.has_tokenizer:
            return _assumed(job, spec, f"{source.name} has no tokenizer; training needs model.tokenizer")
        spec = replace(spec, tokenizer_source=source)
    else:
        job = job.model_copy(update={"model": job.model.model_copy(update={"tokenizer": None})})
    inputs = gather_inputs(job, reporter, spec)
    train, steps = inputs.datasets.train, inputs.steps
    count = min(_STEPS_SAMPLED, max(1, _EXAMPLES_SAMPLED // job.train.batch_size))
    sampled = [inputs.order.at(step) for step in np.unique(np.linspace(1, steps, count, dtype=int)).tolist()]
    examples, lengths = max(map(len, sampled)), train.lengths(np.concatenate(sampled))
    largest = StepSize.largest(inputs.datasets, job.train.batch_size, "packing" not in inputs.model.supports)
    typical = StepSize(examples, int(lengths.max()), round(examples * float(lengths.mean())), stretch=largest.stretch)
    largest = largest.in_groups(job.train.routing_group_size)
    trained_share = train.trained_tokens(sampled[0]) / int(train.lengths(sampled[0]).sum())
    tokens = steps * typical.tokens if job.data.weights or job.data.phases else _tokens_in_all(inputs)
    unchecked = tuple(_unchecked(problem) for problem in problems.values() if problem)
    return Data(largest, typical, lengths, trained_share, steps, tokens, isinstance(train, Pairs), unchecked)


def _tokens_in_all(inputs: Inputs) -> int:
    """A part of an epoch is counted where that is quick, and otherwise has its share of the tokens."""
    order, train = inputs.order, inputs.datasets.train
    if isinstance(order, EpochOrder) and (rest := inputs.steps % order.steps_per_epoch) <= _STEPS_COUNTED:
        last = range(inputs.steps - rest + 1, inputs.steps + 1)
        whole = inputs.steps // order.steps_per_epoch * train.tokens
        return whole + sum(int(train.lengths(order.at(step)).sum()) for step in last)
    return round(float(order.epochs_after(inputs.steps)) * train.tokens)


def _assumed(job: Job, spec: ModelSpec, problem: str) -> Data:
    examples, length, steps = job.train.batch_size, job.data.example_len, job.train.steps
    steps = steps or (job.train.tokens and max(1, job.train.tokens // (examples * length)))
    steps = steps or (job.train.examples and max(1, job.train.examples // examples))
    if spec.family.has_position_table:  # training refuses a longer example
        length = min(length, spec.config.max_positions or length)
    pairs = job.data.mode == "pairs" or choose_loss(job, spec).examples in ("pairs", "ranked")
    length *= 2 if pairs else 1  # each side may have data.seq_len
    step = StepSize(examples, length, examples * length)
    notes = (_unchecked(problem), f"The plan assumes that every example has {length:,} tokens.")
    largest = step.in_groups(job.train.routing_group_size)
    return Data(largest, step, np.array([length]), 1.0, steps, steps and steps * step.tokens, pairs, notes)


def _why_unread(sources: list[SourceEntry], key: str) -> str | None:
    if remote := next((each.source for each in sources if each.source != MOCK and not is_local(each.source)), None):
        return f"{key}: a plan does not download {remote}"
    try:
        size = _text_bytes(sources, key)
    except InputError as error:
        if "no file matches" not in str(error):
            raise
        return str(error).removesuffix(" Check the path.").rstrip(".")
    if size > _MOST_TEXT_BYTES:
        return f"{key}: a plan does not tokenize {size / 2**20:,.0f} MiB of text; `anygauge prepare` checks it"
    return None


def _text_bytes(sources: list[SourceEntry], key: str) -> int:
    files = (file for source in find_sources(sources, key) for file in source.files)
    return sum(max(1, file.stat().st_size) for file in files if file.suffix != ".idx")


def _unchecked(problem: str) -> str:
    return f"Not checked: {problem}{'' if problem.endswith('?') else '.'}"
