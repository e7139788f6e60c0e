"""The processes of a run, and the few words that their hosts exchange. One process needs no process group."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# Hosts wait for each other through tokenizing, downloads and saving, which can outlast any collective's time limit.
_PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    hosts: Any = None  # a gloo group of every rank

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def with_new_channel(self) -> Self:
        """A group of its own, which one thread can use while another uses this one. Every rank must ask together."""
        return self if self.size == 1 else replace(self, hosts=dist.new_group(backend="gloo", timeout=_PATIENCE))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def gather_on_leader(self, value: T) -> list[T]:
        """Every rank's value on the leader, and nothing elsewhere."""
        values = [value] * self.size if self.leads else []
        if self.size > 1:
            dist.gather_object(value, values or None, dst=0, group=self.hosts)
        return values

    def from_leader(self, action: Callable[[], T]) -> T:
        """The leader acts, and every rank waits for its result."""
        box: list[Any] = [action() if self.leads else None]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.hosts, device=torch.device("cpu"))
        result: T = box[0]
        return result

    def largest(self, *values: float) -> list[float]:
        """Each value's maximum over the ranks."""
        tensor = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.hosts)
        return tensor.tolist()
