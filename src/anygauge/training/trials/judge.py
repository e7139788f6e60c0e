"""Goes down the table, and decides with the other ranks which fast paths a job takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from anygauge.devices.device import Compute
from anygauge.job.errors import first_line
from anygauge.kernels.cases.case import Bench, Case
from anygauge.kernels.dispatch import Fast, Paths, Tiles
from anygauge.parallel.world import World
from anygauge.training.trials.table import TABLE, Condition, FastPath
from anygauge.training.trials.trial import Trial, Verdict
from anygauge.training.trials.verdicts import Verdicts
from anygauge.training.trials.worker import Worker

# On an accelerator, enough for several programs on every multiprocessor. Neither is a multiple of any tile.
_TOKENS, _CPU_TOKENS = 4133, 301
_EXACT_FP32 = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}  # NVIDIA's containers set it, which would round the reference


@dataclass
class Decision:
    on: Paths = field(default_factory=dict)
    off: list[Fast] = field(default_factory=list)  # those that the job has a use for, and does not take
    failures: dict[Fast, str] = field(default_factory=dict)  # of those, the ones that failed a trial, and how
    slower: dict[Fast, float] = field(default_factory=dict)  # and the ones that lost to a rival, and by what factor


class Attempt(NamedTuple):
    """A path's trials with one choice of tiles."""

    tiles: Tiles | None
    verdicts: dict[Case, Verdict]  # of this rank, up to the first failure
    ranks: list[Verdict]  # each one's overall verdict


def needs_own_process(device: torch.device) -> bool:
    """A CPU compiles nothing, and an error there spoils nothing else."""
    return device.type != "cpu"


def bench_of(compute: Compute, casts_weights: bool = False) -> Bench:
    tokens = _CPU_TOKENS if compute.device.type == "cpu" else _TOKENS
    return Bench(compute.device, compute.dtype, compute.dtype if casts_weights else torch.float32, tokens)


