"""One rank's place in a layout, and its groups."""

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.distributed as dist

from anygauge.parallel.layout import DIMENSIONS, Layout

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass
class Group:
    size: int = 1
    rank: int = 0
    handle: Any = None  # the process group, once connected

    def part(self, total: int) -> tuple[int, int]:
        """The start and the size of this rank's nearly equal part of `total`."""
        start = total * self.rank // self.size
        return start, total * (self.rank + 1) // self.size - start


# The dimensions along which each group's members differ.
_GROUPS = {
    "tensor": ("tensor",),
    "ulysses": ("ulysses",),
    "ring": ("ring",),
    "pipeline": ("pipeline",),
    "replicate": ("replicate",),
    "weight_shards": ("shard", "ring", "ulysses"),
    "data": ("replicate", "shard"),
    "world": DIMENSIONS,
}


@dataclass
class Mesh:
    """Enough to build a rank's share of a model. `connect` adds what it takes to run it."""

    layout: Layout
    tensor: Group
    ulysses: Group
    ring: Group
    pipeline: Group
    replicate: Group
    weight_shards: Group
    data: Group
    world: Group
    tied: Group  # the first and the last pipeline rank, which each hold a tied embedding
    fsdp: "DeviceMesh | None" = None

    @classmethod
    def of(cls, layout: Layout, rank: int = 0) -> Self:
        groups: dict[str, Any] = {}
        for name, dimensions in _GROUPS.items():
            members = _members(layout, dimensions)
            groups[name] = Group(members.shape[1], int((members == rank).nonzero()[0, 1]))
        pipeline = groups["pipeline"]
        at_an_end = pipeline.size > 1 and pipeline.rank in (0, pipeline.size - 1)
        return cls(layout, **groups, tied=Group(2, int(pipeline.rank > 0)) if at_an_end else Group())

    def connect(self, device: torch.device, timeout: timedelta, offloads: bool) -> None:
        """Every rank must call this together. Offloading goes through FSDP2, even with nothing to share."""
        layout = self.layout

        def join(members: torch.Tensor) -> Any:
            return dist.new_subgroups_by_enumeration(members.tolist(), timeout)[0]

        uses_fsdp = layout.replicate * layout.weight_shards > 1 or offloads
        for name, dimensions in _GROUPS.items():
            group = getattr(self, name)
            if name != "data" and (group.size > 1 or (name == "weight_shards" and uses_fsdp)):
                group.handle = join(_members(layout, dimensions))
        if layout.pipeline > 1:
            self.tied.handle = join(_members(layout, ("pipeline",))[:, [0, -1]])
        if uses_fsdp:
            self.fsdp = self._fsdp_mesh(device)

    def _fsdp_mesh(self, device: torch.device) -> "DeviceMesh":
        from torch.distributed.device_mesh import DeviceMesh

        if self.replicate.size == 1:
            return DeviceMesh.from_group(self.weight_shards.handle, device.type)
        members = _members(self.layout, ("replicate", *_GROUPS["weight_shards"]))
        mine = members[(members == self.world.rank).any(1)].view(self.replicate.size, -1)
        handles = [self.replicate.handle, self.weight_shards.handle]
        return DeviceMesh.from_group(handles, device.type, mine, mesh_dim_names=("replicate", "shard"))


def _members(layout: Layout, dimensions: tuple[str, ...]) -> torch.Tensor:
    """[groups, members]: the ranks that differ only along these dimensions."""
    grid = torch.arange(layout.ranks).view([getattr(layout, name) for name in DIMENSIONS])
    axes = [DIMENSIONS.index(name) for name in dimensions]
    return grid.movedim(axes, list(range(-len(axes), 0))).reshape(-1, math.prod(grid.shape[axis] for axis in axes))


ALONE = Mesh.of(Layout())
