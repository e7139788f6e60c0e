"""A model's config.json and the job's overrides, checked against its family."""

from typing import Any

from pydantic import ValidationError

from anygauge.job.errors import InputError, did_you_mean
from anygauge.models.families import FAMILIES, Family


def read_config(published: dict[str, Any], overrides: dict[str, Any], source: str) -> tuple[dict[str, Any], Family]:
    """The config with the overrides applied, and its family's reading of it."""
    model_type = str(overrides.get("model_type", published.get("model_type")))
    if model_type not in FAMILIES:
        raise InputError(
            f"{source} has model_type {model_type!r}, which is not supported. "
            f"Choose a model of one of these types: {', '.join(FAMILIES)}."
        )
    if published.get("quantization_config") or published.get("quantization"):
        raise InputError(f"{source} has quantised weights, which can't be trained. Use the unquantised model.")
    family = FAMILIES[model_type]
    known = {*family.model_fields, *published, "rope_parameters", "bos_token_id", "eos_token_id"}
    for key in overrides:
        if key not in known:
            hint = did_you_mean(key, known) or f" The keys are {', '.join(family.model_fields)}."
            raise InputError(f"model.overrides.{key} is not a key of a {model_type} config.{hint}")
    config = _with_plain_rope_keys(published) | _with_plain_rope_keys(overrides)
    _fit_layer_types(config, overrides)
    try:
        return config, family.model_validate(config)
    except ValidationError as error:
        detail = error.errors()[0]
        reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if not detail["loc"]:
            raise InputError(f"Can't build {source}: {reason}.") from None
        key = ".".join(map(str, detail["loc"]))
        problem = "is missing" if detail["type"] == "missing" else f"is {detail['input']!r}, but {reason}"
        raise InputError(
            f"Can't build {source}: its {key} {problem}. To replace it, set model.overrides.{detail['loc'][0]}."
        ) from None


def _with_plain_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 writes `rope_parameters`. Every version, and every server, reads the two older keys."""
    config = dict(config)
    parameters = config.pop("rope_parameters", None) or config.get("rope_scaling")
    if isinstance(parameters, dict):
        scaling = {key: value for key, value in parameters.items() if key != "rope_theta"}
        config["rope_scaling"] = None if scaling in ({}, {"rope_type": "default"}) else scaling
        if "rope_theta" in parameters:
            config["rope_theta"] = parameters["rope_theta"]
    return config


def _fit_layer_types(config: dict[str, Any], overrides: dict[str, Any]) -> None:
    """`layer_types` is derived from other keys when a config is saved, and would hide overrides of those."""
    kinds, layers = config.get("layer_types"), config.get("num_hidden_layers")
    if not isinstance(kinds, list) or not kinds or not isinstance(layers, int):
        return
    if "layer_types" not in overrides and overrides.keys() & {"use_sliding_window", "max_window_layers"}:
        del config["layer_types"]
    else:
        config["layer_types"] = (kinds + kinds[-1:] * layers)[:layers]
