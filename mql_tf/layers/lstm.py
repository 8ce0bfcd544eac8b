"""An LSTM with the weights of Keras's, in gate order i, f, g, o."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from mql_tf.data.layout.word_packing import WordPacking
from mql_tf.layers import sequences
from mql_tf.layers.initializers import orthogonal_initializer
from mql_tf.layers.recurrence import RecurrentMixin, Tensors, run_layers

type LstmState = tuple[tf.Tensor, tf.Tensor]  # h and c, each `[sequences, units]`.


class Lstm(RecurrentMixin, keras.layers.LSTM):
    """The optional extra input is added to c before a step."""

    float32_state_count = 1

    def __init__(self, input_dim: int, units: int, **kwargs: object) -> None:
        super().__init__(
            units, return_sequences=True, recurrent_initializer=orthogonal_initializer, **kwargs
        )
        self.build((None, None, input_dim))

    def encode_sequence(self, x: tf.Tensor) -> tf.Tensor:
        """Maps `[sequences, steps, input_dim]` to h per step."""
        return sequences.encode_sequence([self], x)

    def encode_final_state(self, x: tf.Tensor) -> LstmState:
        h, c = run_layers([self], [[self.project_inputs(tf.transpose(x, [1, 0, 2]))]])
        return h[-1, 0], c[-1, 0]

    def encode_words(
        self, words: tf.Tensor, packing: WordPacking, initial_state: LstmState | None = None
    ) -> tf.Tensor:
        """Maps `[words, input_dim]` to h per word. `initial_state` has one row per question."""
        if initial_state is None:
            return sequences.encode_words([self], words, packing)
        slot_questions = tf.gather(packing.question_indices, packing.word_indices)

        def scatter_to_first_slots(x: tf.Tensor) -> tf.Tensor:
            return tf.gather(x, slot_questions) * tf.cast(packing.is_first[..., None], x.dtype)

        h, c = initial_state
        gates = self.project_inputs(tf.gather(words, packing.word_indices))
        gates += scatter_to_first_slots(tf.matmul(h, tf.cast(self.cell.recurrent_kernel, h.dtype)))
        states = run_layers([self], [[gates, scatter_to_first_slots(c)]], [packing.is_first])[0]
        return sequences.unpack_words(states[:, 0], packing)

    @staticmethod
    def run_step(inputs: Tensors, gates: tf.Tensor, state: Tensors) -> Tensors:
        (*_, o), _, c = _activate_gates(inputs, gates, state)
        return tf.cast(o * tf.tanh(c), gates.dtype), c

    @staticmethod
    def backpropagate_step(
        inputs: Tensors, gates: tf.Tensor, state: Tensors, d_next_state: Tensors
    ) -> tuple[Tensors, Sequence[tf.Tensor | None]]:
        (i, f, g, o), previous_c, c = _activate_gates(inputs, gates, state)
        d_h, tanh_c = tf.cast(d_next_state[0], tf.float32), tf.tanh(c)
        d_c = d_next_state[1] + tf.raw_ops.TanhGrad(y=tanh_c, dy=d_h * o)
        d_gates = [
            tf.raw_ops.SigmoidGrad(y=i, dy=d_c * g),
            tf.raw_ops.SigmoidGrad(y=f, dy=d_c * previous_c),
            tf.raw_ops.TanhGrad(y=g, dy=d_c * i),
            tf.raw_ops.SigmoidGrad(y=o, dy=d_h * tanh_c),
        ]
        d_inputs = [tf.cast(tf.concat(d_gates, -1), gates.dtype), d_c * f]
        return d_inputs[: len(inputs)], (None, d_inputs[1])


def _activate_gates(
    inputs: Tensors, gates: tf.Tensor, state: Tensors
) -> tuple[Tensors, tf.Tensor, tf.Tensor]:
    """Returns i, f, g and o, the previous c and the next c, all in float32."""
    i, f, g, o = tf.split(tf.cast(gates, tf.float32), 4, -1)
    i, f, g, o = tf.sigmoid(i), tf.sigmoid(f), tf.tanh(g), tf.sigmoid(o)
    previous_c = state[1] + inputs[1] if len(inputs) > 1 else state[1]
    return (i, f, g, o), previous_c, f * previous_c + i * g
