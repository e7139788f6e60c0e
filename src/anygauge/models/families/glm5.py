"""GLM-5: DeepSeek-V3.2's layers, of which from GLM-5.2 on only some have an indexer."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from anygauge.models.config import Layer, ModelConfig
from anygauge.models.families.deepseek import DeepSeekV32
from anygauge.models.layers.mla import MLAConfig
from anygauge.models.layers.shared_selection import BorrowingMLAConfig, LendingMLAConfig

_Kind = Literal["full", "shared"]


class Glm5(DeepSeekV32):
    per_layer_keys: ClassVar[dict[str, set[str]]] = DeepSeekV32.per_layer_keys | {
        "indexer_types": {"index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"}
    }

    max_position_embeddings: PositiveInt = 202752
    rms_norm_eps: PositiveFloat = 1e-5
    q_lora_rank: PositiveInt = 2048
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    index_n_heads: PositiveInt = 32
    indexer_rope_interleave: Literal[True] = True
    # Which layers have an indexer. The first of these that is given decides.
    indexer_types: list[_Kind] | None = None
    index_topk_pattern: list[_Kind] | str | None = None
    index_topk_freq: NonNegativeInt = 1
    index_skip_topk_offset: NonNegativeInt = 2

    def mixer(self, layer: int) -> MLAConfig:
        own = self._with_indexer(layer)
        if self._borrows(layer):
            if layer == 0:
                raise ValueError("its first layer has no indexer, and no layer before it to share one")
            return BorrowingMLAConfig(**vars(own))
        lends = layer + 1 < self.num_hidden_layers and self._borrows(layer + 1)
        return LendingMLAConfig(**vars(own)) if lends else own

    def predictors(self) -> tuple[Layer, ...]:
        """They read other tokens, so each has an indexer."""
        own = self._with_indexer(0)
        return tuple((replace(attention, config=own), *rest) for attention, *rest in super().predictors())

    def exported_config(self, config_json: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
        return super().exported_config(config_json, config) | {"architectures": ["GlmMoeDsaForCausalLM"]}

    def _with_indexer(self, layer: int) -> MLAConfig:
        mixer = super().mixer(layer)
        return replace(mixer, indexer=mixer.indexer and replace(mixer.indexer, interleaved=True))

    def _borrows(self, layer: int) -> bool:
        if (kinds := self.indexer_types or self.index_topk_pattern) is None:
            return max(layer + 1 - self.index_skip_topk_offset, 0) % max(self.index_topk_freq, 1) != 0
        if layer >= len(kinds) or kinds[layer] not in ("full", "shared", "F", "S"):
            raise ValueError("its index_topk_pattern needs an F or an S for each layer")
        return kinds[layer] in ("shared", "S")
