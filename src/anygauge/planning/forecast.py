"""One job on one kind of hardware, for any layout and number of machines."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygauge.job.schema import Job, ParallelSection
from anygauge.losses import choose_loss
from anygauge.memory.inventory import Inventories, Parameters
from anygauge.memory.lanes import suits_lanes
from anygauge.memory.micro_batching import USABLE_SHARE, Fit, choose
from anygauge.memory.rank_memory import on_host
from anygauge.memory.workload import Beside, MicroBatching, SettledWorkload, Workload
from anygauge.models.config import SublayerConfig
from anygauge.models.loss import Loss
from anygauge.models.spec import ModelSpec
from anygauge.optim import OPTIMIZERS
from anygauge.parallel.layout import Layout, choose_layout
from anygauge.planning.data import Data
from anygauge.planning.hardware import Profile
from anygauge.planning.sampling import SamplingCost, sampling_cost
from anygauge.planning.timing import Timing, step_time
from anygauge.training.reference import swaps_weights
from anygauge.training.run.companion import Companion


class Prediction(NamedTuple):
    asked: ParallelSection
    layout: Layout
    choice: Fit
    timing: Timing
    offloaded: int
    sampling: SamplingCost | None = None


@dataclass(frozen=True, eq=False)
class Forecast:
    job: Job
    spec: ModelSpec
    inventories: Inventories
    data: Data
    hardware: Profile  # one rank's share
    precision: str
    nodes: int
    procs: int
    companion: Companion | None

    @functools.cached_property
    def loss(self) -> Loss:
        return choose_loss(self.job, self.spec, self.data.pairs)

    @property
    def ranks(self) -> int:
        return self.nodes * self.procs

    def layout(self, asked: ParallelSection) -> Layout:
        return choose_layout(asked, self.ranks, self.inventories.whole.config, self.job.data.seq_len)

    def workload(self, asked: ParallelSection, layout: Layout) -> Workload:
        plain = asked.kernels == "plain"
        kernels = self.hardware.kernels(self.precision, plain)
        lanes = kernels.on_cpu and not plain and suits_lanes(self.job, self.spec, layout.ranks)
        return Workload(
            self.inventories.of(layout),
            layout,
            kernels,
            self.data.largest,
            asked,
            lanes,
            self._reference_passes,
            len(OPTIMIZERS[self.job.optimizer.kind].roles),
            self._beside,
        )

    def outcome(self, asked: ParallelSection, layout: Layout | None = None) -> Prediction:
        """With the choices that `train` would make."""
        workload = self.workload(asked, layout or self.layout(asked))
        return self.with_choice(workload, choose(workload, self.hardware.memory))

    def with_choice(self, workload: Workload, choice: Fit) -> Prediction:
        timing, offloaded = self.timing(workload, choice.batching), on_host(SettledWorkload(workload, choice.batching))
        offloaded += self._swapped_bytes / workload.layout.ranks * workload.layout.replicate
        sampling, answers = None, self.loss.answers
        if answers and not self.job.grpo.server:
            sampling = sampling_cost(workload, choice.peak, answers, self.hardware)
            peak = max(choice.peak, sampling.peak, key=sum)
            choice = Fit(choice.batching, peak, sum(peak) <= USABLE_SHARE * self.hardware.memory)
            timing = timing._replace(seconds=timing.seconds + sampling.seconds / self.job.grpo.passes)
        return Prediction(workload.asked, workload.layout, choice, timing, round(offloaded), sampling)

    def timing(self, workload: Workload, batching: MicroBatching) -> Timing:
        return step_time(replace(workload, step=self.data.typical), batching, self.hardware, self.procs, self._mixing)

    @functools.cached_property
    def _beside(self) -> Beside | None:
        return self.companion.beside if self.companion else None

    @functools.cached_property
    def _reference_passes(self) -> float:
        """A teacher or a reward model counts by its size. KTO's baseline takes two passes more."""
        loss, grpo = self.loss, self.job.grpo
        passes = (loss.reference == "base" or swaps_weights(loss)) + 2 * (loss.examples == "labelled")
        other = self._beside.parameters / Parameters.of(self.inventories.whole).base if self._beside else 0
        return passes + (other + (grpo.round_steps > 1)) / grpo.passes

    @functools.cached_property
    def _swapped_bytes(self) -> int:
        return 4 * Parameters.of(self.inventories.whole).trained if swaps_weights(self.loss) else 0

    @functools.cached_property
    def _mixing(self) -> Callable[[SublayerConfig], float]:
        lengths = self.data.lengths.astype(float)

        @functools.cache
        def mixing(config: SublayerConfig) -> float:
            return config.mixing_flops(lengths) * self.data.typical.examples / len(lengths)

        return mixing
