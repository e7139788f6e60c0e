"""Reads PEFT's adapter folder, to continue or use the adapter."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from anygauge.job.documents import read_json_object
from anygauge.job.errors import InputError
from anygauge.job.schema import LoraSection
from anygauge.models.added_tokens import AddedTokens
from anygauge.models.config import ModelConfig
from anygauge.models.families.storage import Spelling, Storage
from anygauge.models.language_model import LanguageModel
from anygauge.models.layers.experts import Stack
from anygauge.models.layers.projection import LINEAR_FACTORS, LoraPair, adaptable_of
from anygauge.models.layers.token_rows import TOKEN_ROWS
from anygauge.models.lora import short_name
from anygauge.models.reward_head import SCORE
from anygauge.models.source import Source
from anygauge.models.weights.adapter_tables import StoredTables
from anygauge.models.weights.files import WeightFiles
from anygauge.models.weights.peft_options import PeftOptions
from anygauge.models.weights.stacked_pairs import with_own_stacks
from anygauge.models.weights.views import Views
from anygauge.parallel.placement import Shape

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# What PEFT's config can't say of the base model: its overrides, its seed if it was random, its fingerprint and,
# from format 2, its quantisation. From format 3 the fingerprint covers every byte, and the implementation is named.
# With added tokens it has their ids, and the pieces from which their rows started.
BASE_RECORD, BASE_RECORD_FORMAT = "base_model.json", 3

PEFT_PREFIX = "base_model.model."
CLASSIFYING = "SEQ_CLS"  # the task of a reward model's adapter


@dataclass(frozen=True)
class Adapter:
    source: Source
    options: PeftOptions
    files: WeightFiles
    tensors: Views  # of those files, by our names
    spelling: Spelling  # of its own names, which its options refer to
    tables: StoredTables
    vocabulary: int | None  # if it is not the base's
    added_tokens: AddedTokens
    holds_tables: bool  # or a LoRA pair on one

    @classmethod
    def find(cls, name: str, base: LanguageModel, storage: Storage) -> Self:
        source = Source.find(name, "lora.adapter")
        if not source.has(ADAPTER_CONFIG):
            raise InputError(f"lora.adapter: {name} has no {ADAPTER_CONFIG}. A whole model goes in model.source.")
        options = PeftOptions.read(read_json_object(source.folder / ADAPTER_CONFIG), name)
        files = WeightFiles.find(source, (ADAPTER_WEIGHTS, "adapter_model.bin"), "lora.adapter")
        if not adapted_modules(files.shapes):
            raise InputError(f"The adapter {name} holds no LoRA weights. Save it again from the trained model.")
        spelling = storage.spelling_of([stored.removeprefix(PEFT_PREFIX) for stored in files.shapes])
        names = {spelling.ours(stored.removeprefix(PEFT_PREFIX)): stored for stored in files.shapes}
        tensors = with_own_stacks(files, names, _targeted_stacks(options, base, spelling, name), base.config.experts)
        tables = StoredTables.read(tensors, options, base, spelling, name)
        files.close()
        vocabulary = tables.new_vocabulary(tensors, base, name)
        added = AddedTokens.of_record(read_base_record(source).get("added_tokens", {}), f"{name}/{BASE_RECORD}")
        if vocabulary and tables.token_ids:  # without the adapter, the model needs those rows too
            new = dict.fromkeys(range(base.config.vocabulary, vocabulary), ())
            added = replace(added, pieces=new | added.pieces)
        ends = f"{base.config.names.embedding}.", f"{base.config.names.head}."
        holds_tables = any(each.startswith(ends) and not each.endswith(TOKEN_ROWS) for each in tables.stored_names)
        return cls(source, options, files, tensors, spelling, tables, vocabulary, added, holds_tables)

    def with_its_pairs(self, config: ModelConfig) -> ModelConfig:
        """Experts have a pair for each stack, or for each of their matrices, as they do in this adapter."""
        if self.options.target_parameters:
            return replace(config, stacked_lora=True)
        return replace(config, stacked_lora=False) if self._has_experts_apart else config

    @cached_property
    def _has_experts_apart(self) -> bool:
        return any(re.search(r"\.experts\.\d+\.\w+\.lora_", name) for name in self.stored_names)

    def stranger(self, base: LanguageModel) -> str | None:
        """A tensor of its LoRA pairs that has no place in this model, as on a router or a vision tower."""
        names = base.config.names
        starts = f"{names.trunk}.", f"{SCORE}." if self.is_of_reward_model else names.head
        known = {names.head, *(short_name(each) for module in adaptable_of(base) for each in module.maps)}
        known |= {alias for module in adaptable_of(base) for each in module.aliases.values() for alias in each}
        known |= {short_name(module.name) for module in adaptable_of(base) if isinstance(module, Stack)}
        for name in self.stored_names:
            module, is_pair, _ = name.partition(".lora_")
            if not name.startswith(starts) or (is_pair and short_name(module) not in known):
                return self.spelling.theirs(name)
        return None

    @property
    def is_of_reward_model(self) -> bool:
        return self.options.task_type == CLASSIFYING and f"{SCORE}.weight" in self.stored_names

    @property
    def is_of_first_release(self) -> bool:
        return bool(self.base_record) and "implementation" not in self.base_record

    @property
    def base_record(self) -> dict[str, Any]:
        return read_base_record(self.source)

    @property
    def stored_names(self) -> dict[str, str]:
        """By logical name."""
        return self.tables.stored_names

    @cached_property
    def targets(self) -> list[str]:
        return adapted_modules(self.stored_names.keys() - self.tables.mirrored.keys())

    @property
    def extra_modules(self) -> list[str]:
        return whole_modules(self.stored_names.keys() - self.tables.mirrored.keys() - self.tables.frozen)

    def shapes(self, config: ModelConfig) -> dict[str, Shape]:
        """Of its tensors that such a model has a place for. A tied head is the embedding."""
        repeated = {f"{config.names.head}.weight", *self.tables.mirrored} if config.tied else ()
        return {name: self.tensors.shapes[stored] for name, stored in self.stored_names.items() if name not in repeated}

    def pair(self, module: str, config: ModelConfig, usual: LoraPair) -> LoraPair | None:
        """What the adapter has on a module that the job names. One that it lacks everywhere is refused later."""
        if config.stacked_lora and config.stacked_names(module):
            return self.own_pair(module) if self.options.adapts_parameter(self.spelling.theirs(module)) else None
        if short_name(module) not in self.targets:
            return usual
        stacked = config.stacked_names(f"{module}.{LINEAR_FACTORS[0]}")
        if stacked and not self._has_experts_apart:  # on transformers' code, such a name chose only the dense MLPs
            return None
        modules = (name.removesuffix(f".{LINEAR_FACTORS[0]}") for name in stacked or [module])
        pairs = {self.own_pair(name) if self.options.adapts(self.spelling.theirs(name)) else None for name in modules}
        if len(pairs) > 1:
            raise InputError(
                f"The adapter {self.source.name} treats the experts of {module} differently, by its target_modules, "
                "exclude_modules, rank_pattern or alpha_pattern. Merge it with PEFT and use the result as model.source."
            )
        return pairs.pop()

    def own_pair(self, module: str) -> LoraPair:
        return self.options.pair(self.spelling.theirs(module))

    def settings(self, asked: LoraSection) -> LoraSection:
        """The job's section, completed from the adapter. Only the dropout may differ from the adapter's own."""
        if asked.shared_a:
            raise InputError(f"lora.shared_a is for a new adapter, and {asked.adapter} has an A for each projection.")
        options = self.options
        found = LoraSection(
            rank=options.r,
            alpha=options.scaled_alpha(options.lora_alpha, options.r),
            dropout=asked.dropout if "dropout" in asked.model_fields_set else options.lora_dropout,
            targets=self.targets,
            extra_modules=self.extra_modules,
            adapter=self.source.name,
        )
        for key in {"rank", "alpha"} & asked.model_fields_set:
            if getattr(asked, key) != getattr(found, key):
                raise InputError(
                    f"lora.{key} is {getattr(asked, key):g}, but the adapter {asked.adapter} has "
                    f"{getattr(found, key):g}. Leave lora.{key} out."
                )
        # Names that the job gives are kept, and checked against the adapter's tensors once the model is built.
        return found.model_copy(update=asked.model_dump(include={"targets", "extra_modules"}, exclude_unset=True))

    def check_can_grow(self) -> None:
        if self.holds_tables:
            raise InputError(
                f"model.added_tokens needs more rows than the tables in the adapter {self.source.name} have. "
                "Merge it with anygauge export, and use the result as model.source."
            )

    def check_trainable(self) -> None:
        if str(self.options.init_lora_weights).lower() == "mica":
            raise InputError(
                f"The adapter {self.source.name} has init_lora_weights=mica, with which PEFT trains only A. "
                "To train B too, set that to true in its adapter_config.json."
            )


def read_base_record(adapter: Source) -> dict[str, Any]:
    record = read_json_object(adapter.folder / BASE_RECORD) if adapter.has(BASE_RECORD) else {}
    if record.get("format", BASE_RECORD_FORMAT) > BASE_RECORD_FORMAT:
        raise InputError(f"{adapter.name} was written by a newer anygauge. Upgrade to open it.")
    return record


def _targeted_stacks(options: PeftOptions, base: LanguageModel, spelling: Spelling, adapter: str) -> list[str]:
    stacks = [each.name for each in adaptable_of(base) if isinstance(each, Stack)]
    for target in options.target_parameters:
        if not any(f".{spelling.theirs(stack)}".endswith(f".{target}") for stack in stacks):
            raise InputError(
                f"The adapter {adapter} has {target} in its target_parameters, where only the experts of our own "
                "families are supported. Merge it with PEFT and use the result as model.source."
            )
    return [stack for stack in stacks if options.adapts_parameter(spelling.theirs(stack))]


def adapted_modules(tensors: Iterable[str]) -> list[str]:
    pairs = (name for name in tensors if ".lora_" in name and not name.endswith(TOKEN_ROWS))
    return sorted({short_name(name.partition(".lora_")[0]) for name in pairs})


def whole_modules(tensors: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[0] for name in tensors if ".lora_" not in name})
