"""Where each piece of a model gets its first value: an adapter, the published files, or the random generator."""

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from anygauge.job.hashes import same_fingerprint
from anygauge.models.hf.host import HostModel
from anygauge.models.hf.model import HFModel
from anygauge.models.language_model import LanguageModel
from anygauge.models.layers.token_rows import token_maps, token_rows_of
from anygauge.models.low_precision import QUANTIZATIONS, fill_bytes, packed_pieces
from anygauge.models.spec import ModelSpec
from anygauge.models.weights.files import MODEL_FILES, WeightFiles
from anygauge.models.weights.init_styles import styled_init
from anygauge.models.weights.new_rows import NewRows
from anygauge.models.weights.published import Published, check_fit, read_parts
from anygauge.models.weights.random_weights import fill_random
from anygauge.parallel.placement import Init, Piece, Placement, placed_parameters, trained_shapes

BASE_WEIGHTS = "the model's weights"


class StartingWeights:
    """Fetches the files and checks their names and shapes against the model. Values are read only when asked for."""

    def __init__(self, spec: ModelSpec, model: LanguageModel, seed: int) -> None:
        self.spec, self.model, self._seed = spec, model, seed
        self._adapter, source = spec.adapter, spec.source
        self._tables, self._new_rows = {*token_maps(model), model.config.names.head}, dict[tuple[str, bool], NewRows]()
        self._token_ids = {rows.name: rows.ids for rows in token_rows_of(model).values()}
        if self._adapter is not None:
            held = {*trained_shapes(model), *self._adapter.tables.frozen}
            wanted = {
                name: each.shape for name, each in self.published_tensors().items() if each.pieces[0].name in held
            }
            stored = self._adapter.shapes(model.config)
            for name in self._token_ids:  # the job may add to the adapter's rows
                wanted.pop(name)
                stored.pop(name, None)
            remedy = (
                "Use the base model that it was trained on, and leave out lora.targets and lora.extra_modules. "
                "If you did, merge it with PEFT and use the result as model.source."
            )
            check_fit(stored, wanted, f"The adapter {self._adapter.source.name}", remedy)
        self._files, self.published, self.host_model = None, None, None
        if spec.pretrained:
            scheme = spec.quantised.scheme if spec.quantised else None
            self._files = WeightFiles.find(source, MODEL_FILES, "model.source", scheme)
        if isinstance(model, HFModel):
            self.host_model = HostModel(spec, model, self._files, seed)
        elif self._files is not None:
            self.published = Published(self._files, spec, model)
        self._stored = self.host_model.stored if self.host_model else self.published
        if spec.quantised and self._files:
            spec.quantised.learn(self._stored.packings() if self._stored else {}, bool(self._files.quantised))
            spec.pack_frozen(model)
        self._rounding = {piece: each for piece, each in packed_pieces(model).items() if each in QUANTIZATIONS.values()}

    def paths(self) -> list[Path]:
        sets = (self._files, self._adapter.files if self._adapter else None)
        return [path for files in sets if files for path in files.paths]

    def fingerprints(self) -> dict[str, str | None]:
        return {
            BASE_WEIGHTS: self._files.fingerprint() if self._files else None,
            "the adapter's weights": self._adapter.files.fingerprint() if self._adapter else None,
        }

    def adapter_had_another_base(self) -> bool:
        """As far as the adapter has a record of its base."""
        record = self._adapter.base_record if self._adapter else {}
        return bool(record) and not same_fingerprint(record.get("weights"), self.fingerprints()[BASE_WEIGHTS])

    def load(self, allocated: nn.Module, frozen_only: bool = False) -> None:
        """Fill the model, or a rank's share of it, piece by piece."""
        for parameter, placement in placed_parameters(allocated):
            if not (frozen_only and parameter.requires_grad):
                for piece, view in placement.split(parameter):
                    self._fill(view, piece, placement.init)
        fill_bytes(allocated, self._values, self._stored.codes if self._stored else None)
        if self.host_model is not None:
            self.host_model.fill_buffers(next(each.inner for each in allocated.modules() if isinstance(each, HFModel)))
            self.host_model.check_causal()
        self.close()

    def read(self, placement: Placement, with_adapter: bool = True) -> Tensor:
        """In fp32, on the host. A published tensor that trains in fewer bits has the values that those stand for."""
        values = torch.zeros(placement.shape, dtype=torch.float32)  # the base lacks the rows that an adapter adds
        for piece, view in placement.split(values):
            self._fill(view, piece, placement.init, with_adapter)
            if piece in self._rounding:
                view.copy_(self._rounding[piece].rounded(view))
        return values

    def read_whole(self, name: str) -> Tensor:
        return self.read(self.published_tensors()[name])

    def close(self) -> None:
        for source in (self._files, self.host_model):
            if source is not None:
                source.close()

    def published_tensors(self) -> dict[str, Placement]:
        """Every tensor under the name that other tools know, with its place in a logical tensor."""
        return {
            name: Placement((part,), placement.init)
            for _, placement in placed_parameters(self.model)
            for piece in placement.pieces
            for name, part in self._unstacked(piece).items()
        }

    def _unstacked(self, piece: Piece) -> dict[str, Piece]:
        return self.model.config.unstacked(piece.name, piece.full_shape)

    def _values(self, piece: Piece, init: Init, device: torch.device) -> Tensor:
        """In fp32, so that the type that a job computes in has no say in how they are quantised."""
        values = torch.empty(piece.shape, dtype=torch.float32, device=device)
        self._fill(values, piece, init)
        return values

    def _fill(self, out: Tensor, piece: Piece, init: Init, with_adapter: bool = True) -> None:
        if piece.name in self._token_ids:
            return self._fill_token_rows(out, piece)
        self._fill_stored(out, piece, init, with_adapter)
        if self.spec.added_tokens.pieces and piece.module in self._tables and ".lora_" not in piece.name:
            self._start_new_rows(out, piece, init, with_adapter)

    def _start_new_rows(self, out: Tensor, piece: Piece, init: Init, with_adapter: bool) -> None:
        """A table that comes from an adapter has those of the adapter's own tokens already."""
        adapter = self._adapter if with_adapter and self._adapter and piece.name in self._adapter.stored_names else None
        if (key := (piece.name, adapter is not None)) not in self._new_rows:
            pieces, started = self.spec.added_tokens.pieces, adapter.added_tokens.pieces if adapter else {}
            is_head = piece.module == self.model.config.names.head and not self.spec.family.tie_word_embeddings
            self._new_rows[key] = NewRows(
                Piece.whole(piece.name, *piece.full_shape),
                {index: each for index, each in pieces.items() if index not in started},
                partial(self._fill_stored, init=init, with_adapter=adapter is not None),
                by_pieces=not is_head and len(piece.shape) > 1,
            )
        self._new_rows[key].write(out, piece)

    def _fill_token_rows(self, out: Tensor, piece: Piece) -> None:
        """Each starts as the adapter has it, or else as the table does."""
        adapter, table = self._adapter, self._frozen_tables[piece.module]
        stored = adapter.tables.token_ids.get(piece.module, ()) if adapter else ()
        places = {index: place for place, index in enumerate(stored)}
        for row, index in zip(out.split(1), self._token_ids[piece.name][piece.box[0]], strict=True):
            if adapter is not None and index in places:
                box = slice(places[index], places[index] + 1), piece.box[1]
                row.copy_(adapter.tensors.read(adapter.stored_names[piece.name], box))
            else:
                self._fill(row, table.pieces[0].narrow(0, index, 1), table.init)

    @cached_property
    def _frozen_tables(self) -> dict[str, Placement]:
        weights = {each.pieces[0].name: each for _, each in placed_parameters(self.model) if each.pieces}
        return {table: weights[f"{table}.weight"] for table in self._tables if f"{table}.weight" in weights}

    def _fill_stored(self, out: Tensor, piece: Piece, init: Init, with_adapter: bool) -> None:
        adapter, of_base = self._adapter if with_adapter else None, ".lora_" not in piece.name
        if adapter is not None and (not of_base or piece.name in adapter.stored_names):
            parts = {adapter.stored_names[name]: part for name, part in self._unstacked(piece).items()}
            read_parts(adapter.tensors, parts, piece, out)
        elif of_base and self.host_model is not None:
            self.host_model.fill(out, piece)
        elif of_base and self.published is not None and not self.published.is_new(piece.name):
            self.published.fill(out, piece)
        else:
            self._draw(out, piece, init)

    def _draw(self, out: Tensor, piece: Piece, init: Init) -> None:
        config = replace(self.model.config, tied=self.spec.family.tie_word_embeddings)
        if piece.module == config.names.head and config.tied:  # this job unties it
            piece = replace(piece, name=f"{config.names.embedding}.weight")
        if config.init_style == "transformers" or init != config.init:
            return fill_random(out, piece, init, self._seed)
        for name, part in self._unstacked(piece).items():
            if common := piece.overlap(part):
                fill_random(out[common.within(piece)], common, styled_init(name, config), self._seed)
