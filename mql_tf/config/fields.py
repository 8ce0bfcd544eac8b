"""Dataclass fields with help text and range metadata, shared by flags and validation."""

import dataclasses
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

from mql_tf.errors import MqlError

type SettingValue = str | float | os.PathLike[str] | None
type Settings = Mapping[str, Any]  # By field name. `validate_fields` checks the values' types.

_ACCEPTED_TYPES: dict[type, Any] = {
    bool: numbers.Integral,
    int: numbers.Integral,
    float: numbers.Real,
    str: str | os.PathLike,
}


def define_field(
    default: Any,
    description: str,
    minimum: float = -math.inf,
    maximum: float = math.inf,
    choices: tuple[str, ...] = (),
) -> Any:
    metadata = {"help": description, "range": (minimum, maximum), "choices": choices}
    return dataclasses.field(default=default, metadata=metadata)


def validate_fields(config: Any) -> None:
    """Converts each `define_field` field to its default's type, and checks its range or choices."""
    for field in filter(lambda field: field.metadata, dataclasses.fields(config)):
        value_type: type = type(field.default)
        value = getattr(config, field.name)
        if isinstance(value, float) and value.is_integer() and value_type is int:
            value = int(value)
        if not isinstance(value, _ACCEPTED_TYPES[value_type]):
            raise MqlError(f"--{field.name} must be of type {value_type.__name__}, not {value!r}.")
        object.__setattr__(config, field.name, value := value_type(value))
        choices, (minimum, maximum) = field.metadata["choices"], field.metadata["range"]
        if choices and value not in choices:
            raise MqlError(f"--{field.name} must be one of {', '.join(choices)}, not {value!r}.")
        if not isinstance(value, str) and not minimum <= value <= maximum:
            range_text = f"from {minimum} to {maximum}"
            if maximum == math.inf:
                range_text = f"at least {minimum}"
            raise MqlError(f"--{field.name} must be {range_text}, not {value}.")


def select_fields(config_class: type, settings: Settings) -> dict[str, Any]:
    """Returns the items of `settings` that are fields of `config_class`."""
    names = {field.name for field in dataclasses.fields(config_class)}
    return {name: value for name, value in settings.items() if name in names}


def diff_settings(actual: Settings, expected: Settings) -> list[str]:
    """Returns a `name: actual, not expected` line for each setting that differs."""
    return [
        f"{name}: {actual.get(name)}, not {expected.get(name)}"
        for name in {**actual, **expected}
        if actual.get(name) != expected.get(name)
    ]
