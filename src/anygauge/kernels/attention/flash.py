"""PyTorch's variable-length FlashAttention 2, and the later versions that it can put in that one's place."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import attention as registry

from anygauge.kernels import dispatch
from anygauge.kernels.attention.packed import PackedKernel
from anygauge.kernels.dispatch import Fast

# By compute capability: PyTorch's name for the version that uses the card's own instructions, and its package.
_LATER_VERSIONS = {9: ("FA3", "flash_attn_interface"), 10: ("FA4", "flash_attn")}


def takes(head_size: int) -> bool:
    return head_size % 8 == 0 and head_size <= 256


def serves(device: torch.device, head_size: int) -> bool:
    return takes(head_size) and dispatch.allows(Fast.FLASH, device)


def is_replaced() -> bool:
    return registry.current_flash_attention_impl() is not None


def later_version(device: torch.device) -> str | None:
    """PyTorch's name for this card's own FlashAttention, if that is installed."""
    if device.type != "cuda" or torch.version.hip:  # an MI300X also gives its capability as 9
        return None
    name, package = _LATER_VERSIONS.get(torch.cuda.get_device_capability(device)[0], (None, ""))
    return name if name and importlib.util.find_spec(package) else None


@contextmanager
def using_later_version(device: torch.device) -> Iterator[None]:
    """Inside, that version, if there is one, replaces PyTorch's for every caller: the ring and SDPA too."""
    name, before = later_version(device), registry.current_flash_attention_impl()
    if name is None:
        yield
        return
    try:
        registry.activate_flash_attention_impl(name)
        yield
    finally:
        if before is not None:
            registry.activate_flash_attention_impl(before)
        elif is_replaced():
            registry.restore_flash_attention_impl()


@dataclass
class FlashAttention(PackedKernel):
    """`varlen_attn` would add two launches, and passes a window even for none, which torch 2.11's FA4 refuses."""

    # Their offsets and the longest, if examples have more keys than queries. The queries are then the last tokens.
    keys: tuple[Tensor, int] | None = None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if is_replaced():
            dispatch.takes(Fast.LATER_FLASH, q.device)
        window, longest = self.options.window, max(self.lengths)
        key_offsets, most_keys = self.keys or (self.offsets, longest)
        # No dropout; causal, or a window that is.
        self._given = self.offsets, key_offsets, longest, most_keys, 0.0, window is None
        self._named = {"scale": self.options.scale}
        if window is not None:
            self._named |= {"window_size_left": window - 1, "window_size_right": 0}
        out, lse, *self._no_dropout, _ = torch.ops.aten._flash_attention_forward(
            q, k, v, *self._given, False, **self._named
        )
        return out, lse  # ROCm's is [examples, heads, longest] before torch 2.13

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        return torch.ops.aten._flash_attention_backward(
            dout, q, k, v, out, lse, *self._given, *self._no_dropout, **self._named
        )
