"""A function in place of the cross-entropy: `function(log_probs, targets)` gives each trained token's loss.

It gets one rank's tokens of one micro-batch. So it must treat each by itself, or the run would depend on the layout.
"""

import torch
from torch import Tensor

from anygauge.job import user_code
from anygauge.job.errors import InputError, RunError, did_you_mean
from anygauge.job.user_code import Function, described
from anygauge.losses.dft import dft
from anygauge.losses.supervised import Supervised
from anygauge.models.loss import Head
from anygauge.models.objective import LossContext
from anygauge.models.pack import Pack

_BUILT_IN: dict[str, Function] = {"dft": dft}  # a user's function of the same name wins


class OwnLoss(Supervised):
    """An evaluation still gives the cross-entropy, so that runs can be compared."""

    def __init__(self, name: str, group_size: int | None = None) -> None:
        self.group_size, self.capturable = group_size, False
        own = _BUILT_IN | user_code.registered()
        if name not in own:
            raise InputError(
                f"train.loss is {name!r}, and your code has no such function.{did_you_mean(name, own)} "
                "Name its file with --code."
            )
        self._name, self._function = name, own[name]
        try:
            problem = _probe(self._function)
        except Exception as error:  # the user's code raises any type
            problem = f"failed on a few tokens: {described(error)}"
        if problem:
            raise InputError(f"The loss {name}(log_probs, targets) {problem}.")

    def summary(self) -> list[tuple[str, str]]:
        return [("Loss", self._name if self._function in _BUILT_IN.values() else f"your own, {self._name}")]

    def __call__(self, head: Head, pack: Pack, context: LossContext | None) -> Tensor:
        if context is None:
            return super().__call__(head, pack, context)
        log_probs = head.log_probabilities()
        try:
            losses: Tensor = self._function(log_probs, pack.targets) if len(log_probs) else log_probs
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the user's code raises any type
            raise RunError(f"The loss {self._name} failed: {described(error)}.") from None
        if "source" in pack.extras:
            context.record("token_losses", "", losses.float())
        return head.summed(losses.float())


@torch.enable_grad()
def _probe(function: Function) -> str | None:
    log_probs, targets = torch.linspace(-6, -0.1, 8, requires_grad=True), torch.arange(8)
    whole, part = function(log_probs.clone(), targets), function(log_probs[2:5].clone(), targets[2:5])
    if not isinstance(whole, Tensor) or whole.shape != log_probs.shape:
        return "must return one loss for each token, in the shape of log_probs"
    if not whole.requires_grad:
        return "has no gradient: compute it from log_probs, with torch's operations"
    if not torch.allclose(whole[2:5], part, atol=1e-6):
        return "lets a token's loss depend on the others or on chance, so the run would depend on the layout"
    return None
