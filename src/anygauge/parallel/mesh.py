"""One rank's place in a layout, and its groups."""

import math
from dataclasses import dataclass, field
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
    "context": ("ring", "ulysses"),
    "pipeline": ("pipeline",),
    "replicate": ("replicate",),
    "weight_shards": ("shard", "ring", "ulysses"),
    "data": ("replicate", "shard"),
    "world": DIMENSIONS,
    "expert": ("expert",),
    "expert_shards": ("expert_shards",),
}
# The same ranks, as the routed experts see them.
_EXPERT_DIMENSIONS = ("pipeline", "replicate", "expert_shards", "expert")


@dataclass
class Mesh:
    """Enough to build a rank's share of a model. `connect` adds what it takes to run it."""

    layout: Layout
    tensor: Group
    ulysses: Group
    ring: Group
    context: Group
    pipeline: Group
    replicate: Group
    weight_shards: Group
    data: Group
    world: Group
    expert: Group
    expert_shards: Group
    tied: Group  # the first and the last pipeline rank, which each hold a tied embedding
    fsdp: "dict[str, DeviceMesh]" = field(default_factory=dict)  # by the group that it shards over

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

        sharded = ["weight_shards", *["expert_shards"] * layout.has_experts] if layout.uses_fsdp or offloads else []
        for name, dimensions in _GROUPS.items():
            group = getattr(self, name)
            if name != "data" and (group.size > 1 or name in sharded):
                group.handle = join(_members(layout, dimensions))
        if layout.pipeline > 1:
            self.tied.handle = join(_members(layout, ("pipeline",))[:, [0, -1]])
        self.fsdp = {name: self._fsdp_mesh(name, device) for name in sharded}

    def _fsdp_mesh(self, shards: str, device: torch.device) -> "DeviceMesh":
        from torch.distributed.device_mesh import DeviceMesh

        if self.replicate.size == 1:
            return DeviceMesh.from_group(getattr(self, shards).handle, device.type)
        members = _members(self.layout, ("replicate", *_GROUPS[shards]))
        mine = members[(members == self.world.rank).any(1)].view(self.replicate.size, -1)
        handles = [self.replicate.handle, getattr(self, shards).handle]
        return DeviceMesh.from_group(handles, device.type, mine, mesh_dim_names=("replicate", "shard"))


def _members(layout: Layout, dimensions: tuple[str, ...]) -> torch.Tensor:
    """[groups, members]: the ranks that differ only along these dimensions."""
    names = DIMENSIONS if set(dimensions) <= set(DIMENSIONS) else _EXPERT_DIMENSIONS
    grid = torch.arange(layout.ranks).view([-1, *(getattr(layout, name) for name in names)])
    axes = [1 + names.index(name) for name in dimensions]
    return grid.movedim(axes, list(range(-len(axes), 0))).reshape(-1, math.prod(grid.shape[axis] for axis in axes))


ALONE = Mesh.of(Layout())
