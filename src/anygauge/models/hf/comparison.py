"""Decides which of our fast paths a model of transformers takes, by comparing them with its own code on a miniature.

It runs on the CPU in fp32 with fixed seeds, and needs only the config. So a plan and a run reach the same verdict.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anygauge.job.errors import first_line
from anygauge.kernels import dispatch
from anygauge.kernels.head_loss import softcapped
from anygauge.models.config import ModelConfig
from anygauge.models.hf.attention import AttentionCall, Unpackable
from anygauge.models.hf.building import is_causal, on_meta, without_warnings
from anygauge.models.hf.linear import FusedLinear, LinearChild, is_plain, plain_linears
from anygauge.models.hf.miniature import SMALL, VOCABULARY, miniature
from anygauge.models.hf.runner import Runner
from anygauge.models.kv_cache import KVCache
from anygauge.models.language_model import COMPARED, Feature
from anygauge.models.pack import Pack, WholePack
from anygauge.parallel.mesh import ALONE

# The last example crosses the miniature's windows, and all of them together outrun its positions.
_LENGTHS = (5, 6, 27)
# Relative. It lies between the rounding of a deep model and the effect of a token that sees what it should not.
_TOLERANCE = 1e-3
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}
_DIFFERS = "the results differ from the model's own"


@dataclass
class ModelFindings:
    off: dict[Feature, str] = field(default_factory=dict)  # with the reason
    is_causal: bool = False  # false where that could not be shown
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    linears: frozenset[str] = frozenset()  # the kinds of linear module that ours can replace
    calls: frozenset[AttentionCall] = frozenset()
    takes_our_cache: bool = False  # so that it generates for many prompts in one pass

    @property
    def on(self) -> frozenset[Feature]:
        return COMPARED.difference(self.off)


_known: dict[str, ModelFindings] = {}


def findings_on(hf_config: Any, config: ModelConfig) -> ModelFindings:
    key = hf_config.to_json_string(use_diff=False)
    if key not in _known:
        plain = dispatch.only((), torch.device("cpu"))
        with plain, torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad(), without_warnings():
            try:
                _known[key] = _Comparison(hf_config, config).decide()
            except Exception as error:  # a model's code raises any type
                reason = f"a miniature of it does not run, so nothing was compared ({first_line(error)})"
                _known[key] = ModelFindings(dict.fromkeys(sorted(COMPARED), reason))
    return _known[key]


class _Comparison:
    def __init__(self, hf_config: Any, config: ModelConfig) -> None:
        torch.default_generator.manual_seed(0)
        self._real, self._model = hf_config, miniature(hf_config)
        self._runner, self._findings = Runner(self._model, config, ALONE), ModelFindings()
        self._head = self._model.get_output_embeddings()
        self._linears = plain_linears(self._model, self._head)
        self._examples = [torch.randint(3, VOCABULARY - 2 * SMALL, (length + 1,)).numpy() for length in _LENGTHS]

    def decide(self) -> ModelFindings:
        findings, uses = self._findings, _Uses()
        with _replaced(self._linears, lambda each: _Watched(each, uses)):
            findings.is_causal = is_causal(self._model.eval())
            with torch.no_grad(), suppress(Exception):  # a model that can't generate can still train
                past = self._runner.next_logits(torch.tensor([5, 6]), None, torch.float32)[1]
                self._runner.next_logits(torch.tensor([5, 6, 7]), past, torch.float32)
            self._expected = self._results(frozenset())
        findings.linears = frozenset(uses.called - uses.read)
        self._linears = [each for each in self._linears if each.kind in findings.linears]
        obstacles: dict[Feature, Callable[[], str | None]] = {
            "fused_linear": lambda: None if self._linears else "it has no plain linear modules",
            "fused_head": self._read_head,
            "packing": self._obstacle_to_packing,
        }
        findings.off = {feature: reason for feature, obstacle in obstacles.items() if (reason := obstacle())}
        if self._fault(findings.on):
            passed: frozenset[Feature] = frozenset()
            for feature in [each for each in obstacles if each in findings.on]:
                if reason := self._fault(passed | {feature}):
                    findings.off[feature] = reason
                else:
                    passed |= {feature}
        findings.calls = frozenset(self._runner.calls)
        with suppress(Exception):  # a model's code raises any type
            findings.takes_our_cache = "packing" in findings.on and self._generates_alike()
        return findings

    @torch.no_grad()
    def _generates_alike(self) -> bool:
        """It reads all but the last token of each example into the cache, and then that one."""
        self._model.eval()
        examples, cache = [each.tolist() for each in self._examples], KVCache(len(self._examples))
        for new in ([each[:-1] for each in examples], [each[-1:] for each in examples]):
            cache.advance(new, torch.device("cpu"))
            logits = self._runner.batched_logits(cache, torch.float32)
        own = [
            self._runner.run(torch.tensor([each]), torch.float32, use_cache=False).logits[0, -1] for each in examples
        ]
        return torch.allclose(logits.log_softmax(1), torch.stack(own).log_softmax(1), _TOLERANCE / 10, _TOLERANCE / 10)

    def _obstacle_to_packing(self) -> str | None:
        """What a comparison might not show."""
        text = self._real.get_text_config()
        if other := sorted(set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS):
            return f"it has layers of the type {other[0]}"
        in_use = (each for each in self._model.modules() if any(own.grad is not None for own in each.parameters(False)))
        if any(isinstance(each, nn.Conv1d | nn.RNNBase) for each in in_use):
            return "it has convolutions or recurrent layers"
        for key, value in _settings(text.to_dict()):
            if key == "rope_type" and ("dynamic" in str(value) or value == "longrope"):
                return f"its {value} RoPE depends on the longest example"
            if "capacity" in key and value:
                return f"with its {key}, tokens compete for the experts"
        real, small = ({type(each) for each in model.modules()} for model in (on_meta(self._real), self._model))
        if lacking := sorted(each.__name__ for each in real - small):
            return f"the miniature lacks its {lacking[0]}"
        return None

    @torch.no_grad()
    def _read_head(self) -> str | None:
        """Gives the head's result values of every size, and sees what the model makes of them.

        The scale and the cap must be in the real config. One that followed from a width would be the miniature's.
        """
        if not is_plain(self._head):
            return "its head is not a plain linear module"
        given = torch.logspace(-2, 6, 2 * len(self._head.weight)).view(1, -1, 2).mT * torch.tensor([[1], [-1]])
        with self._head.register_forward_hook(lambda *_: given.clone()):
            logits = self._runner.run(torch.tensor([[5, 6]]), torch.float32, use_cache=False).logits
        settings = _settings(self._real.get_text_config().to_dict())
        named = (value for key, value in settings if "logit" in key or "lm_head" in key)
        numbers = [float(each) for each in named if type(each) in (int, float) and each > 0]
        for scale, cap in itertools.product([1.0, *numbers, *(1 / each for each in numbers)], [None, *numbers]):
            if logits.shape == given.shape and torch.allclose(logits, softcapped(given * scale, cap), 1e-5, 0):
                self._findings.logit_scale, self._findings.logit_softcap = scale, cap
                self._runner.config = replace(self._runner.config, logit_scale=scale, logit_softcap=cap)
                return None
        return "it does more to its logits than to scale and cap them"

    def _fault(self, on: frozenset[Feature]) -> str | None:
        linears = self._linears if "fused_linear" in on else []
        try:
            with _replaced(linears, lambda each: FusedLinear(each.name, each.module, ALONE)):
                results = self._results(on)
        except Unpackable as error:
            return str(error)
        except Exception as error:  # a model's code raises any type
            return f"its code does not take it ({first_line(error)})"
        if "packing" in on and any((each.window or 0) >= max(_LENGTHS) for each in self._runner.calls):
            return "it has a window that the comparison can't cross"
        return None if _agree(results, self._expected) else _DIFFERS

    def _results(self, on: frozenset[Feature]) -> list[Tensor]:
        """The log-probabilities, and every gradient. Unpacked, the long example has a pass of its own."""
        torch.default_generator.manual_seed(0)  # a router may draw
        self._model.train().zero_grad()
        groups = [self._examples] if "packing" in on else [self._examples[:-1], self._examples[-1:]]
        scores = torch.cat([self._runner.head(_pack(each), on, torch.float32).log_probabilities() for each in groups])
        scores.sum().backward()
        stored = (each for each in self._model.parameters() if not each.is_meta)
        return [scores.detach(), *(torch.zeros(each.shape) if each.grad is None else each.grad for each in stored)]


def _agree(results: list[Tensor], expected: list[Tensor]) -> bool:
    """Some gradients are zero but for rounding, as that of the keys' bias."""
    (scores, *gradients), (own_scores, *own_gradients) = results, expected
    norms = torch.stack([each.norm() for each in own_gradients])
    errors = torch.stack([torch.dist(*pair) for pair in zip(gradients, own_gradients, strict=True)])
    close = (errors <= _TOLERANCE * (norms + _TOLERANCE * norms.max())).all()
    return bool(close) and torch.allclose(scores, own_scores, _TOLERANCE / 10, _TOLERANCE / 10)


