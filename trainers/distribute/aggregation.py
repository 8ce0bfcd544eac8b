"""Synchronous gradient aggregation on the parameter servers (Chen et al. 2016).

A step's global batch is split into numbered shards. For each shard index, a server stores the last
step whose gradient it added, and drops any gradient that is not newer. Since a step is applied
only once all its shards have arrived, that one rule drops both late and repeated gradients.
"""

import dataclasses
import secrets
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from trainers.job.partitioning import MAX_PARTITION_SIZE
from trainers.training.state import TrainState, VariableShard, concatenate_shards


class _NamedVariable:
    """A vector on `device` that graphs look up by name.

    A captured `tf.Variable` would be an argument of every call that the chief schedules, which
    would make the cost of a call proportional to the server count.
    """

    def __init__(self, device: str, name: str, initial_value: tf.Tensor) -> None:
        self._device, self._spec = device, tf.TensorSpec.from_tensor(initial_value)
        self._name = f"{name}_{initial_value.dtype.name}"
        self.assign(initial_value)

    def create_handle(self) -> tf.Tensor:
        with tf.device(self._device):
            handle = tf.raw_ops.VarHandleOp(
                dtype=self._spec.dtype, shape=self._spec.shape, shared_name=self._name
            )
        if tf.inside_function():  # Otherwise, each server's op would wait for the previous one's.
            handle.graph.experimental_acd_manager.run_independently(handle.op)
        return handle

    def read_value(self) -> tf.Tensor:
        with tf.device(self._device):
            return tf.raw_ops.ReadVariableOp(resource=self.create_handle(), dtype=self._spec.dtype)

    def assign(self, value: tf.Tensor) -> None:
        """Unlike a `tf.Variable`'s, this op has no implicit dependency on earlier reads."""
        with tf.device(self._device):
            tf.raw_ops.AssignVariableOp(resource=self.create_handle(), value=value)


@dataclasses.dataclass(frozen=True)
class _Bucket:
    """Variable shards of one server, flattened so that they are transferred as one message."""

    device: str
    shards: list[VariableShard]
    # int64: the aggregator's token, then the last step added for each batch shard.
    versions: _NamedVariable
    gradient_sum: _NamedVariable
    weights: _NamedVariable  # In the wire dtype, so that a read needs no cast.

    @classmethod
    def create(
        cls, index: int, shards: list[VariableShard], wire_dtype: str, initial_versions: list[int]
    ) -> _Bucket:
        device, size = shards[0].device, sum(shard.partition.size for shard in shards)
        with tf.device(device):
            # The new token is stored first, so that an earlier chief's calls cannot alter the sum.
            values = {"versions": tf.identity(tf.constant(initial_versions, tf.int64))}
            values |= {"gradient_sum": tf.zeros([size]), "weights": tf.zeros([size], wire_dtype)}
        variables = [_NamedVariable(device, f"mql_{k}_{index}", v) for k, v in values.items()]
        return cls(device, shards, *variables)

    @property
    def size(self) -> int:
        return sum(shard.partition.size for shard in self.shards)

    def unflatten(self, values: tf.Tensor) -> Iterator[tuple[int, tf.Tensor]]:
        """Yields each shard's `id` with its part of `values`."""
        parts = tf.split(values, [shard.partition.size for shard in self.shards])
        for shard, part in zip(self.shards, parts, strict=True):
            yield id(shard), tf.reshape(part, shard.weight.shape)


