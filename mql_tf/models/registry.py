"""The models by name. Imports no TensorFlow, so that flags can be defined from it."""

import dataclasses
import functools
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from mql_tf.config.fields import Settings, select_fields
from mql_tf.config.hyperparameters import (
    ModelConfig,
    MqlConfig,
    MultiQuestionConfig,
    MultiRegionConfig,
    RegionConfig,
    TrainConfig,
    TreeConfig,
)
from mql_tf.errors import MqlError
from mql_tf.models import presets

if TYPE_CHECKING:
    from mql_tf.models.base import VideoQaModel

type ModelReference = str | type[VideoQaModel]  # A name, `FILE.py:CLASS`, or the class.


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    implementation: ModelReference  # For a built-in model, `module:class` under mql_tf.models.
    config_class: type[ModelConfig]
    presets: Mapping[str, Settings]
    fixed_settings: Settings = dataclasses.field(default_factory=dict)


MODELS = {
    "htreemn": ModelSpec("htreemn:HTreeMN", TreeConfig, presets.TREE),
    "htreemn_noh": ModelSpec("htreemn:HTreeMNNoH", TreeConfig, presets.TREE),
    "treemn": ModelSpec("htreemn:TreeMN", TreeConfig, presets.TREE),
    "mql": ModelSpec("mql:Mql", MqlConfig, presets.MQL),
    "sql": ModelSpec("mql:Mql", MqlConfig, presets.SQL, {"set_size": 1}),
    "simple": ModelSpec("simple:Simple", ModelConfig, presets.HTREEMN_BASELINE),
    "e_sa": ModelSpec("e_sa:ESa", ModelConfig, presets.HTREEMN_BASELINE),
    "e_ss": ModelSpec("e_ss:ESs", ModelConfig, presets.HTREEMN_BASELINE),
    "san": ModelSpec("san:San", RegionConfig, presets.MQL_BASELINE),
    "san_mql": ModelSpec("san:SanMql", MultiRegionConfig, presets.JOINED),
    "mlan": ModelSpec("mlan:Mlan", ModelConfig, presets.MQL_BASELINE),
    "mlan_mql": ModelSpec("mlan:MlanMql", MultiQuestionConfig, presets.JOINED),
    "r_stan": ModelSpec("r_stan:RStan", RegionConfig, presets.MQL_BASELINE),
    "r_stan_mql": ModelSpec("r_stan:RStanMql", MultiRegionConfig, presets.JOINED),
}
# By class name. Only `register_model` adds to it, so a stored name never causes an import.
CUSTOM_MODELS: dict[str, ModelSpec] = {}


def register_model(model: ModelReference) -> str:
    """Registers `model` and returns its name. A `FILE.py:CLASS` reference is imported."""
    if isinstance(model, str) and ":" not in model:
        get_model_spec(model)
        return model
    from mql_tf.models.base import VideoQaModel

    model_class: object = model
    if isinstance(model, str):
        path, _, class_name = model.rpartition(":")
        model_class = getattr(_import_file(os.path.abspath(path)), class_name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, VideoQaModel)):
        raise MqlError(f"The model {model} is not a subclass of mql_tf.VideoQaModel.")
    builtin_names = {get_model_class(name): name for name in reversed(MODELS)}
    if model_class in builtin_names:
        return builtin_names[model_class]
    if model_class.__name__ in MODELS:
        raise MqlError(f"Class name {model_class.__name__} conflicts with a built-in model.")
    config_class = model_class.config_class
    for base in model_class.__mro__:
        if not issubclass(config_class, base_config := vars(base).get("config_class", object)):
            raise MqlError(f"{config_class.__name__} must be a subclass of {base_config.__name__}.")
    # `model_class` inherits the presets of its first built-in base class, or else of a baseline.
    is_multi_question = issubclass(config_class, MultiQuestionConfig)
    base_names = [builtin_names[base] for base in model_class.__mro__ if base in builtin_names]
    base_name = next(iter(base_names), "mlan_mql" if is_multi_question else "simple")
    # A default that the user's config class declares takes precedence over the presets.
    user_classes = [c for c in config_class.__mro__ if not c.__module__.startswith("mql_tf.")]
    model_presets = {
        name: {k: v for k, v in preset.items() if not any(k in vars(c) for c in user_classes)}
        for name, preset in MODELS[base_name].presets.items()
    }
    CUSTOM_MODELS[model_class.__name__] = ModelSpec(model_class, config_class, model_presets)
    return model_class.__name__


@functools.cache
def _import_file(path: str) -> object:
    """Imports `path` with its directory on `sys.path`, so that it can import sibling modules."""
    directory, file_name = os.path.split(path)
    module_name = f"mql_model_{file_name.removesuffix('.py')}"
    spec = importlib.util.spec_from_file_location(module_name, path)
    if not (os.path.isfile(path) and spec and spec.loader):
        raise MqlError(f"{path} is not a Python file. A custom model is given as FILE.py:CLASS.")
    sys.path.append(directory)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def get_model_spec(name: str) -> ModelSpec:
    if spec := MODELS.get(name) or CUSTOM_MODELS.get(name):
        return spec
    raise MqlError(
        f"There is no model {name!r} among {', '.join(MODELS)}. If it is a custom model, name its "
        f"code: --model FILE.py:{name}."
    )


def get_model_class(name: str) -> type[VideoQaModel]:
    implementation = get_model_spec(name).implementation
    if not isinstance(implementation, str):
        return implementation
    model_class: type[VideoQaModel] = pkgutil.resolve_name(f"mql_tf.models.{implementation}")
    return model_class


def resolve_hyperparameters(
    name: str,
    preset: str = "default",
    overrides: Settings | None = None,
    training_question_count: int = 0,
    has_states: bool = False,
) -> tuple[ModelConfig, TrainConfig]:
    """Returns a preset with `overrides` applied.

    Given `training_question_count`, the default preset is adjusted for a small dataset, and
    given `has_states`, for a dataset with question states.
    """
    spec, overrides = get_model_spec(name), dict(overrides or {})
    if preset not in spec.presets:
        raise MqlError(f"There is no preset {preset!r}. Choose from {', '.join(spec.presets)}.")
    for key, value in overrides.items():
        if not any(select_fields(c, {key: value}) for c in (spec.config_class, TrainConfig)):
            raise MqlError(f"--{key} is not a setting of {name}.")
        if key in spec.fixed_settings and spec.fixed_settings[key] != value:
            raise MqlError(f"--{key} is always {spec.fixed_settings[key]} for {name}.")
    settings = {**spec.presets[preset], **overrides, **spec.fixed_settings}
    uses_states = has_states and settings.get("use_states")
    if uses_states and preset == "default" and not issubclass(spec.config_class, MqlConfig):
        # Only the preset's values are replaced: not flags, or a custom config class's defaults.
        preset_names = spec.presets[preset].keys() - overrides.keys()
        settings |= {k: v for k, v in presets.STATE_OVERRIDES.items() if k in preset_names}
    fields = select_fields(spec.config_class, settings)
    if name in MODELS:
        model_config = spec.config_class(**fields)
    else:  # Plain dataclass fields need the same type conversion as in `Run.open`.
        from mql_tf.io import manifests

        model_config = manifests.parse_json(fields, spec.config_class, f"A setting of {name}")
    if training_question_count and preset == "default":
        sizes = getattr(model_config, "set_size", 1), training_question_count
        settings |= presets.get_small_dataset_overrides(spec.presets[preset], *sizes) | overrides
    return model_config, TrainConfig(**select_fields(TrainConfig, settings))
