"""Reshapes and gathers whose shapes, and whose gradients' shapes, XLA infers statically."""

import tensorflow as tf


def flatten_rows(x: tf.Tensor) -> tf.Tensor:
    """Merges all axes but the last."""
    return tf.reshape(x, [-1, x.shape[-1]])


def set_static_shape(x: tf.Tensor, shape: tf.TensorShape | list[int | None]) -> tf.Tensor:
    """Sets the traced shape of `x`. XLA would compile `tf.ensure_shape` to a dynamic shape."""
    x.set_shape(shape)
    return x


def gather_rows(matrix: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Gathers like `tf.gather`, but with a dense gradient, which `tf.concat` splits statically."""
    return tf.gather_nd(matrix, indices[:, None, None])[:, 0]


def gather_padded(matrix: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Gathers rows, with zeros for the index -1."""
    return tf.gather(tf.pad(matrix, [[1, 0], [0, 0]]), indices + 1)
