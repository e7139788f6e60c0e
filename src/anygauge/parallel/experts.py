"""Expert parallelism: rows go by all-to-all to the ranks that hold their experts, and the results come back.

The tokens may go in several legs, so that one travels while another is at the experts.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from anygauge.devices.device import kind_of
from anygauge.kernels.permutation import Permutation
from anygauge.parallel.collectives import Arrival, arrival, start_all_to_all, started
from anygauge.parallel.mesh import Group


class Leg:
    """A stretch of the tokens. `arriving` counts the rows that come, by [sender, own expert]."""

    def __init__(
        self, order: Permutation, arriving: Tensor, sent: list[int], received: list[int], group: Group
    ) -> None:
        self._order, self._arriving, self._rows, self._group = order, arriving, sum(received), group
        self._staying = len(order.sources) - sum(sent)  # the last rows, whose choice is no rank's expert
        self._there, self._back = partial(_exchange, sent, received), partial(_exchange, received, sent)

    @property
    def counts(self) -> Tensor:
        return self._arriving.sum(0)

    def send(self, rows: Tensor) -> Arrival:
        """What arrives is the rows of this rank's experts, sorted by expert."""
        rows = rows[: -self._staying] if self._staying else rows
        arrived = started(rows, self._group, self._there, self._back)
        return lambda: self._by_expert.spread(arrived())

    def bring_back(self, results: Tensor, at_once: bool = True) -> Arrival:
        """What arrives is each token's sum. Unless `at_once`, nothing is sent until that is asked for."""
        if not at_once:
            return lambda: self.bring_back(results)()
        arrived = started(self._by_expert.collect(results), self._group, self._back, self._there)
        return lambda: self._order.collect(pad(arrived(), (0, 0, 0, self._staying)) if self._staying else arrived())

    @cached_property
    def _by_expert(self) -> Permutation:
        senders, experts = self._arriving.shape
        keys = torch.arange(experts, device=self._arriving.device).repeat(senders)
        return Permutation.sorting(keys.repeat_interleave(self._arriving.flatten(), output_size=self._rows))


class Dispatch:
    """From each leg's choices, [tokens, experts per token], and their `counts`, [legs, experts]."""

    def __init__(self, chosen: Sequence[Tensor], counts: Tensor, group: Group) -> None:
        leaving = counts.unflatten(1, (group.size, -1)).transpose(0, 1)  # [rank, leg, its expert]
        told = start_all_to_all(leaving, group)
        self.group, self._orders = group, [Permutation.sorting(each) for each in chosen]
        self._arriving = told()
        self._sizes = _download(torch.stack((leaving, self._arriving)).sum(3).permute(2, 0, 1))

    def send(self, x: Tensor, weights: Tensor) -> list[tuple[Leg, Arrival, Arrival]]:
        """Each leg, with its rows and their weights on their way."""
        tokens = [len(order.places) for order in self._orders]
        stretches = zip(self._orders, x.split(tokens), weights.split(tokens), strict=True)
        # Queued before the host asks for the sizes, so that the device has work meanwhile.
        loads = [(order.spread(rows), order.spread_each(own)) for order, rows, own in stretches]
        return [(leg, leg.send(rows), leg.send(own)) for leg, (rows, own) in zip(self._legs, loads, strict=True)]

    def read_sizes(self, sizes: Tensor, rows: int) -> list[list[int]]:
        """The rows that go to each rank, which add up to at most `rows`, and those that come."""
        return sizes.tolist()

    @cached_property
    def _legs(self) -> list[Leg]:
        """The host has to wait here: an all-to-all takes its sizes from the host."""
        legs = []
        for order, arriving, sizes in zip(self._orders, self._arriving.unbind(1), self._sizes(), strict=True):
            sent, received = self.read_sizes(sizes, len(order.sources))
            legs.append(Leg(order, arriving, sent, received, self.group))
        return legs


def _download(x: Tensor) -> Callable[[], Tensor]:
    """The function returned waits for this copy alone, and not for the work that is queued after it."""
    if not kind_of(x.device).streams:
        return x.cpu
    copy = torch.empty_like(x, device="cpu", pin_memory=True).copy_(x, non_blocking=True)
    copied = torch.accelerator.current_stream(x.device).record_event()

    def wait() -> Tensor:
        copied.synchronize()
        return copy

    return wait


def _exchange(sent: list[int], received: list[int], rows: Tensor, group: Group) -> Arrival:
    arrived = rows.new_empty((sum(received), *rows.shape[1:]))
    transfer = dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group.handle, async_op=True)
    return arrival(arrived, transfer)
