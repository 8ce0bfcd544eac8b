"""Recurrent encoders over frames and over packed questions, in one direction or both."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from mql_tf.data.layout.word_packing import WordPacking
from mql_tf.layers.recurrence import RecurrentMixin, Tensors, run_layers
from mql_tf.layers.tensor_ops import flatten_rows, set_static_shape


class Bidirectional(keras.layers.Layer):
    """Maps `[sequences, steps, input_dim]` to `[sequences, steps, units]`, half per direction."""

    def __init__(
        self,
        layer_class: Callable[..., RecurrentMixin],
        input_dim: int,
        units: int,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        self.layer_class, self.input_dim, self.units = layer_class, input_dim, units
        self.build(None)

    def build(self, _: object) -> None:
        self.directions = [
            self.layer_class(self.input_dim, self.units // 2, dtype=self.dtype_policy, name=name)
            for name in ("forward", "backward")
        ]

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return encode_sequence(self.directions, x)

    def encode_words(self, words: tf.Tensor, packing: WordPacking) -> tf.Tensor:
        """Maps `[words, input_dim]` to both directions' states at each word, `[words, units]`."""
        return encode_words(self.directions, words, packing)

    def encode_sentences(self, words: tf.Tensor, packing: WordPacking) -> tf.Tensor:
        """Maps `[words, input_dim]` to both directions' final states, `[questions, units]`."""
        forward_states, backward_states = tf.split(self.encode_words(words, packing), 2, -1)
        forward_states = tf.gather(forward_states, packing.last_words)
        return tf.concat([forward_states, tf.gather(backward_states, packing.first_words)], -1)


def encode_sequence(directions: Sequence[RecurrentMixin], x: tf.Tensor) -> tf.Tensor:
    """Maps `[sequences, steps, input_dim]` to h per step. A second direction runs backward."""
    return tf.transpose(_encode_steps(directions, tf.transpose(x, [1, 0, 2])), [1, 0, 2])


def encode_words(
    directions: Sequence[RecurrentMixin], words: tf.Tensor, packing: WordPacking
) -> tf.Tensor:
    """Maps `[words, input_dim]` to h per word. A second direction runs backward."""
    is_start = [packing.is_first, tf.reverse(packing.is_last, [0])][: len(directions)]
    states = _encode_steps(directions, tf.gather(words, packing.word_indices), is_start)
    return unpack_words(states, packing)


def unpack_words(slots: tf.Tensor, packing: WordPacking) -> tf.Tensor:
    """Maps `[steps, lanes, width]` to `[words, width]`."""
    return tf.gather(flatten_rows(slots), packing.slot_indices)


def _encode_steps(
    directions: Sequence[RecurrentMixin],
    x: tf.Tensor,
    is_start: Tensors | None = None,
) -> tf.Tensor:
    def orient_steps(tensor: tf.Tensor, direction_index: int) -> tf.Tensor:
        return tf.reverse(tensor, [0]) if direction_index else tensor

    inputs = [[orient_steps(layer.project_inputs(x), i)] for i, layer in enumerate(directions)]
    states = tf.unstack(run_layers(directions, inputs, is_start)[0], len(directions), 1)
    states = tf.concat([orient_steps(h, index) for index, h in enumerate(states)], -1)
    return set_static_shape(states, [*x.shape[:2], len(directions) * directions[0].units])
