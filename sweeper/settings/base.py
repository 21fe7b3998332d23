"""Defines the base class and the duration type that every part of the `sweeper:` section uses."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    ValidationInfo,
    field_validator,
    model_validator,
)

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d*)?(?:e[+-]?\d+)?|\.\d+)\s*(ms|s|m|h|d)\s*"


def seconds(value: object) -> float:
    """Read `30s`, `5m` or `1h30m`. A bare number is refused: 5 could be seconds or minutes."""
    text = str(value).strip()
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise ValueError(f"{value!r} is not a duration. Write a number with a unit, such as 30s, 5m or 2h")
    return float(sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(_PART, text)))


Duration = Annotated[float, BeforeValidator(seconds), PlainSerializer(lambda value: f"{value}s")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def from_stored(cls, record: dict[str, Any]) -> Self:
        """Read settings from a sweep folder, ignoring those that a later release may have added."""
        return cls.model_validate(record, context="stored")

    @model_validator(mode="before")
    @classmethod
    def _drop_unknown_if_stored(cls, value: object, info: ValidationInfo) -> object:
        if info.context == "stored" and isinstance(value, dict):
            return {key: item for key, item in value.items() if key in cls.model_fields}
        return value

    @field_validator("*", mode="wrap")
    @classmethod
    def _no_truth_as_number(cls, value: object, check: Callable[[object], object]) -> object:
        """Refuse a boolean for a number, so that `budget_usd: yes` is not one dollar."""
        checked = check(value)
        if isinstance(value, bool) and type(checked) in (int, float):
            raise ValueError(f"{str(value).lower()} is not a number")
        return checked
