"""The per-layer embeddings of Gemma 4's small models: each layer looks the token up again, in a narrow table."""

from dataclasses import dataclass

from torch import Tensor, nn

from anygauge.kernels.activations import Activation
from anygauge.kernels.cases.case import Case
from anygauge.kernels.cases.dense import ActivationCase
from anygauge.kernels.linear.projection import Rebuild
from anygauge.models.config import LayerInputsConfig, ModelConfig, NormConfig, SublayerConfig
from anygauge.models.layers.context import Context
from anygauge.models.layers.costs import Footprint, Setting
from anygauge.models.layers.embeddings import EmbeddingTable
from anygauge.models.layers.norms import build_norm
from anygauge.models.layers.pieces import Uncut
from anygauge.models.layers.projection import Projection
from anygauge.parallel import tensor
from anygauge.parallel.layout import Layout
from anygauge.parallel.mesh import Mesh

_PASSED_AS = "per_layer_inputs"


@dataclass(frozen=True)
class PerLayerEmbeddingsConfig(LayerInputsConfig):
    spare_rows: int  # beyond the vocabulary
    width: int  # for each layer
    norm_eps: float

    def build(self, config: ModelConfig, mesh: Mesh) -> nn.Module:
        return PerLayerEmbeddings(self, config, mesh)


class PerLayerEmbeddings(nn.Module):
    """Each layer's input is the sum of its own row for the token, and a normed projection of the token's embedding."""

    def __init__(self, sizes: PerLayerEmbeddingsConfig, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.width, self.pad_id, self.mesh = sizes.width, config.pad_id, mesh
        trunk, width, init = config.names.trunk, config.depth * sizes.width, config.init
        rows = config.vocabulary + sizes.spare_rows
        self.table = EmbeddingTable(f"{trunk}.embed_tokens_per_layer", rows, width, init, mesh, at_both_ends=False)
        widths: dict[str, tuple[int, ...]] = {"per_layer_model_projection": (Uncut(width),)}
        self.projection = Projection(trunk, config.hidden, widths, False, init, mesh)
        norm = NormConfig("per_layer_projection_norm", sizes.norm_eps)
        self.norm = build_norm(trunk, norm, sizes.width, partial_gradient=True)

    def forward(self, tokens: Tensor, embedded: Tensor, context: Context) -> None:
        rows = tensor.enter(self.table(tokens, context, self.pad_id, embedded.dtype), self.mesh)
        projected = self.projection(tensor.enter(embedded, self.mesh)) * embedded.shape[1] ** -0.5
        rows, projected = (each.unflatten(1, (-1, self.width)) for each in (rows, projected))
        inputs = (self.norm(projected) + rows * self.width**0.5) * 2**-0.5
        context.passed[_PASSED_AS] = inputs.narrow(2, *self.mesh.tensor.part(self.width)).unbind(1)


@dataclass(frozen=True)
class PerLayerInputConfig(SublayerConfig):
    """The sublayer that reads them: projection(activation(gate(x)) * input)."""

    width: int
    activation: Activation

    rebuilt_for = "gate"
    capturable = True

    @property
    def shares_prefixes(self) -> bool:
        return True

    def build(self, layer: str, config: ModelConfig, mesh: Mesh) -> nn.Module:
        return PerLayerInput(layer, self, config, mesh)

    def active_weights(self, hidden: int) -> int:
        return 3 * hidden * self.width  # with this layer's rows of the projection that makes the inputs

    def broken_rule(self, layout: Layout) -> str | None:
        if layout.pipeline > 1:
            return f"pipeline ({layout.pipeline}) can't pass this model's per-layer embeddings on"
        return None

    def footprint(self, setting: Setting) -> Footprint:
        """With this layer's share of what `PerLayerEmbeddings` keeps."""
        own = self.width // setting.layout.tensor
        kept = setting.size * 2 * (self.width + own) + setting.input_of("projection", own)
        return Footprint(kept + setting.rebuilt_input_of("gate", setting.hidden), setting.entering("gate", own))


class PerLayerInput(nn.Module):
    def __init__(self, layer: str, sizes: PerLayerInputConfig, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.index, self.activation = int(layer.rpartition(".")[2]), sizes.activation
        common = False, config.init, mesh
        self.gate = Projection(layer, config.hidden, {"per_layer_input_gate": (sizes.width,)}, *common)
        outputs: dict[str, tuple[int, ...]] = {"per_layer_projection": (config.hidden,)}
        self.projection = Projection(layer, sizes.width, outputs, *common, splits_input=True)

    def forward(self, x: Tensor, rebuild: Rebuild | None, context: Context) -> Tensor:
        return self.projection(self.activation(self.gate(x, rebuild)) * context.passed[_PASSED_AS][self.index])

    def cases(self) -> list[Case]:
        return [ActivationCase(self.projection.weight.shape[1], self.activation)]
