"""A job's model before it has weights: everything that can be known, and checked, without loading them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from anygauge.job.documents import read_json_object
from anygauge.job.errors import InputError
from anygauge.job.optimizer_keys import OptimizerSection
from anygauge.job.schema import LoraSection, ModelSection
from anygauge.job.train_keys import TrainSection
from anygauge.models.added_tokens import PER_LAYER_TABLE, AddedTokens
from anygauge.models.config import ModelConfig, WeightNames
from anygauge.models.decoder import Decoder
from anygauge.models.families import FIRST_FAMILIES, Family, multimodal_family
from anygauge.models.families.config_file import (
    PER_LAYER_VOCABULARY,
    BeyondOwnCodeError,
    model_type_of,
    read_config,
    vocabulary_sizes,
    with_vocabulary,
)
from anygauge.models.hf.family import HFFamily
from anygauge.models.language_model import COMPARED, Feature, LanguageModel
from anygauge.models.layers.capped_router import CappedRouting
from anygauge.models.layers.forced_router import FORCED_NOTE, ForcedRouting
from anygauge.models.layers.mla import train_indexers
from anygauge.models.layers.moe import with_routing
from anygauge.models.layers.router import Routing
from anygauge.models.lora import apply_lora, check_names, experts_of_peft, train_token_rows, unties_head
from anygauge.models.low_precision import hold_frozen, multiply_in_fp8
from anygauge.models.objective import Objective
from anygauge.models.objective_choice import choose_objective
from anygauge.models.param_groups import check_groups, freeze
from anygauge.models.quantised_base import QuantisedBase
from anygauge.models.reward_head import SCORE
from anygauge.models.source import Source
from anygauge.models.weights.adapter import ADAPTER_CONFIG, Adapter
from anygauge.models.weights.quantised import scheme_of
from anygauge.parallel.mesh import ALONE, Mesh

_CLASSIFIER = "ForSequenceClassification"


@dataclass(frozen=True)
class ModelSpec:
    source: Source
    config_json: dict[str, Any]  # with the job's overrides
    published_config: dict[str, Any]
    generation_config: dict[str, Any]
    family: Family
    pretrained: bool
    tokenizer_source: Source
    lora: LoraSection | None
    adapter: Adapter | None
    quantization: str | None
    overrides: dict[str, Any]
    added_tokens: AddedTokens = field(default_factory=AddedTokens)
    stored_sizes: dict[str, int] = field(default_factory=dict)  # if the tables are resized, the config's keys before
    objective: Objective = field(default_factory=Objective)
    optimizer: OptimizerSection = field(default_factory=OptimizerSection)  # its groups may freeze tensors
    has_predictors: bool = False
    fp8: bool = False
    notes: tuple[str, ...] = ()  # for the run's summary
    quantised: QuantisedBase | None = None  # if the weights come so
    head_follows: bool = False  # a tied head stays so, although LoRA's job trains the embedding
    is_reward_model: bool = False
    shares_prompts: bool = False
    routing: Callable[..., Routing] | None = None  # in place of the family's own

    @classmethod
    def find(cls, model: ModelSection, lora: LoraSection | None, of_first_release: bool = False) -> Self:
        """What the first release began on transformers' code stays there, since its tensors may have other names."""
        source = Source.find(model.source, "model.source", model.revision)
        if not source.config.is_file():
            adapter_hint = f"It is an adapter: set lora.adapter={model.source}, and model.source to its base model."
            hint = adapter_hint if source.has(ADAPTER_CONFIG) else "Give a model in the Hugging Face layout."
            raise InputError(f"model.source: {model.source} has no config.json. {hint}")
        published = read_json_object(source.config)
        scheme = scheme_of(published, source)
        spec = cls._on_suitable_code(source, published, model, lora, of_first_release)
        if of_first_release or (spec.adapter and spec.adapter.is_of_first_release):
            spec = replace(spec, head_follows=_head_followed(published, spec.lora))
        classifies = spec.pretrained and _CLASSIFIER in str(published.get("architectures"))
        if (classifies and not isinstance(spec.family, HFFamily)) or (spec.adapter and spec.adapter.is_of_reward_model):
            spec = spec.as_reward_model()
        return replace(spec, quantised=QuantisedBase(scheme)) if scheme and spec.pretrained else spec

    @classmethod
    def _on_suitable_code(
        cls,
        source: Source,
        published: dict[str, Any],
        model: ModelSection,
        lora: LoraSection | None,
        of_first_release: bool,
    ) -> Self:
        is_first_family = model_type_of(published, model.overrides) in FIRST_FAMILIES
        own_code = model.implementation == "auto" and (is_first_family or not of_first_release)
        try:
            spec = cls._read(source, published, model, lora, own_code)
            return spec if is_first_family or isinstance(spec.family, HFFamily) else spec._with_known_modules()
        except BeyondOwnCodeError as refusal:
            if is_first_family:
                raise
            try:
                spec = cls._read(source, published, model, lora, own_code=False)._with_known_modules()
            except InputError:
                raise refusal from None
            return replace(spec, notes=(f"The model runs on transformers' code, because ours refused it. {refusal}",))

    def _with_known_modules(self) -> Self:
        """transformers has modules that our code stores together with others, or leaves out."""
        if (lora := self.lora) is not None and (lora.extra_modules or lora.targets != "all"):
            model = self.family.new_model(replace(self.config, tied=False), ALONE, None, self.source.name)
            try:
                check_names(model, lora, self._named_by_adapter)
                apply_lora(model, lora)
            except InputError as error:
                raise BeyondOwnCodeError(str(error)) from None
        return self

    @property
    def _named_by_adapter(self) -> list[str]:
        return [*self.adapter.targets, *self.adapter.extra_modules] if self.adapter else []

    @classmethod
    def _read(
        cls, source: Source, published: dict[str, Any], model: ModelSection, lora: LoraSection | None, own_code: bool
    ) -> Self:
        config, family = read_config(published, model.overrides, model.source, own_code)
        adapter = None
        if lora is not None and lora.adapter is not None:
            base = family.new_model(family.architecture(), ALONE, None, source.name)
            adapter = Adapter.find(lora.adapter, base, family.storage())
            if isinstance(base, Decoder) and (stranger := adapter.stranger(base)):
                raise BeyondOwnCodeError(
                    f"The adapter {adapter.source.name} does not fit this job: it has {stranger}, which would go "
                    "unused.\nUse the base model that it was trained on, or merge it with PEFT."
                )
            lora = adapter.settings(lora)
        elif lora is not None and lora.experts == "peft":
            sizes = family.architecture()
            whole = family.new_model(sizes, ALONE, None, source.name) if sizes.experts else None
            lora = lora.model_copy(update={"experts": experts_of_peft(whole, lora) if whole else "all"})
        tokenizer = source
        if model.tokenizer is not None:
            tokenizer = Source.of_tokenizer(model.tokenizer)
        elif adapter is not None and adapter.source.has_tokenizer:
            tokenizer = adapter.source
        generation = _generation_config(config, [adapter.source, source] if adapter else [source])
        pretrained = model.init == "pretrained"
        parts = source, config, published, generation, family, pretrained, tokenizer, lora, adapter
        spec = cls(*parts, model.quantization, model.overrides, adapter.added_tokens if adapter else AddedTokens())
        return spec.resized(adapter.vocabulary) if adapter and adapter.vocabulary else spec

    def as_reward_model(self) -> Self:
        """With one score in place of the head. Under LoRA that trains in full, as PEFT trains it."""
        if isinstance(self.family, HFFamily):
            raise InputError(
                f"{self.source.name} runs on transformers' code, where it can't be a reward model. "
                "Choose a model of one of our own families, and leave out model.implementation."
            )
        own = next(iter(self.config_json.get("architectures") or ()), "")
        keys = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        classes = {"architectures": [f"{own.rpartition('For')[0]}{_CLASSIFIER}"]} if "For" in own else {}
        lora = self.lora and self.lora.model_copy(update={"extra_modules": sorted({*self.lora.extra_modules, SCORE})})
        return replace(self, config_json=self.config_json | keys | classes, lora=lora, is_reward_model=True)

    def with_tokens(self, added: AddedTokens) -> Self:
        """`find` leaves out `model.added_tokens`, whose ids only the tokenizer knows. Spare rows are used first."""
        before, needed = self.family.vocab_size, max(added.ids) + 1
        if needed > before and self.adapter is not None:
            self.adapter.check_can_grow()
        spec = self.resized(needed) if needed > before else self
        added = added.with_new_rows(range(before, spec.family.vocab_size))
        return replace(spec, added_tokens=added.after(self.added_tokens))

    def resized(self, vocabulary: int) -> Self:
        sizes = self.stored_sizes or vocabulary_sizes(self.config_json, self.family)
        overrides = with_vocabulary(self.overrides, self.published_config, sizes, vocabulary)
        config, family = read_config(self.published_config, overrides, self.source.name, self.implementation == "auto")
        return replace(self, config_json=config, family=family, stored_sizes=sizes)

    def stored_rows(self, names: WeightNames) -> dict[str, int]:
        """Of each resized table's weight, as the model's files have it."""
        keys = dict.fromkeys((names.embedding, names.head), "vocab_size")
        keys[f"{names.trunk}.{PER_LAYER_TABLE}"] = PER_LAYER_VOCABULARY
        return {f"{table}.weight": self.stored_sizes[key] for table, key in keys.items() if key in self.stored_sizes}

    def trained_as(self, train: TrainSection, kernels: str = "auto") -> Self:
        """`kernels` is a value of `parallel.kernels`."""
        objective = choose_objective(train, self.family, self.pretrained, self.lora is not None)
        if self.adapter is not None:
            self.adapter.check_trainable()
        fp8 = train.precision == "fp8"
        spec = replace(self, objective=objective, has_predictors=objective.mtp_weight > 0, fp8=fp8)
        if train.forced_routing:
            spec = replace(
                spec, routing=partial(ForcedRouting, kind=train.forced_routing), notes=(*spec.notes, FORCED_NOTE)
            )
        elif train.expert_capacity_factor:
            spec = replace(spec, routing=partial(CappedRouting, capacity_factor=train.expert_capacity_factor))
        if train.method == "reward":
            spec = spec.as_reward_model()
        elif self.is_reward_model:
            raise InputError("This is a reward model, which writes no text. To train it on, set train.method=reward.")
        # The other objectives count tokens, and how often a prompt is there depends on the micro-batches.
        if train.method == "grpo" and objective == Objective():
            spec = replace(spec, shares_prompts=all(each.shares_prefixes for each in self.config.sublayer_configs))
        return spec.with_kernels(kernels)

    def with_kernels(self, kernels: str) -> Self:
        return self.limited_to((), "parallel.kernels is plain") if kernels == "plain" else self

    def limited_to(self, features: Collection[str], reason: str) -> Self:
        """Rules out the other paths that a model of transformers could take. Fewer bits need our projections."""
        if not isinstance(self.family, HFFamily):
            return self
        needed = {"fused_linear"} if self.is_qlora or self.fp8 else set()
        ruled_out = dict.fromkeys(sorted(COMPARED.difference(features, needed)), reason) | self.family.ruled_out
        return replace(self, family=self.family.model_copy(update={"ruled_out": ruled_out}))

    @property
    def held_in(self) -> str | None:
        """The `model.quantization` of its frozen projections, or "nf4" if they come in bitsandbytes' 4 bits."""
        stored = self.lora and self.quantised and self.quantised.scheme.uses_bitsandbytes
        return "nf4" if stored else self.quantization

    @property
    def is_qlora(self) -> bool:
        return self.held_in is not None

    @property
    def compared_features(self) -> frozenset[Feature]:
        """Those of `COMPARED` that the model will have."""
        return self.family.findings.on if isinstance(self.family, HFFamily) else COMPARED

    @property
    def config(self) -> ModelConfig:
        config = replace(self.family.architecture(), predictors=self.family.predictors() if self.has_predictors else ())
        config = replace(config, is_reward_model=self.is_reward_model, shares_prompts=self.shares_prompts)
        config = replace(config, tied=False) if self.is_reward_model else config
        config = with_routing(config, self.routing) if self.routing else config
        return self.adapter.with_its_pairs(config) if self.adapter else config

    @property
    def implementation(self) -> str:
        """As `model.implementation`, so that a run and its adapter stay on that code when we gain our own."""
        return "transformers" if isinstance(self.family, HFFamily) else "auto"

    def build(self, mesh: Mesh = ALONE, layers: range | None = None) -> LanguageModel:
        """The model, or a rank's stage of it, on the meta device. Only trained parameters require gradients."""
        model = self._built(mesh, layers)
        if groups := self.optimizer.param_groups:
            if layers is None:
                check_groups(model, groups)
            freeze(model, groups, is_adapter=self.lora is not None)
        return model

    def _built(self, mesh: Mesh, layers: range | None) -> LanguageModel:
        model = self.family.new_model(self.config, mesh, layers, self.source.name)
        adapter = self.adapter
        head_follows = self.head_follows or (adapter is not None and bool(adapter.tables.mirrored))
        names, token_ids = model.config.names, adapter.tables.token_ids if adapter else {}
        own_rows = token_ids.get(names.embedding) != token_ids.get(names.head)
        if self.lora is not None and model.config.tied and (own_rows or unties_head(self.lora, names, head_follows)):
            model = self.family.new_model(replace(self.config, tied=False), mesh, layers, self.source.name)
        model.objective = self.objective
        if (self.quantization or self.fp8) and "fused_linear" not in model.supports:
            remedy = "model.quantization=null for plain LoRA" if self.quantization else "train.precision=bf16"
            raise InputError(
                f"{self.source.name} can't have its projections in fewer bits. {' '.join(model.notes)} Set {remedy}."
            )
        if self.fp8:
            multiply_in_fp8(model)
        if self.lora is None:
            train_indexers(model, self.objective.indexer)
            return model
        if layers is None:
            check_names(model, self.lora, self._named_by_adapter)
        apply_lora(model, self.lora, adapter.pair if adapter else None)
        train_token_rows(model, self.lora, self.added_tokens.ids, token_ids, self.family.tie_word_embeddings)
        self.pack_frozen(model)
        return model

    def pack_frozen(self, model: LanguageModel) -> None:
        if self.quantization or self.quantised:
            hold_frozen(model, model.config, self.quantization, self.quantised)

    def build_stages(self, mesh: Mesh) -> dict[int, LanguageModel]:
        stages = mesh.layout.stages_of(mesh.pipeline.rank)
        return {number: self.build(mesh, layers) for number, layers in stages.items()}


def _head_followed(published: dict[str, Any], lora: LoraSection | None) -> bool:
    """The first release never untied the text part of a multimodal model that transformers opens alone."""
    family = multimodal_family(model_type_of(published, {}))
    is_tied = family and family.opens_alone and published["text_config"].get("tie_word_embeddings")
    return bool(is_tied and lora and any(each.endswith("embed_tokens") for each in lora.extra_modules))


def _generation_config(config: dict[str, Any], sources: list[Source]) -> dict[str, Any]:
    for source in sources:
        if source.has("generation_config.json"):
            return read_json_object(source.folder / "generation_config.json")
    return {key: config[key] for key in ("bos_token_id", "eos_token_id") if key in config}
