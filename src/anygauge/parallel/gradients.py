"""What FSDP2 can't know of the gradients: which are still partial, and which copies to count in the norm."""

import torch
from torch import Tensor

from anygauge.parallel.collectives import all_reduce
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import Placed, local


def finished_gradients(trained: Placed, mesh: Mesh) -> list[Tensor]:
    """This rank's part of each parameter's whole gradient. The parameters let go of theirs."""
    gradients = []
    for parameter, _ in trained:
        gradients.append(torch.zeros_like(local(parameter)) if parameter.grad is None else local(parameter.grad))
        parameter.grad = None
    for name in ("tensor", "tied"):
        group = getattr(mesh, name)
        partial = [each for each, (_, placed) in zip(gradients, trained, strict=True) if name in placed.summed_over]
        if partial and group.size > 1:
            summed = all_reduce(torch.cat([each.flatten() for each in partial]), group)
            for each, values in zip(partial, summed.split([each.numel() for each in partial]), strict=True):
                each.copy_(values.view_as(each))
    return gradients


def squared_norm(gradients: list[Tensor], trained: Placed, mesh: Mesh, device: torch.device) -> Tensor:
    """This rank's term of the whole model's, in fp64."""
    pairs = zip(gradients, trained, strict=True)
    counted = [each for each, (_, placement) in pairs if placement.is_first_copy(mesh) and each.numel()]
    if not counted:
        return torch.zeros((), dtype=torch.float64, device=device)
    if counted[0].is_cpu:  # row by row: one running fp32 sum over millions of elements loses digits
        norms = torch.cat([torch.linalg.vector_norm(each, dim=-1).flatten() for each in counted])
    else:
        norms = torch.stack(torch._foreach_norm(counted))
    return norms.double().square().sum().to(device)
