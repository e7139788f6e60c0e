"""Every rank writes its own pieces of a checkpoint, in the background. The leader adds the index once all are there."""

import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

from anygauge.checkpoint.retention import Retention, Spared
from anygauge.checkpoint.store import Checkpoints, Progress, Tensors, WrittenPart, write_part
from anygauge.devices.host_memory import free_host_memory
from anygauge.job.errors import RunError
from anygauge.parallel.world import World


class Saver:
    def __init__(
        self, checkpoints: Checkpoints, keep: int | Literal["all"], world: World, spared: Spared | None = None
    ) -> None:
        self._checkpoints, self._keep, self._spared = checkpoints, keep, spared
        self._world = world.with_new_channel()
        self.look_again()
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def look_again(self) -> None:
        """At what the folder holds."""
        prunes = self._world.leads and self._keep != "all"
        self._retention = Retention(self._checkpoints, int(self._keep), self._spared) if prunes else None

    def save(self, progress: Progress, tensors: Tensors, training_goes_on: bool) -> None:
        """Returns once the tensors may change again. A host with no room for a copy writes before it returns."""
        self.wait()
        size = sum(tensor.nbytes for pieces in tensors.values() for _, tensor in pieces)
        copies = training_goes_on and 2 * size * self._world.local_size < free_host_memory()
        if copies:
            tensors = {role: [(p, t.to("cpu", copy=True)) for p, t in pieces] for role, pieces in tensors.items()}
        self._pending = self._thread.submit(self._write, replace(progress), tensors)
        if not copies:
            self.wait()

    def check(self) -> None:
        """Raises what a save that has ended raised."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, progress: Progress, tensors: Tensors) -> None:
        world, draft = self._world, self._checkpoints.draft(progress.step)
        part: WrittenPart | OSError
        try:
            part = write_part(draft, tensors, f"-rank-{world.rank}" if world.size > 1 else "")
        except OSError as error:
            part = error
        parts = world.gather_on_leader(part)
        if not world.leads:
            return
        try:
            if failure := next((each for each in parts if isinstance(each, OSError)), None):
                raise failure
            self._checkpoints.publish(progress, [each for each in parts if isinstance(each, WrittenPart)])
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise RunError(
                f"Can't save step {progress.step} in {self._checkpoints.folder}: {error}.\n"
                "The earlier checkpoints are intact. Put that right, and run the same command again."
            ) from None
        if self._retention is not None:
            self._retention.prune(progress)
