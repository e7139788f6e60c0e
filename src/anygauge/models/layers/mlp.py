"""The feed-forward network, gated or not."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from anygauge.kernels.activations import SWIGLU, Activation
from anygauge.kernels.cases.case import Case
from anygauge.kernels.cases.dense import ActivationCase
from anygauge.kernels.linear.projection import Rebuild
from anygauge.models.config import InitStyle, ModelConfig, SublayerConfig
from anygauge.models.layers.context import Context
from anygauge.models.layers.costs import Footprint, Setting
from anygauge.models.layers.projection import Projection
from anygauge.parallel.mesh import Mesh


@dataclass(frozen=True)
class MLPConfig(SublayerConfig):
    width: int
    bias: bool = False
    activation: Activation = SWIGLU
    name: str = "mlp"
    input_names: tuple[str, ...] = ("gate_proj", "up_proj")  # one name if there is no gate, or both are one tensor
    down_name: str = "down_proj"

    rebuilt_for = "gate_up"
    capturable = True
    tiles = True

    @property
    def gated(self) -> bool:
        return self.activation.gated

    @property
    def shares_prefixes(self) -> bool:
        return True

    def build(self, layer: str, config: ModelConfig, mesh: Mesh) -> "MLP":
        return MLP(f"{layer}.{self.name}", self, config, mesh)

    def active_weights(self, hidden: int) -> int:
        return (2 + self.gated) * hidden * self.width

    def depth_scaled(self, style: InitStyle) -> tuple[str, ...]:
        return (self.down_name, self.input_names[-1]) if style == "torchtitan" else (self.down_name,)

    def footprint(self, setting: Setting) -> Footprint:
        width, size = self.width // setting.layout.tensor, setting.size
        activated = setting.rebuilt_input_of("down", width)
        own = size * width * self.activation.kept() + activated
        leaving = size * width + setting.input_of("down", width) - activated + setting.gradient_of("down")
        passing = max(
            leaving + size * setting.hidden * setting.layout.sequence,
            size * width * self.activation.passing(setting.kernels.triton) - activated,
            setting.entering("gate_up", width * (1 + self.gated)) - own,
        )
        return Footprint(setting.rebuilt_input_of("gate_up", setting.hidden) + own, passing)


class MLP(nn.Module):
    def __init__(self, name: str, sizes: MLPConfig, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        width, common = sizes.width, (sizes.bias, config.init, mesh)
        self.activation = sizes.activation
        sections = (width,) * ((1 + sizes.gated) // len(sizes.input_names))
        self.gate_up = Projection(name, config.hidden, dict.fromkeys(sizes.input_names, sections), *common)
        self.down = Projection(name, width, {sizes.down_name: (config.hidden,)}, *common, splits_input=True)

    def forward(self, x: Tensor, rebuild: Rebuild | None, context: Context) -> Tensor:
        return self.start(x, rebuild)()

    def start(self, x: Tensor, rebuild: Rebuild | None) -> Callable[[], Tensor]:
        """Runs the first product, and returns the rest. When the input is to be rebuilt, so is the activation."""
        gate_up = self.gate_up(x, rebuild)
        return lambda: self.down(self.activation(gate_up), rebuild and Rebuild(self.activation, gate_up))

    def cases(self) -> list[Case]:
        return [ActivationCase(self.down.weight.shape[1], self.activation)]
