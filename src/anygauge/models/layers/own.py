"""A user's `nn.Module` as a sublayer: `Layer(hidden_size)` maps [tokens, hidden] to the same shape.

It knows nothing of ranks. FSDP2 shards its weights, and tensor-parallel ranks each compute all of it.
"""

import functools
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from anygauge.job.errors import InputError
from anygauge.job.user_code import Function, described
from anygauge.kernels.dropout import seed_of
from anygauge.kernels.linear.projection import Rebuild
from anygauge.models.config import ModelConfig, SublayerConfig
from anygauge.models.kv_cache import GrowingCache
from anygauge.models.layers.context import Context
from anygauge.models.layers.pieces import copied
from anygauge.parallel import tensor
from anygauge.parallel.layout import Layout
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import Init, Piece

_PROBED_TOKENS = 8


@dataclass(frozen=True)
class OwnLayerConfig(SublayerConfig):
    make: Function
    mixes: bool  # it gets one example at a time, and may look back. Otherwise it treats each token by itself

    def build(self, layer: str, config: ModelConfig, mesh: Mesh) -> nn.Module:
        return OwnLayer(f"{layer}.{'mixer' if self.mixes else 'mlp'}", self, config.hidden, mesh)

    def active_weights(self, hidden: int) -> int:
        return _checked_weights(self, hidden)

    def broken_rule(self, layout: Layout) -> str | None:
        if self.mixes and layout.context_ranks > 1:
            return "a mixer of your own needs whole examples, so parallel.ring and parallel.ulysses must be 1"
        return None


class OwnLayer(nn.Module):
    def __init__(self, name: str, config: OwnLayerConfig, hidden: int, mesh: Mesh) -> None:
        super().__init__()
        self.name, self.mixes, self.mesh = name, config.mixes, mesh
        _checked_weights(config, hidden)
        with torch.device("meta"):
            self.inner = config.make(hidden).float()
        for prefix, module in self.inner.named_modules():
            placements = vars(module)["placements"] = {}
            for key, parameter in module.named_parameters(recurse=False):
                path = f"{prefix}.{key}".lstrip(".")
                init = Init("given", 0.0, values=partial(_new_tensor, config.make, hidden, name, path))
                placements[key] = copied([Piece.whole(f"{name}.{path}", *parameter.shape)], init, True)

    def forward(self, x: Tensor, rebuild: Rebuild | None, context: Context) -> Tensor:
        if not self.mixes:
            y = self._call(x)
        elif cache := context.cache:  # it has no cache of its own, so it reads each sequence again
            inputs = zip(cache.of(self.name, GrowingCache).extend(x, cache), cache.rows, cache.lengths, strict=True)
            y = torch.cat([self._call(past[:length])[rows.start - rows.stop :] for past, rows, length in inputs])
        else:
            y = torch.cat([self._call(each) for each in x.split(context.pack.lengths) if len(each)])
        return y if self.mesh.tensor.size == 1 else tensor.leave(y / self.mesh.tensor.size, self.mesh)

    def _call(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float32 or x.is_meta:
            return self.inner(x.float()).to(x.dtype)
        with torch.autocast(x.device.type, x.dtype, cache_enabled=False):
            return self.inner(x).to(x.dtype)


def _new_tensor(make: Function, hidden: int, layer: str, path: str, seed: int) -> Tensor:
    return _new_module(make, hidden, f"{seed}/{layer}").get_parameter(path).detach()


@functools.lru_cache(maxsize=1)
def _new_module(make: Function, hidden: int, key: str) -> nn.Module:
    """On the host, so that its own initialisation gives every rank and device the same values."""
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed_of(key))
        module: nn.Module = make(hidden).float()
    return module


@functools.lru_cache(maxsize=64)
def _checked_weights(config: OwnLayerConfig, hidden: int) -> int:
    """Refuses a module that would not give the same run on every layout, or that a checkpoint can't hold."""
    try:
        module = _new_module.__wrapped__(config.make, hidden, "probe")
        problem = _storage_problem(module) or _probe(module, hidden, config.mixes)
        if problem is None:  # as its memory will be counted
            module.to("meta")(torch.empty(_PROBED_TOKENS, hidden, device="meta"))
    except Exception as error:  # the user's code raises any type
        problem = f"failed on {_PROBED_TOKENS} tokens, on the CPU or on the meta device: {described(error)}"
    if problem:
        raise InputError(f"The layer {getattr(config.make, '__name__', '')}({hidden}) {problem}.")
    return sum(each.numel() for each in module.parameters())


def _storage_problem(module: nn.Module) -> str | None:
    for prefix, each in module.named_modules():
        loose = (name for name, value in vars(each).items() if isinstance(value, Tensor))
        if name := next(loose, None) or next((name for name, _ in each.named_buffers(recurse=False)), None):
            return (
                f"keeps {f'{prefix}.{name}'.lstrip('.')}, which is no parameter. Make it one, or compute it in forward"
            )
    parameters = dict(module.named_parameters(remove_duplicate=False))
    if len(set(parameters.values())) < len(parameters):
        return "has one parameter under two names. Keep one name, and use it twice in forward"
    single = next((name for name, each in parameters.items() if not each.ndim), None)
    return single and f"has the single number {single}, which FSDP2 can't shard. Give it the shape [1]"


@torch.no_grad()
def _probe(module: nn.Module, hidden: int, mixes: bool) -> str | None:
    generator, half = torch.Generator().manual_seed(0), _PROBED_TOKENS // 2
    for each in module.parameters():  # zeros in the last product would hide everything
        each.add_(torch.randn(each.shape, generator=generator), alpha=0.02)
    x = torch.randn(_PROBED_TOKENS, hidden, generator=generator)
    with torch.random.fork_rng([]):
        y, again, early, late = (module(each.clone()) for each in (x, x, x[:half], x[half:]))

    def differs(part: Tensor, whole: Tensor) -> bool:
        return bool((part - whole).abs().max() > 1e-3 * y.abs().max())

    if not isinstance(y, Tensor) or y.shape != x.shape:
        return "must return one tensor in the shape of its input, [tokens, hidden]"
    if differs(again, y):
        return "draws random numbers, such as for dropout, which would make the run depend on the layout"
    if differs(early, y[:half]):
        return "lets a token see later ones, which it is to predict"
    if not mixes and differs(late, y[half:]):
        return "mixes tokens. Name it in mixer_class, which gives it one example at a time"
    return None
