"""A training run on disk. docs/formats.md describes the directory."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from mql_tf.config.fields import diff_settings, select_fields
from mql_tf.config.hyperparameters import ModelConfig, TrainConfig
from mql_tf.data.dataset import ANSWER_VECTORS_NAME, Dataset
from mql_tf.data.metadata import DatasetMetadata
from mql_tf.errors import MqlError, format_list
from mql_tf.io import directories, files, manifests, staging
from mql_tf.models import registry
from mql_tf.models.base import VideoQaModel
from mql_tf.models.keras_trainer import ModelMetadata

MANIFEST_NAME = "run.json"
STATUS_NAME = "status.json"
CHECKPOINT_DIRECTORY = "checkpoints"
ADAPTED_WEIGHTS_NAME = "adapted.npz"
TRAINING_VIDEOS_NAME = "training_videos.json"
_CHECKPOINT_NAME = re.compile(r"(step|best)-\d+")
_CHECKPOINT_PREFIX = "variables"


def get_directory_name(directory: str) -> str:
    return os.path.basename(directory and os.path.abspath(directory))


@dataclasses.dataclass(frozen=True)
class RunStatus:
    """A run's progress. It is written after the checkpoints that it references."""

    step: int = 0
    latest: str | None = None  # Weights and Adam's state, for resuming.
    best: str | None = None  # The weights with the best validation accuracy.
    history: tuple[dict[str, Any], ...] = ()  # One entry per validation.
    finished: bool = False
    unreferenced: tuple[str, ...] = ()  # Checkpoints that are being written or deleted.

    @property
    def best_entry(self) -> dict[str, Any]:
        """The first entry with the highest accuracy. Step 0 ranks last in ties."""
        return max(self.history, key=lambda entry: (entry["val_accuracy"], entry["step"] > 0))

    @property
    def checkpoint_names(self) -> set[str]:
        """Every checkpoint that the run may have on disk."""
        return {name for name in (self.latest, self.best, *self.unreferenced) if name}


@dataclasses.dataclass(frozen=True)
class TrainingVideos:
    """The videos that a run and its `init_from` ancestors trained on."""

    ids: frozenset[str] = frozenset()
    is_complete: bool = True  # False if any of the runs has format 1 or 2, which stored no IDs.


@dataclasses.dataclass(frozen=True)
class _RunManifest:
    model: str
    model_config: dict[str, Any]  # Its schema depends on `model`.
    train_config: TrainConfig
    origin: DatasetMetadata
    data_checksum: str
    preset: str | None
    init_from: str | None
    data_directory: str | None = None


_FORMAT = manifests.ManifestFormat(
    _RunManifest,
    migrations=[
        manifests.use_defaults,
        lambda content: content | {"preset": None, "init_from": None},
    ],
)


