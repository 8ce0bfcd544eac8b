"""The loop of the LSTM and the GRU, and its gradient.

All directions share one loop, which holds only the operations that depend on the previous step.
The input projection is one matmul over all steps, as is the recurrent kernel's gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import tensorflow as tf

from mql_tf.layers.linear import apply_affine
from mql_tf.layers.loops import compute_kernel_gradient, scan_steps

type Tensors = Sequence[tf.Tensor]


class RecurrentMixin:
    """The step equations of a Keras RNN layer, whose `cell` has the weights W, R and b.

    A step's tensors are `[directions, lanes, ...]`. `inputs` is x W + b, then any extra input.
    `state` starts with h. `gates` is h R + x W + b; or, if `has_recurrent_bias`, h R + b_R.
    """

    has_recurrent_bias: ClassVar[bool] = False
    float32_state_count: ClassVar[int] = 0  # The state tensors after h.
    units: int
    cell: Any

    @staticmethod
    def run_step(inputs: Tensors, gates: tf.Tensor, state: Tensors) -> Tensors:
        """Returns the next state."""
        raise NotImplementedError

    @staticmethod
    def backpropagate_step(
        inputs: Tensors, gates: tf.Tensor, state: Tensors, d_next_state: Tensors
    ) -> tuple[Tensors, Sequence[tf.Tensor | None]]:
        """Returns the gradients of `gates` and of the `inputs` not in it, and those of `state`.

        That of h excludes the path through `gates`, and is None if there is no other.
        """
        raise NotImplementedError

    def project_inputs(self, x: tf.Tensor) -> tf.Tensor:
        kernel, _, bias = (tf.cast(weight, x.dtype) for weight in self.cell.weights)
        return apply_affine(x, kernel, bias[0] if self.has_recurrent_bias else bias)


def run_layers(
    layers: Sequence[RecurrentMixin], inputs: Sequence[Tensors], is_start: Tensors | None = None
) -> list[tf.Tensor]:
    """Runs `layers` of one class and size forward in time, from a zero state.

    Args:
        layers: One per direction.
        inputs: For each layer, its step inputs, each `[steps, lanes, ...]`.
        is_start: For each layer, bool `[steps, lanes]`: where the state is reset to zero.

    Returns:
        Each state tensor after each step, `[steps, directions, lanes, units]`.
    """
    stacked_inputs = [tf.stack(tensors, 1) for tensors in zip(*inputs, strict=True)]
    dtype = stacked_inputs[0].dtype
    weights = [tf.stack([tf.cast(layer.cell.recurrent_kernel, dtype) for layer in layers])]
    if layers[0].has_recurrent_bias:
        weights.append(tf.stack([tf.cast(layer.cell.bias, dtype)[1:] for layer in layers]))
    keep_mask = None if is_start is None else ~tf.stack(is_start, 1)[..., None]

    @tf.custom_gradient
    def run_loop(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], Callable]:
        return _run_loop(layers[0], tensors[: len(weights)], tensors[len(weights) :], keep_mask)

    return list(tf.nest.flatten(run_loop(*weights, *stacked_inputs)))


def _run_loop(
    layer: RecurrentMixin, weights: Tensors, inputs: Tensors, keep_mask: tf.Tensor | None
) -> tuple[list[tf.Tensor], Callable]:
    (kernel, *bias), dtype, step_count = weights, inputs[0].dtype, tf.shape(inputs[0])[0]
    state_dtypes = [dtype, *[tf.float32] * layer.float32_state_count]
    state_shape = [kernel.shape[0], tf.shape(inputs[0])[2], layer.units]
    zeros: Tensors = [tf.zeros(state_shape, state_dtype) for state_dtype in state_dtypes]
    masks = [] if keep_mask is None else [tf.cast(keep_mask, t) for t in state_dtypes]

    def reset_state(state: Tensors, step: tf.Tensor) -> Tensors:
        return [x * mask[step] for x, mask in zip(state, masks, strict=True)] if masks else state

    def run_step(step: tf.Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
        state = reset_state(state, step)
        gates = tf.matmul(state[0], kernel) + (bias[0] if bias else inputs[0][step])
        next_state = list(layer.run_step([x[step] for x in inputs], gates, state))
        return next_state, [gates, *next_state]

    _, (gates_by_step, *arrays) = scan_steps(run_step, zeros, step_count, [dtype, *state_dtypes])
    states = [array.stack() for array in arrays]

    def compute_gradients(*d_states: tf.Tensor) -> list[tf.Tensor]:
        d_outputs = list(map(tf.convert_to_tensor, d_states))
        pairs = zip(zeros, states, strict=True)
        previous_states = [tf.concat([zero[None], x[:-1]], 0) for zero, x in pairs]
        if masks:
            previous_states = [x * mask for x, mask in zip(previous_states, masks, strict=True)]

        def backpropagate_step(step: tf.Tensor, d_state: Tensors) -> tuple[Tensors, Tensors]:
            outputs, (d_h, *d_others) = layer.backpropagate_step(
                [x[step] for x in inputs],
                gates_by_step.read(step),
                [x[step] for x in previous_states],
                [x + d_output[step] for x, d_output in zip(d_state, d_outputs, strict=True)],
            )
            # With few lanes, oneDNN is faster with the kernel as the left operand.
            d_recurrent_h = tf.transpose(tf.matmul(kernel, outputs[0], transpose_b=True), [0, 2, 1])
            d_h = d_recurrent_h if d_h is None else d_h + d_recurrent_h
            return reset_state([d_h, *d_others], step), outputs

        dtypes = [dtype] * len(bias) + [x.dtype for x in inputs]
        _, d_arrays = scan_steps(backpropagate_step, zeros, step_count, dtypes, reverse=True)
        gradients = [array.stack() for array in d_arrays]
        directions = (tf.unstack(x, kernel.shape[0], 1) for x in (previous_states[0], gradients[0]))
        d_weights = [tf.stack(list(map(compute_kernel_gradient, *directions, strict=True)))]
        if bias:
            d_weights.append(tf.reduce_sum(tf.reduce_sum(gradients[0], 0), 1, keepdims=True))
        return [*d_weights, *gradients[len(bias) :]]

    return states, compute_gradients
