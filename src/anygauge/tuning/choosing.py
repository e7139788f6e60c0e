"""From a model and its data to a whole job, with a reason for each choice. What the user has set stays."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from anygauge.checkpoint.run_folder import RunFolder
from anygauge.data.datasets.dataset import Datasets
from anygauge.data.datasets.pairs import Pairs
from anygauge.data.datasets.rows import Rows
from anygauge.data.formats.conversation import Message, RowError
from anygauge.data.templates.template import Template
from anygauge.job.errors import InputError
from anygauge.job.load import build_job, run_folder, with_rivals_cleared
from anygauge.job.schema import Job
from anygauge.job.section import split_commas
from anygauge.models.spec import ModelSpec
from anygauge.planning.planner import Planner
from anygauge.serving.starting_model import opened, start_names
from anygauge.training.reporting.reporter import Facts, Reporter
from anygauge.training.run.inputs import Inputs, data_reader, gather_inputs
from anygauge.training.run.model_spec import find_spec
from anygauge.tuning import rules
from anygauge.tuning.reading import read_sample
from anygauge.tuning.tasks import kind_of

_LONGEST_ROW, _WINDOW = 32_768, 1024
_SHORTEST_TO_FIT = 512
_MOST_ROWS_COMPARED = 200_000
_PLAIN_TEXT = (
    f"plain text, in windows of up to {_WINDOW:,} tokens. "
    "To learn a column as the answer instead, set 'data.columns={instruction: QUESTION, output: ANSWER}'"
)
_HELD_OUT = ("data.val", "data.val_size")
_LENGTH = ("train.epochs", "train.steps", "train.tokens", "train.examples")


class Chooser:
    def __init__(self, model: str, data: str, given: dict[str, Any], reporter: Reporter) -> None:
        self._given, self._reporter = with_rivals_cleared(given), reporter
        self._chosen: dict[str, Any] = {"model.source": model, "data.train": data, "lora": {}}
        self._chosen["output"] = "runs/" + (
            re.sub(r"[^\w-]+", "-", Path(data).name.partition(".")[0]).strip("-") or "tuned"
        )
        self._starts: dict[str, str] = {}  # a checkpoint has to be read from a copy while we choose
        self._longest = _WINDOW  # example, rounded up to a power of two
        self.reasons: Facts = []

    def choose(self, overwrite: bool) -> Job:
        with opened(self._draft) as readable:
            self._starts = start_names(readable)
            self._choose_all(readable, overwrite)
            self._starts = {}
        return self._job

    def _choose_all(self, job: Job, overwrite: bool) -> None:
        if job.train.method not in ("auto", "sft", "dpo"):
            raise InputError(f"tune has no rules for train.method={job.train.method}. Use `anygauge train`.")
        spec = find_spec(job)
        reader = data_reader(job.data, spec, self._reporter)
        sample = read_sample(reader.sources("train")[0])
        if sample.columns:
            self._chosen["data.columns"] = {**job.data.columns, **sample.columns}
            self._given = {key: value for key, value in self._given.items() if not key.startswith("data.columns")}
            self.reasons.append(
                ("Columns", ", ".join(f"{sample.columns[ours]!r} as the {ours}" for ours in sample.columns))
            )
        kind = kind_of(sample.answers) if sample.answers else None
        if kind and kind.system and not self._sets("data.system") and _takes_a_system_text(reader.template()):
            self._choose(
                "System text", f"{kind.system!r}, so that the untrained model has a fair try", system=kind.system
            )
        inputs = self._choose_length(spec, sample.is_plain_text)
        self._choose_held_out(len(inputs.datasets.train), sample.is_plain_text)
        inputs = gather_inputs(self._draft, Reporter(), spec)
        self._choose_steps(inputs)
        if repeated := _also_trained(inputs.datasets):
            self.reasons.append(("Repeats", f"{repeated:,} held-out rows are also trained, which flatters the score"))
        if inputs.datasets.held_out:
            if kind and not self._sets("train.metrics") and _can_be_scored(inputs.job):
                self._chosen["train.metrics"] = kind.metrics
            self._choose_evaluations(kind.answers if kind else "")
        self._choose_memory(overwrite)

    @property
    def _job(self) -> Job:
        return build_job({}, self._chosen | self._given | self._starts)

    @property
    def _draft(self) -> Job:
        """Without the keys that need held-out data, which may not be chosen yet."""
        later = ("metrics", "best_metric", "keep_best", "eval_every", "patience")
        settings = self._chosen | self._given | self._starts
        return build_job({}, {key: settings[key] for key in settings if key.removeprefix("train.") not in later})

    def _sets(self, *keys: str) -> bool:
        return any(key in self._given for key in keys)

    def _choose(self, label: str, reason: str, **data: Any) -> None:
        self._chosen |= {f"data.{key}": value for key, value in data.items()}
        self.reasons.append((label, reason))

    def _choose_length(self, spec: ModelSpec, is_plain_text: bool) -> Inputs:
        """If no row is to be cut, the limit stays as it is: it costs no memory, and another would tokenize again."""
        most = min(spec.config.max_positions or _LONGEST_ROW, _LONGEST_ROW)
        in_windows = is_plain_text or self._draft.data.mode in ("packs", "windows", "blocks")
        self._chosen["data.seq_len"] = min(most, _WINDOW) if in_windows else most
        if is_plain_text:
            self.reasons.append(("Data", _PLAIN_TEXT))
        inputs = gather_inputs(self._draft, self._reporter, spec)
        if in_windows or self._sets("data.seq_len"):
            return inputs
        lengths = np.concatenate([each.lengths(np.arange(len(each))) for each in inputs.datasets.all])
        longest = max(file.tally.longest_uncut for file in inputs.datasets.token_files)
        if longest <= (length := rules.sequence_length(lengths, most)):
            self.reasons.append(("Length", f"every row whole: the longest has {longest:,} tokens"))
        else:
            why = "the most that tune gives this model" if length == most else "which cuts only the few longest rows"
            self._choose("Length", f"up to {length:,} tokens, {why}. The longest has {longest:,}", seq_len=length)
        self._longest = length
        return inputs

    def _choose_held_out(self, rows: int, is_plain_text: bool) -> None:
        if self._sets(*_HELD_OUT):
            return
        if rows < rules.FEWEST_ROWS:
            raise InputError(
                f"The data has {rows} examples, too few to hold some out for a score. Give {rules.FEWEST_ROWS} or "
                "more, and better 50; or name other rows with data.val=FILE; or set data.val_size=0 for no score."
                + f"\nIt was read as {_PLAIN_TEXT}"
                * is_plain_text
            )
        count = rules.held_out_rows(rows)
        self._choose("Held out", f"{count:,} of {rows:,} examples, which are scored and never trained", val_size=count)

    def _choose_steps(self, inputs: Inputs) -> None:
        examples, width = inputs.datasets.train, inputs.spec.config.hidden
        on_pairs, adapts = isinstance(examples, Pairs), inputs.job.lora is not None
        self._chosen["optimizer.lr"] = rate = rules.learning_rate(width, adapts, on_pairs)
        self._chosen["schedule.warmup_ratio"] = rules.WARMUP_RATIO
        if not self._sets("optimizer.lr"):
            why = "as published for DPO" if on_pairs else f"for a width of {width:,}: a narrower model takes more"
            self.reasons.append(("Rate", f"{rate:g}, {why}"))
        self._chosen["train.batch_size"] = rules.batch_size(len(examples))
        batch = self._draft.train.batch_size
        self._chosen["train.epochs"] = epochs = rules.epochs(len(examples), batch)
        if not self._sets("train.batch_size"):
            self.reasons.append(("Batch", f"{batch} examples, for {len(examples):,} to train on"))
        self._steps = replace(inputs, job=self._draft).steps
        if not self._sets(*_LENGTH):
            why = "a model needs about a hundred to learn a task" if epochs > 1 else "this much data needs no repeating"
            self.reasons.append(("Epochs", f"{epochs}, which makes {self._steps:,} steps: {why}"))

    def _choose_evaluations(self, answers: str) -> None:
        every = rules.steps_between_evaluations(self._steps)
        self._chosen |= {"train.eval_every": every, "checkpoint.every": every, "train.keep_best": True}
        self._chosen["train.best_metric"] = next(iter(_listed(self._chosen | self._given)), "loss")
        train = self._job.train
        kept = f". The step with the best {train.best_metric} is kept" * train.keep_best
        why = f", as the answers are {answers}" if "train.metrics" in self._chosen else ""
        self.reasons.append(("Score", f"{' and '.join(train.metrics) or 'the loss'}{why}{kept}"))

    def _choose_memory(self, overwrite: bool) -> None:
        """A run that has begun keeps its choices, as the free memory may differ now."""
        job = self._job
        if earlier := None if overwrite else RunFolder(run_folder(job)).read_record():
            if earlier.job.model.quantization and job.lora:
                self._chosen["model.quantization"] = earlier.job.model.quantization
            self._chosen["data.seq_len"] = min(job.data.seq_len, earlier.job.data.seq_len)
            return
        if job.lora is None:
            return
        fits, hardware = self._fits()
        method = f"LoRA of rank {job.lora.rank}, which fits on {hardware} without 4-bit weights"
        if not fits or job.model.quantization:
            method = f"{'QLoRA' if job.model.quantization else 'LoRA'} of rank {job.lora.rank}"
        if not fits and not self._sets("model.quantization") and job.train.precision != "fp8":
            self._chosen["model.quantization"] = "nf4"
            fits, method = self._fits()[0], f"QLoRA, with the model in 4 bits, as LoRA does not fit on {hardware}"
        self.reasons.insert(0, ("Method", method))
        whole, length = job.data.seq_len, self._longest
        while not fits and not self._sets("data.seq_len") and length > _SHORTEST_TO_FIT:
            self._chosen["data.seq_len"] = length = length // 2
            fits = self._fits()[0]
        if not fits:  # `train` then says what would
            self._chosen["data.seq_len"] = whole
        if fits and length < self._longest:
            self.reasons = [each for each in self.reasons if each[0] != "Length"]
            self.reasons.append(("Length", f"up to {length:,} tokens, as longer rows do not fit on {hardware}"))

    def _fits(self) -> tuple[bool, str]:
        planner = Planner(self._job, None, Reporter())
        return planner.outcome.choice.fits, planner.forecast.hardware.name


def _also_trained(datasets: Datasets) -> int:
    if not isinstance(train := datasets.train, Rows) or len(train) > _MOST_ROWS_COMPARED:
        return 0
    trained = {hash(train[row][0].tobytes()) for row in range(len(train))}
    return sum(hash(each[row][0].tobytes()) in trained for each in datasets.held_out for row in range(len(each)))


def _listed(settings: dict[str, Any]) -> list[str]:
    return split_commas(settings.get("train.metrics") or [])


def _can_be_scored(job: Job) -> bool:
    return job.data.train_on != "all" and job.data.mode in ("auto", "rows") and job.parallel.can_generate


def _takes_a_system_text(template: Template) -> bool:
    try:
        return "Listed" in template.tokenizer.decode(
            template.prompt([Message("system", "Listed"), Message("user", "?")])
        )
    except RowError:
        return False
