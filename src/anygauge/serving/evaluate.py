"""Scores a saved model on its run's held-out data, or on other files."""

import math
from dataclasses import replace
from typing import Any

from anygauge.checkpoint.run_folder import Record, record_of
from anygauge.data.datasets.dataset import Reader
from anygauge.data.datasets.labelled import LabelledAnswers
from anygauge.data.datasets.pairs import ChosenAnswers, Pairs
from anygauge.data.datasets.prompts import Prompts
from anygauge.data.examples import Examples
from anygauge.data.order import Indices
from anygauge.devices.device import choose_compute, free_memory
from anygauge.generation.sampler import Sampling, batch_that_fits
from anygauge.job.errors import InputError
from anygauge.job.hashes import same_fingerprint
from anygauge.job.load import Overrides, build_command_job, nested, parse_overrides
from anygauge.job.schema import Job
from anygauge.job.user_code import UserCode
from anygauge.losses.reward import RewardLoss
from anygauge.losses.supervised import Supervised
from anygauge.memory.evaluation_size import tokens_that_fit
from anygauge.memory.step_size import row_stretch
from anygauge.metrics import METRICS, find_metrics
from anygauge.metrics.answer import Metric
from anygauge.models.layers.costs import Kernels
from anygauge.models.loss import ExampleKind
from anygauge.parallel.world import World
from anygauge.rewards import check_names, find_rewards
from anygauge.rewards.answers import Reward
from anygauge.serving.saved_model import SavedModel
from anygauge.training.batches.grading import Grader
from anygauge.training.batches.samplers import EmbeddedSampler
from anygauge.training.engine import Engine
from anygauge.training.evaluation import Score, by_source, combined_loss, combined_metrics, score
from anygauge.training.reporting.data_summary import warn_of_lost_rows
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.batch_source import grader_of
from anygauge.training.run.companion import find_companion
from anygauge.training.run.inputs import TRAINING_DATA, check_lengths, data_reader
from anygauge.training.run.resume import OR_ITS_TOKENS
from anygauge.training.task import Task
from anygauge.training.trials.selection import kernels_of
from anygauge.training.trials.table import switched_on

_KEYS = (
    "data.val",
    "data.columns",
    "data.roles",
    "data.max_rows",
    "data.skip_bad_rows",
    "data.seq_len",
    "data.mode",
    "data.windows_overlap",
    "data.add_bos",
    "data.add_eos",
    "data.attend_across_documents",
    "data.attention_span",
    "data.reset_positions",
    "data.predict_across_documents",
    "data.template",
    "data.system",
    "data.thinking",
    "data.train_on",
    "data.eot_tokens",
    "train.precision",
    "train.eval_batches",
    "train.batch_size",
    "train.metrics",
    "train.max_answer_tokens",
    "parallel.micro_batch_tokens",
    "parallel.kernels",
    "launch.device",
)
_KINDS: dict[str, ExampleKind] = {"kto": "labelled", "grpo": "prompts"}  # by the run's method


def evaluate(name: str, overrides: Overrides, code: UserCode, reporter: Reporter) -> dict[str, Score]:
    record = record_of(name)
    saved = SavedModel.find(name)
    changed = parse_overrides(overrides)
    job = _job(name, record, changed)
    metrics = _metrics(job, changed, code, reporter)
    loss = RewardLoss() if saved.spec.is_reward_model else Supervised()
    kind = loss.examples if loss.examples != "any" else _KINDS.get(job.train.method, "any")
    kind = "prompts" if job.distill.answers == "sampled" else kind
    reader = replace(data_reader(job.data, saved.spec, reporter, record), kind=kind, pad_id=saved.spec.config.pad_id)
    datasets = list(map(_as_scored, _held_out(job, record, reader, reporter)))
    rewards = _rewards(job, code, datasets, reporter)
    check_lengths(datasets, saved.spec)
    if "train.metrics" not in changed and not all(each.has_conversations for each in datasets):
        metrics = {}  # the run's own, which plain text has no answers for
    task = Task.of(job, metrics, saved.spec, reader.template(), datasets) if metrics else None
    compute = choose_compute(job.launch, job.train.precision)
    for note in compute.notes:
        reporter.note(note)
    saved, paths = saved.with_fast_paths(compute, job.parallel.kernels, reporter.warn)
    budget = _budget(job, changed, saved, datasets, kernels_of(paths, compute), free_memory(compute.device))
    engine = Engine({0: saved.load(compute, paths.on)}, loss)
    grader = None
    if job.grpo.rewards and rewards is not None:
        companion = find_companion(job, saved.spec)
        grader = grader_of(job, rewards, companion, compute, reader.template(), saved.spec, World())
    scores: dict[str, Score] = {}
    for each in datasets:
        label = f"{each.name} (test)" if each.name in scores else each.name
        with switched_on(paths.on, compute.device):
            scores[label] = _score(engine, each, job, task, grader, budget, reporter)
    return scores


def _score(
    engine: Engine,
    dataset: Examples,
    job: Job,
    task: Task | None,
    grader: Grader | None,
    budget: int,
    reporter: Reporter,
) -> Score:
    parts, answers = {}, {}
    for source, _, rows in by_source([dataset], job.train.eval_batches, job.train.batch_size):
        parts[source] = _own_score(engine, dataset, rows, job, grader, budget, reporter)
        answers[source] = task.answers(engine.stages[0].eval(), dataset, rows, reporter) if task else []
    measure, own = task.scores if task else lambda _: {}, list(parts.values())
    return Score(
        combined_loss(own),
        sum(each.rows for each in own),
        sum(each.tokens for each in own),
        combined_metrics(own) | measure([answer for each in answers.values() for answer in each]),
        {name: replace(one, metrics=one.metrics | measure(answers[name])) for name, one in parts.items() if own[1:]},
    )


