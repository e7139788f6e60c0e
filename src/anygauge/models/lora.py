"""Chooses what LoRA trains in a decoder, and freezes the rest."""

from anygauge.job.errors import InputError, did_you_mean
from anygauge.job.schema import LoraSection
from anygauge.models.decoder import EMBEDDING, HEAD, Decoder
from anygauge.models.layers import projections_of
from anygauge.parallel.placement import placed_parameters


def unties_head(lora: LoraSection) -> bool:
    """PEFT trains a copy of each module that it is given, so a tied embedding and head go their own ways."""
    return _is_extra(EMBEDDING, lora) or _is_extra(HEAD, lora)


def check_names(whole: Decoder, lora: LoraSection) -> None:
    """On the whole model, since a pipeline stage lacks some of its modules."""
    modules = [piece.module for _, placement in placed_parameters(whole) for piece in placement.pieces]
    for ending in lora.extra_modules:
        if not any(module.endswith(ending) for module in modules):
            valid = list(dict.fromkeys([*map(short_name, modules), HEAD]))
            raise InputError(
                f"lora.extra_modules: this model has no module {ending!r}.{did_you_mean(ending, valid)}\n"
                f"Its modules are {', '.join(valid)}."
            )
    projections = [name for projection in projections_of(whole) for name in projection.widths]
    valid = list(dict.fromkeys(map(short_name, projections)))
    for target in [] if lora.targets == "all" else lora.targets:
        if target not in valid:
            hint = " Train it in full with lora.extra_modules." if EMBEDDING.endswith(target) or target == HEAD else ""
            raise InputError(
                f"lora.targets: this model has no projection {target!r}.{hint or did_you_mean(target, valid)}\n"
                f"Its projections are {', '.join(valid)}."
            )
        if any(short_name(name) == target and _is_extra(name, lora) for name in projections):
            raise InputError(f"{target} is in both lora.targets and lora.extra_modules. Keep it in one.")
    if all(_is_extra(name, lora) for name in projections):
        raise InputError("lora.extra_modules covers every projection. To train all weights, remove the lora keys.")


def apply_lora(model: Decoder, lora: LoraSection) -> None:
    for parameter, placement in placed_parameters(model):
        chosen = {_is_extra(piece.module, lora) for piece in placement.pieces}
        if len(chosen) > 1:
            together = ", ".join(short_name(piece.module) for piece in placement.pieces)
            raise InputError(f"lora.extra_modules: {together} are stored as one matrix. Name all of them or none.")
        parameter.requires_grad_(chosen.pop())
    for projection in projections_of(model):
        names = [name for name in projection.widths if lora.targets == "all" or short_name(name) in lora.targets]
        if names and not projection.weight.requires_grad:
            projection.adapt(names, lora.rank, lora.alpha / lora.rank, lora.dropout)


def short_name(module: str) -> str:
    return module.rpartition(".")[2]


def _is_extra(module: str, lora: LoraSection) -> bool:
    return module.endswith(tuple(lora.extra_modules))
