"""The logical matrices within a layer's parameters: Q, K and V apart, gate and up apart, and each expert apart."""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from anygauge.parallel.placement import Piece, PlacedModule, Placement, Sections, placements_of
from anygauge.parallel.whole_blocks import Block


class HeldMatrices(NamedTuple):
    """A trained parameter that is made of matrices."""

    parameter: Tensor
    placement: Placement
    sections: dict[str, Sections]  # of the logical tensors that are more than one

    def blocks(self, piece: Piece) -> Iterator[tuple[Block, Piece]]:
        """Those of which the piece has a part, with that part."""
        if piece.name in self.placement.frozen:
            return
        rows, *rest = piece.full_shape
        sizes, strands = self.sections.get(piece.name) or Sections((1,) * rows if len(rest) > 1 else (rows,))
        stops = list(itertools.accumulate(sizes))
        for index in range(bisect.bisect_right(stops, piece.start[0]), len(stops)):
            box = Piece.whole(piece.name, *piece.full_shape).narrow(0, stops[index] - sizes[index], sizes[index])
            if (common := piece.overlap(box)) is None:
                return
            yield Block(box.name, box.start, box.shape, strands), common


def matrices_in(layer: nn.Module) -> Iterator[HeldMatrices]:
    for module in layer.modules():
        for name, parameter in module.named_parameters(recurse=False):
            placement = placements_of(module).get(name)
            if placement and parameter.requires_grad and all(map(_is_matrix, placement.pieces)) and parameter.ndim > 1:
                yield HeldMatrices(parameter, placement, module.sections() if isinstance(module, PlacedModule) else {})


def _is_matrix(piece: Piece) -> bool:
    """transformers holds experts in three dimensions, and some norms in two."""
    if len(piece.full_shape) == 3:
        return "expert" in piece.name
    return len(piece.full_shape) == 2 and not piece.is_vector and not piece.module.endswith("norm")
