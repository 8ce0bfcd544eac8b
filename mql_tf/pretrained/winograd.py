"""3×3 convolution by Winograd's F(m×m, 3×3), with 4 or 2.25 times fewer multiplications.

    Y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A        for each input tile d and m×m output tile Y

Images are laid out as [height, width, images, channels], which makes each of the three steps one
large matrix product. The transforms for m = 4 amplify rounding error, so bfloat16 uses m = 2.
"""

import math

import numpy as np
import tensorflow as tf

_TRANSFORMS = {  # Bᵀ, G and Aᵀ, by dtype.
    "float32": (
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
    "bfloat16": (
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
}


def transform_kernel(kernel: tf.Tensor, dtype: str) -> tf.Tensor:
    """Computes G g Gᵀ in float32: `[3, 3, in, out]` to `[points, in, out]` of `dtype`."""
    g = _TRANSFORMS[dtype][1]
    points = tf.matmul(np.kron(g, g).astype(np.float32), tf.reshape(kernel, [9, -1]))
    return tf.cast(tf.reshape(points, [-1, *kernel.shape[2:]]), dtype)


def convolve(images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Convolves zero-padded `[size, size, images, in]` with a transformed kernel."""
    map_size, (point_count, channels_in, channels_out) = images.shape[0], kernel.shape
    b_t, _, a_t = _TRANSFORMS[kernel.dtype.name]
    m = len(a_t)
    tile_count = math.ceil(map_size / m)
    padded_size = m * tile_count + 2
    row_indices = np.arange(m + 2)[:, None] + m * np.arange(tile_count)
    # [points, tiles, tiles]
    pixel_indices = row_indices[:, None, :, None] * padded_size + row_indices[None, :, None, :]

    padding = [1, padded_size - map_size - 1]
    x = tf.pad(tf.reshape(images, [map_size, map_size, -1]), [padding, padding, [0, 0]])
    x = tf.gather(tf.reshape(x, [padded_size**2, -1]), pixel_indices.ravel())
    x = tf.matmul(tf.cast(np.kron(b_t, b_t), x.dtype), tf.reshape(x, [point_count, -1]))
    x = tf.matmul(tf.reshape(x, [point_count, -1, channels_in]), kernel)
    x = tf.matmul(tf.cast(np.kron(a_t, a_t), x.dtype), tf.reshape(x, [point_count, -1]))

    tiled_size = m * tile_count
    order = np.arange(tiled_size**2).reshape(m, m, tile_count, tile_count)
    order = order.transpose(2, 0, 3, 1).reshape(tiled_size, tiled_size)[:map_size, :map_size]
    x = tf.gather(tf.reshape(x, [tiled_size**2, -1]), order.ravel())
    return tf.reshape(x, [map_size, map_size, -1, channels_out])
