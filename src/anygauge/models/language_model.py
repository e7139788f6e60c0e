"""What training, saving and chat need of a model: of our decoder, or of one that transformers builds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from anygauge.job.schema import Recompute
from anygauge.models.config import ModelConfig
from anygauge.models.kv_cache import KVCache
from anygauge.models.layers.embeddings import EmbeddingTable
from anygauge.models.loss import Readout
from anygauge.models.low_precision import make_bytes
from anygauge.models.objective import LossContext, Objective
from anygauge.models.pack import Pack
from anygauge.models.reward_head import SCORE
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import Placed, placed_parameters
from anygauge.parallel.sharding import Sharding, materialise

# What a model's code can do. Code outside `models/` asks for these, and never which kind of model it has.
Feature = Literal[
    "packing",  # examples end to end, in place of a padded row for each
    "fused_head",  # the logits never exist whole
    "fused_linear",  # its linear modules are our projections, which NF4 and FP8 need
    "batched_generation",  # all sequences in one pass, so that ranks keep in step
    "own_casts",  # no autocast, which keeps each cast of a weight for the backward pass
    "known_layers",  # each layer's activation memory has a formula or a trace
    "context_parallelism",
    "selective_recompute",
    "full_recompute",
    "tiled_recompute",
    "offload_activations",
    "cuda_graphs",
    "cpu_lanes",
    "fake_tensors",  # no step of it depends on a tensor's values
]
# Our decoder always has these. Another model has those that match its own code in a comparison.
COMPARED: frozenset[Feature] = frozenset({"packing", "fused_head", "fused_linear"})


def recomputation(asked: Recompute, supports: frozenset[Feature]) -> Recompute:
    """What a model does when it is asked for this."""
    return asked if f"{asked}_recompute" in supports else "none"


class LanguageModel(nn.Module, ABC):
    """One rank's share of some layers: by default, all of all of them. `allocate` takes it off the meta device."""

    supports: frozenset[Feature] = frozenset()
    may_drop_out = False  # even without LoRA
    notes: tuple[str, ...] = ()  # for the run's summary

    def __init__(self, config: ModelConfig, mesh: Mesh, layers: range) -> None:
        super().__init__()
        self.config, self.mesh, self.layers, self.objective = config, mesh, layers, Objective()
        self.is_first, self.is_last = layers.start == 0, layers.stop == config.depth
        self.device, self.dtype = torch.device("meta"), torch.float32
        self.recompute: Recompute = "none"
        self.offloads_activations = False
        self._dropout_key, self._passes = "", 0

    @property
    @abstractmethod
    def units(self) -> Sequence[nn.Module]:
        """The layers, each of which FSDP2 gathers as one."""

    @abstractmethod
    def forward(self, x: Tensor, pack: Pack, readout: Readout, loss_context: LossContext | None = None) -> Tensor:
        """From the pack's tokens to what `readout`, such as a loss, makes of the head; or a stage's part of that."""

    @abstractmethod
    def next_logits(self, new: Sequence[Sequence[int]], cache: KVCache) -> Tensor:
        """Adds tokens to each cached sequence, and scores the one after them: [sequences, vocabulary], in fp32."""

    @property
    def stream_dtype(self) -> torch.dtype:
        return self.config.stream_dtype(self.dtype)

    @property
    def tables(self) -> Placed:
        """The embedding and the head, as far as they are here. A tied pair is one."""
        names = (f"{self.config.names.embedding}.weight", f"{self.config.names.head}.weight", f"{SCORE}.weight")
        return [each for each in placed_parameters(self) if each[0].ndim == 2 and each[1].pieces[0].name in names]

    @property
    def parkable_tables(self) -> list[EmbeddingTable]:
        """They can stay in host memory, as only a few of their rows are needed at a time."""
        tables = (each for each in self.modules() if isinstance(each, EmbeddingTable))
        is_head = self.config.names.embedding if self.config.tied else None
        return [each for each in tables if each.is_worth_parking and each.maps[0] != is_head]

    def seed_dropout(self, key: str) -> None:
        """Of the stream's masks. Tensor-parallel ranks that hold copies of the stream must draw the same ones."""
        copy = 0 if self.mesh.layout.sequence else self.mesh.tensor.rank
        self._dropout_key, self._passes = f"{key} {self.mesh.world.rank - copy}", 0

    def _next_dropout_key(self) -> str:
        self._passes += 1
        return f"{self._dropout_key} {self._passes}"

    def allocate(self, device: torch.device, dtype: torch.dtype, sharding: Sharding | None = None) -> None:
        sharding = sharding or Sharding()
        make_bytes(self, sharding.full)
        parked = self.parkable_tables if sharding.parks_tables and not (sharding.full and self.mesh.fsdp) else []
        for table in parked:
            table.is_parked = True
        materialise(self, self.units, self.mesh, sharding, device, dtype, {table.weight for table in parked})
        self.device, self.dtype = device, dtype
        if self.mesh.fsdp:
            from torch.distributed.fsdp import register_fsdp_forward_method

            register_fsdp_forward_method(self, "next_logits")
