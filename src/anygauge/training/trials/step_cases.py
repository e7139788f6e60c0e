"""The cases that are more than one operation: the optimizer, the allocator, and a whole step of a shortened model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from anygauge.data.examples import as_segment
from anygauge.data.packing import pack
from anygauge.devices import capture
from anygauge.job.optimizer_keys import OptimizerSection
from anygauge.job.schema import LoraSection
from anygauge.kernels import dispatch
from anygauge.kernels.cases.case import FP32_TOLERANCE, Case, CaseRun, Draw, Results
from anygauge.kernels.dispatch import Fast
from anygauge.losses.supervised import Supervised
from anygauge.memory.lanes import LANES
from anygauge.models.config import ModelConfig
from anygauge.models.decoder import Decoder
from anygauge.models.layers.pieces import ZEROS
from anygauge.models.lora import apply_lora
from anygauge.models.low_precision import fill_bytes, hold_frozen, multiply_in_fp8
from anygauge.models.objective import LossContext
from anygauge.models.pack import Batch, Pack
from anygauge.models.spec import ModelSpec
from anygauge.optim.adamw import AdamW
from anygauge.optim.optimizer import Update
from anygauge.parallel.gradients import finished_gradients
from anygauge.parallel.placement import Piece, PlacedModule, Placement, placed_parameters, trained_parameters
from anygauge.training.engine import Engine
from anygauge.training.graphs import StaticStep, bucket_of
from anygauge.training.step import train_step

_VOCABULARY = 1024  # the loss has a trial of its own at the real size
_MANY_TENSORS = 50  # more than one launch of the fused kernel takes


@dataclass(frozen=True)
class AdamWCase(Case):
    sizes: tuple[int, ...]
    on_host: bool = False

    def tolerance(self, dtype: torch.dtype) -> float:
        return FP32_TOLERANCE  # it computes in fp32 whatever the job's type

    def prepare(self, draw: Draw) -> CaseRun:
        """Three updates: one that is clipped, one that must be skipped, and one of scaled gradients."""
        sizes = [min(size, 1024 * draw.tokens) for size in self.sizes] + [3, 130] * (_MANY_TENSORS // 2)
        home, model = "cpu" if self.on_host else draw.device, PlacedModule()
        for index, size in enumerate(sizes):  # matrices decay, and vectors don't
            shape = (size, 1) if index % 3 < 2 else (size,)
            model.declare(f"weight_{index}", Placement((Piece.whole(str(index), *shape),), ZEROS))
        model.to_empty(device=home)
        start, first, second = ([draw.normal(*each.shape).to(home) for each in model.parameters()] for _ in range(3))
        updates = [(first, 1, 4.0, 0.0), (first, 2, math.nan, 1.0), (second, 2, 8.0, 0.0)]

        @torch.no_grad()
        def run() -> Results:
            torch._foreach_copy_(list(model.parameters()), start)
            optimizer = AdamW(model, OptimizerSection(betas=(0.9, 0.95), eps=1e-3, weight_decay=0.1))
            for gradients, number, *divisor_and_skip in updates:
                divisor, skip = (torch.tensor(each, device=draw.device) for each in divisor_and_skip)
                optimizer.apply([each.clone() for each in gradients], Update(0.5, number, divisor, skip))
            moments = (_flat([state[role] for state in optimizer.states]) for role in optimizer.states[0])
            return Results([_flat(optimizer.weights()) - _flat(start), *moments])

        return run


@dataclass(frozen=True)
class AllocationCase(Case):
    """Some virtual GPUs refuse the driver calls that let a block of memory grow."""

    def prepare(self, draw: Draw) -> CaseRun:
        values = draw.normal(draw.tokens, 1024)

        def run() -> Results:
            dispatch.takes(Fast.EXPANDABLE_SEGMENTS, draw.device)
            torch.get_device_module(draw.device).empty_cache()
            return Results([values.repeat(copies, 1).view(copies, -1).mean(0) for copies in (1, 4, 2, 8)])

        return run


@dataclass(frozen=True)
class StepCase(Case):
    """The job's model with one layer of each kind. Its reference computes in the same type, on the same kernels."""

    config: ModelConfig
    lora: tuple[int, str | tuple[str, ...]] | None  # the rank and the targets
    quantization: str | None
    fp8: bool

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        config, lora = spec.config, spec.lora
        short = replace(config, layers=tuple(dict.fromkeys(config.layers)), predictors=(), pad_id=None)
        adapters = (lora.rank, "all" if lora.targets == "all" else tuple(lora.targets)) if lora else None
        return cls(replace(short, vocabulary=_VOCABULARY), adapters, spec.held_in, spec.fp8)

    def _engine(self, draw: Draw) -> Engine:
        model = Decoder(self.config)
        if self.fp8:
            multiply_in_fp8(model)
        if self.lora:
            apply_lora(model, LoraSection.model_validate({"rank": self.lora[0], "targets": self.lora[1]}))
        if self.quantization:
            hold_frozen(model, self.config, self.quantization)
        model.allocate(draw.device, draw.bench.dtype)
        for parameter, _ in placed_parameters(model):
            values = draw.normal(*parameter.shape)
            parameter.detach().copy_(values * 0.02 if parameter.ndim > 1 else values * 0.1 + 1)
        fill_bytes(model, lambda piece, *_: draw.normal(*piece.shape).mul_(0.02))
        return Engine({0: model}, Supervised())

    def _pack(self, draw: Draw, *lengths: int) -> Pack:
        examples = (draw.integers(0, _VOCABULARY, length).cpu().numpy() for length in lengths)
        return pack([as_segment((ids, ids % 4 > 0)) for ids in examples])


