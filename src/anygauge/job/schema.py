"""A job and its sections. The keys' docstrings, here and in *_keys.py, are the text of docs/job-reference.md."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from anygauge.job.data_keys import DataSection
from anygauge.job.launch_keys import LaunchSection, SubmitSection
from anygauge.job.method_keys import DistillSection, GrpoSection
from anygauge.job.optimizer_keys import OptimizerSection
from anygauge.job.origin import Origin
from anygauge.job.schedule_keys import ScheduleSection
from anygauge.job.section import AutoRanks, Counts, Fraction, Ranks, Section, Text, split_commas
from anygauge.job.train_keys import CheckpointSection, TrainSection

_WITH_OWN_KEYS = ("grpo", "distill", "kto", "orpo", "simpo", "reward")


def _all_or_names(value: Any) -> Any:
    names = split_commas(value)
    return "all" if names in (["all"], ["all-linear"]) else names


def _tokens(value: Any) -> Any:
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",")] if value else []
    if isinstance(value, list | tuple):
        if not all(isinstance(each, str) for each in value):
            raise ValueError("a token that looks like a number, a switch or a list needs quotes")
        if "" in value:
            raise ValueError(f"its token number {value.index('') + 1} is empty")
        if repeated := [each for each, count in Counter(value).items() if count > 1]:
            raise ValueError(f"it has {repeated[0]!r} more than once")
    return value


Recompute = Literal["none", "selective", "full", "tiled"]
OF_WHOLE_LAYERS: tuple[Recompute, ...] = ("full", "tiled")


class ModelSection(Section):
    source: Text
    """A Hugging Face hub id, a model folder, the folder of a run that trained every weight, or a preset."""
    revision: Text | None = None
    """The hub branch, tag or commit. A run records the commit that it used, and keeps to it."""
    init: Literal["pretrained", "random"] = "pretrained"
    """`random` needs only `config.json`, and draws the weights from `train.seed`."""
    tokenizer: Text | None = None
    """A hub id or a folder. Default: the continued adapter's, else the model's own."""
    added_tokens: Annotated[list[str], BeforeValidator(_tokens)] = []
    """Texts that each become [one token](models.md#adding-tokens), such as `<tool>,</tool>`. LoRA trains their rows."""
    quantization: Literal["nf4", "int8"] | None = None
    """Hold the frozen projections in 4 bits, for QLoRA, or in 8. It needs `lora`; `nf4` needs `bitsandbytes` too."""
    overrides: dict[str, Any] = {}
    """Keys of `config.json` to replace, such as `num_hidden_layers`."""
    implementation: Literal["auto", "transformers"] = "auto"
    """`transformers` runs the model on that library's code, even if we have our own for it."""


class LoraSection(Section):
    rank: Annotated[int, Field(gt=0, le=2**20)] = 16
    """The rank of each update."""
    alpha: PositiveFloat = 32
    """The update is scaled by `alpha / rank`."""
    dropout: Fraction = 0.0
    """Dropout on the adapters' input."""
    targets: Annotated[Literal["all"] | Annotated[list[Text], Field(min_length=1)], BeforeValidator(_all_or_names)] = (
        "all"
    )
    """The projections to adapt, such as `q_proj,v_proj`."""
    experts: Literal["all", "none", "peft"] = "all"
    """Whether `lora.targets` reaches the [routed experts](models.md#experts). `peft` is as `target_modules` does."""
    shared_a: bool = False
    """Q, K and V share one A, and so do gate and up, as in Megatron's LoRA. The saved adapter has a copy for each."""
    extra_modules: Annotated[list[Text], BeforeValidator(split_commas)] = []
    """Modules to train in full, by the end of their name, such as `embed_tokens,lm_head,norm`."""
    adapter: Text | None = None
    """A PEFT adapter to continue: a run folder, a folder or a hub id. It supplies the keys above."""


class ParallelSection(Section):
    micro_batch_tokens: Literal["auto"] | PositiveInt = "auto"
    """Tokens per forward pass; a longer example runs alone. `auto` is the fastest size that fits in memory."""
    recompute: Literal["auto"] | Recompute = "auto"
    """What the backward pass [computes again](training.md#memory), from nothing to whole layers with tiled MLPs."""
    shard: AutoRanks = "auto"
    """Data-parallel ranks that divide the trained weights and the optimizer. `auto` takes the ranks that are left."""
    replicate: AutoRanks = "auto"
    """Data-parallel copies of that. `auto` takes the ranks that are left once `parallel.shard` is set."""
    sharding: Literal["auto", "optimizer", "full"] = "auto"
    """`optimizer` keeps gathered weights through a step; `full` gathers a layer at a time, a frozen base too."""
    tensor: Ranks = 1
    """Ranks that divide each matrix, the heads and the vocabulary."""
    sequence: bool = False
    """Between their matrices, the tensor-parallel ranks divide the tokens."""
    ulysses: Ranks = 1
    """Context-parallel ranks that divide the tokens, and trade them for heads in attention."""
    ring: Ranks = 1
    """Context-parallel ranks that divide the tokens, and pass keys round a ring."""
    pipeline: Ranks = 1
    """Ranks that divide the layers."""
    pipeline_schedule: Literal["1f1b", "interleaved", "zero_bubble"] = "1f1b"
    """The order of a pipeline's work."""
    stage_layers: Counts | None = None
    """Layers in each stage; stages go to the pipeline's ranks in turn. Default: even, allowing for the head."""
    expert: Ranks = 1
    """Ranks that divide a layer's experts. They are taken from among the shard, context and tensor ranks."""
    offload_optimizer: bool = False
    """Keep the fp32 weights, their gradients and Adam's state on the host, and update them there."""
    offload_activations: bool = False
    """Keep what the layers save for the backward pass on the host."""
    answers_at_once: Literal["auto"] | PositiveInt = "auto"
    """Answers that a rank samples together, for GRPO or distillation. `auto` takes a third of the free memory."""
    kernels: Literal["auto", "plain"] = "auto"
    """`auto` takes each [fast path](fast-paths.md) that passes its trial on the device. `plain` takes none."""
    cuda_graphs: bool = True
    """Replay [small steps](training.md#small-steps-on-one-gpu) as CUDA graphs, where the model allows it."""

    @property
    def can_generate(self) -> bool:
        return self.pipeline == self.ring == self.ulysses == 1 and not self.sequence


class Job(Section):
    """What to train, on what, and where to put it."""

    version: Literal[1] = 1
    """The version of the job format."""
    output: Text | None = None
    """The run folder. `train` needs it."""
    model: ModelSection
    data: DataSection
    lora: LoraSection | None = None
    """Set any of these keys to train a LoRA adapter. With none, every weight trains."""
    optimizer: OptimizerSection = OptimizerSection()
    schedule: ScheduleSection = ScheduleSection()
    train: TrainSection = TrainSection()
    grpo: GrpoSection = GrpoSection()
    distill: DistillSection = DistillSection()
    checkpoint: CheckpointSection = CheckpointSection()
    parallel: ParallelSection = ParallelSection()
    launch: LaunchSection = LaunchSection()
    submit: SubmitSection = SubmitSection()
    _origin: Origin = PrivateAttr(default_factory=lambda: Origin(is_native=True))

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def _lacks_test_data(self) -> bool:
        return self.data.test is None and not self.data.test_size

    @model_validator(mode="after")
    def _method_has_its_keys(self) -> Self:
        method, parallel = self.train.method, self.parallel
        for name in ("grpo", "distill", "train"):
            for key, value in (section := getattr(self, name)):
                owner = key.partition("_")[0] if name == "train" else name
                if owner in _WITH_OWN_KEYS and owner != method and value != type(section).model_fields[key].default:
                    raise ValueError(f"{name}.{key} is for train.method={owner}: set that, or leave the key out")
        if method == "grpo" and not self.grpo.rewards:
            raise ValueError("train.method=grpo needs grpo.rewards, such as exact_match or a function from --code")
        if method == "distill" and not self.distill.teacher:
            raise ValueError("train.method=distill needs distill.teacher, the model to learn from")
        if method == "grpo" or self.distill.answers == "sampled":
            named = [key for key in ("pipeline", "ring", "ulysses") if getattr(parallel, key) > 1]
            if not (parallel.can_generate or self.grpo.server):
                instead = "set grpo.server" if method == "grpo" else "set distill.answers=given"
                raise ValueError(
                    f"ranks can't sample with parallel.{[*named, 'sequence'][0]}: leave it out, or {instead}"
                )
            if self.train.tokens or self.train.spike_sigmas:
                raise ValueError(
                    "train.tokens and train.spike_sigmas are for given answers, not samples: leave them out"
                )
            if self.launch.groups > 1:
                raise ValueError("launch.groups can't share a step's samples: leave it out")
        if method in ("grpo", "kto", "reward") and self.data.train_on == "all":
            raise ValueError(f"train.method={method} learns from the last answer alone: leave out data.train_on")
        if method == "reward" and self.train.metrics:
            raise ValueError("a reward model writes no answers for train.metrics: leave that out")
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.data.val is None and not self.data.val_size:
            for key in ("keep_best", "eval_every", "patience", *(["metrics"] if self._lacks_test_data else [])):
                if getattr(self.train, key):
                    raise ValueError(f"train.{key} needs held-out data: set data.val or data.val_size")
        if self.train.best_metric not in ("loss", *self.train.metrics):
            raise ValueError(f"train.best_metric is {self.train.best_metric}, so add that to train.metrics")
        if self.train.metrics and not self.parallel.can_generate:
            raise ValueError(
                "train.metrics generates answers, which pipeline, context and sequence parallelism can't: "
                "leave it out, and score the checkpoints with `anygauge eval`"
            )
        if self.train.patience and not self.train.eval_every:
            raise ValueError("train.patience counts evaluations: set train.eval_every")
        if (self.train.routing_group_size or 1) > 1 and self.launch.groups > 1:
            raise ValueError("launch.groups would take apart the examples of train.routing_group_size: set that to 1")
        if self.train.patience and self.launch.groups > 1:
            raise ValueError("with train.patience, each of launch.groups could stop at another step: leave it out")
        if self.train.test_batches and self._lacks_test_data:
            raise ValueError("train.test_batches needs test data: set data.test or data.test_size")
        ramp = (self.train.ramp_start, self.train.ramp_examples)
        if any((*ramp, self.train.ramp_increment)) and not all(ramp):
            raise ValueError("a batch-size ramp needs both train.ramp_start and train.ramp_examples")
        if self.launch.groups > 1 and self.train.keep_best:
            raise ValueError(
                "train.keep_best needs every checkpoint, and a group that was dead lacks some: leave it out"
            )
        if self.train.spike_sigmas and not self.checkpoint.every:
            raise ValueError("train.spike_sigmas goes back to a checkpoint: set checkpoint.every")
        if self.train.spike_sigmas and self.launch.groups > 1:
            raise ValueError("train.spike_sigmas does not work with launch.groups: leave it out")
        if self.model.quantization and self.lora is None:
            raise ValueError("quantised weights can't be trained, so model.quantization needs LoRA: set lora.rank=16")
        if self.model.quantization and self.train.precision == "fp8":
            raise ValueError("model.quantization and train.precision=fp8 would round the weights twice: keep one")
        for key in ("min_lr", "start_lr"):
            if getattr(self.schedule, key) > self.optimizer.lr:
                raise ValueError(f"schedule.{key} is above optimizer.lr: lower it")
        return self


SECTIONS: dict[str, type[Section]] = {
    "model": ModelSection,
    "data": DataSection,
    "lora": LoraSection,
    "optimizer": OptimizerSection,
    "schedule": ScheduleSection,
    "train": TrainSection,
    "grpo": GrpoSection,
    "distill": DistillSection,
    "checkpoint": CheckpointSection,
    "parallel": ParallelSection,
    "launch": LaunchSection,
    "submit": SubmitSection,
}
KEYS = [
    *(name for name in Job.model_fields if name not in SECTIONS),
    *(f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields),
]
