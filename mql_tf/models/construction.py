"""Builds a model's built-in Keras layers, and records each layer's output shape."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state

from mql_tf.data.batch import Inputs
from mql_tf.data.schema import DataDimensions

_NAME_COUNTERS = "object_name_uids"


@contextlib.contextmanager
def enter_build_scope(dtype: str) -> Iterator[None]:
    """Makes new layers default to `dtype`, and restarts Keras's automatic names.

    Checkpoints are keyed by weight path, so `dense_1` must be the same layer in every process.
    """
    policy = keras.config.dtype_policy()
    counters = global_state.get_global_attribute(_NAME_COUNTERS)
    keras.config.set_dtype_policy(dtype)
    global_state.set_global_attribute(_NAME_COUNTERS, None)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)
        global_state.set_global_attribute(_NAME_COUNTERS, counters)


def create_example_inputs(dimensions: DataDimensions, set_size: int) -> Inputs:
    """Returns a batch of one video with one question of two words."""
    frames, width = dimensions.frames, dimensions.feature_width
    states = tf.ones([2, 2, dimensions.state_width])
    return Inputs(
        frames=tf.ones([1, frames, width]),
        regions=tf.ones([1, frames, dimensions.regions, width]),
        words=tf.RaggedTensor.from_row_lengths(tf.ones([2, dimensions.word_width]), [2]),
        visual_mask=tf.ragged.constant([[True, False]]),
        parents=tf.ragged.constant([[2, 2, -1]]),
        video_indices=tf.constant([0]),
        sets=tf.constant([[0] + [-1] * (set_size - 1)]),
        target_indices=tf.constant([[0, 0]]),
        word_states=tf.RaggedTensor.from_row_lengths(states, [2]),
        answer_states=states[:1],
    )


def record_output_shapes(model: keras.Model, inputs: Inputs) -> None:
    """Sets each layer's `output_shape`, which `summary` shows, by tracing `model`.

    Keras infers shapes from symbolic tensors, which cannot be ragged.
    """

    def record_shape(layer: keras.Layer, method: Callable, *args: Any, **kwargs: Any) -> Any:
        outputs = method(*args, **kwargs)
        layer.output_shape = tuple(tf.nest.flatten(outputs)[0].shape)
        return outputs

    def relax_batch_size(x: Any) -> tf.TypeSpec | None:
        if isinstance(x, tf.RaggedTensor):
            return tf.RaggedTensorSpec([None, None, *x.shape[2:]], x.dtype, ragged_rank=1)
        return None if x is None else tf.TensorSpec([None, *x.shape[1:]], x.dtype)

    with contextlib.ExitStack() as stack:
        for layer in model.layers:
            for name, _ in inspect.getmembers_static(type(layer), inspect.isfunction):
                if name == "call" or name.startswith(("encode_", "attend_")):
                    vars(layer)[name] = functools.partial(record_shape, layer, getattr(layer, name))
                    stack.callback(vars(layer).pop, name)
        specs = tf.nest.map_structure(relax_batch_size, inputs)
        tf.function(model.call, autograph=False).get_concrete_function(specs)
