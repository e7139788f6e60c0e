"""A reward model's head: one number for a whole conversation, as in transformers' sequence classifiers."""

from torch import Tensor, nn

from anygauge.models.config import ModelConfig
from anygauge.models.layers.pieces import copied
from anygauge.models.loss import Head
from anygauge.models.pack import Pack
from anygauge.parallel import tensor
from anygauge.parallel.collectives import all_reduce, identity, paired
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import Piece, PlacedModule

SCORE = "score"  # the module's name in transformers


class ScoreLayer(PlacedModule):
    weight: nn.Parameter

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.declare("weight", copied([Piece.whole(f"{SCORE}.weight", 1, config.hidden)], config.init, True))

    def forward(self, normed: Tensor, pack: Pack) -> Head:
        """Each segment has one target, at the token that is scored. The tensor-parallel ranks each add a share."""
        ranks, last = self.mesh.tensor, tensor.enter(normed, self.mesh).index_select(0, pack.trained)
        share = last.float() @ self.weight[0].float() / ranks.size
        return RewardHead(paired(share, ranks, all_reduce, identity), pack, self.mesh)


class RewardHead(Head):
    def __init__(self, scores: Tensor, pack: Pack, mesh: Mesh) -> None:
        super().__init__(pack, mesh)
        self._scores = scores

    def rewards(self) -> Tensor:
        return self.by_segment(self._scores)
