"""What all sections of the YAML share."""

from __future__ import annotations

import contextlib
import typing
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from trainprobe.errors import TrainprobeError


class SettingError(TrainprobeError):
    """The message follows the key. The file and line go before it, where they are known."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"`{key}` {problem}")
        self.key = key


class SettingErrors(TrainprobeError):
    def __init__(self, errors: list[SettingError]) -> None:
        super().__init__("\n".join(map(str, errors)))
        self.errors = errors


def refuse_all(errors: Iterable[SettingError]) -> None:
    if listed := list(errors):
        raise SettingErrors(listed)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _whole(value: Any) -> Any:
    """Also 1e6."""
    with contextlib.suppress(ValueError):
        if isinstance(value, str) and "e" in value.lower():
            return float(value)
    return _not_boolean(value)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Integer = Annotated[int, Field(lt=1 << 48), BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=0, lt=1 << 48), BeforeValidator(_whole)]
Positive = Annotated[int, Field(gt=0, lt=1 << 31), BeforeValidator(_whole)]
Seed = Annotated[int, Field(ge=0, lt=1 << 32), BeforeValidator(_whole)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
PositiveAmount = Annotated[float, Field(gt=0), BeforeValidator(_not_boolean)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_boolean)]
Texts = Annotated[list[str], BeforeValidator(_listed)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _choices_in_any_case(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = dict(values)
        for name in values.keys() & cls.model_fields.keys():
            for choice in _choices(cls.model_fields[name].annotation):
                if str(values[name]).strip().lower() == str(choice).lower():
                    values[name] = choice
        return values

    def problems(self) -> Iterator[SettingError]:
        """Those between keys whose values are each valid. A pydantic validator would stop at the first."""
        return iter(())


def _choices(annotation: Any) -> list[Any]:
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        return list(arguments)
    return [choice for argument in arguments for choice in _choices(argument)]
