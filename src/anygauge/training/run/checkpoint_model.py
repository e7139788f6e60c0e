"""Makes of a checkpoint the `model/` that its run would have written at that step."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError

from anygauge.checkpoint.run_folder import Record, RunFolder, record_of
from anygauge.checkpoint.store import WEIGHTS, Checkpoint, DamagedCheckpoint
from anygauge.data.templates.tokenizer import CHAT_TEMPLATE_FILE
from anygauge.job.errors import InputError, first_line
from anygauge.job.hashes import name_of, same_fingerprint
from anygauge.models.source import checkpoint_path
from anygauge.models.spec import ModelSpec
from anygauge.models.weights.published import misfit
from anygauge.models.weights.starting import BASE_WEIGHTS, StartingWeights
from anygauge.parallel.placement import trained_shapes
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.data_facts import data_facts
from anygauge.training.run.inputs import config_fingerprint, data_reader, gather_inputs
from anygauge.training.run.model_folder import write_model_folder
from anygauge.training.run.model_spec import find_spec


@dataclass(frozen=True)
class CheckpointModel:
    run: RunFolder
    record: Record
    checkpoint: Checkpoint

    @classmethod
    def find(cls, name: str) -> Self | None:
        """Nothing, if the name is not of the form RUN/checkpoints/step-N."""
        if (path := checkpoint_path(name)) is None or (record := record_of(name)) is None:
            return None
        run = RunFolder(path.parent.parent)
        try:
            return cls(run, record, Checkpoint(path))
        except DamagedCheckpoint as damage:
            raise _unusable(run, path, damage) from None

    @property
    def digest(self) -> str:
        return name_of([self.checkpoint.checksums, self.record.fingerprints])

    def write(self, new_folder: AbstractContextManager[Path], base: str | None = None) -> None:
        """`base` replaces the model that an adapter was trained over."""
        record, checkpoint = replace(self.record, job=self.record.job.model_copy(deep=True)), self.checkpoint
        job = record.job
        if base and job.lora:
            job.model.source, job.model.revision = base, None
        try:
            spec = find_spec(job, record.began_in_format == 1)
            start = StartingWeights(spec, spec.build(), job.train.seed)
            self._check_start(start)
            has_tokenizer = spec.tokenizer_source.has_tokenizer
            template = data_reader(job.data, spec, Reporter(), record).template() if has_tokenizer else None
        except InputError as error:
            raise InputError(f"{checkpoint.folder} needs the model that its run started from.\n{error}") from None
        record.data_facts = record.data_facts or self._facts_of_first_release(record, spec)
        try:
            checkpoint.verify(role=WEIGHTS)
            write_model_folder(new_folder, record, template, checkpoint, start)
        except DamagedCheckpoint as damage:
            raise _unusable(self.run, checkpoint.folder, damage) from None
        except (OSError, SafetensorError) as error:
            if checkpoint.folder.exists():
                raise
            raise _unusable(self.run, checkpoint.folder, error) from None
        finally:
            start.close()

    def _check_start(self, start: StartingWeights) -> None:
        """Of what the run started from, all that still has a part in the result must be as it was."""
        spec, trained = start.spec, self.checkpoint.shapes
        if problem := misfit(trained, trained_shapes(start.model)):
            raise InputError(f"The checkpoint does not fit {spec.source.name}: {problem}. Restore that model.")
        now = config_fingerprint(spec) if spec.lora is None else {}
        is_whole = all(each.pieces[0].name in trained for each in start.published_tensors().values())
        if not is_whole or start.published is None or next(start.published.carried(torch.float32), None):
            now |= start.fingerprints()
        if not (spec.adapter and spec.adapter.tables.frozen):  # the checkpoint has all else of a continued adapter
            now = {name: now[name] for name in now if name == BASE_WEIGHTS or "adapter" not in name}
        for name, fingerprint in now.items():
            if not same_fingerprint(self.record.fingerprints.get(name, fingerprint), fingerprint):
                raise InputError(f"Since then, {name} changed, in {spec.source.name} or its adapter. Restore that.")

    def _facts_of_first_release(self, record: Record, spec: ModelSpec) -> dict[str, Any]:
        """It noted none. Without the data, `model/` or else the token count tells whether the run trained on chats."""
        try:
            return data_facts(gather_inputs(record.job, Reporter(), spec, record).datasets)
        except InputError:
            data = record.job.data
            files = [Path(each.source) for each in data.entries("train")]
            fills_windows = self.checkpoint.progress.tokens % data.seq_len == 0
            chats = data.mode not in ("windows", "blocks", "joined") and not (data.mode == "auto" and fills_windows)
            if self.run.model_files.exist():
                chats = (self.run.model / CHAT_TEMPLATE_FILE).exists()
            return {"files": [file.name for file in files], "examples": None, "chats": chats, "thinks": False}


def _unusable(run: RunFolder, path: Path, cause: Exception) -> InputError:
    steps = [step for step in run.checkpoints.steps() if run.checkpoints.path(step) != path]
    names = ", ".join(run.checkpoints.path(step).name for step in steps[-50:])
    others = f"The run has {'..., ' * (len(steps) > 50)}{names}." if steps else "The run has no other checkpoint."
    if path.exists():
        return InputError(f"The checkpoint {path} is damaged: {first_line(cause)}. {others}")
    return InputError(f"There is no checkpoint {path}. {others} A run deletes all but the latest checkpoint.keep.")
