"""Everything that a job names, found and checked before any weight is loaded."""

import functools
import hashlib
import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from anygauge.checkpoint.run_folder import Record
from anygauge.data.course import Course
from anygauge.data.datasets.dataset import Datasets, Reader
from anygauge.data.datasets.pairs import Pairs
from anygauge.data.datasets.prompts import Prompts
from anygauge.data.examples import Examples
from anygauge.data.legs import Batching, DataLeg, legs_from, legs_to_repeat
from anygauge.data.order import Order, steps_within
from anygauge.data.readers.parts import Asking
from anygauge.data.readers.sources import absolute, with_commits, with_commits_of
from anygauge.data.templates.adding_tokens import add_tokens
from anygauge.data.templates.named_templates import choose_template
from anygauge.data.templates.template import Template
from anygauge.data.templates.tokenizer import load_tokenizer
from anygauge.job.data_keys import DataSection
from anygauge.job.errors import InputError
from anygauge.job.places import user_path
from anygauge.job.schema import Job
from anygauge.losses import choose_loss
from anygauge.models.language_model import LanguageModel
from anygauge.models.loss import Loss
from anygauge.models.spec import ModelSpec
from anygauge.optim.schedule import steps_of_epochs
from anygauge.parallel.world import World
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.companion import Companion, find_companion
from anygauge.training.run.history import SplitKeepingReader, past_legs, planned_legs, with_kept_splits
from anygauge.training.run.model_spec import find_spec

TRAINING_DATA, HELD_OUT_DATA = "the training data", "the held-out data"


@dataclass(frozen=True)
class Inputs:
    job: Job  # resolved: it names the same things from any directory, on any day
    spec: ModelSpec
    model: LanguageModel  # the whole of it, on the meta device
    template: Template | None  # indexed and mock data need no tokenizer
    datasets: Datasets
    loss: Loss
    companion: Companion | None = None
    past: tuple[DataLeg, ...] = ()  # the legs of the run that the job goes on from,
    start: int = 0  # after this step
    same_mixtures: bool = False  # whether that run's job has this one's `data.weights` and `data.phases`

    @functools.cached_property
    def course(self) -> Course:
        past, planned = list(self.past), planned_legs(self.job, self.datasets)
        repeated = legs_to_repeat(self.start, past, planned) if self.same_mixtures else None
        legs = legs_from(self.start, past, repeated or planned)
        if len(legs) > 1 and self.job.grpo.round_steps > 1:  # a step then takes the prompts of other steps
            raise InputError(
                "With grpo.passes or grpo.steps_per_round, a run's data, mixture and batch size can't change. "
                "Start a new run from one of its checkpoints, as model.source."
            )
        return Course(legs)

    @functools.cached_property
    def order(self) -> Order:
        data, examples = self.job.data, self.datasets.train
        if (self.past or data.phases) and len(self.course.legs) > 1:
            return self.course
        batching = Batching.of(self.job.train, data, examples.whole_epochs)
        return batching.order(examples.sizes if data.weights else [len(examples)], data.weights)

    @property
    def steps(self) -> int:
        train = self.job.train
        if train.tokens and not train.steps:
            return steps_within(train.tokens, self.course.tokens_after)
        if train.examples and not train.steps:
            return self.order.steps_within(train.examples) * self.job.grpo.passes
        return train.steps or steps_of_epochs(self.job, self.order, len(self.datasets.train)) * self.job.grpo.passes

    def stored_legs(self) -> list[dict[str, Any]]:
        return list(map(asdict, self.course.legs))

    def fingerprints(self) -> dict[str, str | None]:
        return config_fingerprint(self.spec) | {
            TRAINING_DATA: self.datasets.train.fingerprint(),
            HELD_OUT_DATA: " ".join(dataset.fingerprint() for dataset in self.datasets.held_out) or None,
        }


def config_fingerprint(spec: ModelSpec) -> dict[str, str | None]:
    config = json.dumps(spec.published_config, sort_keys=True)
    return {"the model's config.json": hashlib.sha256(config.encode()).hexdigest()}


