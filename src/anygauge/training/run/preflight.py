"""Every check of a job that needs no device. It changes nothing in the run folder."""

from dataclasses import dataclass, field
from pathlib import Path

from anygauge.checkpoint.run_folder import Record, RunFolder
from anygauge.data.datasets.prompts import Prompts
from anygauge.data.datasets.windows import Windows
from anygauge.data.examples import Examples
from anygauge.job.errors import InputError
from anygauge.job.hashes import content_hashes, known_hashes
from anygauge.job.schema import Job
from anygauge.job.train_keys import MOST_EXAMPLES_IN_A_STEP
from anygauge.job.user_code import UserCode
from anygauge.kernels.linear import nf4
from anygauge.metrics import find_metrics
from anygauge.models.language_model import COMPARED
from anygauge.models.source import RUN_RECORD
from anygauge.models.spec import ModelSpec
from anygauge.models.weights.starting import StartingWeights
from anygauge.optim import OPTIMIZERS
from anygauge.parallel.layout import Layout, choose_layout
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.world import World
from anygauge.rewards import check_names, find_rewards
from anygauge.rewards.answers import Reward
from anygauge.training.batches.vllm_server import check_server
from anygauge.training.reporting.callbacks import Callbacks
from anygauge.training.reporting.metrics import check_metrics
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.reporting.tracker import check_tracker
from anygauge.training.run import resume
from anygauge.training.run.data_facts import note_data
from anygauge.training.run.inputs import Inputs, gather_inputs
from anygauge.training.run.model_spec import find_spec
from anygauge.training.task import Task

_MOST_TOKENS_OF_A_RANK = 2**28  # in one step, which is built whole in host memory


@dataclass(frozen=True)
class Request:
    job: Job
    output: str
    overwrite: bool
    accept_changes: bool
    quiet: bool
    callbacks: Callbacks = field(default_factory=Callbacks)
    code: UserCode = field(default_factory=UserCode)


@dataclass(frozen=True)
class Checked:
    inputs: Inputs
    layout: Layout
    weights: StartingWeights
    record: Record  # of this job, with its `auto` choices still to be made
    earlier: Record | None  # of the run that it goes on from
    finished: bool
    task: Task | None = None
    rewards: dict[str, Reward] = field(default_factory=dict)  # but for a reward model


def earlier_record(run: RunFolder, request: Request) -> Record | None:
    return run.read_record() if run.has_trained() and not request.overwrite else None


def check(
    request: Request, run: RunFolder, earlier: Record | None, ranks: int, reporter: Reporter, world: World | None = None
) -> Checked:
    job = resume.with_recorded_choices(request.job, earlier) if earlier else request.job
    if job.train.batch_size != request.job.train.batch_size:
        reporter.note(f"The run keeps its {job.train.batch_size:,} examples a step, whatever the number of ranks.")
    check_tracker(job)
    optimizer = OPTIMIZERS[job.optimizer.kind]
    metrics = find_metrics(job.train.metrics, request.code)
    check_names(job.grpo, request.code)
    of_first_release = earlier is not None and earlier.began_in_format == 1
    spec = find_spec(job, of_first_release)
    if spec.held_in == "nf4":
        nf4.library()
    spec = _with_agreed_features(spec, earlier, world or World())
    layout = choose_layout(job.parallel, ranks, spec.config, job.data.seq_len)
    inputs = gather_inputs(job, reporter, spec, earlier, world)
    task = Task.of(job, metrics, spec, inputs.template, inputs.datasets.all[1:]) if metrics else None
    optimizer.check(inputs.model, job.optimizer)
    rewards = find_rewards(job.grpo, request.code, [each for each in inputs.datasets.all if isinstance(each, Prompts)])
    if inputs.companion:
        inputs.companion.stages(Mesh.of(layout))
    _check_step_size(inputs, ranks)
    if job.grpo.round_steps > 1:
        _ = inputs.course  # which refuses rounds whose data would change
    _refuse_inputs_inside(run, inputs)
    weights = StartingWeights(spec, inputs.model, job.train.seed)
    world = world or World()
    _hash_together([*weights.paths(), *_corpus_files(inputs.datasets.all)], world)
    record = Record(inputs.job, inputs.steps, inputs.fingerprints() | weights.fingerprints(), {})
    record.fingerprints |= inputs.companion.fingerprints() if inputs.companion else {}
    note_data(record, inputs)
    record.batch_basis = job.origin.rank_batch.basis if job.origin.rank_batch else None
    record.test_data = " ".join(each.fingerprint() for each in inputs.datasets.test)
    if earlier:
        resume.refuse_redrawn_weights(earlier, inputs)
    if earlier and not request.accept_changes and (changes := resume.changes(earlier, record)):
        raise resume.refuse_changes(run, changes)
    finished = earlier is not None and world.from_leader(lambda: _has_finished(run, earlier, record, inputs, reporter))
    if earlier and not finished:
        world.from_leader(lambda: check_metrics(run))
    if job.grpo.server and not finished:
        check_server(job)
    return Checked(inputs, layout, weights, record, earlier, finished, task, rewards)