def _own_score(
    engine: Engine, dataset: Examples, rows: Indices, job: Job, grader: Grader | None, budget: int, reporter: Reporter
) -> Score:
    """Prompts have a loss only if they come with answers."""
    if not isinstance(dataset, Prompts):
        return score(engine, dataset, rows, budget)
    found = Score(math.nan, len(rows), 0) if dataset.unanswered else score(engine, dataset.answered(), rows, budget)
    if grader is None:
        return found
    at_once = batch_that_fits(engine.stages[0], dataset.longest + job.grpo.max_tokens)
    sampler = EmbeddedSampler(engine, World(), at_once, reporter)
    sampling = Sampling(job.grpo.max_tokens, 0, grader.stops)
    return replace(found, metrics=grader.of_greedy_answers(dataset, rows, sampler, sampling, lambda: False) or {})


def _as_scored(dataset: Examples) -> Examples:
    """Of preferences, a language model is scored on the good answers."""
    if isinstance(dataset, LabelledAnswers):
        if not len(good := dataset.good_ones()):
            raise InputError(f"{dataset.name} has no good answer to score. Name other data: data.val=rows.jsonl")
        return good
    return ChosenAnswers(dataset) if type(dataset) is Pairs else dataset


def _rewards(job: Job, code: UserCode, datasets: list[Examples], reporter: Reporter) -> dict[str, Reward] | None:
    """None, if the run had some of its own that are not given."""
    try:
        check_names(job.grpo, code)
    except InputError:
        reporter.warn("The run's rewards are left out. To score them, name the file of its functions with --code.")
        return None
    return find_rewards(job.grpo, code, [each for each in datasets if isinstance(each, Prompts)])


def _metrics(job: Job, changed: dict[str, Any], code: UserCode, reporter: Reporter) -> dict[str, Metric]:
    """A run's own functions are not stored with it, and the other scores should not need them."""
    names = job.train.metrics
    if "train.metrics" not in changed:
        for name in (lacking := [each for each in names if each not in METRICS and each not in code.functions()]):
            reporter.warn(f"The run's metric {name} is left out. To score it, name its file with --code.")
        names = [name for name in names if name not in lacking]
    return find_metrics(names, code)


def _budget(
    job: Job, changed: dict[str, Any], saved: SavedModel, datasets: list[Examples], kernels: Kernels, free: int
) -> int:
    """This command's own size is taken as it is. The run's is a limit, as it was chosen for other steps."""
    asked, model = job.parallel.micro_batch_tokens, saved.model.requires_grad_(False)
    if asked != "auto" and "parallel.micro_batch_tokens" in changed:
        return asked
    longest = max(each.longest for each in datasets)
    stretch = 1.0 if "packing" in model.supports else max(map(row_stretch, datasets))
    fitting = tokens_that_fit(model, kernels, longest, stretch, free)
    return fitting if asked == "auto" else min(asked, fitting)


def _job(name: str, record: Record | None, changed: dict[str, Any]) -> Job:
    values = record.job.model_dump() if record else {"model": {"source": name}, "data": {"train": "none"}}
    # The device and the shortened evaluation were the training run's choices, not this command's.
    fresh: dict[str, Any] = {"launch.device": "auto", "train.eval_batches": None, "train.test_batches": None}
    fresh |= {"train.best_metric": "loss"}
    if "data.val" in changed:
        fresh |= {"data.val_size": 0, "data.test": None, "data.test_size": 0, "data.max_rows": None}
    if changed.keys() & {"data.mode", "data.seq_len"}:
        fresh["data.pad_packs_to"] = None
    data = values["data"] | {key.removeprefix("data."): value for key, value in changed.items()}
    if data.get("val") is None and not any(map(data.get, ("val_size", "test", "test_size"))):
        build_command_job(values, {key: changed[key] for key in changed.keys() - {"train.metrics"}}, "eval", _KEYS)
        raise InputError(f"{name} has no held-out data. Name some: data.val=rows.jsonl")
    values["parallel"] = {key: value for key, value in values.get("parallel", {}).items() if f"parallel.{key}" in _KEYS}
    return build_command_job(nested(values | fresh), changed, "eval", _KEYS)


def _held_out(job: Job, record: Record | None, reader: Reader, reporter: Reporter) -> list[Examples]:
    data = job.data
    if record is None or not (data.val_size or data.test_size):
        sets = [each for key in ("val", "test") for each in reader.separate_sets(reader.sources(key), f"data.{key}")]
        warn_of_lost_rows(sets, reporter)
        return sets
    datasets = reader.datasets(job.train.seed)
    if not same_fingerprint(record.fingerprints[TRAINING_DATA], datasets.train.fingerprint()):
        if record.began_in_format > 1 or data != record.job.data:
            raise InputError(
                "The run's held-out split can't be made again, because its data or the data settings differ now; "
                "a new split could hold rows that it trained on. Name other data: data.val=rows.jsonl"
            )
        reporter.warn(
            f"The training data changed, {OR_ITS_TOKENS}. If its rows changed, the held-out split may now hold some "
            "that the run trained on."
        )
    return datasets.held_out + datasets.test
