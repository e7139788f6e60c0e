"""The gated feed-forward network."""

from functools import partial

from torch import Tensor, nn

from anygauge.kernels.linear import Rebuild
from anygauge.kernels.swiglu import swiglu
from anygauge.models.architecture import Architecture
from anygauge.models.layers import Projection


class FeedForward(nn.Module):
    def __init__(self, shape: Architecture, layer: int) -> None:
        super().__init__()
        name = f"model.layers.{layer}.mlp"
        widths = {"gate_proj": shape.intermediate, "up_proj": shape.intermediate}
        self.gate_up = Projection(name, shape.hidden, widths, shape.mlp_bias, shape.init_std)
        self.down = Projection(name, shape.intermediate, {"down_proj": shape.hidden}, shape.mlp_bias, shape.init_std)

    def forward(self, x: Tensor, rebuild: Rebuild) -> Tensor:
        """When the input is to be rebuilt in the backward pass, so is the activation."""
        activate = partial(swiglu, self.gate_up(x, rebuild))
        return self.down(activate(), activate if rebuild else None)