class GradientAggregator:
    """Call its methods inside a `tf.function`.

    Args:
        state: The sharded weights.
        wire_dtype: The dtype in which weights and gradients are transferred.
        max_shard_count: The maximum number of shards per global batch.
    """

    def __init__(self, state: TrainState, wire_dtype: str, max_shard_count: int) -> None:
        self._shards, self._wire_dtype = state.shards, wire_dtype
        # The variables outlive a chief, whose workers may still send gradients to its successor's.
        self._token = secrets.randbits(63)
        versions = [self._token, *[-1] * max_shard_count]
        self._buckets = [
            _Bucket.create(index, group, wire_dtype, versions)
            for index, group in enumerate(_group_shards(state.shards))
        ]

    def publish_weights(self) -> None:
        """Makes the current weights visible to `read_weights`."""
        for bucket in self._buckets:
            with tf.device(bucket.device):
                bucket.weights.assign(self._flatten([shard.weight for shard in bucket.shards]))

    def read_weights(self) -> list[tf.Tensor]:
        """Transfers the published weights to the caller's device, in the model's order."""
        values = self._unflatten_all(
            lambda bucket: list(bucket.unflatten(bucket.weights.read_value()))
        )
        return concatenate_shards(self._shards, values)

    def add_gradients(
        self, gradients: Sequence[tf.Tensor], step: tf.Tensor, shard_index: tf.Tensor
    ) -> None:
        """Adds one batch shard's `gradients`, one per variable shard, unless already added."""
        gradients_by_id = dict(zip(map(id, self._shards), gradients, strict=True))
        key = tf.stack([tf.constant(self._token, tf.int64), step, shard_index])
        for bucket in self._buckets:
            gradient = self._flatten([gradients_by_id[id(shard)] for shard in bucket.shards])
            handles = bucket.gradient_sum.create_handle(), bucket.versions.create_handle()
            with tf.device(bucket.device):
                _add_if_newer(*handles, gradient, key)

    def take_gradients(self) -> list[tf.Tensor]:
        """Returns the sum for each variable shard, on that shard's server, and resets it."""

        def take_sum(bucket: _Bucket) -> list[tuple[int, tf.Tensor]]:
            with tf.device(bucket.device):
                gradient_sum = bucket.gradient_sum.read_value()
                with tf.control_dependencies([gradient_sum]):
                    bucket.gradient_sum.assign(tf.zeros([bucket.size]))
                return list(bucket.unflatten(gradient_sum))

        return self._unflatten_all(take_sum)

    def count_shards(self, step: tf.Tensor) -> tf.Tensor:
        """Returns the number of batch shards of `step` that each bucket has added."""
        counts = []
        for bucket in self._buckets:
            with tf.device(bucket.device):
                counts.append(
                    tf.math.count_nonzero(tf.equal(bucket.versions.read_value()[1:], step))
                )
        return tf.stack(counts)

    def _flatten(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        tensors = [tf.cast(tf.convert_to_tensor(tensor), self._wire_dtype) for tensor in tensors]
        return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)

    def _unflatten_all(
        self, get_parts: Callable[[_Bucket], list[tuple[int, tf.Tensor]]]
    ) -> list[tf.Tensor]:
        parts = dict(part for bucket in self._buckets for part in get_parts(bucket))
        return [parts[id(shard)] for shard in self._shards]


@tf.function(jit_compile=True, autograph=False)
def _add_if_newer(
    sum_handle: tf.Tensor, versions_handle: tf.Tensor, gradient: tf.Tensor, key: tf.Tensor
) -> None:
    """Atomic: an XLA computation starts once its inputs have arrived, and locks its variables."""
    token, step, shard_index = tf.unstack(key)
    old_sum = tf.raw_ops.ReadVariableOp(resource=sum_handle, dtype=tf.float32)
    versions = tf.raw_ops.ReadVariableOp(resource=versions_handle, dtype=tf.int64)
    is_shard = tf.equal(tf.range(tf.size(versions, tf.int64)), shard_index + 1)
    is_newer = is_shard & (versions < step) & tf.equal(versions[0], token)
    new_sum = tf.where(tf.reduce_any(is_newer), old_sum + tf.cast(gradient, tf.float32), old_sum)
    tf.raw_ops.AssignVariableOp(resource=sum_handle, value=new_sum)
    tf.raw_ops.AssignVariableOp(resource=versions_handle, value=tf.where(is_newer, step, versions))


def _group_shards(shards: Sequence[VariableShard]) -> list[list[VariableShard]]:
    """Groups the shards by server, with up to `MAX_PARTITION_SIZE` elements per group."""
    groups: list[list[VariableShard]] = []
    for shard in sorted(shards, key=lambda shard: shard.partition.server_index):
        group = groups[-1] if groups else []
        size = sum(member.partition.size for member in (*group, shard))
        if group and group[0].device == shard.device and size <= MAX_PARTITION_SIZE:
            group.append(shard)
        else:
            groups.append([shard])
    return groups
