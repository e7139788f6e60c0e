"""Which of `optimizer.param_groups` a tensor belongs to, and the freezing of those that ask for it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from anygauge.job.errors import InputError, did_you_mean
from anygauge.job.optimizer_keys import ParamGroup
from anygauge.models.config import ModelConfig
from anygauge.models.language_model import LanguageModel
from anygauge.parallel.placement import placements_of, trained_parameters


def group_of(name: str, groups: Sequence[ParamGroup], config: ModelConfig | None) -> int | None:
    """The number of the first that matches."""
    names = _names_of(name, config)
    return next((index for index, group in enumerate(groups) if any(_takes(each, names) for each in group.match)), None)


def check_groups(whole: LanguageModel, groups: Sequence[ParamGroup]) -> None:
    """A pattern with a typo, or a group that an earlier one hides, would quietly train another run."""
    names = list(dict.fromkeys(piece.name for _, placement in trained_parameters(whole) for piece in placement.pieces))
    known = [each for name in names for each in _names_of(name, whole.config)]
    for pattern in (pattern for group in groups for pattern in group.match):
        if not _takes(pattern, known):
            raise InputError(
                f"optimizer.param_groups: {pattern!r} matches no tensor that trains.{did_you_mean(pattern, known)} "
                f"A pattern covers a whole name, such as {names[len(names) // 2]}, and * stands for any text."
            )
    chosen = {group_of(name, groups, whole.config) for name in names}
    for index, group in enumerate(groups):
        if index not in chosen:
            raise InputError(
                f"optimizer.param_groups: earlier groups take all that {group.match[0]!r} matches. Put it first."
            )
    if all(index is not None and groups[index].frozen for index in chosen):
        raise InputError("optimizer.param_groups freezes every tensor. Put a group of those that train first.")


def freeze(model: LanguageModel, groups: Sequence[ParamGroup], is_adapter: bool) -> None:
    """An adapter's tensors, and those stored with one that trains, stay in the checkpoint and get no update."""

    def is_frozen(name: str) -> bool:
        index = group_of(name, groups, model.config)
        return index is not None and groups[index].frozen

    for module in model.modules():
        placements = placements_of(module)
        for key, parameter in module.named_parameters(recurse=False):
            names = {piece.name for piece in placements[key].pieces} if key in placements else set()
            if parameter.requires_grad and (frozen := frozenset(filter(is_frozen, names))):
                placements[key] = replace(placements[key], frozen=frozen)
                parameter.requires_grad_(is_adapter or frozen != names)


def _names_of(name: str, config: ModelConfig | None) -> tuple[str, ...]:
    """A tied table is the head too, and a layer also has its number from the end."""
    if config is not None and config.tied and name == f"{config.names.embedding}.weight":
        return name, f"{config.names.head}.weight"
    if config is not None and (layer := re.search(r"layers\.(\d+)\.", name)) and int(layer[1]) < config.depth:
        return name, name.replace(layer[0], f"layers.{int(layer[1]) - config.depth}.", 1)
    return (name,)


def _takes(pattern: str, names: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names if ".-" in pattern or ".-" not in name)
