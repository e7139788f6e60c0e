"""Llama, with the user's own modules in place of its attention or its MLP. The config only names them."""

from typing import Any, ClassVar, Self

from pydantic import model_validator

from anygauge.job import user_code
from anygauge.job.errors import InputError, did_you_mean
from anygauge.models.config import Layer, ModelConfig, Sublayer
from anygauge.models.families.llama import Llama
from anygauge.models.language_model import Feature
from anygauge.models.layers.own import OwnLayerConfig

Names = str | list[str | None] | None  # a list is a pattern that repeats over the layers, and null is Llama's own


class Custom(Llama):
    supports: ClassVar[frozenset[Feature]] = Llama.supports - {"cpu_lanes"}

    mixer_class: Names = None
    mlp_class: Names = None

    @model_validator(mode="after")
    def _names_a_class(self) -> Self:
        if not (self.mixer_class or self.mlp_class):
            raise ValueError("a custom model needs mixer_class or mlp_class")
        return self

    def layer(self, index: int) -> Layer:
        mixer, mlp = super().layer(index)
        return self._replaced(mixer, "mixer_class", index), self._replaced(mlp, "mlp_class", index)

    def exported_config(self, config_json: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
        """Servers go by `architectures`, and must not take it for a Llama."""
        task = "SequenceClassification" if config.is_reward_model else "CausalLM"
        return super().exported_config(config_json, config) | {"architectures": [f"CustomFor{task}"]}

    def _replaced(self, usual: Sublayer, key: str, index: int) -> Sublayer:
        names, own = getattr(self, key) or None, user_code.registered()
        if (name := names[index % len(names)] if isinstance(names, list) else names) is None:
            return usual
        if name not in own:
            raise InputError(
                f"The model's {key} is {name!r}, and your code has no such class.{did_you_mean(name, own)} "
                "Name its file with --code."
            )
        return Sublayer(OwnLayerConfig(own[name], mixes=key == "mixer_class"), usual.pre_norm)
