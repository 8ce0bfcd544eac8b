"""A fully connected layer."""

import keras
import tensorflow as tf

from mql_tf.layers.initializers import Initializer
from mql_tf.layers.tensor_ops import flatten_rows, set_static_shape


class Linear(keras.layers.Layer):
    """x W + b on the last axis, as one matmul for any input rank. Built on construction."""

    def __init__(
        self,
        input_dim: int,
        units: int,
        use_bias: bool = True,
        kernel_initializer: Initializer = "glorot_uniform",
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        self.input_dim, self.units, self.use_bias = input_dim, units, use_bias
        self.kernel_initializer = kernel_initializer
        self.build(None)

    def build(self, _: object) -> None:
        kernel_shape = (self.input_dim, self.units)
        self.kernel = self.add_weight(kernel_shape, self.kernel_initializer, name="kernel")
        if self.use_bias:
            self.bias = self.add_weight((self.units,), "zeros", name="bias")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return apply_affine(x, self.kernel, self.bias if self.use_bias else None)


def apply_affine(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None = None) -> tf.Tensor:
    """Returns x W + b on the last axis."""
    y = tf.matmul(flatten_rows(x), kernel)
    if bias is not None:  # The extra axis prevents oneDNN's fused kernel, which is 30% slower.
        y = tf.nn.bias_add(tf.expand_dims(y, 0), bias)
    y = tf.reshape(y, tf.concat([tf.shape(x)[:-1], [kernel.shape[1]]], 0))
    return set_static_shape(y, x.shape[:-1].concatenate(kernel.shape[1]))
