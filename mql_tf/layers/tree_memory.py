"""Bottom-up tree encoding (HTreeMN, Eq. 2–8), in the order of a `TreeSchedule`.

    visual word     h = W_A1 Attention(q, v) + b_A1 + q                         Eq. 2, 5, 6
    verbal word     h = W_A2 q + b_A2                                           Eq. 7
    phrase          h = Σ_visual W_B1 tanh(h_u) + Σ_verbal W_B2 tanh(h_w) + b_B   Eq. 8
    visual phrase   h ← W_A1 Attention(h, v) + b_A1 + h

Without `hierarchical`, W_B2 is W_B1 (Eq. 3) and phrases never attend. If `heterogeneous` is off
too, every word is visual. With `carry`, W_B is initialized near that multiple of the identity and
W_A1 near zero, so that the initial root state depends on the words and only weakly on the video.
"""

import functools

import keras
import tensorflow as tf

from mql_tf.data.layout.tree_schedule import TreeSchedule
from mql_tf.layers.attention import Attention
from mql_tf.layers.initializers import Initializer, create_near_identity_initializer
from mql_tf.layers.linear import Linear
from mql_tf.layers.phrase_loop import PhraseAttention, encode_phrases
from mql_tf.layers.tensor_ops import flatten_rows, gather_padded, gather_rows


class TreeMemory(keras.layers.Layer):
    def __init__(
        self, units: int, heterogeneous: bool, hierarchical: bool, carry: float, **kwargs: object
    ) -> None:
        super().__init__(**kwargs)
        self.units, self.heterogeneous, self.hierarchical = units, heterogeneous, hierarchical
        self.carry = carry
        self.build(None)

    def build(self, _: object) -> None:
        units, dtype = self.units, self.dtype_policy
        create_linear = functools.partial(Linear, units, units, dtype=dtype)
        self.attention = Attention(units, dtype=dtype, name="attention")
        a1_initializer: Initializer = "glorot_uniform"
        b_initializer = a1_initializer
        if self.carry:
            a1_initializer = create_near_identity_initializer(0, 0.1)
            b_initializer = create_near_identity_initializer(self.carry, 0.2)
        self.w_a1 = create_linear(kernel_initializer=a1_initializer, name="w_a1")
        self.w_b1 = create_linear(use_bias=False, kernel_initializer=b_initializer, name="w_b1")
        self.b_b = self.add_weight((units,), "zeros", name="b_b")
        if self.heterogeneous:
            self.w_a2 = create_linear(name="w_a2")
        if self.hierarchical:
            self.w_b2 = create_linear(use_bias=False, kernel_initializer=b_initializer, name="w_b2")

    def call(
        self, words: tf.Tensor, frames: tf.Tensor, schedule: TreeSchedule
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the roots' h, `[questions, width]`, and p, `[questions, nodes, frames]`.

        Args:
            words: `[words, width]`, of all questions in order.
            frames: `[videos, frames, width]`.
            schedule: The batch's trees.
        """
        keys, attending_words = self.attention.project_keys(frames), schedule.visual_words
        groups = schedule.visual_word_groups
        word_rows, phrase_rows = schedule.word_message_rows, schedule.phrase_message_rows
        if not self.heterogeneous:
            attending_words = tf.concat([attending_words, schedule.verbal_words], 0)
            groups = schedule.word_groups
        h = tf.gather(words, attending_words)
        context, word_p = self.attention(h, groups, frames, keys)
        h += self.w_a1(context)
        if self.heterogeneous:
            h = tf.concat([h, self.w_a2(tf.gather(words, schedule.verbal_words))], 0)
            word_p = tf.pad(word_p, [[0, tf.size(schedule.verbal_words)], [0, 0]])

        # W_B is linear, so it applies once to a phrase's sum of tanh(h) over its children.
        w_b, attention = self.w_b1.kernel, None
        if self.hierarchical:
            w_b = tf.concat([w_b, self.w_b2.kernel], 0)
            weights = self.attention.w_q.kernel, self.attention.w_p, *self.w_a1.weights
            attention = PhraseAttention(keys, frames, *(tf.cast(w, h.dtype) for w in weights))
        else:
            word_rows, phrase_rows = word_rows // 2, phrase_rows // 2
        row_count = (2 if self.hierarchical else 1) * tf.size(phrase_rows) + 1
        word_sums = tf.math.unsorted_segment_sum(
            tf.cast(tf.tanh(h), tf.float32), word_rows, row_count
        )
        w_b, b_b = tf.cast(w_b, h.dtype), tf.cast(self.b_b, h.dtype)
        schedule = schedule._replace(phrase_message_rows=phrase_rows)
        phrase_h, phrase_p = encode_phrases(word_sums, w_b, b_b, attention, schedule)

        root_h = gather_rows(tf.concat([h, flatten_rows(phrase_h)], 0), schedule.roots)
        if phrase_p is None:
            p = tf.pad(word_p, [[0, tf.size(phrase_rows)], [0, 0]])
        else:
            p = tf.concat([word_p, flatten_rows(phrase_p)], 0)
        return root_h, tf.stop_gradient(gather_padded(p, schedule.node_grid))
