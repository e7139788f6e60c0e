"""Decides whether a job may go on from what a run folder holds."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from anygauge.checkpoint.run_folder import Record, RunFolder
from anygauge.checkpoint.store import Checkpoint, Progress
from anygauge.data.legs import DataLeg
from anygauge.data.readers.sources import with_commits_of
from anygauge.job.errors import InputError
from anygauge.job.hashes import same_fingerprint
from anygauge.job.schema import SECTIONS, Job
from anygauge.job.step_ranges import ranges_of, up_to, written
from anygauge.models.language_model import LanguageModel
from anygauge.models.weights.published import misfit
from anygauge.parallel.placement import trained_shapes
from anygauge.parallel.world import World
from anygauge.training.best import forget_best
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import HELD_OUT_DATA, TRAINING_DATA, Inputs

_NO_EFFECT_ON_WEIGHTS = (
    "checkpoint.",
    "parallel.",
    "launch.",
    "submit.",
    "train.log_every",
    "train.log_layers_every",
    "train.spike_",
    "train.eval_every",
    "train.profile_steps",
    "train.wandb_",
    "train.test_batches",
    "train.metrics",
    "train.patience",
    "grpo.server",
)
_OF_AN_EVALUATION = ("train.eval_batches", "train.max_answer_tokens", "train.best_metric")
# These are compared by what they lead to: the fingerprints of the files, and the number of steps.
_COMPARED_BY_RESULT = (
    "model.source",
    "model.revision",
    "model.tokenizer",
    "lora.adapter",
    "distill.teacher",
    "distill.revision",
    "grpo.reward_model",
    "data.train",
    "data.val",
    "data.test",
    "data.columns",
    "data.roles",
    "data.max_rows",
    "data.skip_bad_rows",
    "train.steps",
    "train.tokens",
    "train.examples",
    "train.epochs",
)
_LATER_READINGS = (
    "train.loss_group_size",
    "train.routing_group_size",
    "train.routing_parts",
    "train.routing_zigzag",
    "train.mindspeed_seq_aux_weight",
    "train.indexer_loss_weight",
    "data.add_eos",
    "data.attention_span",
    "data.reset_positions",
    "data.drop_last",
    "data.fill_last",
)
OR_ITS_TOKENS = "or this release makes other tokens of it than the one that began the run"
_WAYS_OUT = "choose another output, or add --overwrite to start again"


def with_recorded_choices(job: Job, earlier: Record) -> Job:
    """A run keeps to its commit of the model when the hub's branch moves on, and to its template's date.

    It also keeps a batch size that came from the number of ranks, and skips what it has skipped or a rewind told it to.
    """
    job = job.model_copy(deep=True)
    batch, stored = job.origin.rank_batch, earlier.job.train.batch_size
    if batch and batch.total == job.train.batch_size:
        # A submitted job reaches its ranks as native keys, so its run has no record of the basis.
        same = stored % batch.basis == 0 if earlier.batch_basis is None else earlier.batch_basis == batch.basis
        job.train.batch_size = stored if same else batch.total
        if job.train.batch_size != batch.total:  # one rank alone has no groups
            job.train.loss_group_size = earlier.job.train.loss_group_size
    if job.model.revision is None and job.model.source == earlier.job.model.source:
        job.model.revision = earlier.job.model.revision
    if job.distill.revision is None and job.distill.teacher == earlier.job.distill.teacher:
        job.distill.revision = earlier.job.distill.revision
    if job.model.implementation == "auto":
        job.model.implementation = earlier.job.model.implementation
    kept = [*up_to(earlier.job.train.skip_steps, earlier.saved_step), *earlier.skipped]
    if kept:
        job.train.skip_steps = written(ranges_of([*job.train.skip_steps, *kept]))
    job.data.date = job.data.date or earlier.job.data.date
    if earlier.began_in_format == 1 and job.data.system and job.data.system.strip() == earlier.job.data.system:
        job.data.system = earlier.job.data.system  # `data.system=` then lost the spaces around its text
    weight = earlier.job.train.balance_loss_weight
    if earlier.began_in_format == 1 and weight and weight == job.origin.first_balance_weight:
        job.train.balance_loss_weight = weight  # MindSpeed's softmax_topk then got a loss that it does not have
    if earlier.began_in_format == 1 and not job.origin.is_native:
        _without_later_readings(job, earlier.job)
    before, lora = earlier.job.lora, job.lora
    if earlier.began_in_format == 1 and before and before.adapter and lora and not lora.extra_modules:
        lora.extra_modules = before.extra_modules  # the tables that came with an adapter then always trained
    if before and lora and lora.experts == "peft":
        lora.experts = before.experts  # earlier releases adapted them in every family
    return job


def _without_later_readings(job: Job, earlier: Job) -> None:
    """The first release read another trainer's job without these."""
    for section, _, key in (each.partition(".") for each in _LATER_READINGS):
        setattr(getattr(job, section), key, getattr(getattr(earlier, section), key))
    if (earlier.data.mode, job.data.mode) == ("auto", "windows"):  # MindSpeed's raw text
        for key in ("mode", "attend_across_documents", "predict_across_documents"):
            setattr(job.data, key, getattr(earlier.data, key))
    job.data.thinking = earlier.data.thinking if job.data.thinking == "mixed" else job.data.thinking
    for key in {"latent_norm_eps", "mtp_from_stream"} - earlier.model.overrides.keys():
        job.model.overrides.pop(key, None)
    config = job.model.overrides
    if (
        config.get("scoring_func", "softmax") == "softmax"
        and "num_experts_per_tok" in config
        and job.train.balance_bias_rate == 0
    ):
        job.train.balance_bias_rate = earlier.train.balance_bias_rate  # it moved a bias that Megatron does not read


