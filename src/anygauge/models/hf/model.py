"""A model that transformers builds and runs. We add placements, LoRA pairs, the loss, and the paths that are on."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from anygauge.job.errors import InputError
from anygauge.kernels.attention.options import AttentionOptions
from anygauge.kernels.cases.case import Case
from anygauge.kernels.cases.dense import CrossEntropyCase
from anygauge.kernels.cases.products import ProductCase
from anygauge.models.added_tokens import PER_LAYER_TABLE
from anygauge.models.config import ModelConfig, WeightNames
from anygauge.models.hf.building import building, on_meta
from anygauge.models.hf.comparison import ModelFindings
from anygauge.models.hf.linear import FusedLinear, children, plain_linears
from anygauge.models.hf.low_rank import EmbeddingLowRank, HeadLowRank, LowRank
from anygauge.models.hf.runner import Runner, without_cudnn_attention
from anygauge.models.kv_cache import GrowingCache, KVCache, RecurrentCache
from anygauge.models.language_model import Feature, LanguageModel
from anygauge.models.layers.pieces import ZEROS
from anygauge.models.loss import Readout
from anygauge.models.objective import LossContext
from anygauge.models.pack import Pack
from anygauge.parallel.context import attention_cases
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import Piece, Placement
from anygauge.parallel.sharding import Sharding

# What the summary calls each path, and what the model does without it.
_WORDS: dict[Feature, tuple[str, str]] = {
    "packing": ("packing", "each example is a padded row"),
    "fused_head": ("the fused head and loss", "a micro-batch's logits are held whole"),
    "fused_linear": ("fused projections", "the projections are transformers' own"),
}


class HFModel(LanguageModel):
    may_drop_out = True

    def __init__(self, hf_config: Any, config: ModelConfig, mesh: Mesh, source: str, findings: ModelFindings) -> None:
        from transformers.pytorch_utils import Conv1D

        super().__init__(config, mesh, range(config.depth))
        self.hf_config, self._findings, self.notes = copy.deepcopy(hf_config), findings, _notes(findings)
        if config.tied or getattr(hf_config, "tie_word_embeddings", False):  # a text part follows the whole model
            for each in (self.hf_config, self.hf_config.get_text_config()):
                each.tie_word_embeddings = config.tied
        if hasattr(hf_config, "rescale_every"):  # RWKV would halve its weights in place for an evaluation
            self.hf_config.rescale_every = 0
        with building(source):
            self.inner: Any = on_meta(self.hf_config)
        self.supports, self._checkpoints = findings.on, False
        if "packing" in findings.on and findings.takes_our_cache:
            self.supports |= {"batched_generation"}
        has_switch = any(hasattr(each, "gradient_checkpointing") for each in self.inner.modules())
        if self.inner.supports_gradient_checkpointing and has_switch:
            self.supports |= {"full_recompute"}
        names = {module: name for name, module in self.inner.named_modules()}
        embedding, head = self.inner.get_input_embeddings(), self.inner.get_output_embeddings()
        self.config = replace(
            config,
            names=WeightNames(names[embedding], names.get(head, "")),
            logit_scale=findings.logit_scale,
            logit_softcap=findings.logit_softcap,
        )
        self._aliases = _place_parameters(self.inner, source)
        used = {*self.inner.get_decoder().parameters(), *(head.parameters() if head else ())}
        if len(getattr(hf_config, "sub_configs", ())) > 1:  # text reaches no vision or audio tower
            for parameter in set(self.inner.parameters()) - used:
                parameter.requires_grad_(False)
        for child in plain_linears(self.inner, head) if "fused_linear" in findings.on else ():
            if child.kind in findings.linears:
                child.become(FusedLinear(child.name, child.module, mesh))
        hooked = {
            module: (HeadLowRank if module is head else LowRank)(names[module], module, isinstance(module, Conv1D))
            for _, _, module in children(self.inner, nn.Linear, Conv1D)
        }
        head_pairs: list[nn.Module] = [hooked[head]] if head in hooked else []
        if isinstance(embedding, nn.Embedding):
            head_pairs += [EmbeddingLowRank(names[embedding], embedding, head if config.tied else None)] * config.tied
        for table in [each for each, name in names.items() if name.endswith(f".{PER_LAYER_TABLE}")]:
            EmbeddingLowRank(names[table], table, None)
        self._runner = Runner(self.inner, self.config, mesh, tuple(head_pairs))
        if mesh.world.size > 1 and any(isinstance(each, nn.ModuleList) and "experts" in names[each] for each in names):
            raise InputError(f"On several ranks, FSDP2 would mix up the experts of {source} that some leave idle.")

    @property
    def units(self) -> Sequence[nn.Module]:
        lists = (each for each in self.inner.get_decoder().modules() if isinstance(each, nn.ModuleList))
        return next((list(each) for each in lists if len(each) == self.config.depth), [])

    def allocate(self, device: torch.device, dtype: torch.dtype, sharding: Sharding | None = None) -> None:
        super().allocate(device, dtype, sharding)
        for (module, name), (owner, owners_name) in self._aliases.items():  # storage has parted them
            setattr(module, name, getattr(owner, owners_name))

    def forward(self, x: Tensor, pack: Pack, readout: Readout, loss_context: LossContext | None = None) -> Tensor:
        if self.recompute == "full" and "full_recompute" in self.supports and not self._checkpoints:
            # A layer is recomputed after the pass has returned, and must take the same attention kernel again.
            options = {"use_reentrant": False, "context_fn": lambda: (nullcontext(), without_cudnn_attention())}
            self.inner.gradient_checkpointing_enable(options)
            self._checkpoints = True
        return readout(self._runner.head(replace(pack, tokens=x), self.supports, self.dtype), pack, loss_context)

    def next_logits(self, new: Sequence[Sequence[int]], cache: KVCache) -> Tensor:
        cache.advance(new, self.device)
        if "batched_generation" in self.supports:
            return self._runner.batched_logits(cache, self.dtype)
        # One sequence at a time, since transformers' own caches have no common way to drop one.
        everything = cache.of("tokens", GrowingCache).extend(cache.tokens, cache)
        pasts, logits = cache.of("past", RecurrentCache).states, []
        for index, (tokens, length) in enumerate(zip(everything, cache.lengths, strict=True)):
            # Some recurrent models ignore their cache for more than one token, so then the whole sequence is read.
            past = pasts[index] if len(new[index]) == 1 else None
            own, pasts[index] = self._runner.next_logits(tokens[:length], past, self.dtype)
            logits.append(own)
        return torch.stack(logits)

    def cases(self) -> list[Case]:
        """The miniature had fewer heads than this model, and a shorter window."""
        cases, text = list[Case](), self.hf_config.get_text_config().to_dict()
        if "fused_head" in self.supports:
            rows, columns = (head := self.inner.get_output_embeddings().weight).shape
            cases += [CrossEntropyCase(rows, self.config.logit_softcap), ProductCase(rows, columns, head.requires_grad)]
        for call in sorted(self._findings.calls, key=repr) if "packing" in self.supports else ():
            heads = text.get("num_attention_heads") or max(1, self.config.hidden // call.sizes[0])
            kv_heads = (text.get("num_key_value_heads") or 1) if call.grouped else heads
            options = AttentionOptions(call.window and (text.get("sliding_window") or call.window))
            cases += [] if call.changes_scores else attention_cases(heads, kv_heads, call.sizes, options, self.mesh)
        return cases


def _notes(findings: ModelFindings) -> tuple[str, ...]:
    on = ", ".join(name for feature, (name, _) in _WORDS.items() if feature in findings.on)
    notes = [f"The model runs on transformers' own code{f', with these of ours: {on}' if on else ''}."]
    for reason in dict.fromkeys(findings.off.values()):
        effects = (effect for feature, (_, effect) in _WORDS.items() if findings.off.get(feature) == reason)
        notes.append(f"{'; '.join(effects).capitalize()}, as {reason}.")
    return tuple(notes)


def _place_parameters(model: nn.Module, source: str) -> dict[tuple[nn.Module, str], tuple[nn.Module, str]]:
    """A shared parameter is placed once. Returns the other modules that hold it, each with its owner."""
    owners: dict[nn.Parameter, tuple[nn.Module, str]] = {}
    aliases = {}
    for prefix, module in model.named_modules():
        placements = vars(module)["placements"] = {}
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.ndim:
                raise InputError(f"Can't train {source}: its {prefix}.{name} is a single number, which FSDP2 refuses.")
            if (owner := owners.setdefault(parameter, (module, name))) != (module, name):
                aliases[module, name] = owner
            else:
                placements[name] = Placement((Piece.whole(f"{prefix}.{name}".lstrip("."), *parameter.shape),), ZEROS)
    return aliases
