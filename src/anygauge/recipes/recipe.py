"""The four functions of every recipe. Their arguments and defaults are those of NeMo's Mamba-2 370M recipe."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from anygauge.job.errors import InputError
from anygauge.job.launch_keys import LaunchSection
from anygauge.job.load import build_job
from anygauge.job.places import PathLike
from anygauge.job.schema import Job, ModelSection, ParallelSection
from anygauge.job.train_keys import TrainSection

T = TypeVar("T")

_ADAM = {"betas": (0.9, 0.95), "eps": 1e-5, "weight_decay": 0.1, "clip_norm": 1.0}
_SQUAD = "rajpurkar/squad"


class Trainer(NamedTuple):
    """Three sections of a Job."""

    train: TrainSection
    parallel: ParallelSection
    launch: LaunchSection


@dataclass(frozen=True)
class Recipe:
    preset: str
    published: str | None = None  # the weights that fine-tuning starts from
    tokenizer: str | None = None  # if those come without one
    defaults: dict[str, Any] = field(default_factory=dict)  # of `trainer` and `pretrain_recipe`
    finetuning_defaults: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # job keys, for all functions
    pretraining_settings: dict[str, Any] = field(default_factory=dict)

    def model(self, tokenizer_model: PathLike | None = None) -> ModelSection:
        """The model, with random weights."""
        return _checked({"model.source": self.preset, "model.init": "random", "model.tokenizer": tokenizer_model}).model

    def pretrain_recipe(
        self,
        dir: PathLike | None = None,
        name: str = "default",
        *,
        tokenizer_model: PathLike | None = None,
        num_nodes: int = 1,
        num_gpus_per_node: int = 8,
        tensor_parallelism: int = 1,
        pipeline_parallelism: int = 1,
        max_steps: int = 100,
        val_check_interval: int = 100,
        limit_test_batches: int = 50,
        limit_val_batches: int = 32,
        log_every_n_steps: int = 10,
        seq_length: int = 4096,
        gbs: int = 8,
        mbs: int = 1,
    ) -> Job:
        """Pre-training into the folder `dir`/`name`, on mock data until `data.train` is changed."""
        ranks = _ranks(num_nodes, num_gpus_per_node, tensor_parallelism, pipeline_parallelism)
        steps = _steps(max_steps, val_check_interval, limit_test_batches, limit_val_batches, log_every_n_steps)
        own = {
            "output": Path(dir or f"runs/{self.preset}.pretrain", name),
            "model": self.model(tokenizer_model).model_dump(),
            "data": {"train": "mock", "val_size": 0.01, "test_size": 0.01},
            "optimizer": {"lr": 3e-4, **_ADAM},
            "schedule": {"warmup_steps": 2000, "warmup_from_zero": False, "min_lr": 3e-5},
            "checkpoint": {"milestone_every": 10_000},
        }
        batches = _batches(seq_length, gbs, mbs, val_check_interval)
        return build_job(own, ranks | steps | batches | self.settings | self.pretraining_settings)

    def finetune_recipe(
        self,
        dir: PathLike | None = None,
        name: str = "default",
        *,
        resume_path: PathLike | None = None,
        tokenizer_model: PathLike | None = None,
        num_nodes: int = 1,
        num_gpus_per_node: int = 8,
        tensor_model_parallel_size: int = 1,
        pipeline_model_parallel_size: int = 1,
        seq_length: int = 4096,
        max_steps: int = 100,
        val_check_interval: int = 100,
        limit_test_batches: int = 50,
        limit_val_batches: int = 32,
        log_every_n_steps: int = 10,
        gbs: int = 8,
        mbs: int = 1,
        peft_scheme: str | None = "none",
    ) -> Job:
        """Fine-tuning on SQuAD, from the weights at `resume_path` or else the published ones. It reads no file."""
        if (scheme := str(peft_scheme).lower()) not in ("none", "lora"):
            raise InputError(f"peft_scheme can't be {peft_scheme!r}. Choose 'none' or 'lora'.")
        ranks = _ranks(num_nodes, num_gpus_per_node, tensor_model_parallel_size, pipeline_model_parallel_size)
        steps = _steps(max_steps, val_check_interval, limit_test_batches, limit_val_batches, log_every_n_steps)
        own = {
            "output": Path(dir or f"runs/{self.preset}.finetune", name),
            "model": {
                "source": resume_path or self.published or f"runs/{self.preset}.pretrain/default",
                "tokenizer": tokenizer_model or (None if resume_path else self.tokenizer),
            },
            "data": {"train": _SQUAD, "template": "plain", "val_size": 0.05, "test_size": 0.01},
            "lora": {} if scheme == "lora" else None,
            "optimizer": {"lr": 1e-4 if scheme == "lora" else 5e-6, **_ADAM},
            "schedule": {"warmup_steps": 50, "warmup_from_zero": False},
        }
        return build_job(own, ranks | steps | _batches(seq_length, gbs, mbs, val_check_interval) | self.settings)

    def trainer(
        self,
        *,
        tensor_parallelism: int = 1,
        pipeline_parallelism: int = 1,
        pipeline_parallelism_type: object = None,
        virtual_pipeline_parallelism: int | None = None,
        context_parallelism: int = 1,
        sequence_parallelism: bool = False,
        num_nodes: int = 1,
        num_gpus_per_node: int = 8,
        max_steps: int = 100,
        val_check_interval: int = 100,
        limit_test_batches: int = 50,
        limit_val_batches: int = 32,
        log_every_n_steps: int = 10,
    ) -> Trainer:
        """The steps, the layout and the ranks. Stages exchange the stream in its own type, whatever is asked."""
        layout = {
            "parallel.ring": context_parallelism,
            "parallel.sequence": sequence_parallelism,
            "parallel.pipeline_schedule": "interleaved" if (virtual_pipeline_parallelism or 1) > 1 else "1f1b",
        }
        ranks = _ranks(num_nodes, num_gpus_per_node, tensor_parallelism, pipeline_parallelism)
        steps = _steps(max_steps, val_check_interval, limit_test_batches, limit_val_batches, log_every_n_steps)
        job = _checked(ranks | steps | self.settings | layout | {"train.batch_size": self.defaults.get("gbs", 8)})
        return Trainer(job.train, job.parallel, job.launch)


class RecipeModule(ModuleType):
    """It is registered as a module, so that `from anygauge.recipes.NAME import pretrain_recipe` works."""

    def __init__(self, title: str, recipe: Recipe) -> None:
        super().__init__(f"anygauge.recipes.{recipe.preset}", f"{title}.")
        self.__spec__ = ModuleSpec(self.__name__, None)
        self.model = recipe.model
        self.trainer = _with_defaults(recipe.trainer, recipe.defaults)
        self.pretrain_recipe = _with_defaults(recipe.pretrain_recipe, recipe.defaults)
        self.finetune_recipe = _with_defaults(recipe.finetune_recipe, recipe.finetuning_defaults)
        self.__all__ = ["model", "trainer", "pretrain_recipe", "finetune_recipe"]
        sys.modules[self.__name__] = self


def deepseek(preset: str, published: str) -> Recipe:
    return Recipe(
        preset,
        published,
        defaults={"num_nodes": 128, "gbs": 3072},
        settings={"parallel.expert": 64},
        pretraining_settings={"optimizer.lr": 2.2e-4, "schedule.min_lr": 2.2e-5},
        finetuning_defaults={"num_nodes": 64, "gbs": 512},
    )


def tiny(preset: str) -> Recipe:
    """About a minute on a laptop, one token per byte."""
    sizes = {"num_gpus_per_node": "auto", "mbs": 4, "limit_val_batches": 4, "limit_test_batches": 4}
    rates = {"optimizer.lr": 3e-3, "schedule.min_lr": 3e-4, "schedule.warmup_steps": 10, "train.precision": "auto"}
    finetuning = sizes | {"seq_length": 1024, "max_steps": 50, "mbs": 1}  # room for a SQuAD paragraph
    return Recipe(preset, defaults=sizes | {"seq_length": 128}, finetuning_defaults=finetuning, settings=rates)


def _ranks(nodes: int, procs: int, tensor: int, pipeline: int) -> dict[str, Any]:
    return {"launch.nodes": nodes, "launch.procs": procs, "parallel.tensor": tensor, "parallel.pipeline": pipeline}


def _steps(steps: int, eval_every: int, test_batches: int, eval_batches: int, log_every: int) -> dict[str, Any]:
    keys = {"steps": steps, "eval_every": eval_every, "test_batches": test_batches, "eval_batches": eval_batches}
    return {f"train.{key}": value for key, value in (keys | {"log_every": log_every, "precision": "bf16"}).items()}


def _batches(length: int, examples: int, at_once: int, save_every: int) -> dict[str, Any]:
    sizes = {"data.seq_len": length, "train.batch_size": examples, "parallel.micro_batch_tokens": at_once * length}
    return sizes | {"checkpoint.every": save_every}


def _checked(keys: dict[str, Any]) -> Job:
    """A whole job around some keys, so that a bad value is told as in any other job."""
    return build_job({"model": {"source": "any"}, "data": dict.fromkeys(("train", "val", "test"), "mock")}, keys)


def _with_defaults(function: Callable[..., T], defaults: dict[str, Any]) -> Callable[..., T]:
    taken = {key: value for key, value in defaults.items() if key in inspect.signature(function).parameters}
    changed = update_wrapper(partial(function, **taken), function)
    del changed.__wrapped__  # or `help` would show the old defaults
    return changed