def changes(earlier: Record, now: Record) -> list[str]:
    """What would make this a different run. A longer run and another layout would not."""
    before, after = dict(_settings(earlier.job)), dict(_settings(now.job))
    if now.steps > earlier.steps and now.job.origin.schedule_by_length:
        after = {key: value for key, value in after.items() if not key.startswith("schedule.")}
    if earlier.began_in_format == 1:  # it did not record that
        del after["model.implementation"]
    found = [f"{key} was {before[key]}, now {after[key]}" for key in after if before.get(key, after[key]) != after[key]]
    for name, old in earlier.fingerprints.items():
        if not same_fingerprint(old, now.fingerprints.get(name, old)):
            may_be_us = earlier.began_in_format == 1 and name in (TRAINING_DATA, HELD_OUT_DATA)
            found.append(f"{name} changed" + f", {OR_ITS_TOKENS}" * may_be_us)
    if now.steps < earlier.steps:
        found.append(f"the run had {earlier.steps} steps, now {now.steps}")
    return found


def asks_for_more(earlier: Record, now: Record) -> bool:
    """More steps, other test data or, after an early stop, more patience leave a finished run something to do.

    So does any change, once its last checkpoints have been deleted.
    """
    if earlier.saved_step < earlier.steps and changes(earlier, now):
        return True
    data = with_commits_of(now.job.data, earlier.job.data)  # the first release recorded no commits
    before = earlier.steps, data.test, earlier.job.train.test_batches, earlier.job.train.patience
    return before != (now.steps, now.job.data.test, now.job.train.test_batches, now.job.train.patience)


def follows_the_same(earlier: Record, now: Record) -> bool:
    """Whether the best evaluation so far is one to compare later ones with."""
    keys = {"best_metric", "keep_best", "max_answer_tokens"}
    same_keys = earlier.job.train.model_dump(include=keys) == now.job.train.model_dump(include=keys)
    return same_keys and same_fingerprint(earlier.fingerprints[HELD_OUT_DATA], now.fingerprints[HELD_OUT_DATA])


def identity(record: Record) -> dict[str, str]:
    """What two launches must share to be the same run."""
    facts = dict(_settings(record.job)) | record.fingerprints | {"the number of steps": record.steps}
    facts["the steps after which the mixture changed"] = [leg["after"] for leg in record.legs[1:]]
    return {key: str(value) for key, value in facts.items()}


def refuse_changes(run: RunFolder, found: list[str]) -> InputError:
    listed = "".join(f"\n  {change}" for change in found)
    return InputError(
        f"{run.path} holds a run of a different job:{listed}\nAdd --accept-changes to go on regardless, {_WAYS_OUT}."
    )


