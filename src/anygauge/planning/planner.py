"""Checks a job as far as this machine can, and works out its plan. It fetches no weights and writes no run."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from anygauge.job.data_words import long_on_mock
from anygauge.job.load import build_job
from anygauge.job.places import user_path
from anygauge.job.schema import Job
from anygauge.memory.inventory import Inventories, Parameters
from anygauge.memory.micro_batching import USABLE_SHARE, ignored_settings
from anygauge.memory.workload import SettledWorkload
from anygauge.models.low_precision import describe_base
from anygauge.models.weights.files import MODEL_FILES
from anygauge.models.weights.starting import StartingWeights
from anygauge.optim import OPTIMIZERS
from anygauge.parallel.layout import DIMENSIONS, choose_layout
from anygauge.parallel.mesh import Mesh
from anygauge.planning import remedies, search
from anygauge.planning.data import check_sizes, read_data
from anygauge.planning.forecast import Forecast, Prediction
from anygauge.planning.hardware import PROFILES, Profile
from anygauge.planning.result import Option, Plan
from anygauge.planning.site import find_site
from anygauge.planning.timing import ASSUMPTIONS
from anygauge.planning.traffic import rank_traffic
from anygauge.training.reference import swaps_weights
from anygauge.training.reporting.efficiency import FlopCounter
from anygauge.training.reporting.health import too_short
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.companion import find_companion
from anygauge.training.run.model_spec import find_spec

_LAYOUTS_LISTED = 5
_KINDS = {
    **dict.fromkeys(("weight_shards", "expert_shards"), "shard"),
    **dict.fromkeys(("ulysses", "ring"), "context"),
    "parked": "offload",
}


class Planner:
    def __init__(self, job: Job, hardware: str | None, reporter: Reporter) -> None:
        check_sizes(job)
        self._reporter, site = reporter, find_site(job, hardware)
        self.forecast = self._forecast(job, site.profile, site.precision, site.nodes, site.procs)
        OPTIMIZERS[job.optimizer.kind].check(self.forecast.inventories.whole, job.optimizer)
        self.warnings = ignored_settings(job.parallel, self.forecast.inventories.whole.supports)
        self.warnings += too_short(job, self.forecast.data.steps)
        unchecked = [*self.forecast.data.unchecked, *self._check_weights()]
        self.outcome = self.forecast.outcome(job.parallel)
        self.warnings += long_on_mock(job, (self.forecast.data.steps or 0) * self.outcome.timing.seconds)
        self._notes = [*site.notes, *self.warnings, *unchecked]
        if hardware is None and not self.outcome.choice.fits and (names := self._profiles_that_fit()):
            self._notes.append(f"As it is, the job fits these profiles of --hardware: {', '.join(names)}.")

    def plan(self, searches: bool) -> Plan:
        forecast, (asked, layout, (batching, peak, fits), timing, *_) = self.forecast, self.outcome
        data, parameters = forecast.data, Parameters.of(forecast.inventories.whole)
        settled = {name: getattr(layout, name) for name in (*DIMENSIONS, "sequence")}
        settled |= {"micro_batch_tokens": batching.tokens, "recompute": batching.recompute}
        settled |= {"sharding": "full" if batching.full_sharding else "optimizer"}
        memory = {kind: round(size) for kind, size in peak._asdict().items()}
        sampled = FlopCounter(forecast.inventories.whole).flops(
            data.lengths, round(data.trained_share * data.lengths.sum())
        )
        ranked = search.fastest(forecast, _LAYOUTS_LISTED) if searches else []
        return Plan(
            *parameters,
            steps=data.steps,
            tokens=data.tokens,
            tokens_per_step=data.typical.tokens,
            hardware=forecast.hardware.name,
            precision=forecast.precision,
            nodes=forecast.nodes,
            procs=forecast.procs,
            parallel=asked.model_dump() | settled | {"stage_layers": list(layout.stage_layers)},
            peak_bytes_per_rank=sum(memory.values()),
            peak_bytes_by_kind=memory,
            usable_bytes_per_rank=int(USABLE_SHARE * forecast.hardware.memory),
            fits=fits,
            offloaded_bytes_per_rank=self.outcome.offloaded,
            flops_per_step=sampled * data.typical.examples / len(data.lengths),
            sent_bytes_per_step=self._sent(),
            pipeline_bubble=timing.bubble,
            estimated_step_seconds=timing.seconds,
            estimated_seconds=data.steps and data.steps * timing.seconds,
            notes=[*self._notes, *self._caveats(), ASSUMPTIONS],
            remedies=[] if fits else [self._option(*each) for each in remedies.remedies(forecast, self._replan)],
            search=[self._option(remedies.changed_keys(asked, each.asked), each) for each in ranked]
            if searches
            else None,
            data=[entry.source for entry in forecast.job.data.entries("train")],
        )

    def _forecast(self, job: Job, profile: Profile, precision: str, nodes: int, procs: int) -> Forecast:
        spec = find_spec(at_hand(job))
        layout = choose_layout(job.parallel, nodes * procs, spec.config, job.data.seq_len)  # before tokenizing
        if companion := find_companion(job, spec):
            companion.stages(Mesh.of(layout))
        data = read_data(job, spec, self._reporter)
        inventories = Inventories(spec, spec.build())
        return Forecast(job, spec, inventories, data, profile, precision, nodes, procs, companion)

    def _profiles_that_fit(self) -> list[str]:
        job, layout = self.forecast.job, self.outcome.layout
        able = (each for each in PROFILES.values() if each.runs_fp8 or not self.forecast.spec.fp8)
        asked = job.train.precision
        elsewhere = (replace(self.forecast, hardware=each, precision=each.precision(asked)) for each in able)
        return [each.hardware.name for each in elsewhere if each.outcome(job.parallel, layout).choice.fits]

    def _replan(self, keys: dict[str, Any]) -> Forecast:
        now = self.forecast
        job = build_job(now.job.model_dump(), keys)
        if (job.lora, job.model) == (now.job.lora, now.job.model):
            return replace(now, job=job, data=read_data(job, now.spec, self._reporter))
        return self._forecast(job, now.hardware, now.precision, now.nodes, now.procs)

    def _check_weights(self) -> list[str]:
        spec, job = self.forecast.spec, self.forecast.job
        source, notes = spec.source, []
        if job.lora and job.lora.adapter and spec.adapter is None:
            notes.append(f"Not checked: the adapter {job.lora.adapter}. The job's own lora keys stand in for it.")
        here = any(any(source.folder.glob(f"*{Path(each).suffix}")) for each in MODEL_FILES)
        if spec.pretrained and source.commit:
            notes.append(f"Not checked: the weights of {source.name}, which a plan does not download.")
        elif spec.pretrained and not here:
            notes.append(f"Not checked: the weights, as {source.name} has none. Training will need them.")
        else:
            StartingWeights(spec, self.forecast.inventories.whole, job.train.seed).close()
        return notes

    def _caveats(self) -> list[str]:
        forecast, layout, notes = self.forecast, self.outcome.layout, []
        if (examples := forecast.data.largest.examples) < (ranks := layout.data_ranks):
            notes.append(f"Only {examples:,} of the {ranks:,} data-parallel ranks get an example in a step.")
        if forecast.loss.answers:
            elsewhere = " The server's time is left out." * bool(forecast.job.grpo.server)
            notes.append(f"The plan takes every answer to be as long as it may, and the rewards to be free.{elsewhere}")
        if forecast.loss.reference in ("base", "teacher") or swaps_weights(forecast.loss):
            notes.append("The pass through the reference model is in the time, but not in the traffic.")
        elif forecast.loss.reference == "start":
            notes.append(
                "The run first scores all pairs with the reference model, which adds about a third of an epoch."
            )
        notes += [f"It can't train yet: {lack}" for lack in forecast.job.origin.lacks]
        if forecast.spec.is_qlora or forecast.spec.fp8:
            notes.append(
                f"The memory allows for the fewer bits, but the time is that of {forecast.precision} products."
            )
        if layout.has_experts:
            notes.append("The experts are taken to have an even load.")
        if "known_layers" not in forecast.spec.family.supports:
            notes.append("The activations of layers that run on transformers' code are a rough estimate.")
        notes += forecast.inventories.whole.notes
        notes += describe_base(forecast.inventories.whole, forecast.spec.quantised)
        if forecast.job.launch.groups > 1:
            notes.append("The plan is for one of launch.groups, when it alone is left to take the whole step.")
        return notes

    def _sent(self) -> dict[str, int]:
        forecast, (asked, layout, choice, *_) = self.forecast, self.outcome
        run = SettledWorkload(replace(forecast.workload(asked, layout), step=forecast.data.typical), choice.batching)
        sent: Counter[str] = Counter()
        for stages in run.inventory.ranks(layout).values():
            for group, size in rank_traffic(run, stages).sent.items():
                sent[_KINDS.get(group, group)] += round(size / layout.pipeline)
        return dict(sorted(sent.items()))

    def _option(self, keys: dict[str, Any], outcome: Prediction) -> Option:
        job, learns = self.forecast.job, any(not key.startswith(("parallel.", "launch.")) for key in keys)
        if job.origin.rank_batch and any(key.startswith("launch.") for key in keys):
            keys = keys | {"train.batch_size": job.train.batch_size}  # its dialect would multiply it out anew
        overrides = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in keys.items()]
        return Option(overrides, round(sum(outcome.choice.peak)), outcome.offloaded, outcome.timing.seconds, learns)


def at_hand(job: Job) -> Job:
    """Without the tokenizer, unless added tokens need it, and without an adapter that would have to be fetched."""
    sections: dict[str, Any] = (
        {} if job.model.added_tokens else {"model": job.model.model_copy(update={"tokenizer": None})}
    )
    if job.lora and job.lora.adapter and not user_path(job.lora.adapter).is_dir():
        sections["lora"] = job.lora.model_copy(update={"adapter": None})
    return job.model_copy(update=sections)
