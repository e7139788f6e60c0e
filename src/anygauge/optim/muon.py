"""Muon (Jordan et al., 2024), at the scale of Liu et al. (2025, arXiv:2502.16982). It equals `torch.optim.Muon`.

weight -= lr * (decay * weight + rms * sqrt(max(rows, columns)) * orthogonalised(momentum))

That is for each logical matrix in the layers. The tables, the head and the vectors take AdamW.
"""

import math

import torch
from torch import Tensor, nn

from anygauge.job.errors import InputError
from anygauge.job.optimizer_keys import OptimizerSection
from anygauge.models.language_model import LanguageModel
from anygauge.models.layers.embeddings import PositionTable
from anygauge.optim.adamw import AdamW, adamw_step
from anygauge.optim.matrices import matrices_in
from anygauge.optim.optimizer import Cohort, Optimizer, Update
from anygauge.parallel.whole_blocks import Block, Part, WholeBlocks

_SMALLEST_NORM = 1e-7


class Muon(Optimizer):
    roles = ("momentum",)

    def __init__(self, model: nn.Module, settings: OptimizerSection) -> None:
        stages = [each for each in model.modules() if isinstance(each, LanguageModel)]
        holders = [layer for stage in stages for layer in stage.units]
        holders += _position_tables(model) if settings.muon_positions else []
        self._matrices = {each.parameter: each for holder in holders for each in matrices_in(holder)}
        super().__init__(model, settings)
        parts, self._places = [], []
        for index, (parameter, placement) in enumerate(self.trained):
            for number, piece in enumerate(placement.pieces if parameter in self._matrices else ()):
                for block, common in self._matrices[parameter].blocks(piece):
                    parts.append(Part.of(block, common))
                    self._places.append((index, number, common.within(piece)))
        self._scales = [self._scale(part.block) for part in parts]
        self._wholes = WholeBlocks(parts, stages[0].mesh.world)
        # The iteration magnifies rounding, so only a job that computes in bf16 takes torch's bf16.
        dtype = torch.bfloat16 if stages[0].dtype == torch.bfloat16 else torch.float32
        self._like = torch.empty(0, dtype=dtype, device=stages[0].device)

    @classmethod
    def check(cls, whole: LanguageModel, settings: OptimizerSection) -> None:
        if settings.muon_positions and not any(next(matrices_in(each), None) for each in _position_tables(whole)):
            raise InputError("No table of positions trains in our code here. Set optimizer.muon_positions=false.")
        if not any(next(matrices_in(layer), None) for layer in whole.units):
            raise InputError("Muon is for the layers' matrices, and this job trains none. Set optimizer.kind=adamw.")

    def roles_of(self, parameter: Tensor) -> tuple[str, ...]:
        return self.roles if parameter in self._matrices else AdamW.roles

    def apply(self, gradients: list[Tensor], update: Update) -> None:
        """A matrix's gradient becomes its direction, and then its update."""
        own = []
        for cohort in self.cohorts(gradients, update.lr):
            if "momentum" in cohort.states:
                own.append(cohort)
                self._add_to_momentum(cohort, update)
            else:
                adamw_step(cohort, update, self.settings)
        pieces = [[view for _, view in each.split(x)] for (_, each), x in zip(self.trained, gradients, strict=True)]
        directions = [pieces[index][number][box] for index, number, box in self._places]
        self._wholes.apply(directions, self._orthogonalised, self._like)
        if directions:
            torch._foreach_mul_(directions, self._scales)
        for lr, decay, weights, updates, _ in own:
            rate = lr * (1 - update.skip.to(weights[0].device))
            torch._foreach_add_(updates, weights, alpha=decay)
            torch._foreach_mul_(updates, rate)
            torch._foreach_sub_(weights, updates)

    def _add_to_momentum(self, cohort: Cohort, update: Update) -> None:
        """A skipped step has a weight of zero in all that follows, so the host never waits for the norm."""
        gradients, momenta, kept = cohort.gradients, cohort.states["momentum"], self.settings.muon_momentum
        divisor, skip = (each.to(gradients[0].device) for each in (update.divisor, update.skip))
        skipped, share = skip.bool(), (1 - kept) * (1 - skip)
        for gradient, momentum in zip(gradients, momenta, strict=True):
            momentum.lerp_(gradient.div_(divisor).masked_fill_(skipped, 0), share)
        torch._foreach_lerp_(gradients, momenta, kept if self.settings.muon_nesterov else 1.0)

    def _orthogonalised(self, blocks: Tensor, strands: int) -> Tensor:
        apart = blocks.unflatten(-2, (-1, strands)).transpose(-3, -2)
        result = newton_schulz(apart.flatten(0, -3), self.settings)
        return result.reshape(apart.shape).transpose(-3, -2).flatten(-3, -2)

    def _scale(self, block: Block) -> float:
        rows, columns, rms = block.shape[-2] // block.strands, block.shape[-1], self.settings.muon_rms
        return math.sqrt(max(1, rows / columns)) if rms is None else rms * math.sqrt(max(rows, columns))


def _position_tables(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if isinstance(each, PositionTable)]


def newton_schulz(matrices: Tensor, settings: OptimizerSection) -> Tensor:
    """Moves the singular values of each of [matrices, rows, columns] to near 1."""
    coefficients, is_tall = settings.muon_coefficients, matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=_SMALLEST_NORM)
    for step in range(settings.muon_steps):
        a, b, c = coefficients[min(step, len(coefficients) - 1)]
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x
