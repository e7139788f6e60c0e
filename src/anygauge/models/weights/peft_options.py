"""PEFT's adapter_config.json: which modules have a LoRA pair, of what rank and scale, and what we can't follow."""

import math
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from anygauge.job.errors import InputError, validation_reason
from anygauge.models.layers.projection import LoraPair

_UNSUPPORTED = ("lora_bias", "layer_replication", "alora_invocation_tokens")
# PEFT switches each variant of LoRA on with `use_NAME` or `NAME_config`. These are the only such keys that are none.
_NO_VARIANT = {"use_rslora", "runtime_config", "megatron_config"}
_NO_VARIANT |= {f"{init}_config" for init in ("eva", "corda", "astra", "loftq", "lora_ga")}
# Any other changes the base weights as the adapter is made, so the adapter alone is not the update.
_PLAIN_INITS = ("none", "true", "false", "gaussian", "eva", "orthogonal", "nora", "mica")


def _checked(pattern: str) -> str:
    try:
        re.compile(f"({pattern})")
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression ({error})") from None
    return pattern


def _distinct(ids: list[int]) -> list[int]:
    if len(set(ids)) < len(ids):
        raise ValueError("it names a token twice")
    return ids


TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**24)]], AfterValidator(_distinct)]
Regex = Annotated[str, AfterValidator(_checked)]
Rank = Annotated[int, Field(gt=0, le=2**20)]
Alpha = Annotated[int | float, Field(gt=0, le=1e30)]


class PeftOptions(BaseModel):
    """The fields have PEFT's names and defaults."""

    model_config = ConfigDict(allow_inf_nan=False)

    r: Rank = 8
    lora_alpha: Alpha = 8
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    use_rslora: bool = False
    rank_pattern: dict[Regex, Rank] = {}
    alpha_pattern: dict[Regex, int | float] = {}
    target_modules: Regex | list[str] | None = None
    target_parameters: list[str] = []
    exclude_modules: Regex | list[str] = []
    layers_to_transform: int | list[int] = []
    layers_pattern: Regex | list[Regex] = []
    modules_to_save: list[str] = []
    trainable_token_indices: TokenIds | dict[str, TokenIds] = []
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True
    task_type: str | None = None

    @classmethod
    def read(cls, config: dict[str, Any], name: str) -> Self:
        if unsupported := _unsupported(config):
            raise InputError(
                f"The adapter {name} uses {', '.join(unsupported)}; only plain LoRA is supported. "
                "Merge it with PEFT and use the result as model.source."
            )
        try:
            return cls.model_validate({key: value for key, value in config.items() if value is not None})
        except ValidationError as error:
            detail = error.errors()[0]
            raise InputError(
                f"The adapter {name} has a wrong {detail['loc'][0]}: {validation_reason(detail['msg'])}. "
                "Correct its adapter_config.json."
            ) from None

    @property
    def choice_of_pairs(self) -> dict[str, Any]:
        """The keys that give another adapter these same pairs."""
        others = {
            "lora_dropout",
            "modules_to_save",
            "trainable_token_indices",
            "ensure_weight_tying",
            "init_lora_weights",
            "task_type",
        }
        return self.model_dump(exclude=others, exclude_defaults=True) | {"lora_alpha": self.lora_alpha}

    def scaled_alpha(self, alpha: float, rank: int) -> float:
        """The update is scaled by this over the rank. rsLoRA (Kalajdzievski, 2023) divides by the rank's root."""
        return alpha * math.sqrt(rank) if self.use_rslora else alpha

    def pair(self, module: str) -> LoraPair:
        rank, alpha = (
            next((value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module)), usual)
            for patterns, usual in ((self.rank_pattern, self.r), (self.alpha_pattern, self.lora_alpha))
        )
        return LoraPair(int(rank), self.scaled_alpha(alpha, int(rank)) / rank)

    def adapts(self, module: str) -> bool:
        """Where PEFT would choose by the kind of model or of module, the adapter's tensors must tell."""
        targets = self.target_modules
        if _matches(self.exclude_modules, module):
            return False
        if isinstance(targets, str):
            return targets.lower() == "all-linear" or _matches(targets, module)
        if targets is None:
            return self._in_chosen_layer(module)
        return module in targets or (_matches(targets, module) and self._in_chosen_layer(module))

    def adapts_parameter(self, parameter: str) -> bool:
        return _matches(self.target_parameters, parameter)

    def saves(self, module: str) -> bool:
        return module.endswith(tuple(self.modules_to_save))

    def _in_chosen_layer(self, module: str) -> bool:
        layers, lists = self.layers_to_transform, self.layers_pattern
        if layers == []:
            return True
        starts = [rf"(?:^|.*?\.){each}" for each in ([lists] if isinstance(lists, str) else lists) if each]
        matches = (re.match(rf"{start}\.(?P<layer>\d+)\.", module) for start in starts or [r".*?\.[^.]*"])
        found = next(filter(None, matches), None)
        return found is not None and int(found["layer"] or -1) in ([layers] if isinstance(layers, int) else layers)


def _matches(names: str | list[str], module: str) -> bool:
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    parts = module.split(".")
    return any(".".join(parts[start:]) in names for start in range(len(parts)))


def _unsupported(config: dict[str, Any]) -> list[str]:
    variants = (key for key in config if re.fullmatch(r"use_.*|.*_config", key) and key not in _NO_VARIANT)
    found = [key for key in variants if config[key] not in (None, False)]
    found += [key for key in _UNSUPPORTED if config.get(key)]
    found += [f"{k}={config[k]}" for k, v in (("peft_type", "LORA"), ("bias", "none")) if config.get(k, v) != v]
    if str(config.get("init_lora_weights")).lower() not in _PLAIN_INITS:
        found.append(f"init_lora_weights={config['init_lora_weights']}")
    return found
