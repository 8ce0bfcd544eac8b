"""HTreeMN's baseline E-SS (section IV-D3): encodes the video, then the question."""

import tensorflow as tf

from mql_tf.data.batch import Inputs
from mql_tf.layers.lstm import Lstm
from mql_tf.models.base import VideoQaModel
from mql_tf.models.outputs import EncoderOutput


class ESs(VideoQaModel):
    """Two stacked LSTMs. The lower takes frames and the upper words; the unused input is zero.

    The upper LSTM's word steps run per question; all other steps run per video. No attention.
    """

    def create_encoder(self) -> None:
        self.lower_lstm = self.create_recurrent(Lstm, self.feature_width, "lower")
        upper_input_dim = self.config.width + self.dimensions.word_width
        self.upper_lstm = self.create_recurrent(Lstm, upper_input_dim, "upper")

    def encode_questions(self, inputs: Inputs, seed: tf.Tensor | None) -> EncoderOutput:
        packing, frame_count = inputs.get_layout().packing, self.frame_count
        video_indices, word_width = inputs.video_indices, self.dimensions.word_width
        word_step_count = tf.shape(packing.word_indices)[0]
        padded_frames = tf.pad(inputs.frames, [[0, 0], [0, word_step_count], [0, 0]])
        lower_states = self.lower_lstm.encode_sequence(padded_frames)
        frame_states = self.apply_dropout(lower_states[:, :frame_count], seed, "encoded")
        video_steps = tf.pad(frame_states, [[0, 0], [0, 0], [0, word_width]])
        h, c = self.upper_lstm.encode_final_state(video_steps)
        word_videos = inputs.get_layout().word_groups.indices
        step_indices = tf.stack([word_videos, frame_count + packing.positions], 1)
        word_states = self.apply_dropout(tf.gather_nd(lower_states, step_indices), seed, "decoded")
        word_steps = tf.concat([word_states, inputs.words.values], -1)
        state = tf.gather(h, video_indices), tf.gather(c, video_indices)
        upper_states = self.upper_lstm.encode_words(word_steps, packing, state)
        return EncoderOutput(tf.gather(upper_states, packing.last_words), {})
