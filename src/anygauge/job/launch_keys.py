"""The keys that say where a job's ranks run."""

from typing import Literal

from pydantic import PositiveFloat

from anygauge.job.section import AutoRanks, Ranks, Section


class LaunchSection(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is CUDA, or the CPU where there is none."""
    nodes: Ranks = 1
    """Machines. More than one needs `torchrun` on each."""
    procs: AutoRanks = "auto"
    """Ranks on each machine. `auto` is one for each GPU, one on a CPU, or what `torchrun` started."""
    timeout: PositiveFloat = 1800
    """Seconds that a rank waits for another within a step. Tokenizing, loading and saving have no limit."""
