"""The hyperparameter flags of `train` and `compare`, with each preset's values in their help."""

import ast
import collections
import contextlib
from collections.abc import Collection
from typing import Any

from mql_tf.config import hyperparameters
from mql_tf.config.fields import Settings
from mql_tf.errors import MqlError
from mql_tf.models import registry
from trainers.cli.flag_set import FlagSet

_GROUPS = {
    "Optimization": hyperparameters.TrainConfig,
    "All models": hyperparameters.ModelConfig,
    "Tree models": hyperparameters.TreeConfig,
    "Multi-question models": hyperparameters.MultiQuestionConfig,
    "Models with regions": hyperparameters.RegionConfig,
    "mql and sql": hyperparameters.MqlConfig,
}


def define_hyperparameter_flags(
    flags: FlagSet, exclude: Collection[str] = (), accept_lists: bool = False
) -> None:
    values = {preset: _get_preset_values(preset) for preset in ("default", "paper")}
    for title, config_class in _GROUPS.items():
        flags.start_group(title)
        for name in flags.add_fields(config_class, exclude=exclude):
            default, paper = (_format_values(values[preset][name]) for preset in values)
            label = "Both presets" if default == paper else f"Default: {default}. Paper"
            flags.values[name].help += f" {label}: {paper}."
            if accept_lists:
                flags.accept_value_list(name)
    flags.start_group("Custom models")
    flags.add_flag("model_option", "NAME=VALUE for a field of its config_class. Repeatable.", list)


def expand_model_options(flag_values: Settings) -> dict[str, Any]:
    """Expands `model_option` into settings, parsing each value as a literal or a string."""
    settings = {name: value for name, value in flag_values.items() if name != "model_option"}
    for option in flag_values.get("model_option", ()):
        name, has_value, value = option.partition("=")
        if not has_value or name in settings:
            raise MqlError(f"--model_option takes NAME=VALUE, once per name. Got {option!r}.")
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value)
        settings[name] = value
    return settings


def _get_preset_values(preset: str) -> dict[str, dict[str, Any]]:
    """Returns the values of `preset`, keyed by setting name, then by model name."""
    values: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for model in registry.MODELS:
        for config in registry.resolve_hyperparameters(model, preset):
            for name, value in vars(config).items():
                values[name][model] = value
    return values


def _format_values(value_by_model: dict[str, Any]) -> str:
    """Returns the most frequent value, then the other values with their models."""
    models_by_value = collections.defaultdict(list)
    for model, value in value_by_model.items():
        models_by_value[str(value).lower()].append(model)
    most_frequent, *other_values = sorted(models_by_value, key=lambda v: -len(models_by_value[v]))
    exceptions = (f"{value} for {', '.join(models_by_value[value])}" for value in other_values)
    return "; ".join([most_frequent, *exceptions])