class Judge:
    """Runs a device's trials, or finds their verdicts in the cache. It can `tell` that slow ones begin."""

    def __init__(self, compute: Compute, bench: Bench, tell: Callable[[str], None] = lambda _: None) -> None:
        self._compute, self._bench, self._tell = compute, bench, tell
        self._verdicts, self._new = Verdicts(compute), list[tuple[str, Verdict]]()
        self._worker = Worker(compute.device, _EXACT_FP32) if needs_own_process(compute.device) else None

    def decide(self, cases: Sequence[Case], world: World, earlier: Decision) -> Decision:
        """A path is on only if it passed on every rank that has a use for it, and beat its rivals over all of them.

        A resumed run keeps to `earlier`, whatever is faster now.
        """
        decision, served = Decision(), {name: set[Case]() for name in TABLE}
        usable = {name: self.obstacle(path, name in earlier.on) is None for name, path in self._relevant(cases).items()}
        everyones = world.gather(usable)
        for name, path in TABLE.items():
            if not any(name in each for each in everyones):
                continue
            is_open = name not in earlier.off and all(needed in decision.on for needed in path.needs)
            if not (is_open and all(each.get(name, True) for each in everyones)):
                decision.off.append(name)
                continue
            left = served[path.second_to] if path.second_to in decision.on else ()
            own = [case for case in cases if isinstance(case, path.case) and case not in left]
            tiles, verdicts, ranks = self.try_path(path, own, decision.on, world, earlier.on.get(name))
            served[name] = {case for case, verdict in verdicts.items() if verdict.status == "ok"}
            if failed := [rank for rank, verdict in enumerate(ranks) if verdict.status == "fallback"]:
                where = f"on rank {failed[0]}, " * (len(failed) < world.size)
                decision.failures[name] = where + ranks[failed[0]].reason
                decision.off.append(name)
            elif name not in earlier.on and (lag := slowdown(ranks)):
                decision.slower[name] = lag
                decision.off.append(name)
            elif any(verdict.status == "ok" for verdict in ranks):
                decision.on[name] = tiles
        return decision

    def obstacle(self, path: FastPath, even_if_slower: bool) -> str | None:
        return self.ask(path.lacks) or (None if even_if_slower else self.ask(path.slower))

    def ask(self, condition: Condition | None) -> str | None:
        try:
            return condition(self._compute) if condition else None
        except Exception as error:  # it may call the very library that is broken
            return first_line(error)

    def try_path(
        self,
        path: FastPath,
        cases: Sequence[Case],
        accepted: Paths,
        world: World,
        kept: Tiles | None = None,
        timed: bool = False,
    ) -> Attempt:
        """With the `kept` tiles, or else the fastest that every rank has room for. A fault with any fails the path."""
        passed = []
        for tiles in [kept] if kept else self._tile_choices(path, world):
            verdicts = self._try_cases(path, tiles, cases, accepted, timed)
            attempt = Attempt(tiles, verdicts, world.gather(overall(list(verdicts.values()))))
            failures = [each for each in attempt.ranks if each.status == "fallback"]
            if not all(each.lacks_room for each in failures):
                return attempt
            passed += [] if failures else [attempt]
        return min(passed, key=lambda each: _contest_of(each.ranks)[0], default=attempt)

    def close(self) -> None:
        """Only now are the verdicts stored, so that no rank takes another's in place of its own trial."""
        if self._worker:
            self._worker.close()
        for key, verdict in self._new:
            self._verdicts.store(key, verdict)

    def _relevant(self, cases: Sequence[Case]) -> dict[Fast, FastPath]:
        return {name: path for name, path in TABLE.items() if any(isinstance(case, path.case) for case in cases)}

    def _tile_choices(self, path: FastPath, world: World) -> Sequence[Tiles | None]:
        first, *others = world.gather(path.tiles(self._compute)) if path.tiles else [()]
        return [tiles for tiles in first if all(tiles in each for each in others)] or [None]

    def _try_cases(
        self, path: FastPath, tiles: Tiles | None, cases: Sequence[Case], accepted: Paths, timed: bool
    ) -> dict[Case, Verdict]:
        beside, verdicts = dict(accepted) if path.whole_step else dict.fromkeys(path.needs), {}
        rivals = None if path.rivals is None else {each: accepted[each] for each in path.rivals if each in accepted}
        for case in cases:
            verdicts[case] = self._verdict(Trial(path.name, case, self._bench, beside, timed, rivals, tiles))
            if verdicts[case].status == "fallback":
                break
        return verdicts

    def _verdict(self, trial: Trial) -> Verdict:
        sizes = trial.bench.dtype, trial.bench.trained_dtype, trial.bench.tokens
        key = repr((trial.path, trial.tiles, trial.case, trial.beside, trial.rivals, *sizes))
        if not trial.timed and (known := self._verdicts.find(key)):
            return known
        if self._worker and not self._new:
            self._tell("Trying the fast paths on this device. Later runs will remember the result.")
            if not self._worker.is_ready():
                self._tell("A second process can't use the device, so a trial that crashes would end this one.")
        verdict = self._worker.run(trial) if self._worker else trial.run()
        self._new.append((key, verdict))
        return verdict


def overall(verdicts: list[Verdict]) -> Verdict:
    """Of one path on several cases: its failure, or else its worst error and its summed times."""
    passed = [each for each in verdicts if each.status == "ok"]
    if not passed or verdicts[-1].status == "fallback":
        return verdicts[-1] if verdicts else Verdict("absent")
    seconds, contest = _sums([each.seconds for each in passed]), _sums([each.contest for each in passed])
    return replace(passed[0], error=max(each.error or 0.0 for each in passed), seconds=seconds, contest=contest)


def slowdown(verdicts: Sequence[Verdict]) -> float | None:
    """A path's time over its rivals', if it took longer."""
    own, others = _contest_of(verdicts)
    return own / others if own > others else None


def _contest_of(verdicts: Sequence[Verdict]) -> tuple[float, float]:
    return _sums([each.contest for each in verdicts]) or (0.0, 0.0)


def _sums(times: Sequence[tuple[float, float] | None]) -> tuple[float, float] | None:
    known = [each for each in times if each]
    return (math.fsum(first for first, _ in known), math.fsum(second for _, second in known)) if known else None