@dataclass(frozen=True)
class ReplayCase(StepCase):
    """A step is captured on one batch and replayed on another, at another rate, to show what was baked in."""

    epsilons = 2.0  # attention's backward pass adds in no fixed order, and every later layer rounds that again

    def prepare(self, draw: Draw) -> CaseRun:
        engine, tokens = self._engine(draw), max(48, draw.tokens // 16)
        # With a large eps the update follows the gradient. Otherwise it would follow the sign of its noise.
        optimizer = AdamW(engine.modules, OptimizerSection(eps=1.0, clip_norm=None))
        packs = self._pack(draw, tokens - 9, 9), self._pack(draw, 20, tokens - 23)
        captured, replayed = (Batch([each], len(each.targets), each.real_tokens) for each in packs)
        inputs, start = StaticStep(bucket_of(packs[0].lengths), draw.device), [x.clone() for x in optimizer.state()]
        weights, scale = len(optimizer.trained), 64.0 if draw.bench.dtype == torch.float16 else 1.0

        def step() -> Tensor:
            outcome = train_step(engine, optimizer, *inputs.arguments)
            assert outcome is not None
            return outcome

        def results(work: Callable[[], Tensor]) -> Results:
            torch._foreach_copy_(optimizer.state(), start)
            inputs.fill(replayed, 8.0, 3, scale)
            loss, norm = work()[:2]
            return Results([loss], [norm, _flat(optimizer.state()[:weights]) - _flat(start[:weights])])

        replays: list[capture.Work] = []

        def run() -> Results:
            can_capture = not any(each.needs_host(draw.device) for each in self.config.sublayer_configs)
            if not (can_capture and dispatch.takes(Fast.CUDA_GRAPHS, draw.device)):
                return results(step)
            if not replays:
                recorder = capture.Recorder(draw.device)
                inputs.fill(captured, 1.0, 1, 2 * scale)
                recorder.rehearse(step)
                replays.append(recorder.capture(step))
            return results(replays[0])

        return run


@dataclass(frozen=True)
class LanesCase(StepCase):
    def prepare(self, draw: Draw) -> CaseRun:
        engine, tokens = self._engine(draw), draw.tokens // (2 * LANES)
        packs = [self._pack(draw, tokens - 2 - extra, 2 + extra) for extra in range(2 * LANES)]
        trained = trained_parameters(engine.modules)

        def run() -> Results:
            engine.lanes = LANES if dispatch.takes(Fast.CPU_LANES, draw.device) else 1
            loss = engine.accumulate_gradients(packs, [LossContext(engine.objective, 1.0, 1.0) for _ in packs])
            return Results([loss], [_flat(finished_gradients(trained, engine.mesh))])

        return run


def _flat(tensors: list[Tensor]) -> Tensor:
    """Apart, a tensor whose true gradient is zero would fail on its noise."""
    return torch.cat([each.flatten() for each in tensors])
