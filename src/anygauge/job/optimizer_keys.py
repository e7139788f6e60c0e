"""The keys of `optimizer`."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from anygauge.job.section import Fraction, Section, Text, split_commas

_OF_MUON = ("muon_momentum", "muon_nesterov", "muon_steps", "muon_coefficients", "muon_rms", "muon_positions")


def _triples(value: Any) -> Any:
    listed = value if isinstance(value, list | tuple) else []
    if not listed or not all(isinstance(each, list | tuple) and len(each) == 3 for each in listed):
        raise ValueError("write a list with three numbers for each iteration, such as [[3.4445, -4.775, 2.0315]]")
    return value


Coefficients = Annotated[list[tuple[float, float, float]], BeforeValidator(_triples)]


class ParamGroup(Section):
    match: Annotated[list[Text], BeforeValidator(split_commas), Field(min_length=1)]
    lr: NonNegativeFloat | None = None
    lr_scale: Annotated[float, Field(ge=0, le=1e12)] | None = None
    min_lr: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat | None = None
    frozen: bool = False

    def peak(self, usual: float) -> float:
        return self.lr if self.lr is not None else usual * (1.0 if self.lr_scale is None else self.lr_scale)

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "match" not in given or not given.keys() <= cls.model_fields.keys():
            raise ValueError(f"a group is a mapping with match, and any of {', '.join(list(cls.model_fields)[1:])}")
        return given

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.lr is not None and self.lr_scale is not None:
            raise ValueError("a group takes lr or lr_scale, not both")
        if self.frozen and {self.lr, self.lr_scale, self.min_lr, self.weight_decay} != {None}:
            raise ValueError("a frozen group takes no rate and no weight decay")
        return self


class OptimizerSection(Section):
    kind: Text = "adamw"
    """`adamw`, [`muon`](optimizers.md#muon), or [a function from `--code`](extending.md#your-own-code)."""
    lr: NonNegativeFloat = 1e-4
    """The peak learning rate."""
    betas: Annotated[tuple[Fraction, Fraction], BeforeValidator(split_commas)] = (0.9, 0.999)
    """Decay rates of AdamW's two moments."""
    eps: PositiveFloat = 1e-8
    """Added to the denominator of AdamW's update."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay."""
    decay_norms: bool = False
    """Decay norms, biases and the other vectors too, and not only the matrices."""
    clip_norm: NonNegativeFloat | None = 1.0
    """The largest gradient norm. `0` or `null` switches clipping off."""
    param_groups: list[ParamGroup] = []
    """Tensors, chosen by name, that are frozen or have [their own rate or decay](optimizers.md#parameter-groups)."""
    muon_momentum: Fraction = 0.95
    """The decay rate of Muon's momentum."""
    muon_nesterov: bool = True
    """Use Nesterov's form of that momentum."""
    muon_steps: Annotated[int, Field(gt=0, lt=100)] = 5
    """Newton-Schulz iterations in each update."""
    muon_coefficients: Coefficients = [(3.4445, -4.775, 2.0315)]
    """`[a, b, c]` for each iteration, which maps a singular value s to a s + b s^3 + c s^5. The last is repeated."""
    muon_rms: Annotated[float, Field(gt=0, le=1e6)] | None = 0.2
    """Scale each update to about this RMS; 0.2 matches AdamW's. `null` scales by `sqrt(max(1, rows / columns))`."""
    muon_positions: bool = False
    """Give Muon a table of learned positions too, as Megatron does."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        for key in _OF_MUON:
            if self.kind != "muon" and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"optimizer.{key} is Muon's: set optimizer.kind=muon, or leave it out")
        for group in self.param_groups:
            if group.lr and not self.lr:
                raise ValueError("optimizer.param_groups needs optimizer.lr above 0: freeze the others with a group")
            if (group.min_lr or 0) > group.peak(self.lr):
                raise ValueError(f"in optimizer.param_groups, the min_lr of {group.match[0]} is above its lr: lower it")
        return self
