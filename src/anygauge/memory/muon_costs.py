"""What Muon changes in a plan: one state for a matrix in place of two, and the work of orthogonalising it."""

import functools
import math
from collections import Counter
from typing import NamedTuple

from torch import nn

from anygauge.memory.inventory import Stage
from anygauge.memory.workload import SettledWorkload
from anygauge.optim.matrices import matrices_in
from anygauge.parallel.placement import ExpertModule, Piece
from anygauge.parallel.whole_blocks import ROUND_VALUES


class MuonCosts(NamedTuple):
    """Of one rank, in a step."""

    other_states: float = 0.0  # the bytes of AdamW's second moment, for what is no matrix of a layer
    buffers: float = 0.0
    flops: float = 0.0
    sent: float = 0.0
    in_fp32: bool = False


class _Matrix(NamedTuple):
    rows: int
    columns: int
    routed: bool

    @property
    def short(self) -> int:
        return min(self.rows, self.columns)

    @property
    def values(self) -> int:
        return self.rows * self.columns


def muon_costs(run: SettledWorkload, stages: tuple[Stage, ...]) -> MuonCosts:
    """The layers' vectors are too small to count. The owners' loads are even, as far as whole matrices allow."""
    spec, layout = run.inventory.spec, run.layout
    if spec is None or spec.optimizer.kind != "muon":
        return MuonCosts()
    matrices = Counter[_Matrix]()
    for unit, times in (each for stage in stages for each in stage.runs):
        matrices.update({each: count * times for each, count in _matrices_of(run.inventory.modules[unit]).items()})
    in_fp32 = run.kernels.size == 4 or not (run.kernels.flash or run.kernels.on_cpu)  # cards without flash lack bf16
    ranks, size = layout.ranks // layout.pipeline, 4 if in_fp32 else 2
    tables = (run.units_of(stage)[0][0] for stage in stages)
    other_states = sum(each.gradient / each.shards for each in tables)
    if not matrices:
        return MuonCosts(other_states)

    def flops(each: _Matrix) -> int:
        return spec.optimizer.muon_steps * each.short * (4 * each.values + 2 * each.short**2)

    def holders(each: _Matrix) -> float:
        """The ranks that divide it. An expert stays whole unless there are more ranks than experts."""
        shards = layout.expert * layout.expert_shards / run.config.experts if each.routed else math.inf
        return max(1, min(shards, layout.tensor * layout.weight_shards))

    largest = max(matrices, key=lambda each: each.values)
    own = max(largest.values, sum(each.values * count for each, count in matrices.items()) / ranks)
    in_a_round = min(own, max(largest.values, ROUND_VALUES))
    alike = min(in_a_round, max(each.values * math.ceil(count / ranks) for each, count in matrices.items()))
    iterating = 2 * alike * (1 + largest.short**2 / largest.values)  # two iterates, and two Gram matrices
    travelling = in_a_round * 2 * (layout.replicate if ranks > 1 else 0)
    # A holder sends its part, and an owner sends the result to all replicas.
    sent = sum(each.values * count * (layout.replicate + 1 - 2 / holders(each)) for each, count in matrices.items())
    work = max(flops(largest), sum(flops(each) * count for each, count in matrices.items()) / ranks)
    buffers = size * (in_a_round + max(iterating, travelling))
    return MuonCosts(other_states, buffers, work, size * sent / ranks, in_fp32)


@functools.lru_cache(maxsize=64)
def _matrices_of(layer: nn.Module) -> Counter[_Matrix]:
    routed = {each for module in layer.modules() if isinstance(module, ExpertModule) for each in module.parameters()}
    found = Counter[_Matrix]()
    for held in matrices_in(layer):
        for whole in dict.fromkeys(Piece.whole(each.name, *each.full_shape) for each in held.placement.pieces):
            for block, _ in held.blocks(whole):
                found[_Matrix(block.shape[-2] // block.strands, block.shape[-1], held.parameter in routed)] += (
                    block.strands
                )
    return found