@dataclasses.dataclass(frozen=True)
class Run:
    directory: str
    model: str
    model_config: ModelConfig
    train_config: TrainConfig
    origin: DatasetMetadata
    data_checksum: str
    preset: str | None  # `preset` and `init_from` are None in formats 1 and 2.
    init_from: str | None = ""  # The run that this one fine-tunes.
    data_directory: str | None = None  # The dataset's path at training time, if it is recorded.

    def __post_init__(self) -> None:
        directories.validate_checkpoint_path(self.directory)

    @staticmethod
    def exists(directory: files.PathLike) -> bool:
        staging.complete_pending_commit(directory)
        return bool(files.gfile.exists(files.join_path(directory, MANIFEST_NAME)))

    @classmethod
    def open(cls, directory: files.PathLike, model: registry.ModelReference | None = None) -> Run:
        """Reads the manifest. A custom model's code is imported only if `model` names it."""
        if not cls.exists(directory):
            raise MqlError(
                f"{directory} is not a run (it has no {MANIFEST_NAME}). Run `mql train`."
            )
        manifest = _FORMAT.read_file(path := files.join_path(directory, MANIFEST_NAME))
        if model is not None and (name := registry.register_model(model)) != manifest.model:
            raise MqlError(f"{directory} is a run of {manifest.model}, not of {name}.")
        spec = (registry.MODELS | registry.CUSTOM_MODELS).get(manifest.model)
        config_class = spec.config_class if spec else ModelConfig
        model_config = manifests.parse_json(manifest.model_config, config_class, path)
        fields: dict[str, Any] = vars(manifest) | {"model_config": model_config}
        return cls(os.fspath(directory), **fields)

    @property
    def name(self) -> str:
        return get_directory_name(self.directory)

    @property
    def settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self.model_config) | dataclasses.asdict(self.train_config)

    def read_all_settings(self) -> dict[str, Any]:
        """Returns `settings`, with those of a custom model whose class is not imported."""
        manifest = _FORMAT.read_file(files.join_path(self.directory, MANIFEST_NAME))
        return self.settings | manifest.model_config

    def open_dataset(self) -> Dataset:
        """Returns the dataset that the run was trained on, unless it has moved or changed."""
        with contextlib.suppress(MqlError):
            dataset = Dataset.open(self.data_directory) if self.data_directory else None
            if dataset and dataset.checksum == self.data_checksum:
                return dataset
        raise MqlError(f"The dataset of {self.directory} was not found unchanged. Pass --data.")

    def write_manifest(self) -> None:
        fields = vars(self) | {"model_config": dataclasses.asdict(self.model_config)}
        manifest = _RunManifest(**select_fields(_RunManifest, fields))
        _FORMAT.write_file(files.join_path(self.directory, MANIFEST_NAME), manifest)

    def read_status(self) -> RunStatus:
        path = files.join_path(self.directory, STATUS_NAME)
        return manifests.read_json(path, RunStatus) if files.gfile.exists(path) else RunStatus()

    def read_training_videos(self, dataset: Dataset | None = None) -> TrainingVideos:
        """Returns the stored IDs or, for formats 1 and 2, `dataset`'s if its checksum matches."""
        path = files.join_path(self.directory, TRAINING_VIDEOS_NAME)
        if files.gfile.exists(path):
            return manifests.read_json(path, TrainingVideos)
        if dataset and dataset.checksum == self.data_checksum:
            return TrainingVideos(frozenset(dataset.get_video_ids("train")))
        return TrainingVideos(is_complete=False)

    def write_training_videos(self, videos: TrainingVideos) -> None:
        content = {"is_complete": videos.is_complete, "ids": sorted(videos.ids)}
        files.write_json(files.join_path(self.directory, TRAINING_VIDEOS_NAME), content)

    def read_answer_vectors(self) -> np.ndarray:
        return files.read_array(files.join_path(self.directory, ANSWER_VECTORS_NAME))

    def write_status(self, status: RunStatus) -> None:
        files.write_json(files.join_path(self.directory, STATUS_NAME), dataclasses.asdict(status))

    def get_checkpoint_prefix(self, name: str) -> str:
        return files.join_path(self.directory, CHECKPOINT_DIRECTORY, name, _CHECKPOINT_PREFIX)

    def list_checkpoint_files(self, names: Iterable[str]) -> list[str]:
        """Returns the files of the checkpoints `names`, relative to the run's directory."""
        root = files.join_path(self.directory, CHECKPOINT_DIRECTORY)
        return [
            f"{CHECKPOINT_DIRECTORY}/{name}/{file_name}"
            for name in filter(_CHECKPOINT_NAME.fullmatch, names)
            for file_name in files.list_directory(files.join_path(root, name))
            if file_name.startswith(_CHECKPOINT_PREFIX)
        ]

    def create_model(self, precision: str = "float32") -> VideoQaModel:
        """Returns the model with randomly initialized weights."""
        model_class = registry.get_model_class(self.model)
        model = model_class(self.model_config, self.origin.shape, precision)
        model.metadata = ModelMetadata(self.model, self.origin, self.train_config.label_smoothing)
        return model

    def create_symbolic_model(self, precision: str = "float32") -> VideoQaModel:
        """Returns the model with symbolic weights, which take no memory, for stateless calls."""
        if self.model not in registry.MODELS:  # Some stock layers cache tensors when built.
            return self.create_model(precision)
        with tf.Graph().as_default():
            return self.create_model(precision)

    def read_best_weights(self) -> dict[str, np.ndarray]:
        """Returns the best checkpoint's weights, keyed by variable path."""
        with self._open_best_checkpoint() as reader:
            return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}

    def count_parameters(self) -> int:
        with self._open_best_checkpoint() as reader:
            return sum(map(math.prod, reader.get_variable_to_shape_map().values()))

    @contextlib.contextmanager
    def _open_best_checkpoint(self) -> Iterator[Any]:
        checkpoint_name = self.read_status().best
        if checkpoint_name is None:
            raise MqlError(
                f"{self.directory} has no validated checkpoint yet. Run `mql train` again."
            )
        prefix = self.get_checkpoint_prefix(checkpoint_name)
        try:
            yield tf.compat.v1.train.NewCheckpointReader(prefix)
        except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
            raise MqlError(f"The checkpoint {prefix} cannot be read: {error}") from None

    def restore_adapted_weights(self, model: VideoQaModel, answer_vectors: np.ndarray) -> None:
        """Restores the weights computed from the training data, and sets the answer vectors."""
        path = files.join_path(self.directory, ADAPTED_WEIGHTS_NAME)
        stored_weights = files.read_arrays(path) if files.gfile.exists(path) else {}
        for variable in model.adapted_weights:
            if variable.path in stored_weights:
                variable.assign(stored_weights[variable.path])
            elif variable.name == "word_centre":  # Not stored in formats 1 and 2.
                model.classifier.adapt_to_answers(self.read_answer_vectors())
            else:
                raise MqlError(
                    f"{self.directory} has no {variable.path}. Use that run's hyperparameters."
                )
        model.classifier.set_answer_vectors(answer_vectors)

    def load_model(self) -> VideoQaModel:
        """Returns the model with its best weights, in float32 without GPU-only ops."""
        model, weights = self.create_model(), self.read_best_weights()
        temperature = self.read_status().best_entry.get("temperature", 1.0)  # Format 1 has none.
        model.metadata = dataclasses.replace(model.metadata, temperature=temperature)
        self.restore_adapted_weights(model, self.read_answer_vectors())
        if Run.open(self.directory) != self:
            raise MqlError(
                f"{self.directory} was replaced while it was read. Run the command again."
            )
        shapes = {path: weight.shape for path, weight in weights.items()}
        if changes := diff_settings(shapes, model.checkpoint_shapes):
            raise MqlError(
                f"The weights in {self.directory} do not match the code of {self.model}. "
                f"Their shapes are:\n{format_list(changes)}"
            )
        for variable in model.checkpointed_weights:
            variable.assign(weights.pop(variable.path).reshape(variable.shape))
        return model
