"""The gated feed-forward network."""

from torch import Tensor, nn

from anygauge.kernels.linear import Rebuild
from anygauge.kernels.swiglu import swiglu
from anygauge.models.architecture import Architecture
from anygauge.models.layers import Projection
from anygauge.parallel.mesh import Mesh


class FeedForward(nn.Module):
    def __init__(self, shape: Architecture, layer: int, mesh: Mesh) -> None:
        super().__init__()
        name, width, common = f"model.layers.{layer}.mlp", shape.intermediate, (shape.mlp_bias, shape.init_std, mesh)
        self.gate_up = Projection(name, shape.hidden, {"gate_proj": (width,), "up_proj": (width,)}, *common)
        self.down = Projection(name, width, {"down_proj": (shape.hidden,)}, *common, splits_input=True)

    def forward(self, x: Tensor, rebuild: Rebuild | None) -> Tensor:
        """When the input is to be rebuilt in the backward pass, so is the activation."""
        gate_up = self.gate_up(x, rebuild)
        return self.down(swiglu(gate_up), rebuild and Rebuild(swiglu, gate_up))
