"""Follows a stage's memory through one backward pass, from the loss down, and finds the highest moment.

Activations fall on that way while gradients rise, and FSDP2 gathers and lets go, so the peak can be anywhere on it.
"""

from typing import NamedTuple

from anygauge.kernels.head_loss import chunk_tokens
from anygauge.memory.inventory import Stage, Unit
from anygauge.memory.workload import SettledWorkload, Stored


class Memory(NamedTuple):
    weights: float
    gradients: float
    optimizer: float
    activations: float  # with the temporaries of the operation at work
    buffers: float  # of collectives and of the pipeline


class BackwardPass:
    """One stage's pass for a step's last micro-batch. `accumulated` says that others have left their gradients."""

    def __init__(self, run: SettledWorkload, stage: Stage, start: Memory, accumulated: bool) -> None:
        self._run, self._accumulated, self.peak = run, accumulated, Memory(0, 0, 0, 0, 0)
        self._weights, self._gradients, self._optimizer, self._activations, self._buffers = start
        self._weights += run.beside_weights
        self._activations += run.beside_states * stage.is_last
        self._tied_gradient = self._head_gradient = 0.0
        self._reduces = run.fsdp and run.layout.pipeline == 1
        # A new gradient is added to the old one at once, unless there is none of its type.
        self._piles_up = not accumulated or (run.fsdp and (run.weight_size < 4 or (run.full and self._reduces)))
        (root, _), *layers = run.units_of(stage)
        # The last reduction's input is freed at the next, which may be another micro-batch's.
        self._reducing = root.gradient * (accumulated and run.full and self._reduces)
        if run.full:
            self._weights -= sum(times * stored.gathered for stored, times in layers)
        self._head(stage, max((each.gathered for each, _ in layers[-2:] if each.shards > 1), default=0))
        for index, (unit, times) in reversed(list(enumerate(stage.runs))):
            below = stage.runs[index - 1][0] if index else None
            for repeats, next_unit in ((min(1, times - 1), unit), (times - 2, unit), (1, below)):
                if repeats > 0:
                    self._layers(unit, repeats, next_unit)
        self._embedding(stage, root)

    def _note(self, gradients: float = 0, activations: float = 0, buffers: float = 0) -> None:
        gradients, activations = self._gradients + gradients, self._activations + activations
        buffers += self._buffers + self._reducing
        if self._weights + gradients + self._optimizer + activations + buffers > sum(self.peak):
            self.peak = Memory(self._weights, gradients, self._optimizer, activations, buffers)

    def _head(self, stage: Stage, last_gathered: float) -> None:
        run, head, size = self._run, self._run.inventory.head, self._run.kernels.size
        if not stage.is_last:
            self._activations += run.tokens * run.stream  # the output
            return
        table, losses = head.rows * head.columns * head.trains, 1 + len(run.config.predictors)
        if "fused_head" not in run.inventory.supports:
            # The logits or their soft cap, whole. In fp32, also the log-softmax and two gradients.
            logits = run.tokens * head.rows * (size + 3 * 4) + size * table * run.keeps_casts
        else:
            chunk = min(run.tokens, run.lanes * chunk_tokens(head.rows, run.kernels.stand_in)) * head.rows
            widened = 0 if size == 4 or run.kernels.triton else (4 + size) * chunk
            logits = size * chunk + max(widened, size * table * (size < 4)) + size * table * (size < run.weight_size)
        states = run.tokens * (run.stream + size * run.config.hidden * (2 + run.own_share))
        self._note(4 * table * losses, states + logits, last_gathered * (run.full or run.rounds == 1))
        if run.config.tied and stage.is_first:  # autograd holds it until the embedding's is there
            self._tied_gradient = run.weight_size * table
        self._gradients += run.weight_size * table * (self._piles_up or bool(self._tied_gradient))
        self._head_gradient = run.weight_size * table * self._piles_up

    def _layers(self, unit: Unit, repeats: int, below: Unit | None) -> None:
        """Each of these equal layers changes the totals as the first does."""
        before = self._weights, self._gradients, self._activations
        self._layer(unit, below)
        self._weights += (repeats - 1) * (self._weights - before[0])
        self._gradients += (repeats - 1) * (self._gradients - before[1])
        self._activations += (repeats - 1) * (self._activations - before[2])

    def _layer(self, unit: Unit, below: Unit | None) -> None:
        run, (dense, experts), footprints = self._run, self._run.stored(unit), self._run.footprints(unit)
        ahead = sum(each.gathered for each in run.stored(below) if each.shards > 1) if below and run.full else 0
        returning = run.offloaded(below) if below else 0  # it comes back a layer early
        self._activations += sum(kept for kept, _ in footprints) - run.kept(unit) + returning
        self._gather(dense, max(each.gathered for each in run.stored(below)) if below else 0)
        piled = 0.0
        for weights, (kept, passing), postponed in reversed(
            list(zip(unit.sublayers, footprints, run.postponed(unit), strict=True))
        ):
            if weights.sublayer.config.experts:
                self._gather(experts, dense.gathered)
            self._note(activations=passing, buffers=ahead)
            self._activations += postponed - kept
            if weights.sublayer.config.experts:
                self._gradients += experts.fresh_gradient * self._piles_up
                self._finish(experts, ahead)
            piled += (own := run.weight_size * weights.trained * self._piles_up)
            self._gradients += own
        self._gradients += dense.fresh_gradient * self._piles_up - piled
        self._finish(dense, ahead)
        self._activations -= returning

    def _embedding(self, stage: Stage, root: Stored) -> None:
        run, table = self._run, self._run.inventory.embedding
        made = run.weight_size * table.rows * table.columns * table.trains * stage.is_first
        self._note(made, run.tokens * run.stream)
        if stage.is_last:
            self._gradients -= self._tied_gradient or self._head_gradient
        self._gradients += root.fresh_gradient * self._piles_up
        self._finish(root, 0)
        if run.full and root.shards > 1:  # the next forward pass begins
            self._reducing *= self._accumulated
            self._note(buffers=root.gathered * (1 + self._reduces))

    def _gather(self, stored: Stored, before: float) -> None:
        """The weights are copied out of the collective's buffer. Going forward, the one `before` is still there."""
        if self._run.full:
            self._weights += stored.gathered
            self._note(buffers=stored.gathered * (stored.shards > 1) + max(0, before - self._reducing))

    def _finish(self, stored: Stored, ahead: float) -> None:
        """A unit's backward pass has ended."""
        run, piled = self._run, stored.fresh_gradient * self._piles_up
        stream = 2 * run.tokens * run.stream
        self._note(activations=stream, buffers=ahead)
        if not self._reduces:
            self._gradients += stored.gradient * (not self._accumulated) - piled
            return
        self._weights -= stored.gathered
        whole = stored.gradient * (self._accumulated and not run.full)
        if whole:
            self._gradients, piled = self._gradients - piled, 0
        self._reducing = stored.gradient
        self._note(activations=stream, buffers=ahead)
        self._gradients -= piled + whole
        self._note(activations=stream, buffers=ahead + stored.gradient * (1 / stored.shards + (stored.shards == 1)))
        self._gradients += 0 if self._accumulated and run.full else stored.shard
