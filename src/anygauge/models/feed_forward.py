"""The gated feed-forward network."""

from dataclasses import dataclass

from torch import Tensor, nn

from anygauge.kernels.linear import Rebuild
from anygauge.kernels.swiglu import swiglu
from anygauge.models.architecture import Architecture, Footprint, Part, Setting
from anygauge.models.context import Context
from anygauge.models.layers import Projection
from anygauge.parallel.mesh import Mesh


@dataclass(frozen=True)
class FeedForwardShape(Part):
    width: int
    bias: bool = False

    def build(self, layer: str, shape: Architecture, mesh: Mesh) -> nn.Module:
        return FeedForward(f"{layer}.mlp", self, shape, mesh)

    def active_weights(self, hidden: int) -> int:
        return 3 * hidden * self.width

    def footprint(self, setting: Setting) -> Footprint:
        width = self.width // setting.layout.tensor * setting.dtype.itemsize
        return Footprint(width * (2 if setting.selective else 3), 3 * width)


class FeedForward(nn.Module):
    def __init__(self, name: str, sizes: FeedForwardShape, shape: Architecture, mesh: Mesh) -> None:
        super().__init__()
        width, common = sizes.width, (sizes.bias, shape.init, mesh)
        self.gate_up = Projection(name, shape.hidden, {"gate_proj": (width,), "up_proj": (width,)}, *common)
        self.down = Projection(name, width, {"down_proj": (shape.hidden,)}, *common, splits_input=True)

    def forward(self, x: Tensor, rebuild: Rebuild | None, context: Context) -> Tensor:
        """When the input is to be rebuilt in the backward pass, so is the activation."""
        gate_up = self.gate_up(x, rebuild)
        return self.down(swiglu(gate_up), rebuild and Rebuild(swiglu, gate_up))
