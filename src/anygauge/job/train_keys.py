"""The keys of `train` and `checkpoint`."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from anygauge.job.section import Counts, Interval, Section, Text, split_commas
from anygauge.job.step_ranges import StepRanges

MOST_EXAMPLES_IN_A_STEP = 10**6


def _free_names(metrics: list[str]) -> list[str]:
    if taken := {"loss", "perplexity", "rows", "tokens"}.intersection(metrics):
        raise ValueError(f"{min(taken)} is always reported, and is no task metric: leave it out")
    return metrics


def _spelled_out(value: Any) -> Any:
    """1.5T, 300B, 20M, 64K or 3e11."""
    if isinstance(value, str) and (found := re.fullmatch(r"(?i)([0-9]+(?:\.[0-9]+)?(?:e[0-9]{1,2})?)([KMBT]?)", value)):
        return int(Decimal(found[1]) * 1000 ** ["", *"KMBT"].index(found[2].upper()))
    return value


Precision = Literal["auto", "fp32", "bf16", "fp16", "fp8"]


class TrainSection(Section):
    method: Literal["auto", "sft", "dpo", "kto", "orpo", "simpo", "reward", "distill", "grpo"] = "auto"
    """What the model learns from the data. `auto` is `dpo` for pairs of answers, and `sft` for anything else."""
    batch_size: PositiveInt = 32
    """Examples per optimizer step, over all ranks."""
    ramp_start: PositiveInt | None = None
    """Start at this batch size, and rise to `train.batch_size`."""
    ramp_increment: PositiveInt | None = None
    """What each rise adds. Default: `train.ramp_start`."""
    ramp_examples: PositiveInt | None = None
    """The examples over which the batch size rises."""
    steps: PositiveInt | None = None
    """Optimizer steps. When set, it wins over the next three keys."""
    tokens: Annotated[Annotated[int, Field(gt=0, lt=2**62)] | None, BeforeValidator(_spelled_out)] = None
    """Take the whole steps that this many tokens fill, such as `300B`. When set, it wins over the next two keys."""
    examples: Annotated[int, Field(gt=0, lt=2**62)] | None = None
    """Take the whole steps that this many examples fill. When set, it wins over `train.epochs`."""
    epochs: Annotated[float, Field(gt=0, le=1e12)] = 1
    """Passes over the data. May be fractional."""
    skip_steps: StepRanges = []
    """[Steps whose data is passed over](steering.md#rewinding), such as `7,120-125`. They count, and change nothing."""
    spike_sigmas: PositiveFloat | None = None
    """[Rewind](steering.md#rewinding-after-a-spike) when a loss is this many deviations above the last 128 steps'."""
    spike_skip: PositiveInt = 10
    """How many steps such a rewind skips: that of the spike, and those before it."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Fixes the order of rows, the held-out split, new weights and dropout."""
    precision: Precision = "auto"
    """The type to compute in. `auto` is the device's fastest, but never `fp8`. Trained weights stay in fp32."""
    log_every: Interval | Literal["epoch"] = 1
    """Steps between lines of `metrics.jsonl`. Like the other intervals, below 1 it is a fraction of the run."""
    log_layers_every: Interval | None = None
    """Steps between lines that also have [each layer's norms](steering.md#diagnostics): gradient, weight and update."""
    eval_every: Interval | Literal["epoch"] | None = None
    """Steps between evaluations. Held-out data is always evaluated before the first step and after the last."""
    eval_batches: PositiveInt | None = None
    """Evaluate only this many batches of each held-out set."""
    test_batches: PositiveInt | None = None
    """Evaluate only this many batches of each test set."""
    metrics: Annotated[list[Text], BeforeValidator(split_commas), AfterValidator(_free_names)] = []
    """[Task metrics](evaluating.md#task-metrics) on answers that each evaluation generates, such as `exact_match`."""
    max_answer_tokens: PositiveInt | None = None
    """The longest of those answers. Default: twice the longest expected answer, and at least 32."""
    best_metric: Text = "loss"
    """What the next two keys follow: the held-out `loss`, or one of `train.metrics`."""
    keep_best: bool = False
    """Make `model/` the best evaluated step, instead of the last step."""
    patience: PositiveInt | None = None
    """Stop early, after this many evaluations in a row that are no better than the best."""
    wandb_project: Text | None = None
    """Also log to this Weights & Biases project. It needs the `wandb` extra."""
    wandb_name: Text | None = None
    """The run's name there. Default: the last part of `output`."""
    profile_steps: Counts = []
    """Steps of which every rank writes a profiler trace, into `traces/`."""
    balance_bias_rate: NonNegativeFloat | None = None
    """What a step moves each expert's bias by, towards an even load. Default: 0.001 for new weights, else 0."""
    balance_loss_weight: NonNegativeFloat | None = None
    """The weight of a per-example balancing loss. Default: 0.001 for new weights with no such bias, else 0."""
    routing_group_size: PositiveInt | None = None
    """[Balance and drop](experts.md#routing-groups) over this many examples together. Default: over each document."""
    routing_parts: PositiveInt = 1
    """Cut each example into this many stretches, for which Sinkhorn routing, dropping and turns start afresh."""
    routing_zigzag: bool = False
    """The first stretch goes together with the last, and so on inwards, as on the ranks of a ring."""
    mindspeed_seq_aux_weight: NonNegativeFloat = 0.0
    """The weight of [MindSpeed-LLM's `seq_aux` loss](experts.md#mindspeeds-seq_aux), which balances nothing."""
    sinkhorn_routing: bool = False
    """In training, choose experts by [Sinkhorn's balancing](experts.md#sinkhorn-routing) of each example's tokens."""
    forced_routing: bool | Literal["masked", "random"] = False
    """For measuring speed: [tokens take the experts in turn](experts.md#forced-routing), or at random."""
    expert_capacity_factor: PositiveFloat | None = None
    """[Drop the tokens](experts.md#dropping-tokens) that an expert gets beyond this many even shares of an example."""
    indexer: Literal["sparse", "warmup", "frozen"] = "sparse"
    """How sparse attention's indexer learns: beside the model, alone under dense attention, or not at all."""
    indexer_loss_weight: PositiveFloat = 1.0
    """The weight of the indexer's loss. No other loss reaches the indexer, so it shows mainly in clipping."""
    dpo_beta: PositiveFloat = 0.1
    """How closely DPO keeps to the reference model."""
    dpo_reference: Literal["start", "base"] = "start"
    """The reference of DPO, KTO and GRPO: the run's starting model, or the base model without `lora.adapter`."""
    kto_beta: PositiveFloat = 0.1
    """How closely KTO keeps to the reference model."""
    kto_weights: Annotated[tuple[NonNegativeFloat, NonNegativeFloat], BeforeValidator(split_commas)] = (1.0, 1.0)
    """The weights of KTO's good and bad answers. Raise that of the rarer kind."""
    orpo_beta: PositiveFloat = 0.1
    """The weight of ORPO's odds ratio, beside the chosen answer's cross-entropy."""
    simpo_beta: PositiveFloat = 2.0
    """What SimPO multiplies an answer's mean log-probability by, to make its reward."""
    simpo_gamma: NonNegativeFloat = 0.5
    """The margin by which SimPO wants the chosen answer's reward to lead."""
    reward_center_weight: NonNegativeFloat = 0.0
    """For a reward model: the weight of a loss that keeps its scores around zero."""
    loss: Text | None = None
    """In place of the cross-entropy: [`dft`](training.md#dft), or [your own function](extending.md#your-own-code)."""
    loss_group_size: PositiveInt | None = None
    """[Average the loss](training.md#weighing-examples) in groups of this many examples, which then weigh the same."""
    z_loss_weight: NonNegativeFloat = 0.0
    """The weight of the z-loss, which keeps the logits' log-sum-exp near zero."""
    router_z_loss_weight: NonNegativeFloat = 0.0
    """The same for the logits of the experts' routers."""
    mtp_weight: NonNegativeFloat = 0.0
    """The weight of the multi-token prediction loss. At 0 those layers are neither loaded nor saved."""

    @model_validator(mode="after")
    def _parts_have_groups(self) -> Self:
        if self.routing_parts > 1 and not self.routing_group_size:
            raise ValueError("train.routing_parts cuts the examples of a group: set train.routing_group_size")
        if self.routing_zigzag and self.routing_parts % 2:
            raise ValueError("train.routing_zigzag pairs the stretches up: set train.routing_parts to an even number")
        return self

    @model_validator(mode="after")
    def _ramp_rises(self) -> Self:
        if (self.ramp_start or 0) > self.batch_size:
            raise ValueError("train.ramp_start is above train.batch_size: lower it")
        if self.ramp_start and self.batch_size > MOST_EXAMPLES_IN_A_STEP:
            raise ValueError(f"a step takes at most {MOST_EXAMPLES_IN_A_STEP:,} examples: lower train.batch_size")
        return self


class CheckpointSection(Section):
    every: Interval | Literal["epoch"] | None = None
    """Steps between checkpoints. The last step is always saved, and so is a run that a signal stops."""
    keep: PositiveInt | Literal["all"] = 2
    """How many of the latest checkpoints stay on disk."""
    milestones: Counts = []
    """Steps that are saved, and that `checkpoint.keep` never deletes."""
    milestone_every: Interval | None = None
    """Steps between further milestones."""
