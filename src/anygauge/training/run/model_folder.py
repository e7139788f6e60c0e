"""Writes a run's `model/` from one of its checkpoints."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import torch
import yaml
from torch import Tensor

from anygauge.checkpoint.hugging_face import write_adapter, write_model
from anygauge.checkpoint.model_files import MODEL_CARD
from anygauge.checkpoint.run_folder import Record, RunFolder
from anygauge.checkpoint.store import Checkpoint
from anygauge.data.templates.template import Template
from anygauge.job.documents import write_json
from anygauge.job.schema import Job
from anygauge.models.spec import ModelSpec
from anygauge.models.weights.adapter import BASE_RECORD, BASE_RECORD_FORMAT
from anygauge.models.weights.starting import BASE_WEIGHTS, StartingWeights
from anygauge.training.reporting.metrics import read_metrics
from anygauge.training.reporting.model_card import TRAINING, ModelCard, as_text


def write_model_folder(
    new_folder: AbstractContextManager[Path],
    record: Record,
    template: Template | None,
    checkpoint: Checkpoint,
    start: StartingWeights,
) -> None:
    job, spec, data = record.job, start.spec, record.data_facts or {}
    with new_folder as draft:
        write_weights(draft, job, template, checkpoint, start)
        if job.lora is not None:
            base = {"init": job.model.init, "overrides": job.model.overrides, "seed": job.train.seed}
            weights = {"weights": record.fingerprints[BASE_WEIGHTS], "quantization": job.model.quantization}
            code = {"implementation": spec.implementation}
            tokens = {"added_tokens": spec.added_tokens.record} if spec.added_tokens.ids else {}
            write_json(draft / BASE_RECORD, {"format": BASE_RECORD_FORMAT, **base, **weights, **code, **tokens})
        if template is not None:
            # A model that has seen only plain text gets no template, so that chat continues a prompt.
            inherited = template.tokenizer.chat_template if spec.pretrained else None
            chats = data["chats"] or job.data.template != "auto"
            jinja = template.thinking_by_default * data["thinks"] + template.jinja  # to be served as it was trained
            write_tokenizer(draft, spec, template, jinja if chats else inherited)
        (draft / MODEL_CARD).write_text(_model_card(record, spec, template, checkpoint), encoding="utf-8")


def write_weights(
    folder: Path, job: Job, template: Template | None, checkpoint: Checkpoint, start: StartingWeights
) -> None:
    """The model or the adapter, with its config."""
    trained = checkpoint.shapes

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, placement in start.published_tensors().items():
            if placement.pieces[0].name in trained:
                yield name, checkpoint.weight(placement.pieces[0])
            elif job.lora is None:
                yield name, start.read(placement)

    if job.lora is None:
        write_model(folder, start, tensors(), torch.float32, eos_id(template))
    else:
        write_adapter(folder, start, job.lora, tensors())


def write_tokenizer(folder: Path, spec: ModelSpec, template: Template, chat_template: str | None) -> None:
    """With the generation config, so that a server stops where training taught the model to."""
    template.tokenizer.save(folder, chat_template, template.eos_token)
    generation = spec.generation_config | {"eos_token_id": stop_ids(spec, template)}
    generation.pop("_from_model_config", None)  # with it, transformers would prefer config.json's end token
    write_json(folder / "generation_config.json", generation)


def eos_id(template: Template | None) -> int | None:
    return None if template is None else template.tokenizer.markers[template.eos_token]


def stop_ids(spec: ModelSpec, template: Template) -> list[int]:
    # With random weights, the config may come from a model with another tokenizer.
    published = spec.generation_config.get("eos_token_id") if spec.pretrained else None
    others = published if isinstance(published, list) else [] if published is None else [published]
    return list(dict.fromkeys([*template.stop_ids, *others]))


def _model_card(record: Record, spec: ModelSpec, template: Template | None, checkpoint: Checkpoint) -> str:
    """Names from the job appear only as YAML values, where they stay text. Local folders are left out."""
    job, source, data = record.job, spec.source, record.data_facts or {}
    base = source.name if source.commit else Path(source.name).name
    task = "text-classification" if spec.is_reward_model else "text-generation"
    header = {"library_name": "peft" if job.lora else "transformers", "pipeline_tag": task}
    if source.commit and spec.pretrained:
        header["base_model"] = base
    settings = job.model_dump(
        mode="json",
        include={"model": {"init", "overrides", "quantization"}, "data": {"seq_len", "train_on"}}
        | dict.fromkeys(("lora", "optimizer", "schedule"), True)
        | {"train": {"method", "batch_size", "seed", "precision"}},
        exclude={"lora": {"adapter"}},
        exclude_none=True,
    )
    facts = {
        "base_model": base,
        **({"added_tokens": job.model.added_tokens} if job.model.added_tokens else {}),
        "data_files": data["files"],
        "examples": data["examples"],
        "template": template.name if template and data["chats"] else None,
        "steps": checkpoint.progress.step,
        "tokens": checkpoint.progress.tokens,
    }
    table = yaml.safe_dump(facts | settings, sort_keys=False, allow_unicode=True, default_flow_style=None)
    card = ModelCard(
        header | {"tags": ["anygauge"]},
        f"# A {'LoRA fine-tune' if job.lora else 'model'} trained with anygauge\n\n"
        "Prompt it through the chat template saved beside it, if there is one.\n",
    )
    card.add_datasets(job.data)
    card.add_scores(read_metrics(RunFolder(checkpoint.folder.parent.parent)), checkpoint.progress.step)
    card.add(TRAINING, as_text(table))
    return str(card)
