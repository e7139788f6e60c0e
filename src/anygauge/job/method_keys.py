"""The keys of `grpo` and `distill`."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from anygauge.job.section import Seconds, Section, Text, split_commas


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"it is no regular expression ({error})") from None
    return pattern


def _is_an_address(server: str) -> str:
    parts = urlsplit(server)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.username:
        raise ValueError("it should be an address such as http://HOST:8000, with any key in VLLM_API_KEY")
    return server.rstrip("/").removesuffix("/v1")


class GrpoSection(Section):
    rewards: Annotated[list[Text], BeforeValidator(split_commas)] = []
    """[What scores an answer](grpo.md#rewards): functions from `--code`, task metrics, or the other built-in kinds."""
    reward_weights: Annotated[list[float], BeforeValidator(split_commas)] = []
    """One for each reward. Default: all 1."""
    pattern: Annotated[Text, AfterValidator(_compiles)] | None = None
    """For the reward `pattern`: a regular expression. An answer in which it is found gets 1, and any other 0."""
    free_tokens: NonNegativeInt = 0
    """For the reward `length`, which is 0 up to this many tokens and falls to -1 at `grpo.max_tokens`."""
    reward_model: Text | None = None
    """For the reward `model`: a run of `train.method=reward`, a folder or a hub id."""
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
    steps_per_round: Annotated[int, Field(gt=0, le=2**12)] = 1
    """Sample for this many steps at once. Ratios and clipping act only when this or the next key is above 1."""
    passes: PositiveInt = 1
    """How many times a round's steps are taken, on the same answers."""
    server: Annotated[Text, AfterValidator(_is_an_address)] | None = None
    """The address of a [vLLM server](grpo.md#sampling-with-vllm) that samples. Default: the training ranks do."""
    server_wait: Seconds = 300
    """Seconds for which a lost server is tried again. Then the run saves and stops."""

    @property
    def round_steps(self) -> int:
        return self.steps_per_round * self.passes

    def data_step(self, step: int) -> int:
        """The step whose prompts this one takes, if there were a single pass."""
        rounds, taken = divmod(step - 1, self.round_steps)
        return rounds * self.steps_per_round + taken % self.steps_per_round + 1

    @model_validator(mode="after")
    def _rewards_agree(self) -> Self:
        if len(set(self.rewards)) < len(self.rewards):
            raise ValueError("grpo.rewards names a reward twice: give it a weight in grpo.reward_weights instead")
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            raise ValueError(f"grpo.reward_weights needs one number for each of the {len(self.rewards)} grpo.rewards")
        for key, reward in (("pattern", "pattern"), ("free_tokens", "length"), ("reward_model", "model")):
            if getattr(self, key) and reward not in self.rewards:
                raise ValueError(f"grpo.{key} is for the reward `{reward}`: add that to grpo.rewards")
        if self.free_tokens >= self.max_tokens:
            raise ValueError("grpo.free_tokens must be below grpo.max_tokens")
        return self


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
