"""What the decoder needs to know of a model, whatever its family."""

from dataclasses import dataclass

from anygauge.models.rotary import Rotary


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # one per layer; None attends to the whole example
    rotary: Rotary
    norm_eps: float
    init_std: float
    max_positions: int
    tied: bool
    pad_id: int | None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    packed_qkv_name: str | None = None  # where the published weights hold q, k and v as one tensor

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def layer_weights(self) -> int:
        """In one layer's matrices."""
        return self.hidden * (sum(self.qkv_widths) + self.qkv_widths[0] + 3 * self.intermediate)

    @property
    def head_cost_in_layers(self) -> float:
        return self.vocabulary * self.hidden / self.layer_weights

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size