def _with_agreed_features(spec: ModelSpec, earlier: Record | None, world: World) -> ModelSpec:
    """Packing changes the dropout masks, and how a step is dealt to the ranks."""
    if earlier and earlier.job.parallel.kernels != "plain":
        spec = spec.limited_to(earlier.choices.get("features", ()), "the run began so")
    own = spec.compared_features
    failed_elsewhere = own - frozenset.intersection(*world.gather(own))
    return spec.limited_to(COMPARED - failed_elsewhere, "the comparison failed on another rank")


def _check_step_size(inputs: Inputs, ranks: int) -> None:
    """A batch size above the number of examples takes each of them once, unless they are mixed or ramped up."""
    train, data = inputs.job.train, inputs.datasets.train
    examples = train.batch_size if inputs.job.data.weights or train.ramp_start else min(train.batch_size, len(data))
    tokens = examples * data.tokens // len(data) // ranks
    if answers := inputs.loss.answers:
        examples *= answers.samples * inputs.job.grpo.steps_per_round
        tokens = examples * (data.tokens // len(data) + answers.max_tokens) // ranks
    if examples > MOST_EXAMPLES_IN_A_STEP or tokens > _MOST_TOKENS_OF_A_RANK:
        raise InputError(
            f"A step would take {examples:,} examples, with {tokens:,} tokens for each rank. The limits are "
            f"{MOST_EXAMPLES_IN_A_STEP:,} examples and {_MOST_TOKENS_OF_A_RANK:,} tokens. Lower train.batch_size."
        )


def _hash_together(paths: list[Path], world: World) -> None:
    """Each rank reads its share of the files. A machine that has its own copy of one still reads that later."""
    if world.size > 1:
        before = set(known_hashes)
        content_hashes(list(dict.fromkeys(paths))[world.rank :: world.size])
        for found in world.gather({key: known_hashes[key] for key in known_hashes.keys() - before}):
            known_hashes.update(found)


def _corpus_files(sets: list[Examples]) -> list[Path]:
    return [path for each in sets if isinstance(each, Windows) for path in each.paths()]


def _has_finished(run: RunFolder, earlier: Record, record: Record, inputs: Inputs, reporter: Reporter) -> bool:
    if not earlier.finished or resume.asks_for_more(earlier, record):
        return False
    if lost := run.model_files.damaged():
        reporter.warn(f"In {run.model}, {lost} is missing or damaged, so the model has to be written again.")
        return False
    if earlier.test_data is not None:
        is_scored = earlier.test_data == record.test_data
    else:  # the first release kept no fingerprint of it
        ended, datasets = (run.path / RUN_RECORD).stat().st_mtime, inputs.datasets
        files = [*datasets.evaluation_files, *(file.with_suffix(".bin") for file in datasets.evaluation_files)]
        is_scored = not datasets.test or all(file.stat().st_mtime <= ended for file in files if file.exists())
    if not is_scored:
        reporter.note("The test data changed, so it has to be scored again.")
    return is_scored


def _refuse_inputs_inside(run: RunFolder, inputs: Inputs) -> None:
    spec, datasets = inputs.spec, inputs.datasets
    sources = [spec.source, spec.tokenizer_source, *([spec.adapter.source] if spec.adapter else [])]
    sources += [inputs.companion.source] if inputs.companion else []
    for path in (*(source.folder for source in sources), *datasets.train_files, *datasets.evaluation_files):
        if run.owns(path):
            raise InputError(f"The job reads {path}, which its own run would replace. Choose another output.")
