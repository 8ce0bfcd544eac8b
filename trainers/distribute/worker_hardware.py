"""A worker's hardware, which the chief needs to build the training step.

A worker stores it in a named variable on its own server, where any client session can read it.
"""

import tensorflow as tf

from mql_tf.runtime import hardware
from trainers.job.job import WorkerHardware

_TIMEOUT_MILLISECONDS = 10_000


def publish_hardware(server: tf.distribute.Server) -> None:
    values = [len(tf.config.get_visible_devices("GPU")), int(hardware.has_bfloat16())]
    with tf.Graph().as_default(), tf.compat.v1.Session(server.target) as session:
        session.run(tf.raw_ops.AssignVariableOp(resource=_create_handle(), value=values))


def read_hardware(address: str) -> WorkerHardware | None:
    """Returns the hardware of the worker at `address`, or None if it is not ready."""
    config = tf.compat.v1.ConfigProto(operation_timeout_in_ms=_TIMEOUT_MILLISECONDS)
    try:
        with tf.Graph().as_default(), tf.compat.v1.Session(f"grpc://{address}", config=config) as s:
            values = s.run(tf.raw_ops.ReadVariableOp(resource=_create_handle(), dtype=tf.int32))
    except tf.errors.OpError:
        return None
    return WorkerHardware(gpu_count=int(values[0]), has_bfloat16=bool(values[1]))


def _create_handle() -> tf.Tensor:
    with tf.device("CPU:0"):
        return tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[2], shared_name="mql_hardware")
