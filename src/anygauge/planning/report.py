"""A plan, for people."""

from dataclasses import replace

from anygauge.job.data_words import describe_data
from anygauge.memory.inventory import Parameters
from anygauge.planning.planner import Planner
from anygauge.planning.result import Option, Plan
from anygauge.planning.sampling import SamplingCost
from anygauge.training.reporting.reporter import Facts, Reporter
from anygauge.training.reporting.summary import describe_parameters, describe_ranks


def report_plan(plan: Plan, planner: Planner, reporter: Reporter) -> None:
    reporter.facts(_facts(plan, planner))
    for note in plan.notes:
        (reporter.warn if note in planner.warnings else reporter.note)(note)
    if not plan.fits:
        advice = "Each of these does:" if plan.remedies else "No small change helps on this hardware."
        reporter.note(f"\nIt does not fit. {advice}")
        _list(plan.remedies, reporter)
    if plan.search:
        reporter.note(f"\nThe fastest layouts of {plan.nodes * plan.procs:,} ranks, by the estimate:")
        _list(plan.search, reporter)
        reporter.note(f"\nFor the first, add: {_pasted(plan.search[0])}")
    elif plan.search is not None:
        reporter.note(f"\nNo layout of {plan.nodes * plan.procs:,} ranks fits.")


def _facts(plan: Plan, planner: Planner) -> Facts:
    forecast, (asked, layout, choice, *_) = planner.forecast, planner.outcome
    parameters = Parameters(plan.parameters, plan.active_parameters, plan.trainable_parameters)
    examples = forecast.data.typical.examples
    noun = ("pair" if forecast.data.pairs else "answer" if forecast.loss.answers else "example") + "s" * (examples > 1)
    step = f"{examples:,} {noun} ({plan.tokens_per_step:,} tokens)"
    steps = f"each of {step}; how many depends on the data"
    if plan.steps:
        steps = f"{plan.steps:,} of {step}; {plan.tokens:,} tokens in all"
    workload = forecast.workload(asked, layout)
    tokens = workload.cut(choice.batching.tokens).tokens * layout.context_ranks
    rounds = replace(workload, step=forecast.data.typical).cut(choice.batching.tokens).rounds
    split = ", ".join(f"{kind} {_size(size)}" for kind, size in plan.peak_bytes_by_kind.items() if size)
    room = f"{_size(plan.usable_bytes_per_rank)} usable of {_size(forecast.hardware.memory)}"
    verdict = "fits" if plan.fits else "DOES NOT FIT"
    total = f", {_duration(plan.estimated_seconds)} in all" if plan.estimated_seconds else ""
    rate = plan.tokens_per_step / plan.estimated_step_seconds
    speed = f"{rate:,.0f} tokens/s" if rate >= 10 else f"{rate:.2g} tokens/s"
    facts = [
        ("Model", forecast.spec.source.name + ("" if forecast.spec.pretrained else ", random weights")),
        ("Parameters", describe_parameters(parameters, forecast.spec.lora)),
        ("Data", describe_data(forecast.job)),
        ("Steps", steps),
        ("Hardware", f"{plan.hardware}, {plan.precision}; {plan.nodes:,} x {plan.procs:,} (nodes x procs)"),
        ("Ranks", describe_ranks(layout, choice.batching) if layout.ranks > 1 else ""),
        ("Micro-batch", f"{rounds:,} a step, of up to {tokens:,} tokens, recomputation: {choice.batching.recompute}"),
        ("Memory", f"{_size(plan.peak_bytes_per_rank)} on the fullest rank; {room}: {verdict}"),
        ("", split),
        ("Sampling", _sampling(planner.outcome.sampling)),
        ("Offloaded", _on_host(plan.offloaded_bytes_per_rank)),
        ("Work", f"{plan.flops_per_step:.3g} FLOPs a step"),
        ("Sent a step", ", ".join(f"{kind} {_size(size)}" for kind, size in plan.sent_bytes_per_step.items())),
        ("Bubble", f"{plan.pipeline_bubble:.1%} of a step" if plan.pipeline_bubble else ""),
        ("Estimate", f"{_duration(plan.estimated_step_seconds)} a step ({speed}){total}"),
    ]
    return [(label, text) for label, text in facts if text]


def _list(options: list[Option], reporter: Reporter) -> None:
    for option in options:
        figures = f"{_size(option.peak_bytes_per_rank):>10} {_duration(option.estimated_step_seconds):>8} a step"
        learns = "changes what is learned" * option.changes_what_is_learned
        remark = "; ".join(filter(None, (learns, _on_host(option.offloaded_bytes_per_rank))))
        reporter.note(f"{figures}  {_pasted(option)}" + (remark and f"  # {remark}"))


def _sampling(cost: SamplingCost | None) -> str:
    if cost is None:
        return ""
    return f"{cost.at_once:,} answers at once, in a cache of {_size(cost.peak.activations)}; {_duration(cost.seconds)}"


def _on_host(size: int) -> str:
    return f"{_size(size)} of host memory for each rank" if size else ""


def _pasted(option: Option) -> str:
    return " ".join(option.overrides) or "(nothing: the job has this layout)"


def _size(size: float) -> str:
    unit, name = next(each for each in ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (0, "")) if size >= each[0])
    return f"{size / unit:,.1f} {name}" if unit else f"{size / 2**10:,.0f} KiB"


def _duration(seconds: float) -> str:
    for unit, name in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:,.1f} {name}"
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"
