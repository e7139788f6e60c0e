"""A job's model together with its tokenizer, which says what rows the added tokens need."""

from dataclasses import replace

from anygauge.data.templates.adding_tokens import add_tokens
from anygauge.data.templates.tokenizer import load_tokenizer
from anygauge.job.schema import Job
from anygauge.models.spec import ModelSpec


def find_spec(job: Job, of_first_release: bool = False) -> ModelSpec:
    spec = ModelSpec.find(job.model, job.lora, of_first_release)
    if job.model.added_tokens:
        spec = spec.with_tokens(add_tokens(load_tokenizer(spec.tokenizer_source), job.model.added_tokens))
    return with_pad_token(replace(spec, optimizer=job.optimizer).trained_as(job.train, job.parallel.kernels))


def with_pad_token(spec: ModelSpec) -> ModelSpec:
    """transformers scores a batch only if a reward model's config names one. It skips that token at a text's end."""
    if not (spec.is_reward_model and spec.config.pad_id is None and spec.tokenizer_source.has_tokenizer):
        return spec
    tokenizer = load_tokenizer(spec.tokenizer_source)
    pad = tokenizer.markers.get(tokenizer.named.get("pad_token", ""))
    if pad is None or pad in tokenizer.stop_tokens.values():
        return spec
    return replace(spec, config_json=spec.family.with_keys(spec.config_json, {"pad_token_id": pad}))
