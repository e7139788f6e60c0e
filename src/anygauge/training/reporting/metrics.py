"""metrics.jsonl, and the two views of it: TensorBoard events and loss.png."""

import json
import math
import os
import re
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any

from anygauge.checkpoint.run_folder import RunFolder
from anygauge.checkpoint.store import Progress
from anygauge.job.documents import json_lines
from anygauge.job.errors import InputError
from anygauge.job.places import write_atomically
from anygauge.training.reporting.curves import draw_curves, points

Line = dict[str, Any]

_EVENT_FILE = re.compile(r"events\.out\.tfevents\.\d+\..*\.\d+\.\d+")


class Metrics:
    """The log of a rank that does not lead, which keeps nothing."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Line], None]] = []

    def write(self, line: Line) -> None: ...

    def sync(self) -> None: ...

    def go_back(self, progress: Progress) -> None: ...

    def plot(self) -> None: ...

    def close(self) -> None: ...


class MetricsLog(Metrics):
    """Opens at a run's progress. Lines past it are dropped, since their steps are about to be taken again."""

    def __init__(self, run: RunFolder, progress: Progress) -> None:
        super().__init__()
        self._run = run
        self._open(progress)

    def go_back(self, progress: Progress) -> None:
        self.close()
        self._open(progress)

    def _open(self, progress: Progress) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        run, kept = self._run, metrics_up_to(self._run, progress)
        remove_events(run)
        write_atomically(run.metrics, kept)
        self._file = run.metrics.open("a", encoding="utf-8", buffering=1)
        self._events = EventFileWriter(str(run.events), max_queue_size=1000, flush_secs=10)
        for line in read_metrics(run):
            self._add_event(line)

    def write(self, line: Line) -> None:
        line = {key: value if math.isfinite(value) else None for key, value in line.items()}  # JSON has no NaN
        line["time"] = round(time.time(), 3)
        self._file.write(json.dumps(line) + "\n")
        self._add_event(line)
        for listener in self.listeners:
            listener(line)

    def sync(self) -> None:
        """Before a checkpoint, which must not get ahead of the log."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        self._events.close()

    def plot(self) -> None:
        lines = list(read_metrics(self._run))
        key = "reward" if points(lines, "reward") else "loss"  # GRPO's loss says nothing of its progress
        curves = {"training": points(lines, key), "held out": points(lines, f"eval_{key}")}
        draw_curves(self._run.path / "loss.png", {key: curves})

    def _add_event(self, line: Line) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        scalars = [
            Summary.Value(tag=key, simple_value=value)
            for key, value in line.items()
            if key not in ("step", "time") and value is not None
        ]
        self._events.add_event(Event(wall_time=line.get("time"), step=line["step"], summary=Summary(value=scalars)))


def metrics_up_to(run: RunFolder, progress: Progress) -> str:
    return "".join(
        json.dumps(line) + "\n"
        for line in read_metrics(run)
        if line["step"] <= (progress.evaluated_step if "eval_loss" in line else progress.step)
        and not ("test_loss" in line and line["step"] == progress.step)
    )


def remove_events(run: RunFolder) -> None:
    """The run's own file starts at the time of the log's first line. Other runs' and programs' files stay."""
    began = next(read_metrics(run), {}).get("time")
    for path in run.events.glob("events.*") if began else ():
        if _EVENT_FILE.fullmatch(path.name) and path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                start = file.read(1024)
            if struct.pack("<d", began) in start:
                path.unlink()


def check_metrics(run: RunFolder) -> None:
    """Going on writes the log anew, which would lose a line that is not ours."""
    for number, line in json_lines(run.metrics):
        if not _is_metrics(line):
            raise InputError(
                f"{run.metrics}, line {number}: a line needs a whole number as its `step`, and only numbers beside "
                "it. Mend or remove that line."
            )


def read_metrics(run: RunFolder) -> Iterator[Line]:
    return (line for _, line in json_lines(run.metrics) if _is_metrics(line))


def _is_metrics(line: Any) -> bool:
    def is_figure(value: Any) -> bool:
        return value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)

    return isinstance(line, dict) and type(line.get("step")) is int and all(map(is_figure, line.values()))


def last_value(run: RunFolder, key: str) -> float | None:
    value = None
    for line in read_metrics(run):
        value = line.get(key, value)
    return value
