"""Everything that a job names, found and checked before any weight is loaded."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from anygauge.data.dataset import Datasets, load_datasets
from anygauge.data.named_templates import choose_template
from anygauge.data.order import Order, share
from anygauge.data.template import Template
from anygauge.data.tokenizer import load_tokenizer
from anygauge.job.schema import Job
from anygauge.models.blueprint import Blueprint
from anygauge.models.decoder import Decoder
from anygauge.training.reporter import Reporter

TRAINING_DATA, HELD_OUT_DATA = "the training data", "the held-out data"


@dataclass(frozen=True)
class Inputs:
    job: Job  # resolved: it names the same things from any directory
    blueprint: Blueprint
    model: Decoder  # on the meta device until it is allocated
    template: Template
    datasets: Datasets

    @property
    def order(self) -> Order:
        job = self.job
        return Order(len(self.datasets.train), job.train.batch_size, job.train.seed, job.data.shuffle)

    @property
    def steps(self) -> int:
        return self.job.train.steps or share(self.job.train.epochs, self.order.steps_per_epoch)

    def fingerprints(self) -> dict[str, str | None]:
        config = json.dumps(self.blueprint.published_config, sort_keys=True)
        return {
            "the model's config.json": hashlib.sha256(config.encode()).hexdigest(),
            TRAINING_DATA: self.datasets.train.fingerprint(),
            HELD_OUT_DATA: " ".join(dataset.fingerprint() for dataset in self.datasets.held_out) or None,
        }


def gather_inputs(job: Job, reporter: Reporter) -> Inputs:
    blueprint = Blueprint.find(job.model, job.lora)
    model = blueprint.build()
    template = choose_template(job.data.template, load_tokenizer(blueprint.tokenizer_source))
    datasets = load_datasets(job.data, job.train.seed, template, model.shape.vocabulary, reporter.tokenizing)
    return Inputs(_resolved(job, blueprint), blueprint, model, template, datasets)


def _resolved(job: Job, blueprint: Blueprint) -> Job:
    def absolute(paths: str | list[str] | None) -> str | list[str] | None:
        if isinstance(paths, list):
            return [str(absolute(path)) for path in paths]
        return paths and str(Path(paths).expanduser().absolute())

    model = {
        "source": blueprint.source.name,
        "revision": blueprint.source.commit,
        "tokenizer": job.model.tokenizer and blueprint.tokenizer_source.name,
    }
    sections = {
        "output": absolute(job.output),
        "model": job.model.model_copy(update=model),
        "data": job.data.model_copy(update={"train": absolute(job.data.train), "val": absolute(job.data.val)}),
        "lora": blueprint.lora,
    }
    return job.model_copy(update=sections, deep=True)
