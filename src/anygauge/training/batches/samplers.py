"""What writes a step's answers. By default the training ranks do, with the very weights that train."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from anygauge.devices.host_memory import release_freed_memory
from anygauge.devices.out_of_memory import unless_out_of_memory
from anygauge.generation.sampler import Completion, Sampling, in_order, stream
from anygauge.job.errors import RunError
from anygauge.parallel.world import World
from anygauge.training.engine import Engine
from anygauge.training.reporting.reporter import Reporter


class Sampler(Protocol):
    def sample(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[Sequence[int]],
        sampling: Sampling,
        stop: Callable[[], bool],
    ) -> list[Completion]:
        """An answer for each of each prompt's seeds. Every rank calls it, and gets all. A stop leaves some out."""

    def close(self) -> None: ...


@dataclass
class EmbeddedSampler:
    engine: Engine
    world: World
    at_once: int
    reporter: Reporter

    def sample(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[Sequence[int]],
        sampling: Sampling,
        stop: Callable[[], bool],
    ) -> list[Completion]:
        mesh, asked = (
            self.engine.mesh,
            [(prompt, seed) for prompt, own in zip(prompts, seeds, strict=True) for seed in own],
        )
        first, count = mesh.data.part(len(asked))
        write = partial(self._write, asked[first : first + count], sampling, stop)
        while (written := unless_out_of_memory(write)) is None:
            held = min(self.at_once, count)
            if held == 1 or self.world.size > 1 or mesh.fsdp:
                key = f"set parallel.answers_at_once={held // 2}" if held > 1 else "lower the method's max_tokens"
                raise RunError(f"The memory ran out while sampling. To go on from the last checkpoint, {key}.")
            self.at_once = held // 2
            self.reporter.warn(f"The memory ran out while sampling. Trying again with {self.at_once} answers at once.")
        return [each for part in self.world.gather(written if mesh.tensor.rank == 0 else []) for each in part]

    def close(self) -> None:
        pass

    def _write(
        self, asked: list[tuple[list[int], int]], sampling: Sampling, stop: Callable[[], bool]
    ) -> list[Completion]:
        prompts, seeds = [prompt for prompt, _ in asked], [seed for _, seed in asked]
        # Lanes train on other threads than this one, so the two kinds of work would add up their memory.
        change_threads = release_freed_memory if self.engine.lanes > 1 else lambda: None
        change_threads()
        with self.engine.in_evaluation():
            written = list(in_order(stream(self.engine.stages[0], prompts, sampling, seeds, None, self.at_once, stop)))
        change_threads()
        return written
