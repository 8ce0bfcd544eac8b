"""`compile`, `fit`, `evaluate` and `predict` for batches of `(Inputs, Targets)`."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from mql_tf.data.batch import Batch, Targets
from mql_tf.data.metadata import DatasetMetadata
from mql_tf.layers.transformer_block import MASKED_LOGIT
from mql_tf.models import losses
from mql_tf.models.outputs import ModelOutputs


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    """The model name, dataset metadata and calibration that `fit` and `export_model` read."""

    name: str  # The `--model` value, or a custom model's class name.
    dataset: DatasetMetadata  # Its `answers` name the columns of the logits.
    label_smoothing: float = 0.0
    temperature: float = 1.0  # Fitted on validation data by `mql train`.
    has_custom_loss: bool = False  # Whether it was last trained without `label_smoothing`.

    def get_calibration(self, has_choices: bool) -> tuple[float, float]:
        """Returns the label smoothing and temperature for `calibration.compute_probabilities`.

        They apply only to the training question type: open-ended or multiple choice.
        """
        if has_choices != bool(self.dataset.shape.choices):
            return 0.0, 1.0
        return 0.0 if self.has_custom_loss else self.label_smoothing, self.temperature


class KerasTrainer(keras.Model):
    """Trains on the loss of `mql train`, unless `compile` is passed `loss`.

    A custom `loss` and all `metrics` take one integer label per question and the logits.
    """

    metadata: ModelMetadata

    def compile(self, optimizer: Any = "adam", loss: Any = None, **kwargs: Any) -> None:
        if kwargs.get("metrics") is None:
            kwargs["metrics"] = [keras.metrics.SparseCategoricalAccuracy("accuracy")]
        self.supports_jit = False  # XLA has no ragged ops.
        super().compile(optimizer, loss, **kwargs)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Restores the optimizer of a `.keras` file, which Keras skips for a custom `compile`."""
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer:
            self.optimizer.build(self.trainable_variables)

    def train_step(self, batch: Batch) -> dict[str, tf.Tensor]:
        # Training invalidates the temperature.
        self.metadata = dataclasses.replace(
            self.metadata, temperature=1.0, has_custom_loss=self.loss is not None
        )
        with tf.GradientTape() as tape:
            loss = self.optimizer.scale_loss(self._run_batch(batch, training=True))
        variables = [variable.value for variable in self.trainable_weights]
        gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
        self.optimizer.apply(list(map(tf.convert_to_tensor, gradients)), self.trainable_weights)
        return dict(self.get_metrics_result())

    def test_step(self, batch: Batch) -> dict[str, tf.Tensor]:
        self._run_batch(batch, training=False)
        return dict(self.get_metrics_result())

    def predict_step(self, batch: Any) -> tf.Tensor:
        """Returns the logits for `batch`: `Inputs` or `(Inputs, Targets)`."""
        inputs = batch if hasattr(batch, "frames") else batch[0]
        logits = self(inputs, training=False)
        if inputs.choices is None:
            return logits
        # Batches are concatenated, so all are padded to the dataset's largest choice count.
        padding = tf.maximum(self.metadata.dataset.shape.choices - tf.shape(logits)[1], 0)
        return tf.pad(logits, [[0, 0], [0, padding]], constant_values=MASKED_LOGIT)

    def _run_batch(self, batch: Batch, training: bool) -> tf.Tensor:
        """Updates the metrics, and returns the mean loss per question."""
        inputs, targets = batch
        outputs: ModelOutputs = self(inputs, training=training, return_outputs=True)
        labels = _select_labels(outputs.logits, targets)
        question_count = losses.count_questions(targets)
        if self.loss is None:
            smoothing = self.metadata.label_smoothing if training else None
            loss = losses.compute_total_loss(outputs, targets, self.losses, smoothing)
            loss /= question_count
        else:
            has_label, valid_labels = tf.cast(labels >= 0, tf.float32), tf.maximum(labels, 0)
            loss = self.compute_loss(inputs, valid_labels, outputs.logits, has_label, training)
        for metric in self.metrics:
            if metric.name == "loss":
                metric.update_state(loss, sample_weight=question_count)
        self.compute_metrics(inputs, labels, outputs.logits)
        return loss


def _select_labels(logits: tf.Tensor, targets: Targets) -> tf.Tensor:
    """Returns each question's correct label with the highest logit; -1 if it has none."""
    labels = tf.pad(targets.labels.to_tensor(-1), [[0, 0], [0, 1]], constant_values=-1)
    label_logits = tf.gather(logits, tf.maximum(labels, 0), batch_dims=1)
    argmax_indices = tf.argmax(tf.where(labels >= 0, label_logits, tf.float32.min), 1)
    return tf.gather(labels, argmax_indices, batch_dims=1)
