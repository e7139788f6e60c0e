"""What `plan` returns. The fields are those of its JSON, and public."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Option:
    """The job with some settings changed. It fits."""

    overrides: list[str]  # key=value
    peak_bytes_per_rank: int
    offloaded_bytes_per_rank: int
    estimated_step_seconds: float
    changes_what_is_learned: bool


@dataclass(frozen=True)
class Plan:
    parameters: int  # the base model's
    active_parameters: int
    trainable_parameters: int
    steps: int | None  # unknown where it depends on data that was not read
    tokens: int | None
    tokens_per_step: int
    hardware: str
    precision: str
    nodes: int
    procs: int
    parallel: dict[str, Any]  # the job's section, with every `auto` settled
    peak_bytes_per_rank: int
    peak_bytes_by_kind: dict[str, int]
    usable_bytes_per_rank: int
    fits: bool
    offloaded_bytes_per_rank: int  # in host memory
    flops_per_step: float
    sent_bytes_per_step: dict[str, int]  # by an average rank, for each kind of parallelism
    pipeline_bubble: float
    estimated_step_seconds: float
    estimated_seconds: float | None
    notes: list[str]
    remedies: list[Option]
    search: list[Option] | None  # the fastest first
    dry_run_ranks: list[int] | None = None  # those that took a step
    data: list[str] = field(default_factory=list)  # the sources that train
