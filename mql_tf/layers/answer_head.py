"""Maps a vector x to one logit per answer (HTreeMN, Eq. 4; MQL, Eq. 1) or per choice.

    score_a = w_a · x + b_a                     the papers' classifier
            + e_a · (U x + c)                   `use_text`: e_a is the answer's frozen word vector
            + g(x) t_a · v                      `use_tower`: t_a and v embed answer and video
            + g'(x) max_k d_ak · h              `use_states`: BLIP-VQA's logit for form k of the
                                                answer, from its decoder's state h

A choice is arbitrary text with embeddings e, t and d. Its w and b are interpolated from the
vocabulary answers, weighted by a softmax over the cosine similarities of their word vectors.
"""

from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from mql_tf.config.features import ANSWER_FORM_COUNT
from mql_tf.data.layout.choices import ChoiceList, list_choices
from mql_tf.data.schema import DataDimensions
from mql_tf.layers.linear import Linear, apply_affine
from mql_tf.layers.transformer_block import MASKED_LOGIT
from mql_tf.normalization import compute_inverse_norm, l2_normalize

_EMBEDDING_NORM = 2.0
_INTERPOLATION_SCALE = 30.0
_INITIAL_GATE, _INITIAL_DECODER_GATE = 0.5, 0.7


class AnswerHeadInputs(NamedTuple):
    """The head's inputs other than x. Only modality dropout applies to them."""

    frames: tf.Tensor  # [videos, frames, feature_width]
    video_indices: tf.Tensor  # [targets]
    choices: tf.RaggedTensor | None  # [questions, (choices), answer_width]
    choice_list: ChoiceList | None = None  # By default, each question is a target.
    answer_states: tf.Tensor | None = None  # [targets, state_width]


def score_answers(states: tf.Tensor, decoder_vectors: tf.Tensor) -> tf.Tensor:
    """Returns max_k d_ak · h as `[targets, answers]`. `decoder_vectors` has a column per answer."""
    form_vectors = tf.split(decoder_vectors, ANSWER_FORM_COUNT)
    return tf.reduce_max([apply_affine(states, vectors) for vectors in form_vectors], 0)


def score_choices(states: tf.Tensor, decoder_vectors: tf.Tensor) -> tf.Tensor:
    """Returns max_k d_ak · h as `[choices]`. Both arguments have a row per choice."""
    form_vectors = tf.split(decoder_vectors, ANSWER_FORM_COUNT, 1)
    return tf.reduce_max([tf.reduce_sum(states * vectors, 1) for vectors in form_vectors], 0)


