"""Times the parts of a training step on this machine, with random weights."""

import math
import statistics
import time
from collections.abc import Callable

import keras
import tensorflow as tf

from trainers.distribute.aggregation import GradientAggregator
from trainers.job.job import Job
from trainers.training.state import TrainState
from trainers.training.step import StepFunctions

_MAX_TIMED_CALLS, _MAX_TIMING_SECONDS = 20, 10.0
_TIMED_VARIABLE_SHAPE = (4096, 4096)


def measure_gradient_seconds(job: Job) -> tuple[float, float]:
    """Returns the median seconds to load and differentiate one batch, and a one-video shard."""
    model = job.create_symbolic_model(job.compute_dtype)
    non_trainable_weights = [tf.zeros(v.shape, v.dtype) for v in model.non_trainable_variables]
    step_functions = StepFunctions(
        model, non_trainable_weights, job.run.train_config, job.jit_compile
    )
    pipeline = job.create_pipelines(model)[0]
    if job.jit_compile:
        pipeline = pipeline.with_buckets(job.run.train_config.accumulate)
    shapes = model.checkpoint_shapes.values()
    weights = [tf.random.normal(shape, 0, 0.02, model.compute_dtype) for shape in shapes]

    @tf.function(autograph=False)
    def compute_gradients(step: tf.Tensor, shard_count: tf.Tensor) -> list[tf.Tensor]:
        return step_functions.compute_gradients(
            weights, lambda _: pipeline.load_batch(step, 0, shard_count), step
        )

    def measure_shard(shard_count: int) -> float:
        count = tf.constant(shard_count)
        return _measure_median_seconds(lambda step: compute_gradients(step, count)[0].numpy())

    return measure_shard(1), measure_shard(pipeline.videos_per_batch)


def measure_server_seconds(job: Job) -> tuple[float, float]:
    """Returns the median seconds per parameter to add one gradient, and to apply one update."""
    wire_dtype, one = job.options.wire_dtype, tf.ones([])
    with tf.device("CPU:0"):
        variable = keras.Variable("ones", _TIMED_VARIABLE_SHAPE)
        state = TrainState([variable], job.run.train_config, wire_dtype)
        aggregator = GradientAggregator(state, wire_dtype, max_shard_count=1)
        gradient = tf.ones(_TIMED_VARIABLE_SHAPE, wire_dtype)

        def add_gradient(step: tf.Tensor) -> None:
            aggregator.add_gradients([gradient], step, tf.zeros_like(step))

        def apply_update(step: tf.Tensor) -> None:
            state.apply_gradients(aggregator.take_gradients(), one, one, step, one)
            aggregator.publish_weights()

        add_seconds, update_seconds = (
            _measure_median_seconds(tf.function(function, autograph=False))
            for function in (add_gradient, apply_update)
        )
    size = math.prod(_TIMED_VARIABLE_SHAPE)
    return add_seconds / size, update_seconds / size


def _measure_median_seconds(function: Callable[[tf.Tensor], object]) -> float:
    function(tf.constant(0, tf.int64))
    durations: list[float] = []
    while len(durations) < _MAX_TIMED_CALLS and sum(durations) < _MAX_TIMING_SECONDS:
        start_time = time.perf_counter()
        function(tf.constant(len(durations) + 1, tf.int64))
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)
