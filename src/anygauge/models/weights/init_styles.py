"""How Megatron-LM and torchtitan draw a new matrix, by its published name. transformers draws them all alike."""

import re
from dataclasses import replace

from anygauge.models.config import InitStyle, ModelConfig
from anygauge.models.layers.pieces import ZEROS
from anygauge.models.weights.random_weights import Truncated
from anygauge.parallel.placement import Init

_IN_LAYER = re.compile(r"\.(\d+)\..*\b(\w+)\.weight$")
_OF_A_MIXTURE = re.compile(r"expert|\.gate\.")


def styled_init(name: str, config: ModelConfig) -> Init:
    """In place of `shape.init`."""
    if config.init_style == "torchtitan_gpt_oss":
        return _gpt_oss_init(name, config)
    if config.init_style == "torchtitan_transformers":
        return config.init if _OF_A_MIXTURE.search(name) else _usual_init(name, config, "torchtitan")
    return _usual_init(name, config, config.init_style)


def _gpt_oss_init(name: str, config: ModelConfig) -> Init:
    if name == f"{config.names.head}.weight":
        return _usual_init(name, config, "torchtitan")
    if name.endswith(".bias"):
        return ZEROS
    layer = re.search(r"\.(\d+)\.", name)
    return _for_depth(config.init, int(layer[1]) + 1) if layer else config.init


def _usual_init(name: str, config: ModelConfig, style: InitStyle) -> Init:
    if in_layer := _IN_LAYER.search(name):
        index = int(in_layer[1])
        layer = (*config.layers, *config.predictors)[index]
        if style != "transformers" and any(in_layer[2] in each.config.depth_scaled(style) for each in layer):
            # Megatron counts two sublayers to a layer, or one in a hybrid.
            depth = config.depth * min(2, len(config.layers[0])) / 2
            return _for_depth(config.init, depth if style == "megatron" else index + 1)
    if style != "torchtitan":
        return config.init
    # Only this cut is within reach: the others are at +-2, a hundred deviations out.
    if name == f"{config.names.embedding if config.tied else config.names.head}.weight":
        return Truncated("normal", config.hidden**-0.5, deviations=3)
    return Init("normal", 1.0) if name == f"{config.names.embedding}.weight" else config.init


def _for_depth(init: Init, layers: float) -> Init:
    return replace(init, scale=init.scale / (2 * layers) ** 0.5)
