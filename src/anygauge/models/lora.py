"""Chooses what LoRA trains in a decoder, and freezes the rest."""

from anygauge.job.errors import InputError, did_you_mean
from anygauge.job.schema import LoraSection
from anygauge.models.decoder import EMBEDDING, HEAD, Decoder
from anygauge.models.layers import Projection
from anygauge.parallel.placement import placed_parameters


def unties_head(lora: LoraSection) -> bool:
    """PEFT trains a copy of each module that it is given, so a tied embedding and head go their own ways."""
    return _is_extra(EMBEDDING, lora) or _is_extra(HEAD, lora)


def apply_lora(model: Decoder, lora: LoraSection) -> None:
    _train_only_extra_modules(model, lora)
    projections = [module for module in model.modules() if isinstance(module, Projection)]
    valid = list(dict.fromkeys(short_name(name) for projection in projections for name in projection.widths))
    targets = valid if lora.targets == "all" else lora.targets
    for target in targets:
        if target not in valid:
            hint = " Train it in full with lora.extra_modules." if EMBEDDING.endswith(target) or target == HEAD else ""
            raise InputError(
                f"lora.targets: this model has no projection {target!r}.{hint or did_you_mean(target, valid)}\n"
                f"Its projections are {', '.join(valid)}."
            )
    for projection in projections:
        names = [name for name in projection.widths if short_name(name) in targets]
        if names and not projection.weight.requires_grad:
            projection.adapt(names, lora.rank, lora.alpha / lora.rank, lora.dropout)
        elif names and lora.targets != "all":
            raise InputError(f"{short_name(names[0])} is in both lora.targets and lora.extra_modules. Keep it in one.")
    if not any(projection.lora for projection in projections):
        raise InputError("lora.extra_modules covers every projection. To train all weights, remove the lora keys.")


def short_name(module: str) -> str:
    return module.rpartition(".")[2]


def _is_extra(module: str, lora: LoraSection) -> bool:
    return module.endswith(tuple(lora.extra_modules))


def _train_only_extra_modules(model: Decoder, lora: LoraSection) -> None:
    modules = [piece.module for _, placement in placed_parameters(model) for piece in placement.pieces]
    for ending in lora.extra_modules:
        if not any(module.endswith(ending) for module in modules):
            valid = dict.fromkeys([*map(short_name, modules), HEAD])
            raise InputError(
                f"lora.extra_modules: this model has no module {ending!r}.{did_you_mean(ending, valid)}\n"
                f"Its modules are {', '.join(valid)}."
            )
    for parameter, placement in placed_parameters(model):
        chosen = {_is_extra(piece.module, lora) for piece in placement.pieces}
        if len(chosen) > 1:
            together = ", ".join(short_name(piece.module) for piece in placement.pieces)
            raise InputError(f"lora.extra_modules: {together} are stored as one matrix. Name all of them or none.")
        parameter.requires_grad_(chosen.pop())
