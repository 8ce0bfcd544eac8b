"""The Multi-Question Learning mechanism (Lei et al. 2020, Eq. 1 and Fig. 3), for any encoder.

    r = f(v, Q)        p(a | v, q, Q) = softmax_a(g(r, q) · W_a)

A subclass implements f. `data.question_sets` forms the sets Q, and `losses` implements Eq. 2.
"""

from typing import ClassVar

import tensorflow as tf

from mql_tf.config.hyperparameters import ModelConfig, MultiQuestionConfig
from mql_tf.data.batch import Inputs
from mql_tf.models.base import VideoQaModel
from mql_tf.models.outputs import EncoderOutput


class MultiQuestionModel(VideoQaModel):
    config_class: ClassVar[type[ModelConfig]] = MultiQuestionConfig

    @property
    def set_size(self) -> int:
        return int(self.config.set_size)

    @property
    def companion_rule(self) -> str:
        return str(self.config.companions)

    def encode_sets(
        self, inputs: Inputs, seed: tf.Tensor | None
    ) -> tuple[tf.Tensor, EncoderOutput]:
        """Returns the shared r, `[sets, width]`, and each target question's encoding."""
        raise NotImplementedError

    def create_layers(self) -> None:
        self.create_encoder()
        width = self.config.width
        self.joint_dense = self.create_linear(2 * width, width, "joint")
        self.specific_dense = self.create_linear(width, width, "specific")

    def encode_targets(self, inputs: Inputs, seed: tf.Tensor | None) -> EncoderOutput:
        if self.config.padding == "duplicate":
            inputs = inputs._replace(sets=_pad_by_repetition(inputs.sets))
        shared_vectors, encoder_output = self.encode_sets(inputs, seed)
        shared_vectors = tf.gather(shared_vectors, inputs.target_indices[:, 0])
        joint_inputs = tf.concat([shared_vectors, encoder_output.vector], -1)
        joint_vectors = tf.nn.relu(self.joint_dense(joint_inputs))
        return encoder_output._replace(vector=tf.nn.relu(self.specific_dense(joint_vectors)))


def gather_set_members(vectors: tf.Tensor, sets: tf.Tensor) -> tf.Tensor:
    """Gathers `[questions, width]` to `[sets, set_size, width]`, with zeros at padding."""
    member_vectors = tf.gather(vectors, tf.maximum(sets, 0))
    return member_vectors * tf.cast(sets >= 0, member_vectors.dtype)[..., None]


def _pad_by_repetition(sets: tf.Tensor) -> tf.Tensor:
    """Pads each set by repeating its questions cyclically."""
    member_counts = tf.reduce_sum(tf.cast(sets >= 0, tf.int32), 1, keepdims=True)
    return tf.gather(sets, tf.range(sets.shape[1]) % member_counts, batch_dims=1)
