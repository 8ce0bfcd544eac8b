"""A model without loops, for tests that do not depend on the architecture.

Tracing and optimizing its training step takes a fraction of a recurrent model's time.
"""

import tensorflow as tf

from mql_tf.models.base import VideoQaModel
from mql_tf.models.outputs import EncoderOutput


class MeanPooling(VideoQaModel):
    def create_encoder(self):
        width = self.config.width
        self.frame_dense = self.create_linear(self.feature_width, width, "frames")
        self.word_dense = self.create_linear(self.dimensions.word_width, width, "words")

    def encode_questions(self, inputs, seed):
        videos = self.frame_dense(tf.reduce_mean(inputs.frames, 1))
        indices, count = inputs.layout.packing.question_indices, tf.size(inputs.video_indices)
        questions = tf.math.unsorted_segment_mean(inputs.words.values, indices, count)
        questions = self.word_dense(questions)
        return EncoderOutput(tf.gather(videos, inputs.video_indices) * questions, {})


REFERENCE = f"{__file__}:{MeanPooling.__name__}"  # For --model.