def checkpoint_to_resume(
    run: RunFolder, earlier: Record, model: LanguageModel, steps: int, world: World, reporter: Reporter
) -> Checkpoint | None:
    newest_first = world.from_leader(run.checkpoints.steps)[::-1]
    checkpoint = run.checkpoints.first_whole(newest_first, world, reporter.warn)
    if checkpoint is None:
        if run.checkpoints.steps() or run.model_files.exist() or earlier.parent:
            raise InputError(f"{run.path} has no whole checkpoint to go on from. Restore one, {_WAYS_OUT}.")
        return None
    if problem := misfit(checkpoint.shapes, trained_shapes(model)):
        raise InputError(f"{checkpoint.folder} does not fit this job: {problem}. Undo the change, {_WAYS_OUT}.")
    if checkpoint.progress.step > steps:
        raise InputError(
            f"{run.path} is already at step {checkpoint.progress.step}, past this job's {steps}. "
            f"Ask for more steps, {_WAYS_OUT}."
        )
    return checkpoint


def refuse_skips_in_the_past(earlier: Record, now: Record, step: int) -> None:
    if up_to(now.job.train.skip_steps, step) != up_to(earlier.job.train.skip_steps, step):
        raise InputError(
            f"train.skip_steps has a step that the run, now at step {step:,}, has trained on. "
            "To go back and skip it, use `anygauge rewind RUN --skip STEPS`."
        )


def own_progress(checkpoint: Checkpoint, record: Record) -> Progress:
    """A branch looks for a best step of its own."""
    progress = checkpoint.progress
    if record.parent and progress.step == record.parent["step"]:
        forget_best(progress)
    return progress


def refuse_redrawn_weights(earlier: Record, inputs: Inputs) -> None:
    """A checkpoint has only the weights that train. Frozen ones that no file holds are drawn again at each start."""
    seed = earlier.job.train.seed
    if inputs.spec.pretrained or not earlier.saved_step or inputs.job.train.seed == seed:
        return
    if not all(parameter.requires_grad for parameter in inputs.model.parameters()):
        raise InputError(
            "train.seed can't change in this run: its frozen weights are drawn from it, and would be replaced by "
            f"others. Keep train.seed={seed}, or start a new run from one of its checkpoints, as model.source."
        )


def warn_of_data(earlier: Record, inputs: Inputs, reporter: Reporter) -> None:
    """Where the steps to come may take other examples than the user expects."""
    step, data, past = inputs.start, inputs.job.data, list(map(DataLeg.parse, earlier.legs))
    leg, ahead = inputs.course.leg_of(step + 1), [each for each in past if each.after > step]
    if leg in ahead and leg != past[-len(ahead) - 1]:
        reporter.warn(
            f"The mixture, data or batch size that began after step {ahead[ahead.index(leg)].after:,} now applies "
            f"after step {step:,}, so the steps from there on take other examples than they did."
        )
    passed = [phase for phase in data.phases if phase.after_step <= step]
    if passed and data.weights != earlier.job.data.weights:
        reporter.warn(
            f"data.weights has no effect any more. The weights are {passed[-1].weights}, those of the phase after step "
            f"{passed[-1].after_step:,}. To change them, edit data.phases."
        )
    for name in inputs.course.reshuffled.get(step, ()):
        reporter.warn(
            f"{name} can't go on from its place, as its examples or the way they are shuffled or batched changed. "
            "So what the run has trained on may come again before the epoch ends."
        )


def _settings(job: Job) -> Iterator[tuple[str, Any]]:
    yield "the method", "LoRA" if job.lora else "full fine-tuning"
    for section in SECTIONS:
        for name, value in getattr(job, section) or ():
            key = f"{section}.{name}"
            value = "a file" if key == "data.template" and job.data.template_file else value  # it has a fingerprint
            if isinstance(value, list):
                value = [each.model_dump(exclude_none=True) if isinstance(each, BaseModel) else each for each in value]
            picks_the_best = job.train.keep_best or job.train.patience
            free = key.startswith(_NO_EFFECT_ON_WEIGHTS) or (key in _OF_AN_EVALUATION and not picks_the_best)
            if not free and key not in _COMPARED_BY_RESULT:
                yield key, sorted(value) if section == "lora" and isinstance(value, list) else value
