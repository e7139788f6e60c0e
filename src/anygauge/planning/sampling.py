"""What a step's sampling costs: the KV cache of the answers that are written together, and the time for each token."""

import math
from typing import NamedTuple

from anygauge.generation.sampler import sequence_bytes, sequences_within
from anygauge.memory.backward_pass import Memory
from anygauge.memory.workload import Workload
from anygauge.models.loss import AnswerPlan
from anygauge.planning.hardware import Profile
from anygauge.planning.timing import decoding_seconds


class SamplingCost(NamedTuple):
    at_once: int
    peak: Memory
    seconds: float


def sampling_cost(workload: Workload, training: Memory, answers: AnswerPlan, hardware: Profile) -> SamplingCost:
    """If every answer is as long as it may be. The weights and the optimizer stay, and the rest of a step is gone."""
    config, layout, step = workload.inventory.config, workload.layout, workload.step
    by_layer = [each.cache_values() for each in config.sublayer_configs]
    values = sum(by_layer) + max(by_layer)  # a layer's cache is copied as it grows
    each = sequence_bytes(values * workload.kernels.size * step.longest / layout.tensor, config.vocabulary)
    own, asked = math.ceil(step.examples / layout.data_ranks), workload.asked.answers_at_once
    free = hardware.memory - training.weights - training.optimizer
    at_once = min(own, sequences_within(free, each, workload.kernels.on_cpu) if asked == "auto" else asked)
    turn = decoding_seconds(workload, at_once, training.weights + at_once * each / 2, hardware)
    peak = Memory(training.weights, 0, training.optimizer, at_once * each, 0)
    return SamplingCost(at_once, peak, math.ceil(own / at_once) * answers.max_tokens * turn)
