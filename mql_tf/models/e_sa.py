"""HTreeMN's baseline E-SA (section III-A, Fig. 3): sequential per-word attention."""

import tensorflow as tf

from mql_tf.data.batch import Inputs
from mql_tf.layers.lstm import Lstm
from mql_tf.layers.tensor_ops import gather_padded
from mql_tf.models.outputs import EncoderOutput
from mql_tf.models.simple import Simple


class ESa(Simple):
    """One LSTM encodes the words, and a second accumulates its states' context vectors."""

    attention_rows = "words"

    def create_encoder(self) -> None:
        super().create_encoder()
        self.context_lstm = self.create_recurrent(Lstm, self.config.width, "accumulator")

    def encode_questions(self, inputs: Inputs, seed: tf.Tensor | None) -> EncoderOutput:
        frames = self.apply_dropout(self.frame_encoder(inputs.frames), seed, "encoded")
        packing = inputs.get_layout().packing
        states = self.question_encoder.encode_words(inputs.words.values, packing)
        attended_frames, weights = self.attention(states, inputs.get_layout().word_groups, frames)
        accumulated_states = self.context_lstm.encode_words(attended_frames, packing)
        last_states = tf.gather(tf.concat([states, accumulated_states], -1), packing.last_words)
        vector = tf.tanh(self.fusion(last_states))
        return EncoderOutput(vector, {"frames": gather_padded(weights, packing.word_grid)})
