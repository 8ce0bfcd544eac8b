"""Checkpoint loading, and the operations that all frozen transformers share."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from mql_tf.pretrained.weight_files import read_float32_tensor

AffineWeights = tuple[tf.Variable, tf.Variable]  # A kernel or a scale, and a bias.


class Checkpoint:
    """Reads the weights whose names start with `prefix` from a PyTorch safetensors file."""

    def __init__(self, path: Path, prefix: str, dtype: str) -> None:
        self._path, self._prefix, self.dtype = path, prefix, dtype

    def read_tensor(self, name: str) -> tf.Tensor:
        return read_float32_tensor(self._path, self._prefix + name)

    def read_array(self, name: str) -> np.ndarray:
        return np.array(self.read_tensor(name))

    def create_variable(self, value: np.ndarray | tf.Tensor) -> tf.Variable:
        return tf.Variable(tf.cast(value, self.dtype), trainable=False)

    def load_variable(self, name: str) -> tf.Variable:
        return self.create_variable(self.read_tensor(name))

    def load_linear(self, *names: str) -> AffineWeights:
        """Loads linear layers with a common input as one layer, whose outputs are concatenated.

        The kernel keeps PyTorch's `[outputs, inputs]` order, as transposing it would copy it.
        """
        kernel, bias = (
            tf.concat([self.read_tensor(f"{name}.{parameter}") for name in names], 0)
            for parameter in ("weight", "bias")
        )
        return self.create_variable(kernel), self.create_variable(bias)

    def load_layer_norm(self, name: str) -> AffineWeights:
        return self.load_variable(f"{name}.weight"), self.load_variable(f"{name}.bias")


def apply_dense(x: tf.Tensor, weights: AffineWeights) -> tf.Tensor:
    y = tf.matmul(x, weights[0], transpose_b=True)
    # The extra axis prevents oneDNN's fused kernel, which is slower.
    return tf.nn.bias_add(tf.expand_dims(y, 0), weights[1])[0]


def apply_layer_norm(x: tf.Tensor, weights: AffineWeights, epsilon: float) -> tf.Tensor:
    x_float32 = tf.cast(x, tf.float32)
    centered_x = x_float32 - tf.reduce_mean(x_float32, -1, keepdims=True)
    scale = tf.math.rsqrt(tf.reduce_mean(tf.square(centered_x), -1, keepdims=True) + epsilon)
    return tf.cast(centered_x * scale, x.dtype) * weights[0] + weights[1]


def split_heads(projections: tf.Tensor, part_count: int, num_heads: int) -> list[tf.Tensor]:
    """Splits `[sequences, length, parts × hidden_size]` into `[sequences, heads, length, dim]`."""
    head_dim = projections.shape[2] // (part_count * num_heads)
    sequence_count, length, _ = tf.unstack(tf.shape(projections), 3)
    heads = tf.reshape(projections, [sequence_count, length, part_count, num_heads, head_dim])
    return list(tf.unstack(tf.transpose(heads, [2, 0, 3, 1, 4]), part_count))


def compute_attention(
    query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, mask: tf.Tensor | None = None
) -> tf.Tensor:
    """Maps the results of `split_heads` to attended values, `[sequences, queries, hidden_size]`.

    `mask` broadcasts to `[sequences, heads, queries, keys]`, and is false at the excluded keys.
    """
    _, num_heads, _, head_dim = query.shape
    scores = tf.cast(tf.matmul(query, key, transpose_b=True), tf.float32) * head_dim**-0.5
    if mask is not None:
        scores = tf.where(mask, scores, tf.float32.min)
    attended_values = tf.matmul(tf.cast(tf.nn.softmax(scores), value.dtype), value)
    shape = [tf.shape(query)[0], tf.shape(query)[2], num_heads * head_dim]
    return tf.reshape(tf.transpose(attended_values, [0, 2, 1, 3]), shape)


def compute_self_attention(
    projections: tf.Tensor, num_heads: int, mask: tf.Tensor | None = None
) -> tf.Tensor:
    """`projections` has the queries, keys and values: `[sequences, length, 3 × hidden_size]`."""
    query, key, value = split_heads(projections, 3, num_heads)
    return compute_attention(query, key, value, mask)
