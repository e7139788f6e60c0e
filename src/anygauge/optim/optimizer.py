"""What every optimizer shares: its state in a checkpoint, clipping, skipping a step that is not finite, and groups."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from anygauge.checkpoint.store import WEIGHTS, Tensors
from anygauge.job.optimizer_keys import OptimizerSection
from anygauge.job.schedule_keys import ScheduleSection
from anygauge.models.language_model import LanguageModel
from anygauge.models.param_groups import group_of
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import Piece, local, trained_parameters, trained_state


class Update(NamedTuple):
    """In a step for a CUDA graph, the two numbers are tensors too."""

    lr: float
    number: int  # from 1, not counting those that were skipped
    divisor: Tensor  # of the gradients. It undoes the loss scale, and clips
    skip: Tensor  # 1 if nothing may change, and else 0. It is on the job's device, and reading it makes the host wait


class Cohort(NamedTuple):
    """Views of the weights that have the same rate, the same decay and the same roles."""

    lr: float
    decay: float
    weights: list[Tensor]
    gradients: list[Tensor]
    states: dict[str, list[Tensor]]


class _Treatment(NamedTuple):
    group: int | None
    decay: float
    roles: tuple[str, ...]


class Optimizer(ABC):
    """Its state is plain fp32 tensors in the shapes of this rank's weights, so any layout can save and restore it."""

    roles: ClassVar[tuple[str, ...]]  # the tensors that it keeps for each of the layers' matrices, or for any weight
    capturable: ClassVar[bool] = False  # whether a CUDA graph's trial covers it

    def __init__(self, model: nn.Module, settings: OptimizerSection) -> None:
        self.settings, self.trained = settings, trained_parameters(model)
        self._buffers = trained_state(model)  # training changes them by a rule of their own, and they are saved too
        self.states = [
            {role: torch.zeros_like(local(weight)) for role in self.roles_of(weight)} for weight, _ in self.trained
        ]
        self.updating = False  # until the caller has read the step's outcome. A failure in between can't be undone
        self._own_rates: dict[int | None, float] = {}
        self._members = self._sort_into_cohorts(model)

    @classmethod
    def check(cls, whole: LanguageModel, settings: OptimizerSection) -> None:
        """Refuses a model that it can't train."""
        return

    def roles_of(self, parameter: Tensor) -> tuple[str, ...]:
        return self.roles

    @abstractmethod
    def apply(self, gradients: list[Tensor], update: Update) -> None:
        """Changes the weights and the states of `cohorts` in place. It may overwrite the gradients."""

    def weights(self) -> list[Tensor]:
        """This rank's parts. FSDP2 may move them, so ask each time."""
        return [local(parameter) for parameter, _ in self.trained]

    def cohorts(self, gradients: list[Tensor], lr: float) -> Iterator[Cohort]:
        """All that is to be updated on this rank. `lr` is the step's rate outside `optimizer.param_groups`."""
        weights = self.weights()
        for (group, decay, roles), members in self._members.items():
            states = {role: _rows([state.get(role) for state in self.states], members) for role in roles}
            yield Cohort(self._rate(group, lr), decay, _rows(weights, members), _rows(gradients, members), states)

    def set_own_rates(self, schedule: ScheduleSection, rate: Callable[[ScheduleSection, float], float]) -> None:
        """Of the groups with a `min_lr`, which are no multiple of the job's. `rate` gives the step's for a peak."""
        self._own_rates = {
            index: rate(schedule.model_copy(update={"min_lr": group.min_lr}), group.peak(self.settings.lr))
            for index, group in enumerate(self.settings.param_groups)
            if group.min_lr is not None
        }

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

    def _rate(self, group: int | None, lr: float) -> float:
        if group is None or not self.settings.lr:
            return lr
        if group in self._own_rates:
            return self._own_rates[group]
        return lr * (self.settings.param_groups[group].peak(self.settings.lr) / self.settings.lr)

    def _sort_into_cohorts(self, model: nn.Module) -> dict[_Treatment, list[tuple[int, slice | None]]]:
        """Each member is a parameter's number, with its rows unless it is the whole."""
        settings, groups = self.settings, self.settings.param_groups
        config = next((each.config for each in model.modules() if isinstance(each, LanguageModel)), None)

        def group_and_decay(piece: Piece) -> tuple[int | None, float]:
            group = group_of(piece.name, groups, config)
            if group is not None and (own := groups[group].weight_decay) is not None:
                return group, own
            return group, settings.weight_decay * (settings.decay_norms or not piece.is_vector)

        members: dict[_Treatment, list[tuple[int, slice | None]]] = defaultdict(list)
        for index, (_, placement) in enumerate(self.trained):
            stop = 0
            for (group, decay), pieces in groupby(placement.pieces, group_and_decay):
                start, stop = stop, stop + sum(piece.shape[0] for piece in pieces)
                if start < stop and not (group is not None and groups[group].frozen):
                    rows = None if stop - start == placement.shape[0] else slice(start, stop)
                    members[_Treatment(group, decay, tuple(self.states[index]))].append((index, rows))
        return members


def _rows(tensors: list[Any], members: list[tuple[int, slice | None]]) -> list[Tensor]:
    return [tensors[index] if rows is None else tensors[index][rows] for index, rows in members]
