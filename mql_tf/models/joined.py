"""Converts a single-question model to its MQL form, as the MQL paper does for its baselines."""

import tensorflow as tf

from mql_tf.data.batch import Inputs
from mql_tf.models.multi_question import MultiQuestionModel, gather_set_members
from mql_tf.models.outputs import EncoderOutput


class JoinedModel(MultiQuestionModel):
    """r = ReLU(W [x_1, …, x_MQ] + b), where x_i is the base model's encoding of question i."""

    def create_layers(self) -> None:
        super().create_layers()
        width = self.config.width
        self.shared_dense = self.create_linear(self.set_size * width, width, "shared")

    def encode_sets(
        self, inputs: Inputs, seed: tf.Tensor | None
    ) -> tuple[tf.Tensor, EncoderOutput]:
        encoder_output = self.encode_questions(inputs, seed)
        vectors = self.apply_dropout(encoder_output.vector, seed, "alone")
        member_vectors = gather_set_members(vectors, inputs.sets)
        set_vectors = tf.reshape(member_vectors, [-1, self.shared_dense.input_dim])
        shared_vectors = tf.nn.relu(self.shared_dense(set_vectors))
        question_indices = tf.gather_nd(inputs.sets, inputs.target_indices)
        return shared_vectors, encoder_output.select_questions(question_indices)
