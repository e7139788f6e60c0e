"""Figures that show where a run goes wrong. They stay on the device, and are read with the loss, after the step."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from anygauge.data.examples import Examples, Packable, Segment
from anygauge.models.objective import LossContext
from anygauge.models.pack import Pack, upload
from anygauge.optim import Optimizer
from anygauge.parallel.collectives import all_reduce
from anygauge.parallel.gradients import squared_norm
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import Piece, trained_parameters

TOKEN_LOSSES = "token_losses"  # as a loss records them

_NORMS = ("grad_norm", "weight_norm", "update_norm")
_NUMBERED = re.compile(r".*?\.\d+(?=\.)")


class _WithSources:
    """Examples whose packs have each target's source, as `extras["source"]`."""

    def __init__(self, dataset: Examples) -> None:
        self._dataset, self.lengths = dataset, dataset.lengths

    def segments(self, index: int) -> list[Segment]:
        (source,), segments = self._dataset.sources_of(np.array([index])), self._dataset.segments(index)
        return [each._replace(extras={"source": np.full(len(each.inputs), source, np.float32)}) for each in segments]


class SourceLosses:
    """Each source's mean loss over its trained tokens. That of a source with none in the step is NaN."""

    def __init__(self, sources: Sequence[str] = ()) -> None:
        self.names = [f"loss/{name}" for name in sources]

    def marking(self, dataset: Examples) -> Packable:
        return _WithSources(dataset) if self.names else dataset

    def own(self, packs: Sequence[Pack], contexts: Sequence[LossContext], like: Tensor) -> Tensor:
        """This rank's sums, and then its counts. Tensor-parallel ranks repeat both, which the mean cancels."""
        totals = like.new_zeros((2, len(self.names)))
        for pack, context in zip(packs, contexts, strict=True) if self.names else ():
            if (losses := context.measured.get((TOKEN_LOSSES, ""))) is not None and "source" in pack.extras:
                sources, targets = (upload(each, like.device) for each in (pack.extras["source"], pack.targets))
                totals.index_add_(1, sources.long(), torch.stack((losses.to(like), (targets >= 0).to(like))))
        return totals.flatten()

    def figures(self, totals: Tensor) -> Tensor:
        sums, counts = totals.view(2, len(self.names))
        return sums / counts


class LayerNorms:
    """Of each layer's trained weights: the gradient before clipping, the weights after the update, and their change."""

    def __init__(self, whole_model: nn.Module, optimizer: Optimizer, mesh: Mesh, device: torch.device) -> None:
        layers = dict.fromkeys(_layer_of(placement.pieces[0]) for _, placement in trained_parameters(whole_model))
        self.names = [f"{norm}/{layer}" for norm in _NORMS for layer in layers]
        self._optimizer, self._mesh, self._device = optimizer, mesh, device
        self._members: dict[str, list[int]] = {layer: [] for layer in layers}
        for index, (_, placement) in enumerate(optimizer.trained):
            if placement.pieces:
                self._members[_layer_of(placement.pieces[0])].append(index)

    def before_update(self, gradients: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """An optimizer may overwrite the gradients, and keeps no copy of the weights."""
        return self._squares(gradients), [weight.clone() for weight in self._optimizer.weights()]

    def after_update(self, gradient_squares: Tensor, before: list[Tensor], loss_scale: float) -> Tensor:
        """In the order of `names`."""
        weights = self._optimizer.weights()
        updates = [old.sub_(new) for old, new in zip(before, weights, strict=True)]
        own = torch.cat((gradient_squares / loss_scale**2, self._squares(weights), self._squares(updates)))
        return all_reduce(own, self._mesh.world).sqrt()

    def _squares(self, tensors: list[Tensor]) -> Tensor:
        trained = self._optimizer.trained
        layers = (([tensors[each] for each in own], [trained[each] for each in own]) for own in self._members.values())
        return torch.stack([squared_norm(*layer, self._mesh, self._device) for layer in layers])


def _layer_of(piece: Piece) -> str:
    """Such as model.layers.3, model.embed_tokens or lm_head."""
    found = _NUMBERED.match(piece.name)
    return found[0] if found else piece.module.partition(".lora_")[0]
