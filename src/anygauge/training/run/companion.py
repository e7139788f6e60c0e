"""A frozen model beside the one that trains: the teacher of a distillation, or GRPO's reward model."""

from dataclasses import dataclass, replace
from functools import cached_property

from anygauge.data.templates.adding_tokens import add_tokens
from anygauge.data.templates.named_templates import choose_template
from anygauge.data.templates.template import Template
from anygauge.data.templates.tokenizer import Tokenizer, load_tokenizer
from anygauge.devices.device import Compute
from anygauge.job.errors import InputError
from anygauge.job.schema import Job, ParallelSection
from anygauge.memory.workload import Beside
from anygauge.models.language_model import LanguageModel
from anygauge.models.source import Source, checkpoint_path
from anygauge.models.spec import ModelSpec
from anygauge.models.weights.starting import StartingWeights
from anygauge.parallel.layout import Layout, choose_layout
from anygauge.parallel.mesh import ALONE, Mesh
from anygauge.parallel.sharding import Sharding
from anygauge.training.run.saved_spec import checked_weights, saved_spec

TEACHER, REWARD_MODEL = "distill.teacher", "grpo.reward_model"


@dataclass(frozen=True)
class Companion:
    """A teacher is divided over the ranks as its student is. Each rank has a whole reward model."""

    key: str
    source: Source
    spec: ModelSpec
    seed: int
    job: Job

    @cached_property
    def whole(self) -> LanguageModel:
        return self.spec.build()

    @cached_property
    def weights(self) -> StartingWeights:
        """This fetches the files, which a plan does not need."""
        return checked_weights(self.spec, self.whole, self.seed)

    @cached_property
    def template(self) -> Template:
        return choose_template("auto", load_tokenizer(self.spec.tokenizer_source, self.spec.family.needs_bos))

    @property
    def beside(self) -> Beside:
        teaches = self.key == TEACHER
        return Beside(sum(each.numel() for each in self.whole.parameters()), teaches, self.spec.config.hidden * teaches)

    def fingerprints(self) -> dict[str, str | None]:
        return {f"{name} of {self.key}": value for name, value in self.weights.fingerprints().items()}

    def resolved(self, job: Job) -> Job:
        """It names the same model from any directory, on any day."""
        if self.key == REWARD_MODEL:
            return job.model_copy(update={"grpo": job.grpo.model_copy(update={"reward_model": self.source.name})})
        named = {"teacher": self.source.name, "revision": self.source.commit}
        return job.model_copy(update={"distill": job.distill.model_copy(update=named)})

    def layout_beside(self, student: Layout) -> Layout:
        """The student's ranks, with stages of its own."""
        config, fields = self.spec.config, ParallelSection.model_fields
        asked = {name: value for name, value in vars(student).items() if name in fields and name != "stage_layers"}
        asked |= {"pipeline_schedule": student.schedule, "expert": student.expert if config.experts else 1}
        try:
            own = choose_layout(ParallelSection(**asked), student.ranks, config, self.job.data.seq_len)
        except InputError as error:
            raise InputError(f"{self.key}: {error}") from None
        return replace(student, stage_layers=own.stage_layers)

    def stages(self, mesh: Mesh, is_sharded: bool = False) -> dict[int, LanguageModel]:
        """This rank's, on the meta device."""
        if self.key == REWARD_MODEL:
            mesh = replace(ALONE, layout=Layout(stage_layers=(self.spec.config.depth,)))
        else:
            mesh = replace(mesh, layout=self.layout_beside(mesh.layout), fsdp=mesh.fsdp if is_sharded else {})
        if mesh.fsdp and not mesh.layout.has_experts:  # a teacher may have some, and its student none
            fsdp = mesh.fsdp | {"expert_shards": mesh.fsdp["weight_shards"]}
            mesh = replace(mesh, expert_shards=mesh.weight_shards, fsdp=fsdp)
        return {number: each.requires_grad_(False).eval() for number, each in self.spec.build_stages(mesh).items()}

    def load(self, mesh: Mesh, compute: Compute, is_sharded: bool = False) -> dict[int, LanguageModel]:
        stages = self.stages(mesh, is_sharded)
        for stage in stages.values():
            stage.allocate(compute.device, compute.dtype, Sharding(full=is_sharded))
            self.weights.load(stage)
        return stages


def find_companion(job: Job, student: ModelSpec) -> Companion | None:
    key, name = (TEACHER, job.distill.teacher) if job.distill.teacher else (REWARD_MODEL, job.grpo.reward_model)
    if name is None:
        return None
    if checkpoint_path(name):
        raise InputError(f"{key}: {name} is a checkpoint. Make a model of it first, with `anygauge export`.")
    source = Source.find(name, key, job.distill.revision)
    spec, seed = saved_spec(source, name)
    if spec.is_reward_model != (key == REWARD_MODEL):
        wanted = "a sequence classifier with one label, of one of our own families" if key == REWARD_MODEL else ""
        raise InputError(f"{key}: {name} should be {wanted or 'a language model, and is a reward model'}.")
    if key == TEACHER:
        spec = _as_teacher(spec, student, name)
    found = Companion(key, source, spec, seed, job)
    if "fused_head" not in found.whole.supports:
        raise InputError(f"{key}: the logits of {name} would have to be held whole. {' '.join(found.whole.notes)}")
    return found


def _as_teacher(teacher: ModelSpec, student: ModelSpec, name: str) -> ModelSpec:
    """Models of one family pad their tables to different sizes. The teacher's further rows are no tokens."""
    size, other = student.family.vocab_size, teacher.family.vocab_size
    difference = f"it has {other:,} tokens, and the student {size:,}" if other < size else None
    if teacher.tokenizer_source.has_tokenizer and student.tokenizer_source.has_tokenizer:
        ours, theirs = (load_tokenizer(each.tokenizer_source) for each in (student, teacher))
        add_tokens(ours, student.added_tokens.texts)
        difference = _first_difference(ours, theirs) or difference
    elif other > size:
        difference = f"it has {other:,} tokens, and the student {size:,}"
    if difference:
        raise InputError(
            f"{TEACHER}: {name} has another vocabulary than the student: {difference}. Choose a teacher with the same "
            "tokenizer, or let it answer with `anygauge generate` and fine-tune on that."
        )
    return teacher.resized(size) if other > size else teacher


def _first_difference(ours: Tokenizer, theirs: Tokenizer) -> str | None:
    if ours.fingerprint() == theirs.fingerprint():
        return None
    for index in range(min(ours.size, theirs.size)):
        if (own := ours.decode([index])) != (other := theirs.decode([index])):
            return f"its token {index:,} is {other!r}, and the student's is {own!r}"
    return None if ours.size == theirs.size else f"it has {theirs.size:,} tokens, and the student {ours.size:,}"
