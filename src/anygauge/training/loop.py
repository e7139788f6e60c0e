"""The training loop."""

import hashlib
import math
import time
from dataclasses import dataclass, field

import numpy as np
import torch

from anygauge.checkpoint.store import Checkpoints, Progress
from anygauge.data.packing import micro_batches
from anygauge.job.errors import RunError
from anygauge.training.evaluation import combined_loss, evaluated_rows, score
from anygauge.training.inputs import Inputs
from anygauge.training.metrics import MetricsLog
from anygauge.training.optimizer import AdamW
from anygauge.training.reporter import Reporter
from anygauge.training.schedule import learning_rate
from anygauge.training.signals import StopRequest
from anygauge.training.skipping import FIRST_LOSS_SCALE, MOST_SKIPPED_IN_A_ROW, count_step, remedy
from anygauge.training.step import train_step

_PROBES = 3


@dataclass
class Loop:
    inputs: Inputs
    optimizer: AdamW
    micro_batch_tokens: int
    progress: Progress
    checkpoints: Checkpoints
    metrics: MetricsLog
    reporter: Reporter
    stop: StopRequest
    _unsaved: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self._job, self._model = self.inputs.job, self.inputs.model
        self._order, self._steps = self.inputs.order, self.inputs.steps
        self._scaled = self._job.train.precision == "fp16"
        if self._scaled and self.progress.loss_scale is None:
            self.progress.loss_scale = FIRST_LOSS_SCALE

    @property
    def finished(self) -> bool:
        return self.progress.step == self._steps and not self._evaluation_is_due()

    def run(self) -> None:
        """Until the last step or a stop request. Either way, the step that it ends on is saved."""
        progress = self.progress
        self.reporter.started(progress.step, self._steps)
        while True:
            if self._evaluation_is_due() and not self.stop():
                self._evaluate()
            ending = progress.step == self._steps or self.stop()
            wanted = ending or progress.best_step == progress.step or self._is_due(self._job.checkpoint.every)
            if wanted and self._unsaved and progress.step > 0:
                self._save()
            if ending:
                return
            self._step()

    def _step(self) -> None:
        job, progress, started = self._job, self.progress, time.perf_counter()
        step = progress.step + 1
        packs = list(micro_batches(self.inputs.datasets.train, self._order.at(step), self.micro_batch_tokens))
        lr = learning_rate(job.schedule, job.optimizer.lr, step, self._steps)
        scale = (progress.loss_scale if self._scaled else None) or 1.0
        if job.lora is not None and job.lora.dropout:  # seeded by the step, so a checkpoint needs no generator state
            torch.manual_seed(int(hashlib.sha256(f"{job.train.seed}/dropout {step}".encode()).hexdigest()[:15], 16))

        loss, norm = train_step(self._model, self.optimizer, packs, lr, progress.updates + 1, scale).tolist()

        applied = count_step(progress, loss, norm, self._scaled)
        tokens = sum(len(pack.tokens) for pack in packs)
        progress.tokens += tokens
        self._unsaved = True
        line = {"step": step, "loss": loss, "grad_norm": norm, "lr": lr, "tokens": tokens}
        line["tokens_per_second"] = tokens / (time.perf_counter() - started)
        line |= ({"loss_scale": scale} if self._scaled else {}) | ({} if applied else {"skipped": True})
        logged = self._is_due(job.train.log_every) or step == self._steps or not applied
        if logged:
            self.metrics.write(line)
        self.reporter.stepped(line, logged)
        if progress.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise self._failure(f"The loss or its gradient was not finite for {progress.skipped_in_a_row} steps")
        if step == self._steps and not progress.updates:
            raise self._failure("Every step was skipped, because its loss or gradient was not finite")

    def _evaluate(self) -> None:
        progress, train = self.progress, self._job.train
        scores = [
            score(self._model, dataset, evaluated_rows(dataset, train), self.micro_batch_tokens, self.stop)
            for dataset in self.inputs.datasets.held_out
        ]
        if self.stop():  # cut short; a resume takes it up again
            return
        loss = combined_loss(scores)
        progress.evaluated_step, self._unsaved = progress.step, True
        to_beat = math.inf if progress.best_loss is None else progress.best_loss
        if train.keep_best and progress.step > 0 and loss < to_beat:
            progress.best_step, progress.best_loss = progress.step, loss
        line = {"step": progress.step, "eval_loss": loss}
        self.metrics.write(line)
        self.reporter.evaluated(line)

    def _save(self) -> None:
        if not self._weights_work():
            raise self._failure(f"After step {self.progress.step} the model's loss is not finite, so it was not saved")
        self.metrics.sync()
        try:
            self.checkpoints.save(self.progress, self.optimizer.tensors())
        except OSError as error:
            raise RunError(
                f"Can't save step {self.progress.step} in {self.checkpoints.folder}: {error}.\n"
                "The earlier checkpoints are intact. Make room, and run the same command again."
            ) from None
        self.checkpoints.prune(self.progress.step, self._job.checkpoint.keep)
        self._unsaved = False

    def _weights_work(self) -> bool:
        """An update can be finite and still wreck the model; such weights must not push out a good checkpoint."""
        train = self.inputs.datasets.train
        shortest = np.argsort(train.lengths, kind="stable")[:_PROBES, None]
        return any(math.isfinite(score(self._model, train, row, self.micro_batch_tokens).loss) for row in shortest)

    def _evaluation_is_due(self) -> bool:
        step = self.progress.step
        wanted = step in (0, self._steps) or self._is_due(self._job.train.eval_every)
        return wanted and bool(self.inputs.datasets.held_out) and self.progress.evaluated_step < step

    def _is_due(self, every: int | str | None) -> bool:
        interval = self._order.steps_per_epoch if isinstance(every, str) else every
        return interval is not None and self.progress.step % interval == 0

    def _failure(self, what: str) -> RunError:
        saved = self.checkpoints.steps()
        kept = f"The last good checkpoint is {self.checkpoints.path(saved[-1])}" if saved else "Nothing was saved"
        return RunError(
            f"{what}. {kept}.\n{remedy(self._scaled)}. "
            "Then add --accept-changes to go on, or --overwrite to start again."
        )
