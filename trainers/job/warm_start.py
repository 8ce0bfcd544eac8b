"""Fine-tuning: initializes a model from another run's best weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from mql_tf.config.fields import select_fields
from mql_tf.data.metadata import DatasetMetadata
from mql_tf.errors import MqlError
from mql_tf.models import registry
from mql_tf.models.base import VideoQaModel
from mql_tf.runs.run import Run

# The model settings that change neither the weight shapes nor the output at inference.
_TRAINING_SETTINGS = (
    *("dropout", "feature_dropout", "video_dropout", "word_dropout", "inner_dropout"),
    *("state_dropout", "feature_noise", "separation", "carry"),
)


def get_inherited_settings(source: Run, model: str) -> dict[str, Any]:
    """Returns the architecture settings of `source`, except either spec's `fixed_settings`."""
    spec, source_spec = registry.get_model_spec(model), registry.get_model_spec(source.model)
    excluded_names = {*_TRAINING_SETTINGS, *spec.fixed_settings, *source_spec.fixed_settings}
    settings = select_fields(spec.config_class, vars(source.model_config))
    return {name: value for name, value in settings.items() if name not in excluded_names}


def extend_vocabulary(metadata: DatasetMetadata, answers: Sequence[str]) -> DatasetMetadata:
    """Appends the `answers` that `metadata` lacks, preserving the existing label indices."""
    merged_answers = list(dict.fromkeys([*metadata.answers, *answers]))
    shape = dataclasses.replace(metadata.shape, answers=len(merged_answers))
    return dataclasses.replace(metadata, answers=merged_answers, shape=shape)


def extend_answer_vectors(vectors: np.ndarray, source: Run, answers: Sequence[str]) -> np.ndarray:
    """Appends the source's vectors of the answers that `extend_vocabulary` appended."""
    label_by_answer = {answer: label for label, answer in enumerate(source.origin.answers)}
    labels = [label_by_answer[answer] for answer in answers[len(vectors) :]]
    return np.concatenate([vectors, source.read_answer_vectors()[labels]])


def copy_weights(source: Run, model: VideoQaModel, answers: Sequence[str]) -> None:
    """Copies the trainable weights. Answers are matched by text; new answers stay initialized.

    `answers` is the vocabulary of `model`, which includes that of `source`.
    """
    weights = source.read_best_weights()
    label_by_answer = {answer: label for label, answer in enumerate(answers)}
    labels = [label_by_answer[answer] for answer in source.origin.answers]
    classifier_paths = {variable.path for variable in model.classifier.dense.weights}
    for variable in model.checkpointed_weights:
        path = variable.path
        value, initial_value = weights.get(path), np.atleast_1d(variable.numpy())
        fixed_axes = slice(-1 if path in classifier_paths else None)
        if value is None or value.shape[fixed_axes] != initial_value.shape[fixed_axes]:
            actual_shape = "missing" if value is None else value.shape
            raise MqlError(
                f"--init_from {source.directory} ({source.model}) is incompatible: {path} "
                f"is {actual_shape}, expected {initial_value.shape}. "
                "Use that run's model, preset and layer sizes."
            )
        if not np.isfinite(value).all():
            raise MqlError(f"--init_from {source.directory}: {path} has non-finite values.")
        if path in classifier_paths:
            initial_value[..., labels] = value
            value = initial_value
        variable.assign(np.reshape(value, variable.shape))
