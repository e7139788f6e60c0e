"""The training loop. Every rank runs it, and takes every decision from values that all ranks share."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from anygauge.checkpoint.store import Progress
from anygauge.data.examples import Examples
from anygauge.data.order import interval
from anygauge.devices.device import Compute
from anygauge.devices.limits import peak_flops, peak_memory
from anygauge.devices.out_of_memory import unless_out_of_memory
from anygauge.job.errors import RunError
from anygauge.job.step_ranges import has_step
from anygauge.metrics.answer import Response
from anygauge.optim.schedule import learning_rate
from anygauge.parallel.mesh import Group
from anygauge.training.batches.source import NoBatch
from anygauge.training.best import count_evaluation, is_out_of_patience
from anygauge.training.evaluation import by_source, combined_loss, combined_metrics
from anygauge.training.groups import GroupsLost, OtherJob
from anygauge.training.learner import Learner, StepPlan
from anygauge.training.reporting.efficiency import FlopCounter, tracing
from anygauge.training.reporting.metrics import Line
from anygauge.training.run.inputs import Inputs
from anygauge.training.run.watching import set_up_diagnostics
from anygauge.training.run.writer import RunWriter
from anygauge.training.signals import StopRequest
from anygauge.training.skipping import FIRST_LOSS_SCALE, MOST_SKIPPED_IN_A_ROW, count_step, remedy
from anygauge.training.steering.spikes import SpikeWatch
from anygauge.training.task import Task

T = TypeVar("T")


@dataclass
class Loop:
    """It decides when to step, evaluate, save and stop. The learner and the writer do those."""

    inputs: Inputs
    compute: Compute
    progress: Progress
    learner: Learner
    writer: RunWriter
    stop: StopRequest
    spikes: SpikeWatch
    task: Task | None = None

    def __post_init__(self) -> None:
        self._job, self._steps, self._world = self.inputs.job, self.inputs.steps, self.writer.world
        self._source, self._scaled = self.learner.source, self.compute.scales_loss
        if self._scaled and self.progress.loss_scale is None:
            self.progress.loss_scale = FIRST_LOSS_SCALE
        self._flops = FlopCounter(self.inputs.model)
        self._peak_flops = sum(self._world.gather(peak_flops(self.compute)))
        self._layers = set_up_diagnostics(self.inputs, self.learner)
        self._unsaved = False
        self._last_trained = 0  # the step, unless the weights are still those of a checkpoint
        self.stop_signal = 0  # the one that any rank has received
        self.own_tokens = 0

    @property
    def finished(self) -> bool:
        return self.stops_early or (self.progress.step == self._steps and not self._evaluation_is_due())

    @property
    def stops_early(self) -> bool:
        return self.progress.step < self._steps and is_out_of_patience(self.progress, self._job.train)

    def run(self) -> None:
        """Until the last step or a stop request. Either way, the step that it ends on is saved."""
        progress, saver = self.progress, self.writer.saver
        self.writer.reporter.started(progress.step, self._steps)
        with closing(saver), closing(self.learner), self._saving_on_failure():
            while True:
                if self._evaluation_is_due() and not self.stop_signal:
                    self._evaluate()
                if self._world.size == 1:  # several ranks agree on a stop within a step
                    self.stop_signal = self.stop_signal or self.stop.signal_number
                ending = progress.step == self._steps or bool(self.stop_signal) or self.stops_early
                if ending or self._checkpoint_is_due():
                    self._save(ending)
                if ending:
                    return saver.wait()
                saver.check()
                if self._skips(progress.step + 1):
                    self._pass_over_step()
                else:
                    self._try_step()

    def test(self) -> None:
        if sets := self.inputs.datasets.test:
            with self._saving_on_failure():
                line, _ = self._scores("test", sets, self._job.train.test_batches, lambda: False)
            self.writer.log_evaluation(line)

    def _skips(self, step: int) -> bool:
        return has_step(self._job.train.skip_steps, step)

    def _pass_over_step(self) -> None:
        self.progress.step, self._unsaved = self.progress.step + 1, True
        self.writer.metrics.write({"step": self.progress.step, "tokens": 0, "data_skipped": True})

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except NoBatch as error:
            self._save(ending=True)
            raise RunError(f"{error}\n{self.writer.what_is_kept()} Mend it, and run the same command again.") from None

    def _try_step(self) -> None:
        """Only with several replica groups can a step be put off, or be another than the next."""
        progress, before = self.progress, self.progress.step
        try:
            replicas = self.learner.groups.meet()
            if progress.step != before:
                self._unsaved, self._last_trained = True, progress.step
            trace = self.writer.folder.traces / f"step-{progress.step + 1}-rank-{self._world.rank}.json"
            with tracing(trace) if progress.step + 1 in self._job.train.profile_steps else nullcontext():
                if replicas is None or not self._step(replicas):
                    self._agree_on_stopping()
        except (GroupsLost, OtherJob):
            self._save(ending=True)
            raise

    def _step(self, replicas: Group) -> bool:
        job, progress, step, started = self._job, self.progress, self.progress.step + 1, time.perf_counter()
        rate = partial(learning_rate, step=step, steps=self._steps, examples_after=self._source.examples_after)
        lr = rate(job.schedule, job.optimizer.lr)
        self.learner.optimizer.set_own_rates(job.schedule, rate)
        scale = (progress.loss_scale if self._scaled else None) or 1.0
        plan = StepPlan(step, self._steps - step, progress.updates + 1, lr, scale, replicas)
        metrics = self.learner.engine.metrics
        metrics.layers = self._layers if self._is_due(job.train.log_layers_every, step) else None
        batch, waited, figures = self._with_room(partial(self.learner.step, plan), f"in step {step:,}")
        if not figures:
            return False

        computed = time.perf_counter()
        bad_data = step < self._steps and not self._skips(step + 1) and self._source.problem_ahead() is not None
        waited += time.perf_counter() - computed
        own = (self.stop.signal_number, bad_data, peak_memory(self.compute.device), waited)
        signal, any_bad_data, memory, waited = self._world.largest(*own)
        loss, norm, seconds = figures.pop("loss"), figures.pop("grad_norm"), time.perf_counter() - started
        applied = count_step(progress, loss, norm, self._scaled)
        progress.tokens += batch.tokens
        self.own_tokens += sum(pack.real_tokens for pack in batch.packs)
        self.stop_signal, self._unsaved, self._last_trained = int(signal), True, step

        absent = {name for name in metrics.sources.names if math.isnan(figures[name]) and math.isfinite(loss)}
        figures = {name: value for name, value in figures.items() if name not in absent}
        line: Line = {"step": step, "loss": loss, "grad_norm": norm, "lr": lr, "tokens": batch.tokens, **figures}
        flops = self._flops.flops(batch.lengths, batch.trained_tokens)
        line |= {"tokens_per_second": batch.tokens / seconds, "mfu": flops / seconds / self._peak_flops / replicas.size}
        line |= {"peak_memory_bytes": int(memory), "data_wait_seconds": waited}
        line |= ({"loss_scale": scale} if self._scaled else {}) | ({} if applied else {"skipped": True})
        line |= {"groups": replicas.size} if job.launch.groups > 1 else {}
        is_telling = step == self._steps or not applied or metrics.layers is not None
        self.writer.log_step(line, self._is_due(job.train.log_every, step) or is_telling)

        if self.spikes.rewinds(progress, loss):
            self._unsaved, self._last_trained = False, 0
            return True
        if progress.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise self._diverged(f"The loss or its gradient was not finite for {progress.skipped_in_a_row} steps")
        if any_bad_data:
            self._save(ending=True)
            problem = next(filter(None, self._world.gather(self._source.problem_ahead())))
            raise RunError(f"Can't read the data of step {step + 1}: {problem}\nStep {step} was saved.")
        if step == self._steps and not progress.updates:
            raise self._diverged("Every step was skipped, because its loss or gradient was not finite")
        return True

    def _evaluate(self) -> None:
        progress, train = self.progress, self._job.train
        line, answers = self._scores("eval", self.inputs.datasets.held_out, train.eval_batches, self._agree_on_stopping)
        if self.stop_signal:  # cut short; a resume takes it up again
            return
        progress.evaluated_step, self._unsaved = progress.step, True
        count_evaluation(progress, line, train)
        self.writer.log_evaluation(line)
        self.writer.keep_answers(answers, progress)

    def _scores(
        self, prefix: str, datasets: list[Examples], batches: int | None, stop: Callable[[], bool]
    ) -> tuple[Line, dict[str, list[Response]]]:
        """A line of the metrics, and the answers to each source."""
        scores, answers = {}, {}
        for name, dataset, rows in by_source(datasets, batches, self._job.train.batch_size):
            scores[name] = self._with_room(partial(self.learner.score, dataset, rows, stop), "in an evaluation")
            if self.task:
                work = partial(self.learner.answers, self.task, dataset, rows, self._world, stop)
                answers[name] = self._with_room(work, "in an evaluation")
        figures = {"loss": combined_loss(list(scores.values()))} | combined_metrics(list(scores.values()))
        figures |= {f"loss/{name}": each.loss for name, each in scores.items() if len(scores) > 1}
        figures |= self._task_scores(self.task, answers) if self.task else {}
        return {"step": self.progress.step} | {f"{prefix}_{key}": value for key, value in figures.items()}, answers

    def _task_scores(self, task: Task, answers: dict[str, list[Response]]) -> dict[str, float]:
        """One rank scores, since a user's function may give each another result."""

        def score() -> dict[str, float] | RunError:
            try:
                return task.scores_by_source(answers)
            except RunError as error:  # raised here, it would leave the other ranks waiting
                return error

        if isinstance(figures := self._world.from_leader(score), RunError):
            raise NoBatch(str(figures))
        return figures

    def _save(self, ending: bool) -> None:
        """If there is anything new. Wrecked weights must not push out a good checkpoint."""
        step = self.progress.step
        if self._unsaved and step > 0:
            if not self._with_room(self._weights_work, "before a checkpoint"):
                raise self._diverged(f"After step {step} the model's loss is not finite, so it was not saved")
            self._write_checkpoint(ending)

    def _weights_work(self) -> bool:
        return not self._last_trained or self.learner.weights_work(self._last_trained)

    def _write_checkpoint(self, ending: bool) -> None:
        self.writer.save(self.progress, self.learner.tensors(self.progress.step), ending)
        self._unsaved = False

    def _with_room(self, work: Callable[[], T], when: str) -> T:
        """Work that runs out of memory is done again in smaller micro-batches, or else the run saves what it can."""
        learner, step = self.learner, self.progress.step
        while (result := unless_out_of_memory(work)) is None:
            if (can_go_on := learner.abandon()) and learner.shrink(when):
                continue
            if self._world.size == 1 and not learner.optimizer.updating and self._unsaved and step > 0:
                is_wrecked = can_go_on and unless_out_of_memory(self._weights_work) is False
                if not is_wrecked:
                    self._write_checkpoint(ending=True)
            raise learner.retreat.failure(when, self.writer.what_is_kept(together=False))
        return result

    def _agree_on_stopping(self) -> bool:
        self.stop_signal = int(self._world.largest(self.stop.signal_number)[0])
        return bool(self.stop_signal)

    def _checkpoint_is_due(self) -> bool:
        step = self.progress.step
        for_a_rewind = step == 1 and bool(self._job.train.spike_sigmas)
        wanted = self.progress.best_step == step or self.writer.spared.is_milestone(step) or for_a_rewind
        return wanted or self._is_due(self._job.checkpoint.every, step)

    def _evaluation_is_due(self) -> bool:
        step = self.progress.step
        wanted = step in (0, self._steps) or self._is_due(self._job.train.eval_every, step)
        return wanted and bool(self.inputs.datasets.held_out) and self.progress.evaluated_step < step

    def _is_due(self, every: float | str | None, step: int) -> bool:
        if isinstance(every, str):
            return step > 0 and int(self._source.epochs_after(step)) > int(self._source.epochs_after(step - 1))
        return every is not None and step % interval(every, self._steps) == 0

    def _diverged(self, what: str) -> RunError:
        return RunError(
            f"{what}. {self.writer.what_is_kept()}\n{remedy(self._scaled)}. "
            "Then add --accept-changes to go on, or --overwrite to start again."
        )
