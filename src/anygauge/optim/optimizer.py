"""What every optimizer shares: its state in a checkpoint, clipping, and skipping a step that is not finite."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from anygauge.checkpoint.store import WEIGHTS, Tensors
from anygauge.job.optimizer_keys import OptimizerSection
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import Placement, local, trained_parameters, trained_state


class Update(NamedTuple):
    """In a step for a CUDA graph, the two numbers are tensors too."""

    lr: float
    number: int  # from 1, not counting those that were skipped
    divisor: Tensor  # of the gradients. It undoes the loss scale, and clips
    skip: Tensor  # 1 if nothing may change, and else 0. It is on the job's device, and reading it makes the host wait


class Optimizer(ABC):
    """Its state is plain fp32 tensors in the shapes of this rank's weights, so any layout can save and restore it."""

    roles: ClassVar[tuple[str, ...]]  # the tensors that it may keep for a weight. The memory model counts them all

    def __init__(self, model: nn.Module, settings: OptimizerSection) -> None:
        self.settings, self.trained = settings, trained_parameters(model)
        self._buffers = trained_state(model)  # training changes them by a rule of their own, and they are saved too
        self.states = [
            {role: torch.zeros_like(local(weight)) for role in self.roles_of(placement)}
            for weight, placement in self.trained
        ]
        self.updating = False  # until the caller has read the step's outcome. A failure in between can't be undone

    def roles_of(self, placement: Placement) -> tuple[str, ...]:
        """The roles that such a weight needs."""
        return self.roles

    @abstractmethod
    def apply(self, gradients: list[Tensor], update: Update) -> None:
        """Changes `weights()` and `states` in place. It may overwrite the gradients."""

    def weights(self) -> list[Tensor]:
        """This rank's parts. FSDP2 may move them, so ask each time."""
        return [local(parameter) for parameter, _ in self.trained]

    def step(self, gradients: list[Tensor], loss_and_norm: Tensor, lr: float, number: int, loss_scale: float) -> None:
        norm, limit = loss_and_norm[1], self.settings.clip_norm
        excess = ((norm + 1e-6) / limit).clamp(min=1) if limit else torch.ones_like(norm)
        update = Update(lr, number, excess * loss_scale, (~loss_and_norm.isfinite().all()).float())
        self.updating = True
        self.apply(gradients, update)

    def state(self) -> list[Tensor]:
        """All that a step changes on this rank."""
        kept = (tensor for state in self.states for tensor in state.values())
        return [*self.weights(), *(buffer for buffer, _ in self._buffers), *kept]

    def tensors(self, first_copies_in: Mesh | None = None) -> Tensors:
        """Views of this rank's part of a checkpoint: all that it holds or, given the mesh, what it is to write."""
        stored = [(WEIGHTS, tensor, placement) for tensor, placement in self.trained + self._buffers]
        for state, (_, placement) in zip(self.states, self.trained, strict=True):
            stored += [(role, tensor, placement) for role, tensor in state.items()]
        by_role: Tensors = {WEIGHTS: []}
        for role, tensor, placement in stored:
            by_role.setdefault(role, []).extend(
                (piece, view)
                for piece, view in placement.split(tensor)
                if first_copies_in is None or piece.is_first_copy(first_copies_in)
            )
        return by_role
