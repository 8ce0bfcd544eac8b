"""Dropout from explicit seeds.

Keras's dropout stores its seed in a variable, which gives every replica the same mask and loses
updates under parameter servers. Here the trainer derives a seed from the step and the replica,
and each dropout site folds in its name. No seed means inference. All samples come from random
integers, which are the same with and without XLA, unlike random floats.
"""

import math
import zlib

import tensorflow as tf

from mql_tf.layers.tensor_ops import set_static_shape


def derive_seed(seed: tf.Tensor, name: str) -> tf.Tensor:
    name_hash = tf.constant(zlib.crc32(name.encode()), tf.int64)
    return tf.random.fold_in(tf.cast(seed, tf.int64), name_hash, alg="philox")


def sample_keep_mask(shape: tf.Tensor, rate: float, seed: tf.Tensor, name: str) -> tf.Tensor:
    """Returns a mask whose elements are false with probability `rate`."""
    # Each 32-bit sample covers two elements, because sampling dominates the cost of dropout.
    bits = _sample_int32([(tf.reduce_prod(shape) + 1) // 2], seed, name)
    return _reshape_prefix(tf.bitcast(bits, tf.int16), shape) >= round(rate * 2**16) - 2**15


def sample_normal(shape: tf.Tensor, seed: tf.Tensor, name: str) -> tf.Tensor:
    """Returns float32 standard normal samples, by the Box-Muller transform."""
    bits = _sample_int32([(tf.reduce_prod(shape) + 1) // 2, 2], seed, name)
    uniform_samples = tf.cast(tf.bitwise.bitwise_and(bits, 2**23 - 1), tf.float32) / 2**23
    radii = tf.sqrt(-2 * tf.math.log(tf.maximum(uniform_samples[:, :1], 1e-7)))
    angles = math.tau * uniform_samples[:, 1:]
    return _reshape_prefix(radii * tf.concat([tf.sin(angles), tf.cos(angles)], 1), shape)


def apply_dropout(x: tf.Tensor, rate: float, seed: tf.Tensor | None, name: str) -> tf.Tensor:
    if seed is None or not rate:
        return x
    keep_mask = set_static_shape(sample_keep_mask(tf.shape(x), rate, seed, name), x.shape)
    return x * tf.where(keep_mask, tf.constant(1 / (1 - rate), x.dtype), tf.zeros([], x.dtype))


def _sample_int32(shape: list[int | tf.Tensor], seed: tf.Tensor, name: str) -> tf.Tensor:
    site_seed = derive_seed(seed, name)
    return tf.random.stateless_uniform(shape, site_seed, None, None, tf.int32, alg="philox")


def _reshape_prefix(samples: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.reshape(samples, [-1])[: tf.reduce_prod(shape)], shape)
