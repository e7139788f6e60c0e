"""The summary and the progress: a live bar on a terminal, plain lines anywhere else."""

import re
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.text import Text

from anygauge.training.reporting.reporter import Facts, MarkedText, Reporter

_LABEL_WIDTH = 13
_STRETCH_CHARACTERS, _STRETCHES = 300, 8
_SETS_SHOWN = 6
_SECONDS_BETWEEN_LINES = 5.0
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a data file or a model must not be able to drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def new_reporter(quiet: bool) -> Reporter:
    return Reporter() if quiet else TerminalReporter()


def end_abandoned_bar() -> None:
    """A process that was killed while it drew the bar leaves the cursor hidden, in the middle of a line."""
    console = _Console()
    if console.is_interactive:
        with suppress(OSError):
            console.show_cursor()
            console.line()


class TerminalReporter(Reporter):
    def __init__(self, prefix: str = "", shown: bool = True) -> None:
        self._console, self._prefix, self._shown = _Console(), prefix, shown
        self._live = shown and not prefix and self._console.is_interactive
        self._bar: Progress | None = None
        self._task, self._steps = TaskID(0), 0
        self._seconds_per_step = 0.0
        self._steps_timed = 0
        self._last_progress_line = 0.0  # or the start of the work

    def note(self, text: str) -> None:
        self._print(Text(printable(text)))

    def warn(self, text: str) -> None:
        self._print(Text.assemble(("Warning: ", "bold yellow"), printable(text)))

    def working(self, text: str, share: float) -> None:
        text = printable(text)
        if self._steps and self._bar is not None:  # the run's own bar stays
            self._bar.update(self._task, description=text)
        elif share >= 1:
            self._last_progress_line = 0.0
            self._stop_bar()
        elif self._live:
            if self._bar is None:
                columns = (TextColumn("{task.description}", markup=False), BarColumn(None), TimeRemainingColumn())
                self._bar = Progress(*columns, console=self._console, refresh_per_second=2, expand=True, transient=True)
                self._task = self._bar.add_task(text, total=1)
                self._bar.start()
            self._bar.update(self._task, completed=share, description=text)
        else:
            self._last_progress_line = self._last_progress_line or time.monotonic()
            if time.monotonic() - self._last_progress_line >= _SECONDS_BETWEEN_LINES:
                self._last_progress_line = time.monotonic()
                self._show(Text(text))

    def facts(self, facts: Facts) -> None:
        for label, text in facts:
            self._print(Text.assemble((label.ljust(_LABEL_WIDTH), "bold"), printable(text)))

    def example(self, text: MarkedText) -> None:
        shown = Text()
        for stretch, trains in text[:_STRETCHES]:
            if len(stretch) > _STRETCH_CHARACTERS:
                stretch = f"{stretch[: _STRETCH_CHARACTERS // 2]} ... {stretch[-_STRETCH_CHARACTERS // 2 :]}"
            stretch = printable(stretch).replace("\n", "\\n")
            shown.append(f"[[{stretch}]]" if trains else stretch, "green" if trains else "dim")
        self.facts([("Example", "trained tokens are in [[ ]]")])
        self._print(Text.assemble("  ", shown, " ..." if len(text) > _STRETCHES else ""))

    def started(self, step: int, steps: int) -> None:
        self._steps = steps
        if self._live:
            columns = (
                TextColumn("step {task.completed}/{task.total}"),
                BarColumn(None),
                TextColumn("{task.description}", markup=False),
            )
            self._bar = Progress(*columns, console=self._console, refresh_per_second=2, expand=True)
            self._task = self._bar.add_task("", total=steps, completed=step)
            self._bar.start()

    def stepped(self, line: dict[str, Any], logged: bool) -> None:
        step = line["step"]
        self._steps_timed += 1
        seconds = line["tokens"] / line["tokens_per_second"]
        self._seconds_per_step += (seconds - self._seconds_per_step) / min(self._steps_timed, 30)
        left = timedelta(seconds=round(min(self._seconds_per_step * (self._steps - step), 1e12)))
        followed = f"reward {line['reward']:.3f}" if "reward" in line else f"loss {line['loss']:.4f}"
        state = f"{followed}  {line['tokens_per_second']:,.0f} tokens/s  {left} left"
        if line.get("skipped"):
            scale = f" at loss scale {line['loss_scale']:g}" if "loss_scale" in line else ""
            self.warn(f"Step {step} was skipped: its loss or gradient is not finite{scale}.")
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=state)
        if logged:
            use = f"MFU {line['mfu']:.0%}  {line['peak_memory_bytes'] / 2**30:.1f} GiB"
            text = f"step {step}/{self._steps}  lr {line['lr']:.2e}  grad norm {line['grad_norm']:.3f}  {use}  {state}"
            (self.note if self._bar is None else self.record)(text)

    def evaluated(self, line: dict[str, Any]) -> None:
        name, key = ("test", "test_loss") if "test_loss" in line else ("held-out", "eval_loss")
        parts = [f"  {field.partition('/')[2]} {line[field]:.4f}" for field in line if field.startswith(f"{key}/")]
        scores = (field for field in line if field not in ("step", key) and "/" not in field)
        parts[_SETS_SHOWN:] = [f"  {field.partition('_')[2]} {line[field]:.3f}" for field in scores]
        self.note(f"step {line['step']}/{self._steps}  {name} loss {line[key]:.4f}{''.join(parts)}")

    def record(self, text: str) -> None:
        """For a log alone, if there is one. Every line that is printed comes here too, but for passing progress."""

    def close(self) -> None:
        self._stop_bar()

    def _stop_bar(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _print(self, text: Text) -> None:
        self._show(text)
        self.record(text.plain)

    def _show(self, text: Text) -> None:
        try:
            if self._shown:
                self._console.print(Text.assemble(self._prefix, text))
        except OSError:
            self._console.on_broken_pipe()


class _Console(Console):
    def __init__(self) -> None:
        # Rich's own way for notebooks shows no bar without ipywidgets. They take a terminal's output well.
        super().__init__(highlight=False, soft_wrap=True, force_jupyter=False)

    def on_broken_pipe(self) -> None:
        """Ctrl-C ends the `tee` that a run is piped into as well, and the run still has to save."""
        self.quiet = True
