"""The KL divergence between two heads' predictions, in chunks of tokens. Neither's logits are ever held whole."""

from typing import NamedTuple, Self

from torch import Tensor

from anygauge.kernels.head_loss import (
    HeadUpdate,
    SharedVocabulary,
    chunk_tokens,
    chunked_loss,
    softcapped,
    with_update,
)
from anygauge.kernels.linear.matmul import product

_SHORTER = 6  # than the cross-entropy's chunks, since it holds three of them in fp32


class Logits(NamedTuple):
    """softcapped(hidden @ weight.T + update), not yet multiplied out."""

    hidden: Tensor
    weight: Tensor
    update: HeadUpdate | None = None
    softcap: float | None = None

    def divided_by(self, temperature: float) -> Self:
        """c * tanh(z / c) / t is the same function of z / t, with the cap c / t."""
        if temperature == 1:
            return self
        update = self.update and self.update._replace(low=self.update.low / temperature)
        return type(self)(self.hidden / temperature, self.weight, update, self.softcap and self.softcap / temperature)

    def of(self, chunk: slice) -> Tensor:
        """In fp32."""
        own = with_update(product(self.hidden[chunk], self.weight.to(self.hidden.dtype)), self.update, chunk)
        return softcapped(own.float(), self.softcap)


def head_divergence(
    student: Logits, teacher: Logits, reverse: bool, expected_gradient: float, shared: SharedVocabulary | None
) -> Tensor:
    """Summed over the tokens. With p the student's probabilities and q the teacher's:

    forward: KL = sum(q * log(q / p)), whose gradient by the student's logits is p - q
    reverse: KL = sum(p * log(p / q)), whose gradient is p * (log(p / q) - KL)
    """

    def by_rank(values: Tensor) -> Tensor:
        return shared.gather(values[None]) if shared else values[None]

    def normalised(logits: Tensor) -> Tensor:
        return logits.sub_(by_rank(logits.logsumexp(1)).logsumexp(0)[:, None])

    def criterion(logits: Tensor, chunk: slice, factor: float | Tensor | None) -> tuple[Tensor, Tensor]:
        dtype, capped = logits.dtype, softcapped(logits.float(), student.softcap)
        slopes = 1 - (capped / student.softcap) ** 2 if student.softcap else None
        log_p, log_q = normalised(capped), normalised(teacher.of(chunk))
        if reverse:
            terms = log_q.neg_().add_(log_p).mul_(p := log_p.exp_())
            divergences = by_rank(terms.sum(1)).sum(0)
            gradient = terms.sub_(p.mul_(divergences[:, None]))
        else:
            q = log_q.exp()
            divergences = by_rank(log_q.sub_(log_p).mul_(q).sum(1)).sum(0)
            gradient = log_p.exp_().sub_(q)
        if factor is not None:
            gradient.mul_(factor if slopes is None else slopes.mul_(factor))
        return divergences.sum(), gradient.to(dtype)

    size = chunk_tokens(shared.largest_part if shared else len(student.weight), student.hidden.device)
    return chunked_loss(*student[:3], criterion, expected_gradient, max(64, size // _SHORTER))