def _pack(examples: list[Any]) -> Pack:
    lengths = tuple(len(each) - 1 for each in examples)
    tokens, targets = (np.concatenate([each[side] for each in examples]) for side in (slice(-1), slice(1, None)))
    positions, places = np.concatenate([np.arange(each) for each in lengths]), np.arange(len(tokens))[None]
    return WholePack(tokens, targets, np.ones(len(tokens), bool), positions, lengths, places).share(ALONE)


def _settings(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield from _settings(value) if isinstance(value, dict) else [(str(key), value)]


@dataclass
class _Uses:
    called: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)


class _Watched(nn.Module):
    """A weight in 4 bits has neither its shape nor its type, so a module whose parent looks at it must stay."""

    def __init__(self, child: LinearChild, uses: _Uses) -> None:
        super().__init__()
        self._child, self._uses = child, uses
        self.add_module("original", child.module)

    def forward(self, x: Tensor) -> Tensor:
        self._uses.called.add(self._child.kind)
        return self._child.module(x)

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "bias", "in_features", "out_features"):
            self._uses.read.add(self._child.kind)
            return getattr(self._child.module, name)
        return super().__getattr__(name)


@contextmanager
def _replaced(linears: list[LinearChild], new: Callable[[LinearChild], nn.Module]) -> Iterator[None]:
    try:
        for each in linears:
            each.become(new(each))
        yield
    finally:
        for each in linears:
            each.become(each.module)
