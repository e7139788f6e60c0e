"""LoRA inside the large product: one launch forward and two backward, for a projection or a stack of experts."""

from dataclasses import dataclass

from torch import Tensor

from anygauge.kernels import dispatch
from anygauge.kernels.dispatch import Fast, Tiles
from anygauge.kernels.linear.lora_products import MOST_PARTS, UNIT, LoraLayout
from anygauge.kernels.linear.method import LinearMethod

# Up to here a product waits for its weight to load, and beyond for the tensor cores. So each has its own trial.
MOST_SHORT_TOKENS = 512
_MOST_RANK = 32  # every tile repeats a product of this width
_USUAL_TILES = Tiles(64, 64, 128, 3)  # where no trial has chosen


@dataclass(frozen=True)
class LoraMatmul:
    """With `ends`, A is [adapters x groups x rank, in], and B likewise has each adapter's groups in turn."""

    layout: LoraLayout
    method: LinearMethod
    ends: Tensor | None
    tiles: Tiles

    def forward(self, x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and the `low` that the backward pass needs."""
        from anygauge.kernels.triton import lora_matmul

        return lora_matmul.forward(x, self.method.matrix(weight, x.dtype), a, b, self.ends, self.layout, self.tiles)

    def input_gradient(
        self, dy: Tensor, weight: Tensor, a: Tensor, b: Tensor, needed: bool
    ) -> tuple[Tensor | None, Tensor]:
        """With the gradient of `low`."""
        from anygauge.kernels.triton import lora_matmul

        matrix = self.method.matrix(weight, dy.dtype)
        return lora_matmul.backward(dy, matrix, a, b, self.ends, self.layout, self.tiles, needed)

    def adapter_gradients(self, dy: Tensor, dlow: Tensor, x: Tensor, low: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        from anygauge.kernels.triton import lora

        return lora.backward(dy, dlow, x, low, a, None, False, None, self.layout.columns, 1.0, 1.0, self.ends)[1:]


def lora_matmul(
    x: Tensor, layout: LoraLayout, dropout: float, method: LinearMethod, ends: Tensor | None = None
) -> LoraMatmul | None:
    """If its path is on, and takes these sizes."""
    if ends is None:
        path, fewest = Fast.SHORT_LORA_MM if len(x) <= MOST_SHORT_TOKENS else Fast.LORA_MM, 1
    else:  # in generation most experts are idle, and need not be widened
        path, fewest = Fast.GROUPED_LORA_MM, len(ends) if method.widens_boxes else 1
    if not dispatch.allows(path, x.device) or dropout or not method.is_ordinary or len(x) < fewest:
        return None
    aligned = not any(size % UNIT for size in (x.shape[1], *(part.stop for part in layout.parts)))
    few = len(layout.parts) <= MOST_PARTS and layout.rank <= _MOST_RANK
    if aligned and few and dispatch.takes(path, x.device):
        return LoraMatmul(layout, method, ends, dispatch.tiles_of(path) or _USUAL_TILES)
    return None
