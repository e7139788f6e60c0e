"""A user's function as an optimizer: `function(weight, grad, state, lr, step)` changes the weight in place.

It gets this rank's part of a tensor. So it must treat each element by itself, or the run would depend on the layout.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar

import torch
from torch import Tensor

from anygauge.checkpoint.store import WEIGHTS
from anygauge.job.errors import InputError, RunError
from anygauge.job.user_code import Function, described
from anygauge.kernels.spans import ONLY_THE_ENDS
from anygauge.optim.optimizer import Optimizer, Update

_PROBED_STEPS = 3


class OwnOptimizer(Optimizer):
    function: ClassVar[Function]

    @staticmethod
    @functools.lru_cache(maxsize=8)  # a dry run asks again, where tensors have no values
    def of(name: str, function: Function) -> type["OwnOptimizer"]:
        """A trial on a small tensor shows which state it keeps."""
        return type(name, (OwnOptimizer,), {"roles": _probe(name, function), "function": staticmethod(function)})

    @torch.no_grad()
    def apply(self, gradients: list[Tensor], update: Update) -> None:
        if not ONLY_THE_ENDS.get() and update.skip:  # in a dry run it has no value
            return
        for lr, decay, weights, own_gradients, states in self.cohorts(gradients, update.lr):
            divisor = update.divisor.to(weights[0].device)
            for index, (weight, gradient) in enumerate(zip(weights, own_gradients, strict=True)):
                state = _State({role: tensors[index] for role, tensors in states.items()}, _refuse_new_state)
                try:
                    type(self).function(weight.mul_(1 - lr * decay), gradient.div_(divisor), state, lr, update.number)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # the user's code raises any type
                    raise RunError(f"The optimizer {type(self).__name__} failed: {described(error)}.") from None


class _State(Mapping[str, Tensor]):
    """Its tensors stay where they are, so assigning to one copies."""

    def __init__(self, tensors: dict[str, Tensor], new: Callable[[str], Tensor]) -> None:
        self._tensors, self._new = tensors, new

    def __getitem__(self, role: str) -> Tensor:
        if role not in self._tensors:
            self._tensors[role] = self._new(role)
        return self._tensors[role]

    def __setitem__(self, role: str, value: Tensor) -> None:
        self[role][...] = value

    def __iter__(self) -> Iterator[str]:
        raise TypeError("every state is there from the start, as zeros, so just use it by its name")

    def __contains__(self, role: object) -> bool:
        return role in list(self)

    def __len__(self) -> int:
        return len(list(iter(self)))


def _refuse_new_state(role: str) -> Tensor:
    raise ValueError(f"it uses state[{role!r}] only now; use each state in its first {_PROBED_STEPS} steps")


@torch.no_grad()
def _probe(name: str, function: Function) -> tuple[str, ...]:
    start, *gradients = torch.randn(1 + _PROBED_STEPS, 4, 6, generator=torch.Generator().manual_seed(0))
    roles: set[str] = set()

    def trained(box: tuple[slice, slice]) -> Tensor:
        weight, tensors = start[box].clone(), dict[str, Tensor]()
        for step, gradient in enumerate(gradients, 1):
            function(weight, gradient[box].clone(), _State(tensors, lambda _: torch.zeros_like(weight)), 0.1, step)
        roles.update(tensors)
        return weight

    called, corner = f"The optimizer {name}(weight, grad, state, lr, step)", (slice(1, 3), slice(2, 5))
    try:
        whole, part = trained((slice(None), slice(None))), trained(corner)
    except Exception as error:  # the user's code raises any type
        raise InputError(f"{called} failed on a small tensor: {described(error)}.") from None
    if torch.equal(whole, start):
        raise InputError(f"{called} left the weight as it was. Change it in place, as in weight -= lr * grad.")
    if not torch.allclose(whole[corner], part, atol=1e-6):
        raise InputError(
            f"{called} updates a part of a tensor differently from the whole, so the run would depend on the layout. "
            "It must treat each element by itself, with no norm, product or random number."
        )
    for role in roles:  # each names a checkpoint's file
        if not (isinstance(role, str) and re.fullmatch(r"[a-z][a-z0-9_]{0,63}", role)) or role.startswith(WEIGHTS):
            raise InputError(f"{called} uses state[{role!r}]. Name it like momentum or exp_avg, and not weights.")
    return tuple(sorted(roles))
