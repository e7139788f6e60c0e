"""Answers every row of a file."""

import itertools
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from anygauge.checkpoint.run_folder import Record, record_of
from anygauge.data.formats.conversation import Conversation
from anygauge.data.readers.sources import find_sources
from anygauge.devices.device import choose_compute, choose_kind
from anygauge.devices.out_of_memory import is_out_of_memory
from anygauge.generation import sampler
from anygauge.job.errors import InputError, RunError, first_line
from anygauge.job.hashes import name_of
from anygauge.job.load import Overrides, build_command_job, parse_overrides
from anygauge.job.places import user_path
from anygauge.job.schema import Job
from anygauge.kernels.dropout import seed_of
from anygauge.models.source import RUN_MODEL
from anygauge.serving.answer_file import AnswerFile, Row
from anygauge.serving.questions import Asked, read_questions
from anygauge.serving.saved_model import SavedModel
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import data_reader
from anygauge.training.run.model_folder import stop_ids
from anygauge.training.task import written_text
from anygauge.training.trials.table import switched_on

_KEYS = (
    "data.columns",
    "data.roles",
    "data.max_rows",
    "data.template",
    "data.system",
    "data.thinking",
    "train.seed",
    "train.precision",
    "train.batch_size",
    "parallel.kernels",
    "launch.device",
)
_MOST_SAMPLES = 10_000


@dataclass(frozen=True)
class Wanted:
    max_tokens: int
    temperature: float
    samples: int | None  # with a number, each row gets a list

    def __post_init__(self) -> None:
        if self.max_tokens < 1 or not 0 <= self.temperature < math.inf:
            raise InputError("The token limit must be at least 1, and the temperature 0 or more.")
        if self.samples is not None and not 1 <= self.samples <= _MOST_SAMPLES:
            raise InputError(f"--samples should be from 1 to {_MOST_SAMPLES:,}.")
        if (self.samples or 1) > 1 and not self.temperature:
            raise InputError("At temperature 0, all samples would be the same. Add --temperature 0.8, for example.")


def generate(
    name: str, data: str, overrides: Overrides, wanted: Wanted, out: AnswerFile | None, reporter: Reporter
) -> list[Row]:
    folder, changed = user_path(name).absolute(), parse_overrides(overrides)
    record = record_of(folder.parent if folder.name == RUN_MODEL else name)
    job = _job(name, data, record, changed)
    (source,) = find_sources(job.data.entries("train"), "data.train")
    if out and out.path.exists() and any(map(out.path.samefile, source.files)):
        raise InputError(f"--out would replace the questions in {out.path}. Choose another file.")
    writer = _Writer(SavedModel.find(name), job, wanted, reporter)
    trained_on = record.job.data.entries("train")[0] if record else None
    asked = read_questions(source, trained_on, writer.prompt, writer.saved.model.config.max_positions, reporter)
    with ExitStack() as stack, _explaining_a_stop(out, reporter):
        lines, settings = [], writer.settings() if out else {}
        if out:
            stack.enter_context(out.claimed())
            lines = out.answered([each.row for each in asked], settings)
            if lines:
                reporter.note(f"{out.path} has the answers to {len(lines):,} of {len(asked):,} rows.")
        if len(lines) < len(asked):
            answers = writer.lines(asked, len(lines), job.train.batch_size if "train.batch_size" in changed else None)
            lines.append(next(answers))  # nothing is replaced until the model has written something
            append = stack.enter_context(out.appending(settings)) if out else lambda line: None
            append(lines[-1])
            for line in answers:
                append(line)
                lines.append(line)
    return lines


@contextmanager
def _explaining_a_stop(out: AnswerFile | None, reporter: Reporter) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if out:
            reporter.note("Run the same command again to go on.")
        raise
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            f"The memory ran out: {first_line(error)}.\nGo on with fewer rows at a time, such as train.batch_size=8."
        ) from None


def _job(name: str, data: str, record: Record | None, changed: dict[str, Any]) -> Job:
    """The saved template has the run's system text in it already."""
    values: dict[str, Any] = {"model": {"source": name}, "data": {"train": data}}
    if record:
        values["data"]["date"], values["parallel"] = record.job.data.date, {"kernels": record.job.parallel.kernels}
        values["data"]["system"] = record.job.data.system if "data.template" in changed else None
    job = build_command_job(values, changed, "generate", _KEYS)
    if job.train.precision == "auto" and choose_kind(job.launch).type == "cpu":
        job.train.precision = "fp32"  # in 16 bits, an answer can depend on the others in its batch
    return job


