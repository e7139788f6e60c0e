"""A model's published weight files, by our logical names. Their names and shapes are checked first."""

import math
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from anygauge.job.errors import InputError
from anygauge.kernels.linear.method import Codes, Packing
from anygauge.models.families.family import NamedTensors
from anygauge.models.language_model import LanguageModel
from anygauge.models.reward_head import SCORE
from anygauge.models.spec import ModelSpec
from anygauge.models.weights.files import WeightFiles
from anygauge.models.weights.views import model_views
from anygauge.parallel.placement import Piece, Shape, placed_parameters


class Published:
    def __init__(self, stored: WeightFiles, spec: ModelSpec, model: LanguageModel) -> None:
        self._stored, self._storage = stored, spec.family.storage()
        files = model_views(spec.family.own_tensors(stored, spec.published_config), self._storage, model.config)
        self._files, self._spec, self._shape = files, spec, model.config
        names, config = model.config.names, type(spec.family).as_published(spec.published_config)
        self._tables = (f"{names.embedding}.weight", f"{names.head}.weight")
        self._stored_rows = spec.stored_rows(names)
        self._was_tied = spec.family.tie_word_embeddings or config.get("tie_word_embeddings")
        self._depth, self._predictors = config.get("num_hidden_layers", 0), config.get("num_nextn_predict_layers", 0)
        self._layer = re.compile(rf"{re.escape(names.layers)}\.(\d+)\.(.*)")
        self._gains_indexer = spec.config_json["model_type"] == "deepseek_v32" != config.get("model_type")
        self.stores_predictors = any(name.endswith(f".{names.mtp_projection}.weight") for name in files.shapes)
        pieces = (piece for _, placement in placed_parameters(model) for piece in placement.pieces)
        if self._gains_indexer and model.objective.indexer == "frozen":
            raise InputError(
                f"{spec.source.name} has no indexer, and this job would leave a random one frozen. "
                "Train one first, with train.indexer=warmup and no LoRA."
            )
        self._check({piece.name: piece.full_shape for piece in pieces if ".lora_" not in piece.name})

    def is_new(self, name: str) -> bool:
        """A part that this job adds: predictors to a model without, an indexer to DeepSeek-V3, or a reward's head."""
        if name == f"{SCORE}.weight":
            return name not in self._files.shapes
        layer = self._layer.match(name)
        predicts = bool(self._shape.predictors) and layer is not None and int(layer[1]) >= self._shape.depth
        return (predicts and not self.stores_predictors) or (".indexer." in name and self._gains_indexer)

    def fill(self, out: Tensor, piece: Piece) -> None:
        read_parts(self._files, self._parts(piece.name, piece.full_shape), piece, out)

    def packings(self) -> dict[str, Packing]:
        """Of the tensors that we take as they are stored."""
        views, stored = self._files, self._stored
        names = views.stored_names.items()
        return {name: stored.packing(own, name in views.turned) for name, own in names if own in stored.shapes}

    def codes(self, name: str) -> Codes:
        return self._stored.quantised[self._files.stored_names[name]].codes()

    def carried(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """What an export keeps as it is, such as a vision tower, under the names that it was stored with."""
        for name in filter(self._storage.carries, self._files.shapes):
            stored = self._files.stored_names[name]
            yield stored, self._stored.exported(stored, dtype)

    def _parts(self, name: str, shape: Shape) -> dict[str, Piece]:
        shape, name = (self._stored_rows.get(name, shape[0]), *shape[1:]), self._stored_name(name)
        return {name: Piece.whole(name, *shape)} if name in self._files.shapes else self._shape.unstacked(name, shape)

    def _stored_name(self, name: str) -> str:
        """A tied pair is stored once, under either name. A head that this job unties starts as its copy."""
        if (layer := self._layer.match(name)) and self._shape.predictors and int(layer[1]) >= self._shape.depth:
            return f"{self._shape.names.layers}.{int(layer[1]) - self._shape.depth + self._depth}.{layer[2]}"
        candidates = (name, *self._tables) if name in self._tables and self._was_tied else (name,)
        return next((each for each in candidates if each in self._files.shapes), name)

    def _check(self, logical: dict[str, Shape]) -> None:
        source, files = self._spec.source.name, self._files
        wanted = {
            stored: part.shape
            for name, shape in logical.items()
            if not self.is_new(name)
            for stored, part in self._parts(name, shape).items()
        }
        stored = {name: shape for name, shape in files.shapes.items() if name in wanted or not self._is_spare(name)}
        embedding, head = map(self._stored_name, self._tables)
        if stored_twice := self._shape.tied and embedding != head and head in stored:
            del stored[head]
        check_fit(stored, wanted, source, "Check model.overrides, or set model.init=random to train a new shape.")
        if stored_twice and not torch.equal(files.read(embedding, ()), files.read(head, ())):
            raise InputError(
                f"{source} is set to tie its embedding and head, but stores different weights for them. "
                "Set model.overrides.tie_word_embeddings=false."
            )

    def _is_spare(self, name: str) -> bool:
        """RoPE tables that old files have, empty tensors, towers, and layers that are cut off or unused predictors."""
        layer = self._layer.match(name)
        unused = (
            layer is not None and min(self._shape.depth, self._depth) <= int(layer[1]) < self._depth + self._predictors
        )
        is_empty = not math.prod(self._files.shapes[name])
        unused = unused or (self._shape.is_reward_model and name.startswith(f"{self._shape.names.head}."))
        return unused or self._storage.carries(name) or ".rotary_emb." in name or is_empty


def read_parts(files: NamedTensors, parts: dict[str, Piece], piece: Piece, out: Tensor) -> None:
    """`parts` says where in the piece's logical tensor each stored one lies."""
    for stored, part in parts.items():
        if common := piece.overlap(part):
            out[common.within(piece)] = files.read(stored, common.within(part))


def misfit(stored: dict[str, Shape], wanted: dict[str, Shape]) -> str | None:
    """The first way in which stored tensors differ from those that a model needs."""
    for name, shape in wanted.items():
        if name not in stored:
            return f"it lacks {name}"
        if stored[name] != shape:
            return f"its {name} is {list(stored[name])}, where {list(shape)} is needed"
    return next((f"it has {name}, which would go unused" for name in stored if name not in wanted), None)


def check_fit(stored: dict[str, Shape], wanted: dict[str, Shape], what: str, remedy: str) -> None:
    if problem := misfit(stored, wanted):
        raise InputError(f"{what} does not fit this job: {problem}.\n{remedy}")
