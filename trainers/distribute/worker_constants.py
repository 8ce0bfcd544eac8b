"""Large constants that each worker reads once from the run directory.

As graph constants, the PCA basis and the answer vectors would be sent by the chief to every worker.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from mql_tf.io import files

_MIN_SIZE = 4096  # In elements; smaller constants stay in the graph.


class WorkerConstants:
    def __init__(self, values: Sequence[np.ndarray], path: str) -> None:
        """Writes the large float32 `values` to `path`, which all workers must be able to read."""
        self._values, self._path = values, path
        self._indices = [
            i for i, v in enumerate(values) if v.size >= _MIN_SIZE and v.dtype == np.float32
        ]
        content = b"".join(values[index].astype("<f4").tobytes() for index in self._indices)
        self._name = f"constants_{hashlib.sha256(content).hexdigest()}"
        files.write_bytes(path, content)

    def read_values(self) -> list[np.ndarray | tf.Tensor]:
        """Returns all values. Call it in a `tf.function`, which caches them where it runs."""
        values: list[np.ndarray | tf.Tensor] = list(self._values)
        if not self._indices:
            return values
        sizes = [self._values[index].size for index in self._indices]
        with tf.device("CPU:0"):
            handle = tf.raw_ops.VarHandleOp(
                dtype=tf.float32, shape=[sum(sizes)], shared_name=self._name
            )

            def load_file() -> tf.Tensor:
                flat_values = tf.io.decode_raw(tf.io.read_file(self._path), tf.float32)
                tf.raw_ops.AssignVariableOp(resource=handle, value=flat_values)
                return flat_values

            flat_values = tf.cond(
                tf.raw_ops.VarIsInitializedOp(resource=handle),
                lambda: tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32),
                load_file,
            )
            for index, part in zip(self._indices, tf.split(flat_values, sizes), strict=True):
                values[index] = tf.reshape(part, self._values[index].shape)
        return values
