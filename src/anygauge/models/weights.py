"""Where each piece of a model gets its first value: an adapter, the published files, or the random generator."""

import re

import torch
from torch import Tensor, nn

from anygauge.job.errors import InputError
from anygauge.models.blueprint import Blueprint
from anygauge.models.decoder import EMBEDDING, HEAD, Decoder
from anygauge.models.random_weights import fill_random
from anygauge.models.weight_files import MODEL_FILES, WeightFiles
from anygauge.parallel.placement import Init, Piece, Placement, Shape, placed_parameters, trained_shapes

BASE_WEIGHTS = "the model's weights"

_EMBEDDING_WEIGHT, _HEAD_WEIGHT = f"{EMBEDDING}.weight", f"{HEAD}.weight"


class StartingWeights:
    """Fetches the files and checks their names and shapes against the model. Values are read only when asked for."""

    def __init__(self, blueprint: Blueprint, model: Decoder, seed: int) -> None:
        self._blueprint, self._model, self._seed = blueprint, model, seed
        self._adapter = blueprint.adapter
        if self._adapter is not None:
            remedy = "Use the base model that it was trained on, and leave out lora.targets and lora.extra_modules."
            _check_fit(self._adapter.shapes, trained_shapes(model), f"The adapter {self._adapter.source.name}", remedy)
        self._base = WeightFiles.find(blueprint.source, MODEL_FILES, "model.source") if blueprint.pretrained else None
        if self._base is not None:
            self._check_base(self._base)

    def fingerprints(self) -> dict[str, str | None]:
        return {
            BASE_WEIGHTS: self._base.fingerprint() if self._base else None,
            "the adapter's weights": self._adapter.files.fingerprint() if self._adapter else None,
        }

    def adapter_had_another_base(self) -> bool:
        """As far as the adapter has a record of its base."""
        record = self._adapter.base_record if self._adapter else {}
        return bool(record) and record.get("weights") != self.fingerprints()[BASE_WEIGHTS]

    def load(self, allocated: nn.Module, frozen_only: bool = False) -> None:
        """Fill the model, or a rank's share of it, piece by piece."""
        for parameter, placement in placed_parameters(allocated):
            if not (frozen_only and parameter.requires_grad):
                for piece, view in placement.split(parameter):
                    self._fill(view, piece, placement.init)
        self.close()

    def read(self, placement: Placement, with_adapter: bool = True) -> Tensor:
        """In fp32, on the host."""
        values = torch.empty(placement.shape, dtype=torch.float32)
        for piece, view in placement.split(values):
            self._fill(view, piece, placement.init, with_adapter)
        return values

    def close(self) -> None:
        if self._base is not None:
            self._base.close()

    def logical_tensors(self) -> dict[str, Placement]:
        placements = (placement for _, placement in placed_parameters(self._model))
        return {piece.name: Placement((piece,), each.init) for each in placements for piece in each.pieces}

    def _fill(self, out: Tensor, piece: Piece, init: Init, with_adapter: bool = True) -> Tensor:
        if with_adapter and self._adapter is not None and piece.name in self._adapter.stored_names:
            return out.copy_(self._adapter.files.read(self._adapter.stored_names[piece.name], piece))
        name = self._base_name(piece.name)
        if self._base is not None and ".lora_" not in name:
            return out.copy_(self._base.read(name, piece))
        fill_random(out, Piece(name, piece.full_shape, piece.start, piece.shape), init, self._seed)
        return out

    def _base_name(self, name: str) -> str:
        """A tied pair is stored once, under either name. A head that this job unties starts as its copy."""
        if name not in (_EMBEDDING_WEIGHT, _HEAD_WEIGHT):
            return name
        tied = self._blueprint.family.tie_word_embeddings
        if self._base is None:
            return _EMBEDDING_WEIGHT if tied else name
        if name not in self._base.shapes and (tied or self._blueprint.published_config.get("tie_word_embeddings")):
            return _HEAD_WEIGHT if name == _EMBEDDING_WEIGHT else _EMBEDDING_WEIGHT
        return name

    def _check_base(self, base: WeightFiles) -> None:
        source = self._blueprint.source.name
        wanted = {self._base_name(name): placement.shape for name, placement in self.logical_tensors().items()}
        wanted = {name: shape for name, shape in wanted.items() if ".lora_" not in name}
        stored = {name: shape for name, shape in base.shapes.items() if not self._is_spare(name)}
        stored_twice = self._model.shape.tied and {_EMBEDDING_WEIGHT, _HEAD_WEIGHT} <= stored.keys()
        if stored_twice:
            del stored[_HEAD_WEIGHT]
        _check_fit(stored, wanted, source, "Check model.overrides, or set model.init=random to train a new shape.")
        if stored_twice:
            whole = Piece.whole(_EMBEDDING_WEIGHT, *wanted[_EMBEDDING_WEIGHT])
            if not torch.equal(base.read(_EMBEDDING_WEIGHT, whole), base.read(_HEAD_WEIGHT, whole)):
                raise InputError(
                    f"{source} is set to tie its embedding and head, but stores different weights for them. "
                    "Set model.overrides.tie_word_embeddings=false."
                )

    def _is_spare(self, name: str) -> bool:
        """RoPE tables that old files carry, and the layers that an override cuts off."""
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        published = self._blueprint.published_config.get("num_hidden_layers", 0)
        return ".rotary_emb." in name or (layer is not None and self._model.shape.layers <= int(layer[1]) < published)


def misfit(stored: dict[str, Shape], wanted: dict[str, Shape]) -> str | None:
    """The first way in which stored tensors differ from those that a model needs."""
    for name, shape in wanted.items():
        if name not in stored:
            return f"it lacks {name}"
        if stored[name] != shape:
            return f"its {name} is {list(stored[name])}, where {list(shape)} is needed"
    return next((f"it has {name}, which would go unused" for name in stored if name not in wanted), None)


def _check_fit(stored: dict[str, Shape], wanted: dict[str, Shape], what: str, remedy: str) -> None:
    if problem := misfit(stored, wanted):
        raise InputError(f"{what} does not fit this job: {problem}.\n{remedy}")
