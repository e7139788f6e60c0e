"""What the sections of a job have in common, and the types of their values."""

import os
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationInfo, field_validator

# What torch and NumPy take as a whole number, and the range of fp32.
_LARGEST = {int: 2**63 - 1, float: 1e38}
_ONLY_COMPARED = ("clip_norm",)


def split_commas(value: Any) -> Any:
    if isinstance(value, int):
        return [value]
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


def _not_a_decimal(value: Any) -> Any:
    if isinstance(value, float):  # `1.10` would name the folder 1.1
        raise ValueError("a name that looks like a number needs quotes")
    return value


Text = Annotated[str, Field(min_length=1), BeforeValidator(_not_a_decimal)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Interval = PositiveInt | Annotated[float, Field(gt=0, lt=1)]  # steps, or a fraction of them
Seconds = Annotated[float, Field(gt=0, le=2**32)]  # clocks count nanoseconds in 63 bits
Ranks = Annotated[int, Field(ge=1, le=2**20)]
AutoRanks = Literal["auto"] | Ranks
Counts = Annotated[list[PositiveInt], BeforeValidator(split_commas)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        validate_assignment=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _plain_values(cls, value: Any, info: ValidationInfo) -> Any:
        # pydantic would read `rank: yes` as 1.
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError("this key is not a switch")
        if isinstance(value, list):
            return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("*")
    @classmethod
    def _within_range(cls, value: Any, info: ValidationInfo) -> Any:
        for each in value if isinstance(value, list | tuple) else [value]:
            if type(each) in _LARGEST and abs(each) > _LARGEST[type(each)] and info.field_name not in _ONLY_COMPARED:
                raise ValueError(f"it should be at most {_LARGEST[type(each)]:,}")
        return value
