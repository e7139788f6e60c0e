"""Chooses what LoRA trains in a model, and freezes the rest."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor, nn

from anygauge.job.errors import InputError, did_you_mean
from anygauge.job.schema import OF_WHOLE_LAYERS, LoraSection
from anygauge.kernels.linear.casts import cast_together
from anygauge.models.config import ModelConfig, WeightNames
from anygauge.models.decoder import Decoder
from anygauge.models.language_model import LanguageModel
from anygauge.models.layers.experts import Stack
from anygauge.models.layers.projection import (
    EMBEDDING_FACTORS,
    LINEAR_FACTORS,
    Adaptable,
    LoraPair,
    Matrix,
    Projection,
    adaptable_of,
)
from anygauge.models.layers.token_rows import TokenRows, token_maps
from anygauge.parallel.placement import local, placed_parameters

# From a module that the job names, and the job's own pair, to the pair that the module gets.
PairChoice = Callable[[str, ModelConfig, LoraPair], LoraPair | None]


def unties_head(lora: LoraSection, names: WeightNames, head_follows: bool) -> bool:
    """PEFT trains a copy or a pair of its own for each module, unless the head is to follow the embedding."""
    tables = (names.head,) if head_follows else (names.embedding, names.head)
    return any(_is_extra(each, lora) or (lora.targets != "all" and short_name(each) in lora.targets) for each in tables)


def experts_of_peft(whole: LanguageModel, lora: LoraSection) -> Literal["all", "none"]:
    """transformers 5 stacks the experts, and PEFT finds them only by the names that they once had as modules."""
    stacks = {short_name(name) for each in adaptable_of(whole) if isinstance(each, Stack) for name in each.maps}
    others = {short_name(name) for each in adaptable_of(whole) if not isinstance(each, Stack) for name in each.maps}
    named = others if lora.targets == "all" else set(lora.targets)
    return "all" if not stacks or (stacks & named and not whole.config.stacked_lora) else "none"


def check_names(whole: LanguageModel, lora: LoraSection, of_adapter: Collection[str]) -> None:
    """On the whole model, since a pipeline stage lacks some of its modules. An adapter's own are checked later."""
    if lora.shared_a and not isinstance(whole, Decoder):
        raise InputError("lora.shared_a is only for our own families, and this model runs on transformers' code.")
    modules, tables = _whole_modules(whole), (whole.config.names.embedding, whole.config.names.head)
    for ending in lora.extra_modules:
        if ending not in of_adapter and not any(module.endswith(ending) for module in modules):
            valid = list(dict.fromkeys(map(short_name, (*modules, *tables))))
            raise InputError(
                f"lora.extra_modules: this model has no module {ending!r}.{did_you_mean(ending, valid)}\n"
                f"Its modules are {', '.join(valid)}."
            )
    usual_first = sorted(adaptable_of(whole), key=lambda each: not each.in_all_targets)
    projections = [name for each in usual_first for name in each.maps]
    valid = list(dict.fromkeys(map(short_name, projections)))
    aliases = {alias for each in usual_first for own in each.aliases.values() for alias in own}
    for target in [] if lora.targets == "all" else lora.targets:
        if target in of_adapter:
            continue
        if target not in valid and target not in aliases:
            hint = (
                " Train it in full with lora.extra_modules." if target in map(short_name, (*modules, *tables)) else ""
            )
            raise InputError(
                f"lora.targets: this model has no projection {target!r}.{hint or did_you_mean(target, valid)}\n"
                f"Its projections are {', '.join(valid)}."
            )
        if any(short_name(name) == target and _is_extra(name, lora) for name in projections):
            raise InputError(f"{target} is in both lora.targets and lora.extra_modules. Keep it in one.")
    if not of_adapter and not any(_targets(each, lora) for each in adaptable_of(whole)):
        raise InputError("lora.extra_modules covers every projection. To train all weights, remove the lora keys.")


