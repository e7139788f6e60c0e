"""Puts together the batch source that a job's method needs."""

import shutil
from functools import partial
from pathlib import Path

from anygauge.checkpoint.run_folder import RunFolder
from anygauge.checkpoint.saver import Saver
from anygauge.checkpoint.store import WEIGHTS, Checkpoint, Checkpoints, Progress
from anygauge.data.templates.template import Template
from anygauge.devices.device import Compute
from anygauge.generation.sampler import Sampling, batch_that_fits
from anygauge.job.schema import Job
from anygauge.models.spec import ModelSpec
from anygauge.optim import Optimizer
from anygauge.parallel.mesh import ALONE
from anygauge.parallel.world import World
from anygauge.rewards import MODEL
from anygauge.rewards.answers import Reward
from anygauge.rewards.model import ModelReward
from anygauge.training.batches.grading import Grader
from anygauge.training.batches.grpo import GrpoSource
from anygauge.training.batches.labelled import LabelledLoader
from anygauge.training.batches.prefetch import PrefetchLoader
from anygauge.training.batches.rollouts import Rollouts
from anygauge.training.batches.sampled import SampledSource
from anygauge.training.batches.samplers import EmbeddedSampler, Sampler
from anygauge.training.batches.source import BatchSource
from anygauge.training.batches.vllm_server import ServerSampler
from anygauge.training.engine import Engine
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.reporting.samples import SampleLog
from anygauge.training.run.companion import Companion
from anygauge.training.run.model_folder import stop_ids, write_weights
from anygauge.training.run.preflight import Checked
from anygauge.training.signals import StopRequest

SAMPLES, _FOR_THE_SERVER, _AT_ONCE = "samples.jsonl", ".for-the-server", "answers_at_once"


def batch_source(
    checked: Checked,
    engine: Engine,
    optimizer: Optimizer,
    compute: Compute,
    checkpoint: Checkpoint | None,
    run: RunFolder,
    world: World,
    reporter: Reporter,
    stop: StopRequest,
) -> BatchSource:
    """Every rank must call this together."""
    inputs, job, answers = checked.inputs, checked.inputs.job, checked.inputs.loss.answers
    if answers is None:
        kind = LabelledLoader if inputs.loss.examples == "labelled" else PrefetchLoader
        return kind(inputs.datasets.train, inputs.order, engine, job.launch.timeout)
    assert inputs.template
    sampler: Sampler
    if job.grpo.server:
        folder, limit = run.path / _FOR_THE_SERVER, inputs.spec.config.max_positions
        saver = Saver(Checkpoints(folder), "all", world)
        write = partial(_write_live_weights, checked, engine, optimizer, saver, world)
        sampler = ServerSampler(job, folder, write, limit, world, reporter, lambda: bool(stop.signal_number))
    else:
        sampler = EmbeddedSampler(engine, world, _answers_at_once(checked, engine, run, world), reporter)
    stops = stop_ids(inputs.spec, inputs.template)
    sampling = Sampling(answers.max_tokens, answers.temperature, stops, answers.top_p)
    common = inputs.datasets.train, inputs.order, engine, sampler, sampling, answers.samples, job.train.seed
    if not job.grpo.rewards:
        return SampledSource(*common)
    grader = grader_of(job, checked.rewards, inputs.companion, compute, inputs.template, inputs.spec, world)
    source = GrpoSource(*common, job.grpo, inputs.steps, grader, SampleLog(run.path / SAMPLES, inputs.steps, reporter))
    source.rollouts = Rollouts.restored(checkpoint) if checkpoint else None
    return source


def grader_of(
    job: Job,
    rewards: dict[str, Reward],
    reward_model: Companion | None,
    compute: Compute,
    template: Template,
    spec: ModelSpec,
    world: World,
) -> Grader:
    if reward_model:
        rewards = rewards | {MODEL: ModelReward(reward_model.load(ALONE, compute)[0], reward_model.template)}
    in_order = {name: rewards[name] for name in job.grpo.rewards}
    return Grader(in_order, job.grpo.reward_weights, template, stop_ids(spec, template), world)


def _answers_at_once(checked: Checked, engine: Engine, run: RunFolder, world: World) -> int:
    """A resume on the same layout keeps the number, as another would round differently."""
    inputs, choices, before = checked.inputs, checked.record.choices, checked.earlier.choices if checked.earlier else {}
    assert inputs.loss.answers
    if (asked := inputs.job.parallel.answers_at_once) != "auto":
        return asked
    if _AT_ONCE in before and before["layout"] == choices["layout"]:
        choices[_AT_ONCE] = before[_AT_ONCE]
    else:
        longest = max(each.longest for each in inputs.datasets.all) + inputs.loss.answers.max_tokens
        with engine.in_evaluation():
            fitting = batch_that_fits(engine.stages[0], longest, world.local_size if engine.device.type == "cpu" else 1)
        choices[_AT_ONCE] = min(world.gather(fitting))
    world.from_leader(lambda: run.write_record(checked.record))
    return int(choices[_AT_ONCE])


def _write_live_weights(
    checked: Checked, engine: Engine, optimizer: Optimizer, saver: Saver, world: World, folder: Path
) -> None:
    """As `model/` is written: each rank saves its pieces, and the leader puts them together."""
    saver.save(Progress(), {WEIGHTS: optimizer.tensors(engine.mesh)[WEIGHTS]}, training_goes_on=False)

    def assemble() -> None:
        folder.mkdir()
        pieces = Checkpoint(Checkpoints(folder.parent).path(0))
        write_weights(folder, checked.inputs.job, checked.inputs.template, pieces, checked.weights)
        shutil.rmtree(pieces.folder)

    world.from_leader(assemble)
