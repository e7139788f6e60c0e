"""A model's config.json and the job's overrides, checked against its family."""

from typing import Any

from pydantic import ValidationError

from anygauge.job.errors import InputError, did_you_mean, validation_reason
from anygauge.models.families import FAMILIES, Family, multimodal_family
from anygauge.models.families.family import OWN_TYPE
from anygauge.models.families.mamba2 import is_original_layout
from anygauge.models.families.multimodal import Multimodal
from anygauge.models.hf.family import read_other_config
from anygauge.models.unsupported import UnsupportedError
from anygauge.models.weights.quantised import without_quantization

PER_LAYER_VOCABULARY = "vocab_size_per_layer_input"
# Far above any model's. A model is described, layer by layer, before any memory is counted.
_MOST = dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer"), 2048)
_MOST |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "zero_expert_num"), 16384)
_MOST |= dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "ffn_hidden_size", "head_dim"), 2**24)
# transformers obeys these in every family, and our own code does not.
_UNSUPPORTED = {
    "per_layer_config": "gives each layer its own settings",
    "transformers_weights": "names another file of weights",
    "configuration_files": "names another config file",
}
_OF_ENCODERS = ("is_causal", "use_bidirectional_attention")  # with these, no code could train it to predict tokens


class BeyondOwnCodeError(InputError):
    """The config may well be valid, but it asks for something that our own code does not know."""


def model_type_of(published: dict[str, Any], overrides: dict[str, Any]) -> str:
    stated = overrides.get("model_type", published.get(OWN_TYPE, published.get("model_type")))
    return "mamba2" if is_original_layout(published) else str(stated)


def read_config(
    published: dict[str, Any], overrides: dict[str, Any], source: str, own_code: bool = True
) -> tuple[dict[str, Any], Family]:
    """The config with the overrides applied, and its family's reading of it."""
    published = _with_floats(published)
    _check_limits(published | overrides, source)
    family = FAMILIES.get(model_type_of(published, overrides)) if own_code else None
    if family is None:
        if whole := multimodal_family(model_type_of(published, overrides)):
            overrides = whole.nested_overrides(published, overrides)
        return read_other_config(without_quantization(published), overrides, source, list(FAMILIES))
    try:
        if not issubclass(family, Multimodal):
            return _read(family, published, overrides, source)
        text_family, text = family.text_part(published)
        text_json, inner = _read(text_family, text, family.text_overrides(published, overrides), source)
        return family.around(inner, text_json, published, overrides)
    except ValidationError as error:
        kind = BeyondOwnCodeError if _is_unsupported(error) else InputError
        raise kind(f"Can't build {source}: {_explain(error)}.") from None
    except UnsupportedError as error:
        raise BeyondOwnCodeError(f"Can't build {source}: {error}.") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"Can't build {source}: {error}.") from None


def _read(
    family: type[Family], published: dict[str, Any], overrides: dict[str, Any], source: str
) -> tuple[dict[str, Any], Family]:
    _check_limits(published | overrides, source)
    known = {*family.model_fields, *family.other_keys, *family.other_spellings, *published, *_UNSUPPORTED}
    known |= {"bos_token_id", "eos_token_id", "pad_token_id", "use_cache"}
    for key in overrides:
        if key not in known:
            hint = did_you_mean(key, known) or f" The keys are {', '.join(family.model_fields)}."
            model_type = model_type_of(published, overrides)
            raise BeyondOwnCodeError(f"model.overrides.{key} is not a key of a {model_type} config.{hint}")
    config = family.standard_config(published, overrides)
    for key, effect in _UNSUPPORTED.items():
        if config.get(key):
            raise UnsupportedError(
                f"its {key} {effect}, which is not supported. To do without, set model.overrides.{key}=null"
            )
    read = family.model_validate(config)
    read.architecture()  # the layers check their own sizes
    return config, read


def _check_limits(config: dict[str, Any], source: str) -> None:
    for key, most in _MOST.items():
        if isinstance(count := config.get(key), int | float) and count > most:
            raise InputError(f"Can't build {source}: its {key} is over the limit of {most:,}. Lower it.")


def vocabulary_sizes(config: dict[str, Any], family: Family) -> dict[str, int]:
    """The keys that give the tables of tokens their rows."""
    per_layer = config.get("text_config", config).get(PER_LAYER_VOCABULARY)
    return {"vocab_size": family.vocab_size} | ({PER_LAYER_VOCABULARY: per_layer} if per_layer else {})


def with_vocabulary(
    overrides: dict[str, Any], published: dict[str, Any], sizes: dict[str, int], size: int
) -> dict[str, Any]:
    """`sizes` are those before. A per-layer table that had a row for every token goes on having one."""
    keys = {"vocab_size": size}
    if sizes["vocab_size"] <= sizes.get(PER_LAYER_VOCABULARY, 0) < size:
        keys[PER_LAYER_VOCABULARY] = size
    if "text_config" in published:
        return overrides | {"text_config": overrides.get("text_config", {}) | keys}
    return overrides | keys


def _with_floats(value: Any) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    match value:
        case {"__float__": "Infinity" | "-Infinity" | "NaN" as text}:
            return float(text)
        case dict():
            return {key: _with_floats(each) for key, each in value.items()}
        case list():
            return list(map(_with_floats, value))
    return value


def _explain(error: ValidationError) -> str:
    if missing := [str(each["loc"][0]) for each in error.errors() if each["type"] == "missing"]:
        return f"its config lacks {', '.join(missing)}. Set {', '.join(f'model.overrides.{key}' for key in missing)}"
    detail = error.errors()[0]
    reason = validation_reason(detail["msg"])
    if not detail["loc"]:
        return reason
    key = ".".join(map(str, detail["loc"]))
    return f"its {key} is {detail['input']!r}, but {reason}. To replace it, set model.overrides.{detail['loc'][0]}"


def _is_unsupported(error: ValidationError) -> bool:
    """A key that is left out has a default in transformers."""
    if any(key in each["loc"] for each in error.errors() for key in _OF_ENCODERS):
        return False
    return all(
        each["type"] in ("literal_error", "missing") or isinstance(each.get("ctx", {}).get("error"), UnsupportedError)
        for each in error.errors()
    )
