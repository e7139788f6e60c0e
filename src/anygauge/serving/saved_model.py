"""Opens what a user points `chat`, `eval` or `export` at: a run, a checkpoint, an adapter or a model."""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from anygauge.checkpoint.run_folder import record_of
from anygauge.data.templates.named_templates import choose_template
from anygauge.data.templates.template import Template
from anygauge.data.templates.tokenizer import load_tokenizer
from anygauge.devices.device import Compute
from anygauge.job.errors import InputError
from anygauge.job.places import cache_folder, drafting
from anygauge.kernels.dispatch import Fast
from anygauge.models.language_model import LanguageModel
from anygauge.models.low_precision import multiply_in_fp8
from anygauge.models.source import Source, checkpoint_path
from anygauge.models.spec import ModelSpec
from anygauge.models.weights.adapter import ADAPTER_CONFIG, read_base_record
from anygauge.models.weights.starting import StartingWeights
from anygauge.training.run.checkpoint_model import CheckpointModel
from anygauge.training.run.saved_spec import base_keys, checked_weights, saved_spec
from anygauge.training.trials import selection
from anygauge.training.trials.judge import Decision
from anygauge.training.trials.table import switched_on


@dataclass(frozen=True)
class SavedModel:
    source: Source
    spec: ModelSpec
    model: LanguageModel  # on the meta device until `load`
    weights: StartingWeights

    @classmethod
    def find(cls, name: str, base_model: str | None = None) -> Self:
        """A checkpoint is written as a model first. That folder goes when the result and its copies do."""
        if (checkpoint := CheckpointModel.find(name)) is None:
            return cls._in(Source.find(name, "RUN"), name, base_model)
        with ExitStack() as stack:
            folder = stack.enter_context(passing_folder())
            checkpoint.write(nullcontext(folder), base_model)
            saved = cls._in(Source(str(folder), folder), name, None)
            source = replace(saved.source, name=str(checkpoint.checkpoint.folder))
            weakref.finalize(source, stack.pop_all().close)
            return replace(saved, source=source)

    @classmethod
    def _in(cls, source: Source, name: str, base_model: str | None) -> Self:
        spec, seed = saved_spec(source, name, base_model)
        model = spec.build()
        return cls(source, spec, model, checked_weights(spec, model, seed))

    def with_predictors(self) -> Self:
        """With the layers for multi-token prediction, if its files have any. No adapter reaches them."""
        if self.weights.published is None or not self.weights.published.stores_predictors:
            return self
        spec = replace(self.spec, has_predictors=True)
        model = spec.build()
        return replace(self, spec=spec, model=model, weights=StartingWeights(spec, model, 0))

    def check_writes_text(self) -> None:
        if self.spec.is_reward_model:
            raise InputError(
                f"{self.source.name} is a reward model, which writes no text. Use it as grpo.reward_model, or open it "
                "with transformers' AutoModelForSequenceClassification."
            )

    def check_tokenizer(self) -> None:
        if not self.spec.tokenizer_source.has_tokenizer:
            raise InputError(
                f"{self.source.name} has no tokenizer. Copy one into it, or train with model.tokenizer set."
            )

    def template(self, name: str = "auto") -> Template:
        self.check_tokenizer()
        return choose_template(name, load_tokenizer(self.spec.tokenizer_source, self.spec.family.needs_bos))

    def with_fast_paths(self, compute: Compute, kernels: str, warn: Callable[[str], None]) -> tuple[Self, Decision]:
        """Ask before `load`, while the device has room for trials. `kernels` is a value of `parallel.kernels`."""
        spec = replace(self.spec, fp8=compute.fp8).with_kernels(kernels)
        saved = self if spec.family is self.spec.family else replace(self, model=spec.build())
        paths = Decision() if kernels == "plain" else selection.for_inference(saved._frozen(compute), compute, warn)
        return saved, paths

    def load(self, compute: Compute, paths: Collection[Fast] = ()) -> LanguageModel:
        with switched_on(paths, compute.device):
            self._frozen(compute).allocate(compute.device, compute.dtype)
            self.weights.load(self.model)
        return self.model

    def _frozen(self, compute: Compute) -> LanguageModel:
        if compute.fp8:
            multiply_in_fp8(self.model)
        self.model.requires_grad_(False)
        if self.spec.lora is None:  # with an adapter, what was trained in full stays wide
            self.spec.pack_frozen(self.model)
        return self.model.eval()


@contextmanager
def passing_folder() -> Iterator[Path]:
    """For a model that is needed for one command. If that is killed, the next one removes it."""
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(drafting(cache_folder() / "models"))
        except OSError as error:
            raise InputError(
                f"Can't write to {cache_folder()}: {error.strerror}. Set ANYGAUGE_CACHE to another folder."
            ) from None
        yield folder


def base_settings(adapter: str) -> dict[str, Any]:
    """The job keys that give the model which an adapter was trained over."""
    record = record_of(adapter)
    if record and record.job.lora:  # it answers even after checkpoint.keep has deleted the checkpoint
        keys, seed = record.job.model.model_dump(exclude={"tokenizer", "added_tokens"}), record.job.train.seed
    elif (record and checkpoint_path(adapter)) or not (source := Source.find(adapter, "lora.adapter")).has(
        ADAPTER_CONFIG
    ):
        raise InputError(f"lora.adapter: {adapter} is no adapter. A whole model goes in model.source.")
    else:
        keys, seed = base_keys(source, adapter), read_base_record(source).get("seed", 0)
    drawn = {"train.seed": seed} if keys.get("init") == "random" else {}
    return {f"model.{key}": value for key, value in keys.items()} | drawn
