"""The keys of `grpo` and `distill`."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from anygauge.job.section import Section, Text, split_commas


class GrpoSection(Section):
    rewards: Annotated[list[Text], BeforeValidator(split_commas)] = []
    """[What scores an answer](grpo.md#rewards): functions from `--code`, task metrics, or the other built-in kinds."""
    reward_weights: Annotated[list[float], BeforeValidator(split_commas)] = []
    """One for each reward. Default: all 1."""
    samples: Annotated[int, Field(ge=2, le=2**16)] = 8
    """Answers to each prompt, which make a group. `train.batch_size` counts prompts."""
    max_tokens: PositiveInt = 256
    """The longest answer. One that has not ended by then is cut."""
    temperature: PositiveFloat = 1.0
    """Of the sampling, and of the probabilities in the loss."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only from the likeliest tokens that together have this probability."""
    kl_weight: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the reference model."""
    mean_over: Literal["tokens", "answers", "max_tokens"] = "tokens"
    """Every token weighs the same (DAPO), or every answer (GRPO); or divide by `grpo.max_tokens` (Dr. GRPO)."""
    scale_advantages: Literal["group", "batch", "none"] = "group"
    """Whose rewards' standard deviation divides the advantages."""
    clip_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    """How far below 1 the ratio of new to old probability may fall before it is clipped."""
    clip_high: PositiveFloat | None = None
    """How far above 1 it may rise. Default: `grpo.clip_low`."""
    ratio: Literal["token", "sequence"] = "token"
    """Take that ratio for each token, or one for each answer (GSPO)."""
    mask_cut: bool = False
    """Leave the answers that were cut out of the loss."""
    steps_per_round: PositiveInt = 1
    """Sample for this many steps at once. Ratios and clipping act only when this or the next key is above 1."""
    passes: PositiveInt = 1
    """How many times a round's steps are taken, on the same answers."""
    server: Text | None = None
    """The address of a [vLLM server](grpo.md#sampling-with-vllm) that samples. Default: the training ranks do."""


class DistillSection(Section):
    teacher: Text | None = None
    """The model to learn from: a hub id or a folder. It must have the student's vocabulary."""
    revision: Text | None = None
    """The teacher's hub branch, tag or commit. A run records the commit that it used, and keeps to it."""
    answers: Literal["given", "sampled"] = "given"
    """Compare the two models on the data's answers, or on answers that the student samples at each step."""
    kl: Literal["forward", "reverse"] = "forward"
    """`forward` is KL(teacher, student), and `reverse` is KL(student, teacher)."""
    temperature: PositiveFloat = 1.0
    """It divides both models' logits, in the loss and in the sampling."""
    max_tokens: PositiveInt = 256
    """The longest sampled answer."""
