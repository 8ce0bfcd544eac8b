"""Saves and restores shards as variable slices, so a checkpoint restores into any partitioning.

All devices write and read their shards in parallel. A checkpoint is committed once status.json
references it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from mql_tf.errors import MqlError
from mql_tf.io import files
from trainers.training.state import VariableShard


class _CheckpointEntry(NamedTuple):
    name: str
    shard: VariableShard
    variable: tf.Variable

    @property
    def slice_spec(self) -> str:
        rows, shape = self.shard.partition.rows, self.shard.shape
        extents = [f"{rows.start},{rows.stop - rows.start}", *"-" * (len(shape) - 1)]
        return f"{' '.join(map(str, shape))} {':'.join(extents)}"


class Checkpointer:
    """Runs each operation as one multi-device function, which is traced once."""

    def __init__(self, shards: Sequence[VariableShard]) -> None:
        self._weight_entries = [_CheckpointEntry(s.path, s, s.inference_weight) for s in shards]
        self._state_entries = [
            _CheckpointEntry(f"{slot}/{shard.path}", shard, variable)
            for shard in shards
            for slot in ("weight", "first_moment", "second_moment", "average")
            if (variable := getattr(shard, slot)) is not None
        ]

    def save_inference_weights(self, prefix: str) -> None:
        self._save_checkpoint(prefix, is_training_state=False)

    def save_training_state(self, prefix: str) -> None:
        self._save_checkpoint(prefix, is_training_state=True)

    def restore_training_state(self, prefix: str) -> None:
        try:
            self._restore_shards(tf.constant(prefix))
        except tf.errors.NotFoundError, tf.errors.DataLossError, tf.errors.OutOfRangeError:
            self.is_state_finite()  # Raises if the cause is a failed parameter server.
            raise MqlError(
                f"The checkpoint {prefix} is missing or corrupt. Copy it again, or start "
                f"a new run: pass another --out, or delete {prefix.rsplit('/', 3)[0]}."
            ) from None

    @tf.function(autograph=False)
    def is_state_finite(self) -> tf.Tensor:
        results = []
        for entries in _group_by_device(self._state_entries).values():
            with tf.device(entries[0].shard.device):
                are_finite = [tf.reduce_all(tf.math.is_finite(e.variable)) for e in entries]
                results.append(tf.reduce_all(are_finite))
        return tf.reduce_all(results)

    def _save_checkpoint(self, prefix: str, is_training_state: bool) -> None:
        try:
            files.gfile.makedirs(prefix.rpartition("/")[0])
            self._save_shards(tf.constant(prefix), is_training_state)
        except tf.errors.UnavailableError, tf.errors.AbortedError:
            raise  # A task failure, not a storage error.
        except tf.errors.OpError as error:
            self.is_state_finite()  # Raises if the cause is a failed parameter server.
            cause = files.get_error_cause(error).partition("\n")[0]
            raise MqlError(
                f"Cannot write the checkpoint {prefix}: {cause}\n"
                "The previous checkpoint is intact; the same command resumes from it."
            ) from None

    @tf.function(autograph=False)
    def _save_shards(self, prefix: tf.Tensor, is_training_state: bool) -> None:
        groups = _group_by_device(
            self._state_entries if is_training_state else self._weight_entries
        )
        device_prefixes, save_ops = [prefix + f"-part-{i}" for i in range(len(groups))], []
        for (device, entries), device_prefix in zip(groups.items(), device_prefixes, strict=True):
            with tf.device(device):
                save_op = tf.raw_ops.SaveV2(
                    prefix=device_prefix,
                    tensor_names=[entry.name for entry in entries],
                    shape_and_slices=[entry.slice_spec for entry in entries],
                    tensors=[tf.convert_to_tensor(entry.variable) for entry in entries],
                )
            save_ops.append(save_op)
        with tf.control_dependencies(save_ops):
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=device_prefixes,
                destination_prefix=prefix,
                delete_old_dirs=False,
            )

    @tf.function(autograph=False)
    def _restore_shards(self, prefix: tf.Tensor) -> None:
        for device, entries in _group_by_device(self._state_entries).items():
            with tf.device(device):
                values = tf.raw_ops.RestoreV2(
                    prefix=prefix,
                    tensor_names=[entry.name for entry in entries],
                    shape_and_slices=[entry.slice_spec for entry in entries],
                    dtypes=[tf.float32] * len(entries),
                )
            with tf.device(entries[0].shard.device):
                for entry, value in zip(entries, values, strict=True):
                    entry.variable.assign(value)


def _group_by_device(entries: Sequence[_CheckpointEntry]) -> dict[str, list[_CheckpointEntry]]:
    """Groups `entries` by the CPU device that reads and writes their files."""
    groups: dict[str, list[_CheckpointEntry]] = {}
    for entry in entries:
        groups.setdefault(entry.shard.device or "CPU:0", []).append(entry)
    return groups
