"""The config and the tensors of the PEFT adapter that a run saves."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from anygauge.job.schema import LoraSection
from anygauge.models.language_model import LanguageModel
from anygauge.models.layers.projection import LINEAR_FACTORS, adaptable_of
from anygauge.models.spec import ModelSpec
from anygauge.models.weights.adapter import CLASSIFYING, PEFT_PREFIX, adapted_modules, whole_modules
from anygauge.models.weights.adapter_rows import SavedRows
from anygauge.models.weights.stacked_pairs import adapted_stacks, as_peft_stores_them
from anygauge.parallel.placement import trained_shapes


class NewAdapter:
    def __init__(self, spec: ModelSpec, model: LanguageModel) -> None:
        self._spec, self._model, self._continued, storage = spec, model, spec.adapter, spec.family.storage()
        self._scope = storage.lora_scope
        self._spelling = spec.adapter.spelling if spec.adapter else storage.of_adapters
        self._rows = SavedRows.of(model, spec.family.tie_word_embeddings, bool(spec.added_tokens.pieces))

        def is_idle(name: str) -> bool:
            """Text never reaches a tower, so a new pair on one has learned nothing."""
            return spec.adapter is None and ".lora_" in name and storage.carries(self._spelling.theirs(name))

        self._idle = set(filter(is_idle, trained_shapes(model)))
        self._names = [name for name in trained_shapes(model) if name not in self._idle]
        embedding, head = f"{model.config.names.embedding}.weight", f"{model.config.names.head}.weight"
        mirrored = {head: embedding} if embedding in self._names else spec.adapter and spec.adapter.tables.mirrored
        self._mirrored = mirrored if mirrored and model.config.tied else {}

    def config(self, lora: LoraSection) -> dict[str, Any]:
        model, theirs = self._model, self._spelling.theirs
        stacks = adapted_stacks(self._names, model.config)
        modules = adapted_modules(name for name in self._names if name.partition(".lora_")[0] not in stacks)
        config = {
            "peft_type": "LORA",
            **self._model_class(),
            "base_model_name_or_path": self._spec.source.name,
            "revision": self._spec.source.commit,
            "r": lora.rank,
            "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
            "lora_dropout": lora.dropout,
            "target_modules": f"{self._scope}({'|'.join(modules)})" if self._scope and modules else modules,
            "modules_to_save": whole_modules(map(theirs, self._names)) or None,
            "bias": "none",
            "fan_in_fan_out": any(module.transposed for module in adaptable_of(model)),
            "inference_mode": True,
        } | self._rows.config
        if stacks:  # PEFT refuses dropout with these, and only training needs it
            within_layers = {re.split(r"\.\d+\.", theirs(stack))[-1] for stack in stacks}
            config |= {"target_parameters": sorted(within_layers), "lora_dropout": 0.0}
        config |= self._continued.options.choice_of_pairs if self._continued else {}
        return config | ({"ensure_weight_tying": True} if self._mirrored else {})

    def tensors(self, trained: dict[str, Tensor], frozen: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """As PEFT names them. The tables that came frozen with a continued adapter go on with it."""
        trained = {name: each for name, each in trained.items() if name not in self._idle}
        trained |= {name: trained[source].clone() for name, source in self._copies_of_a()}
        tensors = as_peft_stores_them(self._rows.tensors(trained, frozen), self._model.config)
        for name, source in self._mirrored.items():
            tensors[name] = (trained[source].t() if ".lora_" in name else trained[source]).clone()
        if (continued := self._continued) is not None:
            for name in continued.tables.frozen - trained.keys():
                if (stored := self._rows.stored_name(name)) not in tensors:
                    tensors[stored] = continued.tensors.read(continued.stored_names[name], ()).clone()
        return {PEFT_PREFIX + self._spelling.theirs(name): tensor.contiguous() for name, tensor in tensors.items()}

    def _copies_of_a(self) -> Iterator[tuple[str, str]]:
        """Each A that PEFT expects and that did not train, with the shared one that it stands for."""
        shapes, unstacked = trained_shapes(self._model), self._model.config.unstacked
        for module in adaptable_of(self._model):
            names = [f"{each}.{LINEAR_FACTORS[0]}" for each in module.sharing_a]
            for name in names[1:]:
                yield from zip(*(unstacked(each, shapes[names[0]]) for each in (name, names[0])), strict=True)

    def _model_class(self) -> dict[str, Any]:
        """With the task CAUSAL_LM, PEFT may open a multimodal model's text part alone, where no name would match."""
        classes = self._spec.published_config.get("architectures")
        is_for_the_whole = any("language_model." in self._spelling.theirs(name) for name in self._names)
        if self._model.config.is_reward_model:
            return {"task_type": CLASSIFYING}
        if not (self._scope and classes and is_for_the_whole):
            return {"task_type": "CAUSAL_LM"}
        return {"task_type": None, "auto_mapping": {"base_model_class": classes[0], "parent_library": "transformers"}}
