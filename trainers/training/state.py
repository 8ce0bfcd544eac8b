"""The float32 master weights and Adam's state, as plain TensorFlow variables.

The Keras model is only ever called statelessly, with `TrainState` tensors. Keras's optimizer is
not used: its step counter loses updates under parameter servers, and it cannot work on shards.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from mql_tf.config.hyperparameters import TrainConfig
from trainers.job import partitioning
from trainers.job.partitioning import VariablePartition

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8


@dataclasses.dataclass(frozen=True)
class VariableShard:
    """A row range of one variable, with its optimizer slots, on one device."""

    path: str
    shape: tuple[int, ...]  # The shape of the unpartitioned variable.
    partition: VariablePartition
    device: str
    weight: tf.Variable
    first_moment: tf.Variable
    second_moment: tf.Variable
    average: tf.Variable | None

    @property
    def inference_weight(self) -> tf.Variable:
        """The weights that are validated and exported."""
        return self.weight if self.average is None else self.average


class TrainState:
    """Variables sharded across parameter servers, or placed by the current strategy.

    Args:
        initial_variables: The model's `checkpointed_weights`.
        config: Provides the EMA decay and the weight decay.
        wire_dtype: The dtype in which weights and gradients are transferred between devices.
        server_count: The number of parameter servers.
        max_partition_size: Without servers, the element count above which a variable is split.
    """

    def __init__(
        self,
        initial_variables: Sequence[keras.Variable],
        config: TrainConfig,
        wire_dtype: str,
        server_count: int = 0,
        max_partition_size: float = math.inf,
    ) -> None:
        self._config, self._wire_dtype = config, wire_dtype
        shapes = [tuple(variable.shape) or (1,) for variable in initial_variables]
        self._trainable_count = sum(variable.trainable for variable in initial_variables)
        if server_count:
            partitions = partitioning.partition_variables(shapes, server_count)
        else:
            partitions = partitioning.split_variables(shapes, max_partition_size)
        self.shards: list[VariableShard] = []
        for partition in partitions:
            device = f"/job:ps/task:{partition.server_index}/device:CPU:0" if server_count else ""
            variable = initial_variables[partition.variable_index]
            self.shards.append(self._create_shard(variable, partition, device))

    def _create_shard(
        self, variable: keras.Variable, partition: VariablePartition, device: str
    ) -> VariableShard:
        shape = tuple(variable.shape) or (1,)
        initial_value = tf.reshape(variable.value, shape)[partition.rows]
        with tf.device(device):
            weight = tf.Variable(initial_value)
            first_moment = tf.Variable(tf.zeros(initial_value.shape))
            second_moment = tf.Variable(tf.zeros(initial_value.shape))
            average = tf.Variable(initial_value) if self._config.averaging else None
        return VariableShard(
            variable.path, shape, partition, device, weight, first_moment, second_moment, average
        )

    def read_weights(self, for_inference: bool = False) -> list[tf.Tensor]:
        """Returns the weights in the model's order; if `for_inference`, the inference weights."""
        values = []
        for shard in self.shards:
            with tf.device(shard.device):
                variable = shard.inference_weight if for_inference else shard.weight
                values.append(tf.cast(tf.convert_to_tensor(variable), self._wire_dtype))
        return concatenate_shards(self.shards, values)

    def partition_gradients(self, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Converts one gradient per variable to one per shard."""
        return [gradients[s.partition.variable_index][s.partition.rows] for s in self.shards]

    def is_trainable(self, shard: VariableShard) -> bool:
        return shard.partition.variable_index < self._trainable_count

    def compute_global_norm(self, gradients: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns the L2 norm of the trainable shards' `gradients`, without transferring them."""
        norms = []
        for device, pairs in self._group_by_device(gradients).items():
            if values := [gradient for shard, gradient in pairs if self.is_trainable(shard)]:
                with tf.device(device):
                    norms.append(_compute_norm(values))
        return norms[0] if len(norms) == 1 else tf.norm(norms)

    def _group_by_device(
        self, gradients: Sequence[tf.Tensor]
    ) -> dict[str, list[tuple[VariableShard, tf.Tensor]]]:
        groups: dict[str, list[tuple[VariableShard, tf.Tensor]]] = {}
        for shard, gradient in zip(self.shards, gradients, strict=True):
            groups.setdefault(shard.device, []).append((shard, gradient))
        return groups

    def apply_gradients(
        self,
        gradients: Sequence[tf.Tensor],
        scale: tf.Tensor,
        clip_factor: tf.Tensor,
        step: tf.Tensor,
        learning_rate: tf.Tensor,
    ) -> None:
        """Applies one Adam update with `scale` × `gradients`, one per shard.

        `clip_factor` also multiplies the trainable shards' gradients. `step` is zero-based.
        """
        update_count = tf.cast(step + 1, tf.float32)
        # Warm up the EMA decay to reduce the bias toward the initial weights.
        ema_decay = tf.minimum(self._config.averaging, update_count / (update_count + 9))
        scalars = tf.stack([scale, scale * clip_factor, update_count, learning_rate, ema_decay])
        for device, pairs in self._group_by_device(gradients).items():
            device_shards, slices = map(list, zip(*pairs, strict=True))
            with tf.device(device):
                # XLA fuses the update into one pass per variable. All shapes are static.
                apply_adam = self._create_adam_update(device_shards)
                tf.function(apply_adam, jit_compile=True, autograph=False)(slices, scalars)

    def _create_adam_update(self, shards: list[VariableShard]) -> Callable[..., None]:
        def apply_adam(gradients: list[tf.Tensor], scalars: tf.Tensor) -> None:
            scale, clipped_scale, update_count, learning_rate, ema_decay = tf.unstack(scalars)
            step_size = learning_rate * tf.sqrt(1 - _BETA_2**update_count)
            step_size /= 1 - _BETA_1**update_count
            for shard, gradient_slice in zip(shards, gradients, strict=True):
                is_trainable = self.is_trainable(shard)
                gradient = tf.cast(gradient_slice, tf.float32)
                gradient *= clipped_scale if is_trainable else scale
                first_moment = _BETA_1 * shard.first_moment + (1 - _BETA_1) * gradient
                second_moment = _BETA_2 * shard.second_moment + (1 - _BETA_2) * tf.square(gradient)
                weight_decay = self._config.weight_decay if len(shard.shape) > 1 else 0.0
                delta = step_size * first_moment / (tf.sqrt(second_moment) + _EPSILON)
                weight = shard.weight * (1 - learning_rate * weight_decay) - delta
                if not is_trainable:
                    weight = shard.weight - gradient  # See `StepFunctions.compute_gradients`.
                _assign_local(shard.first_moment, first_moment)
                _assign_local(shard.second_moment, second_moment)
                _assign_local(shard.weight, weight)
                if shard.average is not None:
                    average = ema_decay * shard.average + (1 - ema_decay) * weight
                    _assign_local(shard.average, average)

        return apply_adam


def concatenate_shards(
    shards: Sequence[VariableShard], values: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Converts one value per shard to one per variable."""
    slices: dict[int, list[tf.Tensor]] = {}
    for shard, value in zip(shards, values, strict=True):
        slices.setdefault(shard.partition.variable_index, []).append(value)
    return [tf.concat(rows, 0) for rows in slices.values()]


def _compute_norm(gradients: Sequence[tf.Tensor]) -> tf.Tensor:
    @tf.function(jit_compile=True, autograph=False)
    def compute_norm(gradients: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.linalg.global_norm([tf.cast(gradient, tf.float32) for gradient in gradients])

    return compute_norm(gradients)


def _assign_local(variable: tf.Variable, value: tf.Tensor) -> None:
    """Assigns the replica-local copy. Replicas apply the same gradient, so copies stay equal."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
