"""Preprocessing of frame and region features: normalization, PCA, dropout and noise."""

import keras
import numpy as np
import tensorflow as tf

from mql_tf.config.hyperparameters import ModelConfig
from mql_tf.layers.dropout import apply_dropout, sample_keep_mask, sample_normal
from mql_tf.layers.pca_projection import PcaProjection
from mql_tf.normalization import compute_inverse_norm

_FEATURE_NORM = 16.0


class VideoInput(keras.layers.Layer):
    def __init__(
        self, config: ModelConfig, input_dim: int, output_dim: int, **kwargs: object
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.config, self.input_dim, self.output_dim = config, input_dim, output_dim
        self.build(None)

    def build(self, _: object) -> None:
        self.projection = None
        if self.config.components:
            self.projection = PcaProjection(
                self.input_dim, self.output_dim, dtype=self.dtype_policy, name="components"
            )

    def adapt(self, frames: np.ndarray) -> None:
        if self.projection:
            self.projection.adapt(frames)

    def call(self, x: tf.Tensor, role: str, seed: tf.Tensor | None = None) -> tf.Tensor:
        """Maps `[videos, ..., input_dim]` to `output_dim` features. `role` is the dropout site."""
        config = self.config
        if config.blind:
            return tf.zeros_like(x[..., : self.output_dim], self.compute_dtype)
        if self.projection:
            x = self.projection(x)
        elif config.normalize:
            x = tf.cast(x, tf.float32)
            x *= _FEATURE_NORM * compute_inverse_norm(x)
        x = apply_dropout(tf.cast(x, self.compute_dtype), config.feature_dropout, seed, role)
        if seed is None:
            return x
        # One sample per video, shared by its frames and regions, so that pooling cannot cancel it.
        leading_shape = [tf.shape(x)[0], *[1] * (x.shape.rank - 2)]
        if config.feature_noise:
            shape = tf.stack([*leading_shape, self.output_dim])
            noise = config.feature_noise * sample_normal(shape, seed, "noise")
            x += tf.cast(noise, x.dtype)
        return self.mask_videos(x, seed)

    def mask_videos(self, x: tf.Tensor, seed: tf.Tensor | None) -> tf.Tensor:
        """Applies modality dropout to `[videos, ...]`. The mask depends only on `seed`."""
        if self.config.blind:
            return tf.zeros_like(x)
        if seed is None or not self.config.video_dropout:
            return x
        mask_shape = tf.stack([tf.shape(x)[0], *[1] * (x.shape.rank - 1)])
        keep_mask = sample_keep_mask(mask_shape, self.config.video_dropout, seed, "video")
        return x * tf.cast(keep_mask, x.dtype)
