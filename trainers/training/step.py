"""The training and validation steps, shared by all models and strategies.

They keep no counters in variables: the global step is an argument and metric totals are returned.
Under parameter servers, `compute_gradients` runs on workers and `apply_update` on servers.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import numpy as np
import tensorflow as tf

from mql_tf.config.hyperparameters import TrainConfig
from mql_tf.data.batch import Batch
from mql_tf.layers.tensor_ops import set_static_shape
from mql_tf.models import calibration, losses
from mql_tf.models.base import VideoQaModel
from trainers.training.state import TrainState

_DROPOUT_STREAM = 2**32  # Separates dropout seeds from shuffle seeds.


class MetricTotals(NamedTuple):
    loss: float = 0.0
    correct_count: float = 0.0
    question_count: float = 0.0

    def add_values(self, values: Iterable[float]) -> MetricTotals:
        return MetricTotals(*(a + float(b) for a, b in zip(self, values, strict=True)))


VALIDATION_TOTAL_COUNT = len(MetricTotals._fields) + len(calibration.TEMPERATURES)


@dataclasses.dataclass(frozen=True, eq=False)
class StepFunctions:
    """Calls `model` statelessly; its variables are never read."""

    model: VideoQaModel
    non_trainable_weights: Sequence[np.ndarray | tf.Tensor]
    config: TrainConfig
    jit_compile: bool = False  # Needs batches from `InputPipeline.with_buckets`.

    def train_step(
        self, state: TrainState, load_micro_batch: Callable[[tf.Tensor], Batch], step: tf.Tensor
    ) -> tf.Tensor:
        """Runs one replica's part of a synchronous step, and returns `apply_update`'s result.

        If compiled, the step is one XLA program, unless it must sum several batches' gradients.
        """
        replica_context = tf.distribute.get_replica_context()

        def run_step(
            functions: StepFunctions, load_batch: Callable[[tf.Tensor], Batch]
        ) -> tf.Tensor:
            metrics, *gradients = functions.compute_gradients(
                state.read_weights(), load_batch, step
            )
            totals = [metrics, *state.partition_gradients(gradients)]
            if replica_context.num_replicas_in_sync > 1:
                totals = replica_context.all_reduce("SUM", [tf.cast(x, tf.float32) for x in totals])
            return functions.apply_update(state, totals, step)

        if (
            not self.jit_compile
            or self.config.accumulate * replica_context.num_replicas_in_sync > 1
        ):
            return run_step(self, load_micro_batch)
        functions, batch = self._with_tensor_constants(), load_micro_batch(tf.zeros_like(step))

        def train_batch(batch: Batch) -> tf.Tensor:
            return run_step(functions, lambda _: batch)

        return _compile_function(train_batch)(batch)

    def compute_gradients(
        self,
        weights: Sequence[tf.Tensor],
        load_micro_batch: Callable[[tf.Tensor], Batch],
        step: tf.Tensor,
        replica_offset: int | tf.Tensor = 0,
    ) -> list[tf.Tensor]:
        """Returns this replica's `MetricTotals`, then the summed loss's gradient for each weight.

        Each replica processes `accumulate` micro-batches per step, which it loads by index.
        `replica_offset` is the number of replicas on earlier workers of a parameter-server cluster.
        For a non-trainable weight, such as a moving mean, the gradient is (old - new) × count.
        """
        accumulation_count = self.config.accumulate
        replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
        start_index = (tf.cast(replica_id, tf.int64) + replica_offset) * accumulation_count
        weights = [tf.cast(weight, self.model.compute_dtype) for weight in weights]
        differentiate_batch = self._differentiate_batch
        if self.jit_compile:
            differentiate_batch = _compile_function(
                self._with_tensor_constants()._differentiate_batch
            )

        def accumulate_gradients(index: tf.Tensor, totals: list[tf.Tensor]) -> tuple:
            values = differentiate_batch(weights, load_micro_batch(index), step, index)
            pairs = zip(totals, values, strict=True)
            return index + 1, [total + tf.cast(value, tf.float32) for total, value in pairs]

        if accumulation_count == 1:
            return differentiate_batch(weights, load_micro_batch(start_index), step, start_index)
        zeros = [tf.zeros([len(MetricTotals._fields)]), *(tf.zeros(w.shape) for w in weights)]
        return tf.while_loop(
            lambda index, _: index < start_index + accumulation_count,
            accumulate_gradients,
            (start_index, zeros),
            parallel_iterations=1,
        )[1]

    def _with_tensor_constants(self) -> StepFunctions:
        """Returns functions to trace in an XLA program, whose constants are its arguments."""
        constants = list(map(tf.convert_to_tensor, self.non_trainable_weights))
        return dataclasses.replace(self, non_trainable_weights=constants, jit_compile=False)

    def _differentiate_batch(
        self, weights: list[tf.Tensor], batch: Batch, step: tf.Tensor, batch_index: tf.Tensor
    ) -> list[tf.Tensor]:
        seed = tf.stack([tf.constant(self.config.seed, tf.int64), step])
        seed = tf.random.fold_in(seed, batch_index + _DROPOUT_STREAM, alg="philox")
        inputs, targets = batch
        with tf.GradientTape() as tape:
            tape.watch(weights)
            outputs, layer_losses, new_values = self.model.call_with_weights(
                weights, self.non_trainable_weights, inputs, seed
            )
            smoothing = self.config.label_smoothing
            loss = losses.compute_total_loss(outputs, targets, layer_losses, smoothing)
        trainable_count = len(weights) - len(new_values)
        gradients = tape.gradient(loss, weights[:trainable_count], unconnected_gradients="zero")
        question_count = losses.count_questions(targets)
        for old_value, new_value in zip(weights[trainable_count:], new_values, strict=True):
            gradients.append((old_value - new_value) * tf.cast(question_count, old_value.dtype))
        metrics = tf.stack([loss, losses.count_correct(outputs.logits, targets), question_count])
        pairs = zip(map(tf.convert_to_tensor, gradients), weights, strict=True)
        return [metrics, *(set_static_shape(gradient, w.shape) for gradient, w in pairs)]

    def apply_update(
        self, state: TrainState, totals: Sequence[tf.Tensor], step: tf.Tensor
    ) -> tf.Tensor:
        """Averages the summed gradients over the question count, clips and applies them.

        `totals` is `MetricTotals`, then one gradient per shard of `state`. Returns `MetricTotals`,
        then the global gradient norm before clipping.
        """
        clip_norm, (metrics, *gradients) = self.config.clip_norm, totals
        scale = 1 / MetricTotals(*tf.unstack(metrics)).question_count
        global_norm = state.compute_global_norm(gradients) * scale
        clip_factor = clip_norm / tf.maximum(global_norm, clip_norm) if clip_norm else tf.ones([])
        state.apply_gradients(gradients, scale, clip_factor, step, self.compute_learning_rate(step))
        return tf.concat([metrics, [global_norm]], 0)

    def compute_learning_rate(self, step: tf.Tensor) -> tf.Tensor:
        """Returns the learning rate at the zero-based `step`, with linear warm-up."""
        warmup_fraction = tf.cast(step + 1, tf.float32) / max(self.config.warmup_steps, 1)
        return self.config.learning_rate * tf.minimum(1.0, warmup_fraction)

    def compute_totals(self, weights: Sequence[tf.Tensor], batch: Batch) -> tf.Tensor:
        """Returns the validation `MetricTotals`, then the calibration errors."""
        inputs, targets = batch
        outputs, *_ = self.model.call_with_weights(
            weights, self.non_trainable_weights, inputs, None
        )
        logits, smoothing = outputs.logits, self.config.label_smoothing
        counts = losses.count_correct(logits, targets), losses.count_questions(targets)
        metrics = tf.stack([losses.compute_summed_loss(logits, targets), *counts])
        errors = calibration.compute_calibration_errors(logits, targets, smoothing)
        return tf.concat([metrics, errors], 0)


def _compile_function[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Traces `function` once. XLA compiles it for each distinct shape of its arguments."""
    return cast(Callable[P, R], tf.function(function, jit_compile=True, autograph=False))
