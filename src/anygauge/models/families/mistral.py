"""Mistral: Llama with a sliding window in every layer."""

from dataclasses import replace

from pydantic import PositiveInt

from anygauge.models.architecture import Architecture
from anygauge.models.families.llama import Family


class Mistral(Family):
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096

    def architecture(self) -> Architecture:
        return replace(super().architecture(), windows=(self.sliding_window,) * self.num_hidden_layers)