def gather_inputs(
    job: Job,
    reporter: Reporter,
    spec: ModelSpec | None = None,
    earlier: Record | None = None,
    world: World | None = None,
) -> Inputs:
    """`earlier` is the run that the job goes on from. All the ranks of `world` must call this together."""
    spec = spec or find_spec(job)
    model = spec.build()
    loss, companion = choose_loss(job, spec), find_companion(job, spec)
    reader = replace(data_reader(job.data, spec, reporter, earlier), kind=loss.examples, pad_id=spec.config.pad_id)
    reader = replace(reader, data=_agree_on_commits(reader, world or World()))
    template = reader.template() if spec.tokenizer_source.has_tokenizer or job.model.tokenizer else None
    datasets = reader.datasets(job.train.seed)
    check_lengths(datasets.all, spec)
    if len({isinstance(each, Pairs) for each in datasets.all}) > 1:
        raise InputError("Some of the data are pairs of answers, and some are not. Give one kind, or set data.mode.")
    loss = choose_loss(job, spec, on_pairs=True) if isinstance(datasets.train, Pairs) else loss
    past = tuple(past_legs(earlier, earlier.fingerprints[TRAINING_DATA], datasets, reader)) if earlier else ()
    datasets, start = with_kept_splits(datasets, job.data, past), earlier.saved_step if earlier else 0
    job = _resolved(companion.resolved(job) if companion else job, reader.data, spec, template)
    before = earlier.job.data if earlier else job.data
    same_mixtures = (before.weights, before.phases) == (job.data.weights, job.data.phases)
    return Inputs(job, spec, model, template, datasets, loss, companion, past, start, same_mixtures)


def check_lengths(datasets: list[Examples], spec: ModelSpec) -> None:
    family, limit = spec.family, spec.config.max_positions
    longest = max(each.longest_sequence for each in datasets)
    if isinstance(datasets[0], Prompts) and limit and longest >= limit:
        raise InputError(
            f"A prompt has {longest:,} tokens, which leaves no room in the model's {limit:,} positions. "
            f"To leave out such rows, set data.seq_len={limit - 1} data.skip_bad_rows=true."
        )
    if family.has_position_table and limit and longest > limit:
        raise InputError(
            f"An example has {longest:,} tokens, and this model only {limit:,} positions. Set data.seq_len={limit}."
        )


def data_reader(data: DataSection, spec: ModelSpec, reporter: Reporter, earlier: Record | None = None) -> Reader:
    @functools.cache
    def template() -> Template:
        of_first_release = earlier is not None and earlier.began_in_format == 1  # it goes on with the same tokens
        tokenizer = load_tokenizer(spec.tokenizer_source, spec.family.needs_bos and not of_first_release)
        add_tokens(tokenizer, spec.added_tokens.texts)
        return choose_template(data.template, tokenizer, data.date, data.system, data.thinking, data.eos_token)

    before = earlier.job.data if earlier else None
    pinned = with_commits_of(before, data) if before else data
    asking = Asking(data, before, was_never_asked=earlier is not None and earlier.began_in_format == 1)
    legs = tuple(map(DataLeg.parse, earlier.legs)) if earlier else ()
    return SplitKeepingReader(pinned, template, spec.family.vocab_size, reporter.tokenizing, asking, legs=legs)


def _agree_on_commits(reader: Reader, world: World) -> DataSection:
    """One rank asks the hub, so that all read the same commit even if its branch moves meanwhile."""

    def ask() -> DataSection | InputError:
        try:
            return with_commits(reader.data, reader.asking)
        except InputError as error:  # raised here, it would leave the other ranks waiting
            return error

    if isinstance(answer := world.from_leader(ask), InputError):
        raise answer
    return answer


def _resolved(job: Job, data: DataSection, spec: ModelSpec, template: Template | None) -> Job:
    model = {
        "source": spec.source.name,
        "revision": spec.source.commit,
        "tokenizer": job.model.tokenizer and spec.tokenizer_source.name,
        "implementation": spec.implementation,
    }
    data = data.with_sources(lambda key, place, entry: {"source": absolute(entry.source)})
    data.template = str(user_path(data.template).absolute()) if data.template_file else data.template
    sections = {
        "output": job.output and str(user_path(job.output).absolute()),
        "model": job.model.model_copy(update=model),
        "data": data.model_copy(update={"date": template and template.date}),
        "lora": spec.lora,
    }
    return job.model_copy(update=sections, deep=True)
