"""The input stage of BLIP-VQA's question states, which every model takes through its words.

    word = GloVe vector + dropout(standardize(state)) W + b

W and b start at zero, so training starts from the model without states.
"""

import keras
import numpy as np
import tensorflow as tf

from mql_tf.config.hyperparameters import ModelConfig
from mql_tf.data.batch import Inputs
from mql_tf.data.schema import DataDimensions
from mql_tf.layers.dropout import apply_dropout
from mql_tf.layers.linear import Linear

_MIN_STDDEV = 1e-3
_TARGET_STDDEV = 0.03  # Adam's steps have a fixed size, so this scales the learning rate of W.


class StateInput(keras.layers.Layer):
    def __init__(self, config: ModelConfig, dimensions: DataDimensions, **kwargs: object) -> None:
        super().__init__(autocast=False, **kwargs)
        self.config, self.dimensions = config, dimensions
        self.build(None)

    def build(self, _: object) -> None:
        sizes = self.dimensions.state_width, self.dimensions.word_width
        self.mean = self.add_weight(sizes[:1], "zeros", trainable=False, name="mean")
        self.scale = self.add_weight(sizes[:1], "zeros", trainable=False, name="scale")
        self.dense = Linear(*sizes, True, "zeros", dtype=self.dtype_policy, name="to_words")

    def adapt(self, word_states: np.ndarray) -> None:
        """Fits the standardization to `[tokens, 2, state_width]`."""
        states = word_states[:, -1 if self.config.blind else 0].astype(np.float32)
        self.mean.assign(states.mean(0))
        self.scale.assign(_TARGET_STDDEV / np.maximum(states.std(0), _MIN_STDDEV))

    def call(
        self, inputs: Inputs, has_video: tf.Tensor, seed: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each word's term, and each question's answer state.

        A video that is false in `has_video`, `[videos]`, contributes its question-only states.
        """
        if inputs.word_states is None or inputs.answer_states is None:
            raise ValueError("A model with use_states requires word_states and answer_states.")
        question_mask = tf.gather(has_video, inputs.video_indices)
        word_mask = tf.gather(question_mask, inputs.get_layout().packing.question_indices)
        states = tf.cast(_select_variant(inputs.word_states.values, word_mask), tf.float32)
        states = tf.cast(states - tf.cast(self.mean, tf.float32), self.compute_dtype) * self.scale
        states = apply_dropout(states, self.config.state_dropout, seed, "states")
        return self.dense(states), _select_variant(inputs.answer_states, question_mask)


def _select_variant(states: tf.Tensor, has_video: tf.Tensor) -> tf.Tensor:
    return tf.where(has_video[:, None], states[:, 0], states[:, -1])
