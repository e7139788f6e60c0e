"""Chooses the matrices that are held in fewer bits.

On the meta device they keep their shapes, so counting and checking see the same model. `allocate` makes bytes of them.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter

import torch
from torch import Tensor, nn

from anygauge.job.errors import InputError
from anygauge.kernels.linear.cuts import MatrixCut
from anygauge.kernels.linear.fp8 import MULTIPLE, Fp8
from anygauge.kernels.linear.int8 import Int8Packing
from anygauge.kernels.linear.method import Codes, Packing
from anygauge.kernels.linear.mixed import Wide, method_for
from anygauge.kernels.linear.nf4 import OUR_NF4
from anygauge.models.config import ModelConfig
from anygauge.models.layers.projection import Matrix, projections_of
from anygauge.models.quantised_base import QuantisedBase
from anygauge.parallel.placement import Init, Piece, local
from anygauge.parallel.sharding import own_shard

QUANTIZATIONS: dict[str, Packing] = {"nf4": OUR_NF4, "int8": Int8Packing()}  # by `model.quantization`
_NARROWEST_FP8 = 128  # below a tile of the tensor cores, casting is all that would be left


def matrices_of(model: nn.Module) -> list[Matrix]:
    return [module for module in model.modules() if isinstance(module, Matrix)]


def hold_frozen(
    model: nn.Module, config: ModelConfig, quantization: str | None, base: QuantisedBase | None = None
) -> None:
    """What `base` has in 4 bits stays so, and `quantization` is for the rest.

    Each published matrix is quantised by itself, as in transformers, whatever is fused or cut here.
    """
    for module in matrices_of(model):
        if module.weight.requires_grad:
            continue
        placement, sources, matrices = module.placements["weight"], [], []
        for name, group in itertools.groupby(placement.pieces, attrgetter("name")):
            pieces = list(group)
            wholes = {name: Piece.whole(name, *pieces[0].full_shape)}
            wholes = wholes if base and base.is_one_stack(name) else config.unstacked(name, pieces[0].full_shape)
            for published, whole in wholes.items():
                if boxes := tuple(common.within(whole) for piece in pieces if (common := piece.overlap(whole))):
                    cut = MatrixCut(whole.shape, boxes).joined()
                    packing = _packing(published, published != name, cut, quantization, base)
                    matrices.append((_checked(packing, cut, name), cut))
                    sources.append(Piece.whole(published, *whole.shape) if packing.as_stored else whole)
        method = method_for(matrices)
        if method.packed_bytes or not isinstance(module.method, Fp8):
            module.method, module.packed_from = method, replace(placement, pieces=tuple(sources))


def _packing(name: str, of_expert: bool, cut: MatrixCut, asked: str | None, base: QuantisedBase | None) -> Packing:
    if base is None:
        return QUANTIZATIONS[str(asked)]
    packing = base.packing(name, of_expert)
    if packing.as_stored:  # a small matrix may end inside a block
        return Wide(packing.dtype) if math.prod(cut.shape) % packing.block else packing
    return QUANTIZATIONS[asked] if asked and not base.scheme.spares(name) else packing


def _checked(packing: Packing, cut: MatrixCut, name: str) -> Packing:
    if cut.keeps_whole(packing.block):
        return packing
    what = "The checkpoint has its" if packing.as_stored else "NF4 takes"
    problem = f"{what} weights in blocks of {packing.block}, and {name} ({' x '.join(map(str, cut.shape))})"
    if math.prod(cut.shape) % packing.block:
        raise InputError(f"{problem} is no whole number of them. Set model.quantization=null.")
    raise InputError(f"{problem} would be cut inside one. Lower parallel.tensor, or use parallel.pipeline instead.")


def packed_pieces(model: nn.Module) -> dict[Piece, Packing]:
    """The published matrices that frozen weights are packed from."""
    packed = (each for each in matrices_of(model) if each.method.packings)
    return {
        piece: packing
        for each in packed
        for piece, packing in zip(each.packed_from.pieces, each.method.packings, strict=True)
    }


def describe_base(model: nn.Module, base: QuantisedBase | None) -> list[str]:
    """Notes for a run's summary, and for a plan."""
    if base is None:
        return []
    kept = sum(math.prod(piece.shape) for piece, packing in packed_pieces(model).items() if packing.as_stored)
    if kept:
        return [f"{kept:,} frozen weights stay in {base.scheme.name}, as the checkpoint has them."]
    widened = f"The checkpoint's weights are dequantised from {base.scheme.name} as they load, and are not saved so."
    return [widened] if base.is_quantised else []


def multiply_in_fp8(model: nn.Module) -> None:
    for module in projections_of(model):
        shape = module.weight.shape
        if not module.method.packed_bytes and all(size >= _NARROWEST_FP8 and not size % MULTIPLE for size in shape):
            module.method, module.packed_from = Fp8(*shape), module.placements["weight"]


def fp8_products(model: nn.Module) -> list[Fp8]:
    return [each.method for each in matrices_of(model) if isinstance(each.method, Fp8)]


def stored_parameters(model: nn.Module) -> int:
    """On this rank. Bytes count as the weights that they stand for."""
    density = {
        each.weight: each.method.packed_weights / each.method.packed_bytes
        for each in matrices_of(model)
        if each.method.packed_bytes
    }
    return round(sum(local(each).numel() * density.get(each, 1) for each in model.parameters()))


def make_bytes(model: nn.Module, full_sharding: bool) -> None:
    """Their placements go too, as no part of the bytes is a box of the matrix."""
    for module in matrices_of(model):
        if isinstance(module.method, Fp8):
            module.method.settle(not module.weight.requires_grad, full_sharding)
        if size := module.method.packed_bytes:
            module.weight = nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), requires_grad=False)
            del module.placements["weight"]


def fill_bytes(
    model: nn.Module, read: Callable[[Piece, Init, torch.device], Tensor], codes: Callable[[str], Codes] | None = None
) -> None:
    """One matrix at a time is wide. `codes` gives those that stay as they are stored, by name."""
    stored = {piece for piece, packing in packed_pieces(model).items() if packing.as_stored}
    for module in matrices_of(model):
        if module.method.packed_bytes:
            own, source = local(module.weight), module.packed_from
            packed = module.method.pack(
                codes(piece.name) if codes and piece in stored else read(piece, source.init, own.device)
                for piece in source.pieces
            )
            own.copy_(own_shard(packed, module.weight))
