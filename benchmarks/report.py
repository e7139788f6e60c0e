"""What speed.py prints and draws."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

OURS, FLOOR = "anygauge", "floor"


@dataclass(frozen=True)
class Outcome:
    """One workload. A run is its measurement, or the reason that there is none."""

    name: str
    runs: dict[str, list[Any]]  # by contender

    def failure(self, contender: str) -> str | None:
        return next((run for run in self.runs[contender] if isinstance(run, str)), None)

    def median(self, contender: str, quantity: str = "speed") -> float:
        return float(statistics.median(run[quantity] for run in self.runs[contender]))

    @property
    def ratios(self) -> list[float]:
        """Of each turn's speed to the best peer's in the same turn, so that the machine's drift cancels."""
        turns = zip(self.runs[OURS], self.runs[self.peers[0]], strict=True)
        return [ours["speed"] / theirs["speed"] for ours, theirs in turns]

    @property
    def ratio(self) -> str:
        ratios = self.ratios
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
        return f"{statistics.median(ratios):.2f}x{spread}"

    @property
    def peers(self) -> list[str]:
        """Those that were measured, the fastest first."""
        measured = (each for each in self.runs if each not in (OURS, FLOOR) and not self.failure(each))
        return sorted(measured, key=self.median, reverse=True)


def print_contenders(outcome: Outcome) -> None:
    print(f"\n| {outcome.name} | Tokens/s (range) | Peak GiB | First step, s | Loss, both passes |\n{'|---' * 5}|")
    for contender, runs in outcome.runs.items():
        if failure := outcome.failure(contender):
            print(f"| {contender} | not measured: {failure} | | | |", flush=True)
            continue
        speeds = [run["speed"] for run in runs]
        cells = [contender, f"{outcome.median(contender):,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})"]
        if contender != FLOOR:
            cells += [
                f"{outcome.median(contender, 'peak') / 2**30:.1f}",
                f"{outcome.median(contender, 'first_step'):.0f}",
            ]
            cells += [", ".join(f"{loss:.4f}" for loss in runs[0]["losses"])]
        print(f"| {' | '.join(cells)} |", flush=True)


def print_summary(outcomes: list[Outcome]) -> None:
    """Memory and the time to the first step are ours, and after the slash the peer's."""
    print(
        f"\n| | Tokens/s | Best peer | Ratio (range) | Share of the floor | Peak GiB | First step, s |\n{'|---' * 7}|"
    )
    for each in outcomes:
        if each.failure(OURS):
            print(f"| {each.name} | Not measured | | | | | |")
            continue
        ours, both = each.median(OURS), [OURS, *each.peers[:1]]
        peer = [f"{each.median(both[1]):,.0f} ({both[1]})", each.ratio] if each.peers else ["", ""]
        floor = f"{ours / each.median(FLOOR):.0%}" if FLOOR in each.runs and not each.failure(FLOOR) else ""
        peaks = " / ".join(f"{each.median(contender, 'peak') / 2**30:.1f}" for contender in both)
        starts = " / ".join(f"{each.median(contender, 'first_step'):.0f}" for contender in both)
        print(f"| {' | '.join([each.name, f'{ours:,.0f}', *peer, floor, peaks, starts])} |")


def draw(outcomes: list[Outcome], titles: dict[str, str], path: Path) -> None:
    from matplotlib.figure import Figure

    shown = [each for each in outcomes if each.peers and not each.failure(OURS)]
    figure = Figure(figsize=(7, 0.3 + 1.15 * len(shown)), dpi=110, layout="constrained")
    for axes, each in zip(figure.subplots(len(shown), squeeze=False)[:, 0], shown, strict=True):
        peer, ours = each.median(each.peers[0]), each.median(OURS)
        bars = axes.barh([each.peers[0].partition(":")[0], OURS], [peer, ours], color=["#a0a7b0", "#1f6fb2"])
        axes.bar_label(bars, [f"{peer:,.0f} tokens/s", f"{ours:,.0f} tokens/s, {each.ratio}"], padding=4)
        axes.set_title(titles[each.name], loc="left", fontsize=10)
        axes.set(xlim=(0, 1.8 * max(peer, ours)), xticks=[], frame_on=False)
        axes.tick_params(length=0)
    figure.savefig(path)
