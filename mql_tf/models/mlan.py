"""MQL's baseline MLAN (Yu et al. 2017): attention over semantic concepts and over frames."""

import numpy as np
import tensorflow as tf

from mql_tf.data.batch import Inputs
from mql_tf.data.layout.groups import Groups
from mql_tf.data.sample import TrainingSample
from mql_tf.layers.attention import Attention
from mql_tf.layers.gru import Gru
from mql_tf.models.base import VideoQaModel
from mql_tf.models.joined import JoinedModel
from mql_tf.models.outputs import EncoderOutput
from mql_tf.normalization import compute_inverse_norm

_CONCEPT_COUNT = 128
_MATCH_THRESHOLD = 0.98  # The cosine similarity above which a word matches a concept.


class Mlan(VideoQaModel):
    """Classifies (u + Attention(u, concepts)) ⊙ (u + Attention(u, BiGRU(frames))).

    Concepts are the most frequent visual words of the training questions. A detector predicts a
    distribution over concepts per video, which is the attention prior. It is trained on the words
    of that video's questions.
    """

    def create_encoder(self) -> None:
        width, word_width, dtype = self.config.width, self.dimensions.word_width, self.dtype_policy
        self.gru = self.create_bidirectional(Gru, word_width, "gru")
        self.frame_encoder = self.create_bidirectional(Gru, self.feature_width, "context")
        concepts_shape = (_CONCEPT_COUNT, word_width)
        self.concepts = self.add_weight(concepts_shape, "zeros", trainable=False, name="concepts")
        self.detector = self.create_linear(self.feature_width, _CONCEPT_COUNT, "detector")
        self.embedding = self.create_linear(word_width, width, "embedding")
        self.semantic_attention = Attention(width, dtype=dtype, name="semantic")
        self.visual_attention = Attention(width, dtype=dtype, name="visual")

    def adapt(self, sample: TrainingSample) -> None:
        super().adapt(sample)
        vectors = sample.get_frequent_visual_words(_CONCEPT_COUNT)
        self.concepts.assign(np.pad(vectors, [(0, _CONCEPT_COUNT - len(vectors)), (0, 0)]))

    def encode_questions(self, inputs: Inputs, seed: tf.Tensor | None) -> EncoderOutput:
        layout = inputs.get_layout()
        u = self.gru.encode_sentences(inputs.words.values, layout.packing)
        concept_vectors = tf.tanh(self.embedding(tf.cast(self.concepts, self.compute_dtype)))[None]
        question_indices = tf.range(tf.shape(u)[0])
        one_group = Groups(tf.zeros_like(question_indices), question_indices, question_indices)
        semantic_context, _ = self.semantic_attention(
            u, one_group, concept_vectors, prior=self._detect_concepts(inputs)
        )
        frames = self.apply_dropout(self.frame_encoder(inputs.frames), seed, "encoded")
        visual_context, weights = self.visual_attention(u, layout.question_groups, frames)
        vector = (u + semantic_context) * (u + visual_context)
        return EncoderOutput(vector, {"frames": weights[:, None]})

    def compute_auxiliary_loss(self, inputs: Inputs, words: tf.RaggedTensor) -> tf.Tensor:
        """Returns the detector's cross-entropy on the concepts that each question contains."""
        embeddings = (tf.cast(x, tf.float32) for x in (words.values, self.concepts))
        cosines = tf.matmul(*(x * compute_inverse_norm(x) for x in embeddings), transpose_b=True)
        matches = tf.cast(cosines > _MATCH_THRESHOLD, tf.float32)
        concept_counts = tf.math.unsorted_segment_sum(
            matches, inputs.get_layout().packing.question_indices, tf.size(inputs.video_indices)
        )
        total_counts = tf.reduce_sum(concept_counts, 1, keepdims=True)
        concept_targets = tf.math.divide_no_nan(concept_counts, total_counts)
        return -tf.reduce_sum(concept_targets * self._detect_concepts(inputs), 1)

    def _detect_concepts(self, inputs: Inputs) -> tf.Tensor:
        """Returns the concepts' log-probabilities, `[questions, concepts]`."""
        logits = tf.cast(self.detector(tf.reduce_mean(inputs.frames, 1)), tf.float32)
        return tf.gather(tf.nn.log_softmax(logits), inputs.video_indices)


class MlanMql(JoinedModel, Mlan):
    pass
