"""Tensor parallelism: the two borders of the region in which each rank holds a part of the weights.

Outside it every rank has all the tokens or, with sequence parallelism, its own stretch of them.
"""

from torch import Tensor

from anygauge.parallel.collectives import all_gather, all_reduce, identity, paired, reduce_scatter
from anygauge.parallel.mesh import Mesh


def enter(x: Tensor, mesh: Mesh) -> Tensor:
    """Gives each rank all the tokens. Backward, their partial gradients are summed."""
    pair = (all_gather, reduce_scatter) if mesh.layout.sequence else (identity, all_reduce)
    return paired(x, mesh.tensor, *pair)


def leave(partial: Tensor, mesh: Mesh) -> Tensor:
    """Sums the ranks' partial results."""
    pair = (reduce_scatter, all_gather) if mesh.layout.sequence else (all_reduce, identity)
    return paired(partial, mesh.tensor, *pair)
