"""One trial: a case on a fast path, forward and backward, against the plain path in fp32."""

import math
import time
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import torch
from torch import Tensor

from anygauge.devices.out_of_memory import is_out_of_memory
from anygauge.job.errors import first_line
from anygauge.kernels.cases.case import Bench, Case, CaseRun, Draw, Results
from anygauge.kernels.dispatch import Fast, Paths, Tiles
from anygauge.kernels.dropout import seed_of
from anygauge.training.trials.table import TABLE, switched_on

Status = Literal["ok", "fallback", "absent"]

_RUNS = 3  # a race need not show the first time
_TURNS, _CALLS = 5, 3  # of each rival, and in each turn
_HEAD_START = 10**7  # cycles, or about 5 ms, in which the host queues those calls


@dataclass(frozen=True)
class Verdict:
    status: Status
    reason: str = ""
    error: float | None = None  # None where nothing was compared, or a value was not finite
    seconds: tuple[float, float] | None = None  # on the fast path and on the plain one, if they were timed
    contest: tuple[float, float] | None = None  # seconds on this path and on its rivals, if it has any
    lasting: bool = True  # false if it says more about this moment than about the device

    @classmethod
    def of_error(cls, error: Exception) -> Self:
        passing = is_out_of_memory(error) or isinstance(error, OSError)  # such as a full disk under Triton's cache
        return cls("fallback", f"{type(error).__name__}: {first_line(error)}", lasting=not passing)

    @property
    def lacks_room(self) -> bool:
        """Triton found the card's shared memory too small, so smaller tiles may do."""
        return self.reason.startswith("OutOfResources")


@dataclass(frozen=True)
class Trial:
    path: Fast
    case: Case
    bench: Bench
    beside: Paths = field(default_factory=dict)  # other paths that are on
    timed: bool = False
    rivals: Paths | None = None  # the paths to time it against, of which there may be none
    tiles: Tiles | None = None

    def run(self) -> Verdict:
        try:
            with torch.enable_grad():
                return self._compare()
        except Exception as error:
            return Verdict.of_error(error)

    def _compare(self) -> Verdict:
        # The fast path goes first, and on values of its own. Or memory that it failed to write could hold the answer.
        device, fast_paths = self.bench.device, {self.path: self.tiles} | self.beside
        plain_paths, fast = self.beside if TABLE[self.path].whole_step else {}, self._prepared()
        with switched_on(fast_paths, device) as taken:
            results = fast()
        if self.path not in taken:
            return Verdict("absent", "it does not take these sizes")
        reference = self._prepared(in_fp32=True)
        with switched_on(plain_paths, device):
            expected = reference()
        del reference
        tolerance = self.case.tolerance(self.bench.dtype)
        with switched_on(fast_paths, device):
            errors = [_errors(results, expected)]
            while len(errors) < _RUNS and max(errors[-1]) <= tolerance:
                errors.append(_errors(fast(), expected))
            fast_seconds = _seconds(fast, device) if self.timed else 0.0
        in_values, in_gradients = map(max, zip(*errors, strict=True))
        if (error := max(in_values, in_gradients)) > tolerance:
            what = "its result" if in_values > tolerance else "its gradient"
            if math.isinf(error):
                return Verdict("fallback", f"{what} is not finite, or has another shape")
            return Verdict("fallback", f"{what} is off by {error:.1e}, over the limit of {tolerance:.1e}", error)
        verdict = Verdict("ok", error=error, contest=self._contest(fast, fast_paths))
        if not self.timed:
            return verdict
        with switched_on(plain_paths, device):
            return replace(verdict, seconds=(fast_seconds, _seconds(fast, device)))

    def _contest(self, run: CaseRun, own_paths: Paths) -> tuple[float, float] | None:
        """By turns, so that a change in the device's clock or load hits both alike."""
        if self.rivals is None and self.tiles is None:
            return None

        def seconds(paths: Paths) -> float:
            with switched_on(paths, self.bench.device):
                return _queued_seconds(run, self.bench.device)

        sides = [own_paths] if self.rivals is None else [own_paths, self.rivals]
        turns = [[seconds(side) for side in sides] for _ in range(_TURNS)]
        return min(turn[0] for turn in turns), min(turn[-1] for turn in turns)

    def _prepared(self, in_fp32: bool = False) -> CaseRun:
        with switched_on((), self.bench.device):
            return self.case.prepare(Draw(self.bench, seed_of(self.path), in_fp32))


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The larger of two: the RMS error, which shows a slight bias, and half the worst, which shows one bad element.

    Each is relative to the same measure of `expected`.
    """
    if found.shape != expected.shape:
        return math.inf
    if not found.numel():
        return 0.0
    expected = expected.float()
    difference, tiny = found.float() - expected.to(found.device), torch.finfo(torch.float32).tiny
    spread = float(difference.square().mean().sqrt()) / max(tiny, float(expected.square().mean().sqrt()))
    worst = float(difference.abs_().max()) / max(tiny, float(expected.abs().max()))
    return max(spread, worst / 2) if math.isfinite(spread + worst) else math.inf


def _errors(found: Results, expected: Results) -> tuple[float, ...]:
    """The worst of the values, and of the gradients."""
    return tuple(
        max((relative_error(*pair) for pair in zip(ours, theirs, strict=True)), default=0.0)
        for ours, theirs in zip(found, expected, strict=True)
    )


def _seconds(run: CaseRun, device: torch.device, tries: int = _RUNS, calls: int = 1) -> float:
    """Of one call, in the best try."""
    best, module = math.inf, torch.get_device_module(device)
    for _ in range(tries):
        module.synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            run()
        module.synchronize()
        best = min(best, time.perf_counter() - started)
    return best / calls


def _queued_seconds(run: CaseRun, device: torch.device) -> float:
    """Of one call, on a GPU's own clock. In a step the host runs ahead or replays a graph, so its time is hidden."""
    if device.type != "cuda":
        return _seconds(run, device, 1, _CALLS)
    start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START)
    start.record()
    for _ in range(_CALLS):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / _CALLS