def apply_lora(model: LanguageModel, lora: LoraSection, choice: PairChoice | None = None) -> None:
    """It leaves out the layers for multi-token prediction, which PEFT does not know."""
    predictors = tuple(
        f"{model.config.names.layers}.{model.config.depth + i}." for i in range(len(model.config.predictors))
    )
    extra = {
        module for module in _whole_modules(model) if _is_extra(module, lora) and not module.startswith(predictors)
    }
    for parameter, placement in placed_parameters(model):
        chosen = {piece.module in extra for piece in placement.pieces}
        if len(chosen) > 1:
            together = ", ".join(short_name(piece.module) for piece in placement.pieces)
            raise InputError(f"lora.extra_modules: {together} are stored as one matrix. Name all of them or none.")
        parameter.requires_grad_(chosen.pop() and isinstance(parameter, nn.Parameter))
    usual = LoraPair(lora.rank, lora.alpha / lora.rank)
    for each in adaptable_of(model):
        names = (name for name in _targets(each, lora) if not name.startswith(predictors))
        if pairs := {name: pair for name in names if (pair := choice(name, model.config, usual) if choice else usual)}:
            each.adapt(pairs, lora.dropout)
            if lora.shared_a and isinstance(each, Matrix) and len(pairs) > 1:
                each.share_a(list(pairs))


def train_token_rows(
    model: LanguageModel, lora: LoraSection, added: Collection[int], others: Mapping[str, Collection[int]], tied: bool
) -> None:
    """Those of the added tokens in every frozen table, and the `others` in theirs.

    `tied` is of the base model. As in PEFT, its head has the embedding's rows even where the two have separate pairs.
    """
    embedding, head = model.config.names.embedding, model.config.names.head

    def ids_in(table: str) -> set[int]:
        return set() if _is_extra(table, lora) else {*added, *others.get(table, ())}

    is_shared, maps = model.config.tied or (tied and ids_in(embedding) == ids_in(head)), token_maps(model)
    if added and len(model.layers) == model.config.depth and not (embedding in maps and (is_shared or head in maps)):
        raise InputError("model.added_tokens: this model's tables can't train row by row. Train it without LoRA.")
    ends_meet = (is_shared or bool(model.config.predictors)) and len(model.layers) < model.config.depth
    made: dict[str, TokenRows] = {}
    for name, table in maps.items():
        owner = embedding if is_shared and name == head else name
        if ids := [each for each in ids_in(owner) if each < table.vocabulary]:
            made[owner] = made.get(owner) or TokenRows(owner, ids, table.width, ends_meet and owner == embedding)
            table.train_rows(made[owner])


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """An update is nothing while its B is zero. Under FSDP2, no weight may be gathered on entering or leaving."""
    second = [
        local(each)
        for each, placement in placed_parameters(model)
        if any(piece.name.endswith((LINEAR_FACTORS[1], EMBEDDING_FACTORS[1])) for piece in placement.pieces)
    ]
    kept = [each.clone() for each in second]
    rows = [each for each in model.modules() if isinstance(each, TokenRows)]
    try:
        for module in rows:
            module.switched_on = False
        for each in second:
            each.zero_()
        yield
    finally:
        for module in rows:
            module.switched_on = True
        for each, values in zip(second, kept, strict=True):
            each.copy_(values)


def casting_adapters_together(model: LanguageModel) -> Callable[..., Tensor]:
    """The model's forward pass. Cast where they are used, one layer's adapters would take 16 kernel launches."""
    adapted = [(name, each) for name, each in model.named_modules() if isinstance(each, Projection)]
    names = [f"{name}.{own}" for name, each in adapted for own in each.placements if own.startswith("lora_")]

    def forward(*arguments: object) -> Tensor:
        if model.recompute in OF_WHOLE_LAYERS or model.offloads_activations:  # the casts would stay in memory
            return model(*arguments)
        casts = cast_together([model.get_parameter(name) for name in names], model.dtype)
        return torch.func.functional_call(model, dict(zip(names, casts, strict=True)), arguments, tie_weights=False)

    return forward if names and model.dtype != torch.float32 and not model.mesh.fsdp else model  # FSDP2 has its own


def short_name(module: str) -> str:
    return module.rpartition(".")[2]


def _targets(module: Adaptable, lora: LoraSection) -> list[str]:
    def is_named(name: str) -> bool:
        names = (short_name(name), *module.aliases.get(name, ()))
        return module.in_all_targets if lora.targets == "all" else any(each in lora.targets for each in names)

    if lora.experts == "none" and isinstance(module, Stack):
        return []
    return [name for name in module.maps if is_named(name) and not _is_extra(name, lora)]


def _whole_modules(model: nn.Module) -> list[str]:
    """Those that PEFT can save by themselves."""
    pieces = (piece for _, placement in placed_parameters(model) for piece in placement.pieces)
    return list(dict.fromkeys(piece.module for piece in pieces if piece.name.endswith(".weight")))


def _is_extra(module: str, lora: LoraSection) -> bool:
    return module.endswith(tuple(lora.extra_modules))
