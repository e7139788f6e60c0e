"""What a dialect knew of a job, beyond its keys. It is not stored, and jobs that differ only in it are equal."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class RankBatch:
    """A batch size that the original program works out from the number of its ranks."""

    basis: int  # what the job itself says: as a rule, the examples for each rank
    total: int


@dataclass(frozen=True)
class Origin:
    changes: tuple[str, ...] = field(default=(), compare=False)  # from what the original program would do
    lacks: tuple[str, ...] = field(default=(), compare=False)  # why it can be converted and planned, but not trained
    dry_run: bool = field(default=False, compare=False)
    schedule_by_length: bool = field(default=False, compare=False)  # its keys were worked out from the run's steps
    rank_batch: RankBatch | None = field(default=None, compare=False)
    # train.balance_loss_weight as the first release read it, where that differs.
    first_balance_weight: float | None = field(default=None, compare=False)
    is_native: bool = field(default=False, compare=False)
