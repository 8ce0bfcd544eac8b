"""The arguments of one `train` call. Imports no TensorFlow."""

import dataclasses
import functools
import inspect
import os
import types
from typing import Self

from mql_tf.config.fields import Settings, SettingValue, select_fields
from mql_tf.config.hyperparameters import TrainConfig
from mql_tf.models import registry
from mql_tf.models.registry import ModelReference
from trainers.job.options import RuntimeOptions

_FLAG_CLASSES = (RuntimeOptions, TrainConfig, *(s.config_class for s in registry.MODELS.values()))


@dataclasses.dataclass(frozen=True)
class TrainArguments:
    """Unresolved arguments, which `Job.create` resolves against a preset or a stored run."""

    data: str | os.PathLike[str]
    model: ModelReference
    out: str | os.PathLike[str]
    settings: Settings = dataclasses.field(default_factory=dict)
    worker_count: int = 1
    gpus_per_worker: int = 0

    def __post_init__(self) -> None:
        user_settings = {name: value for name, value in self.settings.items() if value is not None}
        object.__setattr__(self, "settings", types.MappingProxyType(user_settings))

    @property
    def replica_count(self) -> int:
        """The cluster's, from which the default `batch_scale` is derived."""
        return self.worker_count * max(1, self.gpus_per_worker)

    @functools.cached_property
    def options(self) -> RuntimeOptions:
        return RuntimeOptions(**select_fields(RuntimeOptions, self.settings))

    @property
    def overrides(self) -> Settings:
        """The hyperparameters among `settings`."""
        options = select_fields(RuntimeOptions, self.settings)
        return {name: value for name, value in self.settings.items() if name not in options}

    def replace_settings(self, **changes: SettingValue) -> Self:
        return dataclasses.replace(self, settings={**self.settings, **changes})

    def redirect_output(self, directory: str) -> Self:
        """Returns the arguments that resume the job in `directory`."""
        return dataclasses.replace(self.replace_settings(overwrite=False), out=directory)

    def to_flags(self) -> list[str]:
        """Returns the equivalent flags of `mql train`."""
        model = self.model
        if not isinstance(model, str):
            model = f"{inspect.getfile(model)}:{model.__name__}"
        flags = [f"--data={self.data}", f"--model={model}", f"--out={self.out}"]
        for name, value in self.settings.items():
            has_flag = any(select_fields(cls, {name: value}) for cls in _FLAG_CLASSES)
            flags.append(f"--{name}={value}" if has_flag else f"--model_option={name}={value!r}")
        return flags