class _Writer:
    def __init__(self, saved: SavedModel, job: Job, wanted: Wanted, reporter: Reporter) -> None:
        self.saved, self._job, self._wanted, self._reporter = saved, job, wanted, reporter
        saved.check_tokenizer()
        saved.check_writes_text()
        self._template = data_reader(job.data, saved.spec, reporter).template()
        self._stops = stop_ids(saved.spec, self._template)
        self._continues = self._template.tokenizer.chat_template is None and job.data.template == "auto"
        if self._continues and job.data.system:
            raise InputError(f"{saved.source.name} has no chat template, so data.system needs a data.template.")

    def prompt(self, conversation: Conversation) -> list[int]:
        """A model with no chat template continues the text, as it does in `chat`."""
        tokenizer = self._template.tokenizer
        if self._continues:
            return tokenizer.opening + tokenizer.encode(conversation[-1].content)
        return self._template.prompt(conversation)

    def settings(self) -> dict[str, Any]:
        """All that an answer depends on, by the words that name it in a message."""
        job, wanted, template = self._job, self._wanted, self._template
        return {
            "the model": [*self.saved.weights.fingerprints().values(), name_of([str(self.saved.spec.config_json)])],
            "the chat template": name_of([template.jinja]),
            "data.columns": job.data.columns,
            "train.seed": job.train.seed if wanted.temperature else None,
        } | {f"--{option.replace('_', '-')}": value for option, value in vars(wanted).items()}

    def lines(self, asked: list[Asked], first: int, batch_size: int | None) -> Iterator[Row]:
        """From the row `first` on. A sample follows from the seed, its row's number and its own."""
        job, wanted, reporter, samples = self._job, self._wanted, self._reporter, self._wanted.samples or 1
        compute = choose_compute(job.launch, job.train.precision)
        for note in compute.notes:
            reporter.note(note)
        saved, paths = self.saved.with_fast_paths(compute, job.parallel.kernels, reporter.warn)
        model = saved.load(compute, paths.on)
        draws = list(itertools.product(range(first, len(asked)), range(samples)))
        prompts = [asked[row].prompt for row, _ in draws]
        seeds = [seed_of(f"{job.train.seed}/generate {row} {sample}") for row, sample in draws]
        sampling, cut = sampler.Sampling(wanted.max_tokens, wanted.temperature, self._stops), 0
        with switched_on(paths.on, compute.device):
            batch_size = batch_size or sampler.batch_that_fits(model, max(map(len, prompts)) + wanted.max_tokens)
            tokens = sampler.stream(model, prompts, sampling, seeds, batch_size=batch_size)
            completions = sampler.in_order(_with_progress(tokens, first * samples, len(asked) * samples, reporter))
            for row, prompt in asked[first:]:
                written = [each.ids for each in itertools.islice(completions, samples)]
                texts, counts = [self._text(prompt, ids) for ids in written], list(map(len, written))
                cut += sum(ids[-1] not in self._stops for ids in written)
                yield row | {
                    "generated": texts if wanted.samples else texts[0],
                    "generated_tokens": counts if wanted.samples else counts[0],
                }
            next(completions, None)  # which ends the progress
        if cut and not self._continues:
            reporter.warn(f"{cut:,} of the answers were cut off. Raise --max-tokens to let them end.")

    def _text(self, prompt: Any, ids: list[int]) -> str:
        if not self._continues:
            return written_text(ids, self._template, self._stops)
        # The space before the first word is lost when that word is decoded alone.
        decode, last = self._template.tokenizer.decode, prompt[-1:].tolist()
        return decode(last + ids[: len(ids) - (ids[-1] in self._stops)])[len(decode(last)) :]


def _with_progress(
    tokens: Iterator[sampler.SampledToken], before: int, total: int, reporter: Reporter
) -> Iterator[sampler.SampledToken]:
    started, shown, done, count = time.monotonic(), 0.0, 0, 0
    try:
        for count, token in enumerate(tokens, start=1):
            done, seconds = done + token.is_last, time.monotonic() - started
            if seconds > shown + 0.25:
                shown = seconds
                text = f"Answered {before + done:,} of {total:,}, at {count / seconds:,.0f} tokens/s"
                reporter.working(text, min((before + done) / total, 0.99))
            yield token
    finally:
        reporter.working("", 1)
    seconds = max(time.monotonic() - started, 1e-9)
    took = f"{timedelta(seconds=round(seconds))}, at {count / seconds:,.0f} tokens/s"
    reporter.note(f"Wrote {done:,} answers with {count:,} tokens in {took}.")