class AnswerHead(keras.layers.Layer):
    def __init__(
        self,
        input_dim: int,
        dimensions: DataDimensions,
        use_text: bool,
        use_tower: bool,
        use_states: bool = False,
        **kwargs: object,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.input_dim, self.dimensions, self.use_text = input_dim, dimensions, use_text
        self.tower_width = dimensions.tower_width if use_text and use_tower else 0
        self.decoder_width = (
            ANSWER_FORM_COUNT * dimensions.state_width if use_text and use_states else 0
        )
        self.build(None)

    def build(self, _: object) -> None:
        word_width, dtype = self.dimensions.word_width, self.dtype_policy
        self.dense = Linear(self.input_dim, self.dimensions.answers, dtype=dtype, name="free")
        if not self.use_text:
            return
        vector_dim = word_width + self.tower_width + self.decoder_width
        self.vectors = self._add_frozen_weight("vectors", vector_dim, self.dimensions.answers)
        self.word_mean = self._add_frozen_weight("word_centre", word_width)
        self.text_projection = Linear(self.input_dim, word_width, dtype=dtype, name="to_text")
        if self.tower_width:
            self.video_mean = self._add_frozen_weight("video_centre", self.tower_width)
            self.video_scale = self._add_frozen_weight("video_scale", 1)
            self.gate = self._create_gate("gate")
        if self.decoder_width:
            self.decoder_gate = self._create_gate("decoder_gate")

    def _create_gate(self, name: str) -> Linear:
        return Linear(self.input_dim, 1, False, "zeros", dtype=self.dtype_policy, name=name)

    def _add_frozen_weight(self, name: str, *shape: int) -> keras.Variable:
        return self.add_weight(shape, "zeros", trainable=False, name=name)

    def adapt_to_answers(self, vectors: np.ndarray) -> None:
        """Sets `word_mean` from `vectors`. Fine-tuning retains it to preserve the logits."""
        if self.use_text:
            word_vectors = vectors[:, : self.dimensions.word_width]
            self.word_mean.assign(word_vectors.mean(0, dtype=np.float32))
        self.set_answer_vectors(vectors)

    def set_answer_vectors(self, vectors: np.ndarray) -> None:
        """Sets `[answers, answer_width]`, with zeros for out-of-vocabulary answers."""
        if self.use_text:
            self.vectors.assign(tf.transpose(self._embed_answers(vectors)))

    def adapt(self, frames: np.ndarray) -> None:
        """Standardizes t · v over `frames` and all answers."""
        if self.tower_width:
            x = l2_normalize(frames.astype(np.float32))
            self.video_mean.assign(x.mean(0))
            tower_vectors = self.vectors.numpy()[self.dimensions.word_width :][: self.tower_width]
            stddev = ((x - x.mean(0)) @ tower_vectors).std()
            self.video_scale.assign([1 / max(stddev, 1e-3)])

    def call(self, x: tf.Tensor, inputs: AnswerHeadInputs) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns float32 answer logits, and choice logits if `inputs` has choices."""
        dense_logits = tf.cast(self.dense(x), tf.float32)
        if not self.use_text:
            return dense_logits, None
        sizes = [self.dimensions.word_width + self.tower_width, self.decoder_width]
        vectors, decoder_vectors = tf.split(tf.convert_to_tensor(self.vectors, x.dtype), sizes)
        query = self.text_projection(x)
        if self.tower_width:
            video_vectors = tf.gather(self._embed_video(inputs.frames), inputs.video_indices)
            video_vectors = tf.cast(video_vectors, x.dtype)
            query = tf.concat([query, (self.gate(x) + _INITIAL_GATE) * video_vectors], -1)
        answer_logits = dense_logits + tf.cast(apply_affine(query, vectors), tf.float32)
        if self.decoder_width:
            gate = tf.cast(self.decoder_gate(x), tf.float32) + _INITIAL_DECODER_GATE
            scores = score_answers(tf.cast(inputs.answer_states, x.dtype), decoder_vectors)
            answer_logits += gate * tf.cast(scores, tf.float32)
        if inputs.choices is None:
            return answer_logits, None
        rows, target_indices, grid = inputs.choice_list or list_choices(
            inputs.choices, tf.range(tf.shape(x)[0])
        )
        choice_vectors = self._embed_answers(tf.gather(inputs.choices.values, rows))
        embeddings, decoder_vectors = tf.split(choice_vectors, sizes, 1)
        width = self.dimensions.word_width
        word_vectors = tf.cast(embeddings[:, :width] / _EMBEDDING_NORM**2, x.dtype)
        cosines = apply_affine(word_vectors, vectors[:width])  # [choices, answers]
        weights = tf.nn.softmax(_INTERPOLATION_SCALE * tf.cast(cosines, tf.float32))
        logits = tf.reduce_sum(weights * tf.gather(dense_logits, target_indices), 1)
        logits += tf.reduce_sum(
            embeddings * tf.gather(tf.cast(query, tf.float32), target_indices), 1
        )
        if self.decoder_width:
            states = tf.gather(tf.cast(inputs.answer_states, tf.float32), target_indices)
            logits += tf.gather(gate[:, 0], target_indices) * score_choices(states, decoder_vectors)
        return answer_logits, tf.where(
            grid < 0, MASKED_LOGIT, tf.gather(logits, tf.maximum(grid, 0))
        )

    def _embed_answers(self, vectors: tf.Tensor | np.ndarray) -> tf.Tensor:
        """Converts stored vectors to [e, t, d]."""
        vectors, word_width = tf.cast(vectors, tf.float32), self.dimensions.word_width
        word_vectors = vectors[:, :word_width]
        tower_vectors = vectors[:, word_width:][:, : self.tower_width]
        decoder_vectors = vectors[:, self.dimensions.decoder_columns][:, : self.decoder_width]
        is_known = tf.cast(tf.reduce_any(word_vectors != 0, 1, keepdims=True), tf.float32)
        centered_words = (word_vectors - tf.cast(self.word_mean, tf.float32)) * is_known
        embeddings = _EMBEDDING_NORM * centered_words * compute_inverse_norm(centered_words)
        return tf.concat([embeddings, tower_vectors, decoder_vectors], 1)

    def _embed_video(self, frames: tf.Tensor) -> tf.Tensor:
        frames = tf.cast(frames, tf.float32)
        mean = tf.reduce_mean(frames * compute_inverse_norm(frames), 1)
        return (mean - tf.cast(self.video_mean, tf.float32)) * tf.cast(self.video_scale, tf.float32)
