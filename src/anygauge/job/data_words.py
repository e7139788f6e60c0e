"""What `plan` and `submit` say of a job's data, without reading it."""

from anygauge.job.schema import Job

_MOCK, _WINDOWS = "mock", 2**20
_SOURCES_NAMED = 6
# Measuring speed takes no more than this. The recipes have 100 steps.
_STEPS, _TOKENS, _SECONDS = 100, 10**8, 3600


def describe_data(job: Job) -> str:
    names = [each.source + " (random tokens)" * (each.source == _MOCK) for each in job.data.entries("train")]
    if weights := job.data.weights:
        names = [f"{weight / sum(weights):.0%} {name}" for name, weight in zip(names, weights, strict=True)]
    more = f" and {len(names) - _SOURCES_NAMED:,} more" * (len(names) > _SOURCES_NAMED)
    changes = ", ".join(f"{phase.after_step:,}" for phase in job.data.phases)
    text = ", ".join(names[:_SOURCES_NAMED]) + more + (changes and f"; the mixture changes after step {changes}")
    return "".join(filter(str.isprintable, text))


def long_on_mock(job: Job, seconds: float = 0.0) -> list[str]:
    """A warning. `seconds` is how long the run will take, if that is known."""
    if all(each.source != _MOCK for each in job.data.entries("train")):
        return []
    train, step_tokens = job.train, job.train.batch_size * job.data.example_len
    tokens = (train.steps or 0) * step_tokens or train.tokens
    tokens = tokens or round((train.examples or train.epochs * _WINDOWS) * job.data.seq_len)
    if tokens <= _STEPS * step_tokens or (tokens < _TOKENS and seconds < _SECONDS):
        return []
    return [f"The job trains for {tokens:,} tokens on `mock`, which is random and only measures speed. Set data.train."]
