"""HTreeMN's baseline Simple (section IV-D1): one attention query per question."""

import tensorflow as tf

from mql_tf.data.batch import Inputs
from mql_tf.layers.attention import Attention
from mql_tf.layers.lstm import Lstm
from mql_tf.models.base import VideoQaModel
from mql_tf.models.outputs import EncoderOutput


class Simple(VideoQaModel):
    """Classifies tanh(W [u, Attention(u, BiLSTM(frames))]), where u = LSTM(words)."""

    def create_encoder(self) -> None:
        width = self.config.width
        self.frame_encoder = self.create_bidirectional(Lstm, self.feature_width, "frame_encoder")
        self.question_encoder = self.create_recurrent(Lstm, self.dimensions.word_width, "reader")
        self.attention = Attention(width, dtype=self.dtype_policy, name="attention")
        self.fusion = self.create_linear(2 * width, width, "join")

    def encode_questions(self, inputs: Inputs, seed: tf.Tensor | None) -> EncoderOutput:
        frames = self.apply_dropout(self.frame_encoder(inputs.frames), seed, "encoded")
        layout = inputs.get_layout()
        word_states = self.question_encoder.encode_words(inputs.words.values, layout.packing)
        u = tf.gather(word_states, layout.packing.last_words)
        attended_frames, weights = self.attention(u, layout.question_groups, frames)
        vector = tf.tanh(self.fusion(tf.concat([u, attended_frames], -1)))
        return EncoderOutput(vector, {"frames": weights[:, None]})
