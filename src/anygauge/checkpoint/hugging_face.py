"""Writes logical tensors as a folder that transformers or PEFT opens."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anygauge.checkpoint.shards import write_shards, write_tensors
from anygauge.job.documents import write_json
from anygauge.models.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX
from anygauge.models.blueprint import Blueprint
from anygauge.models.decoder import Decoder
from anygauge.parallel.placement import placed_parameters

NamedTensors = Iterable[tuple[str, Tensor]]


def write_model(
    folder: Path, blueprint: Blueprint, model: Decoder, tensors: NamedTensors, dtype: torch.dtype, eos_id: int | None
) -> None:
    def exported() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            yield from blueprint.family.exported_tensors(name, tensor.to(dtype))

    homes = write_shards(folder, "model", exported())
    if len(set(homes.values())) > 1:
        pieces = (piece for _, placement in placed_parameters(model) for piece in placement.pieces)
        size = sum(math.prod(piece.shape) for piece in pieces if ".lora_" not in piece.name) * dtype.itemsize
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": homes})
    type_name = str(dtype).removeprefix("torch.")  # transformers 4 and 5 read it from different keys
    changed = {"dtype": type_name, "torch_dtype": type_name, "tie_word_embeddings": model.shape.tied}
    config = blueprint.family.exported_config(blueprint.config) | changed
    if eos_id is not None and not isinstance(config.get("eos_token_id"), list):
        config["eos_token_id"] = eos_id
    write_json(folder / "config.json", config)


def write_adapter(folder: Path, config: dict[str, Any], tensors: NamedTensors) -> None:
    write_tensors(folder / ADAPTER_WEIGHTS, {PEFT_PREFIX + name: tensor for name, tensor in tensors})
    write_json(folder / ADAPTER_CONFIG, config)
