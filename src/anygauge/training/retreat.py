"""What a run does when the memory model was wrong, and the device runs out: it takes smaller steps."""

from dataclasses import asdict, replace

from anygauge.checkpoint.run_folder import Record, RunFolder
from anygauge.job.errors import OutOfMemory, RunError
from anygauge.memory.adapter_remedies import adapter_remedies
from anygauge.memory.evaluation_size import evaluation_tokens
from anygauge.memory.micro_batching import candidate_sizes, modes
from anygauge.memory.workload import MicroBatching, Workload


class Retreat:
    """Holds the run's micro-batching, and moves it within what the job has left on `auto`."""

    def __init__(self, workload: Workload, record: Record, run: RunFolder, who: str) -> None:
        self.workload, self._record, self._run, self._who = workload, record, run, who
        self.batching = MicroBatching(**record.choices["micro_batching"])

    @property
    def evaluation_tokens(self) -> int:
        """As many as a step's fullest micro-batch holds."""
        return evaluation_tokens(self.workload, self.batching)

    def smaller(self) -> MicroBatching | None:
        """In the order in which `auto` gives up speed: a useful size is worth more than avoiding recomputation."""
        workload, now = self.workload, self.batching
        if now.lanes > 1:
            return replace(now, lanes=1)
        if now.casts_once:
            return replace(now, casts_once=False)
        held = self.evaluation_tokens
        half = max(held // 2, workload.step.longest)  # the longest example runs whole, whatever the size
        can_halve = workload.asked.micro_batch_tokens == "auto" and half < held
        ways, own = modes(workload), (now.recompute, now.full_sharding)
        later = [way for way in ways[ways.index(own) + 1 :] if way[1] >= now.full_sharding] if own in ways else []
        if can_halve and (half >= candidate_sizes(workload)[1] or not later):
            return replace(now, tokens=half)
        return replace(now, recompute=later[0][0], full_sharding=later[0][1]) if later else None

    def take(self, smaller: MicroBatching, when: str) -> str:
        """For a process that can go on as it is. Returns what to tell the user."""
        change, self.batching = self._change(smaller), smaller
        self._record.choices["micro_batching"] = asdict(smaller)
        self._run.write_record(self._record)
        return f"{self._who} ran out of memory {when}. Trying again with {change}."

    def failure(self, when: str, kept: str) -> RunError:
        """For a process that can't go on. If smaller steps are left, its next start takes them."""
        happened = f"{self._who} ran out of memory {when}."
        if (smaller := self.smaller()) is None:
            return RunError(f"{happened} {kept}\n{self._remedy()}")
        self._run.write_next_choices(self._record.choices | {"micro_batching": asdict(smaller)})
        return OutOfMemory(f"{happened} {kept} From its next start, the run takes {self._change(smaller)}.")

    def _change(self, smaller: MicroBatching) -> str:
        now = self.batching
        if smaller.lanes < now.lanes:
            return "one micro-batch at a time"
        if smaller.casts_once < now.casts_once:
            return "no 16-bit copy of the weights"
        if smaller.tokens < now.tokens:
            return f"micro-batches of up to {smaller.tokens:,} tokens"
        return f"{smaller.recompute} recomputation" if smaller.recompute != now.recompute else "full sharding"

    def _remedy(self) -> str:
        workload, asked, longest = self.workload, self.workload.asked, self.workload.step.longest
        keys = ["micro_batch_tokens"] * (asked.micro_batch_tokens != "auto" and self.batching.tokens > longest)
        keys += ["recompute"] * (
            asked.recompute in ("none", "selective") and "full_recompute" in workload.inventory.supports
        )
        keys += ["sharding"] * (asked.sharding == "optimizer" and workload.layout.weight_shards > 1)
        if keys:
            return f"Run again with {' '.join(f'parallel.{key}=auto' for key in keys)}, which learns the same."
        lighter = adapter_remedies(workload.inventory.spec) if workload.inventory.spec else []
        ways = [" ".join(f"{key}={value}" for key, value in keys.items()) for keys, _ in lighter]
        weights = f", or hold less of the model with {' or '.join(ways)}" if ways else ""
        return (
            f"The step can't be made smaller. Use more ranks, or lower data.seq_len (the longest example has "
            f"{longest:,} tokens){weights}. If another program uses the device, end it and run the same command again."
        )
