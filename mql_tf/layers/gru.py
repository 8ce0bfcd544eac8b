"""A GRU with the weights of Keras's, in gate order z, r, n, and optional per-step weights β.

h_t = h_{t-1} + β_t (1 − z_t) (n_t − h_{t-1})        With β = 1, the usual GRU.
"""

import keras
import tensorflow as tf

from mql_tf.layers.initializers import orthogonal_initializer
from mql_tf.layers.recurrence import RecurrentMixin, Tensors, run_layers


class Gru(RecurrentMixin, keras.layers.GRU):
    """The optional extra input is β."""

    has_recurrent_bias = True

    def __init__(self, input_dim: int, units: int, **kwargs: object) -> None:
        super().__init__(
            units, return_sequences=True, recurrent_initializer=orthogonal_initializer, **kwargs
        )
        self.build((None, None, input_dim))

    def encode_sequence(self, x: tf.Tensor, beta: tf.Tensor | None = None) -> tf.Tensor:
        """Maps `[sequences, steps, input_dim]` to h per step. `beta` is `[sequences, steps]`."""
        states = self.encode_projections(self.project_inputs(tf.transpose(x, [1, 0, 2])), beta)
        return tf.transpose(states, [1, 0, 2])

    def encode_projections(self, projected_x: tf.Tensor, beta: tf.Tensor | None) -> tf.Tensor:
        """Maps `project_inputs` of `[steps, sequences, input_dim]` to h, also time-major."""
        extra_inputs = [] if beta is None else [tf.transpose(beta)[..., None]]
        return run_layers([self], [[projected_x, *extra_inputs]])[0][:, 0]

    @staticmethod
    def run_step(inputs: Tensors, gates: tf.Tensor, state: Tensors) -> Tensors:
        z, _, n, _ = _activate_gates(inputs[0], gates)
        update_gate = inputs[1] * (1 - z) if len(inputs) > 1 else 1 - z
        return [state[0] + update_gate * (n - state[0])]

    @staticmethod
    def backpropagate_step(
        inputs: Tensors, gates: tf.Tensor, state: Tensors, d_next_state: Tensors
    ) -> tuple[Tensors, Tensors]:
        (z, r, n, h_n), (h,), (d_h,) = _activate_gates(inputs[0], gates), state, d_next_state
        d_update = inputs[1] * d_h if len(inputs) > 1 else d_h
        d_candidate = d_update * (1 - z)
        d_z = tf.raw_ops.SigmoidGrad(y=z, dy=d_update * (h - n))
        d_n = tf.raw_ops.TanhGrad(y=n, dy=d_candidate)
        d_r = tf.raw_ops.SigmoidGrad(y=r, dy=d_n * h_n)
        d_inputs = [tf.concat([d_z, d_r, d_n], -1)]
        if len(inputs) > 1:
            d_inputs.append(tf.reduce_sum(d_h * (1 - z) * (n - h), -1, keepdims=True))
        return [tf.concat([d_z, d_r, d_n * r], -1), *d_inputs], [d_h - d_candidate]


def _activate_gates(projected_x: tf.Tensor, gates: tf.Tensor) -> Tensors:
    """Returns z, r and n, and the recurrent term of n."""
    (x_z, x_r, x_n), (h_z, h_r, h_n) = tf.split(projected_x, 3, -1), tf.split(gates, 3, -1)
    z, r = tf.sigmoid(x_z + h_z), tf.sigmoid(x_r + h_r)
    return z, r, tf.tanh(x_n + r * h_n), h_n
