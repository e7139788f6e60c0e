"""What FSDP2 can't know of the gradients: which are still partial, and which copies to count in the norm."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from anygauge.devices.device import widest_float
from anygauge.parallel.collectives import as_one
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import Piece, Placed, local


def finished_gradients(trained: Placed, mesh: Mesh) -> list[Tensor]:
    """This rank's part of each parameter's whole gradient. The parameters let go of theirs."""
    gradients = []
    for parameter, placement in trained:
        gradients.append(torch.zeros_like(local(parameter)) if parameter.grad is None else local(parameter.grad))
        parameter.grad = None
        for piece, view in placement.split(gradients[-1]) if placement.frozen else ():
            if piece.name in placement.frozen:  # or it would count in the norm
                view.zero_()
    for name in ("tensor", "tied"):
        if getattr(mesh, name).size > 1:
            _sum_over(name, gradients, trained, mesh)
    return gradients


def squared_norm(gradients: list[Tensor], trained: Placed, mesh: Mesh, device: torch.device) -> Tensor:
    """This rank's term of the whole model's."""
    counted = gradients if mesh.world.size == 1 else _views(gradients, trained, lambda piece: piece.is_first_copy(mesh))
    if not counted:
        return torch.zeros((), dtype=widest_float(device), device=device)
    if counted[0].is_cpu:  # row by row: one running fp32 sum over millions of elements loses digits
        norms = torch.cat([torch.linalg.vector_norm(each, dim=-1).flatten() for each in counted])
    else:
        norms = torch.stack(torch._foreach_norm(counted))
    return norms.to(widest_float(device)).square().sum().to(device)


def _sum_over(group: str, gradients: list[Tensor], trained: Placed, mesh: Mesh) -> None:
    if partial := _views(gradients, trained, lambda piece: group in piece.summed_over):
        with as_one(partial) as flat:
            dist.all_reduce(flat, group=getattr(mesh, group).handle)


def _views(gradients: list[Tensor], trained: Placed, wanted: Callable[[Piece], bool]) -> list[Tensor]:
    pairs = zip(gradients, trained, strict=True)
    return [view for gradient, (_, placement) in pairs for view in placement.views(gradient, wanted)]
