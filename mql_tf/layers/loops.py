"""A loop over steps that XLA compiles with a static trip count."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mql_tf.layers.tensor_ops import flatten_rows, set_static_shape


def scan_steps[State](
    step_function: Callable[[tf.Tensor, State], tuple[State, Sequence[tf.Tensor]]],
    initial_state: State,
    step_count: tf.Tensor,
    output_dtypes: Sequence[tf.DType],
    reverse: bool = False,
) -> tuple[State, list[tf.TensorArray]]:
    """Returns the final state, and each output of `step_function(step, state)` by step.

    Unlike `tf.scan`, it neither unstacks inputs nor stacks outputs, which would copy them.
    """

    def run_step(index: tf.Tensor, state: State, arrays: list[tf.TensorArray]) -> Any:
        step = step_count - 1 - index if reverse else index
        new_state, outputs = step_function(step, state)
        new_state = tf.nest.map_structure(
            lambda x, y: set_static_shape(x, y.shape), new_state, state
        )
        return (
            index + 1,
            new_state,
            [a.write(step, x) for a, x in zip(arrays, outputs, strict=True)],
        )

    arrays = [tf.TensorArray(dtype, step_count, clear_after_read=False) for dtype in output_dtypes]
    _, state, arrays = tf.while_loop(
        lambda index, *_: index < step_count,
        run_step,
        (0, initial_state, arrays),
        parallel_iterations=1,
    )
    return state, arrays


def compute_kernel_gradient(x: tf.Tensor, d_y: tf.Tensor) -> tf.Tensor:
    """Returns the gradient of W in y = x W, as one matmul over all steps."""
    return tf.matmul(flatten_rows(x), flatten_rows(d_y), transpose_a=True)
