"""Synchronous training with parameter servers.

Each shard of a global batch is a function of the step and the shard index. Workers are thus
stateless, any of them can compute any shard, and an update is the same whichever workers fail.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from trainers.distribute.aggregation import GradientAggregator
from trainers.distribute.scheduler import Scheduler
from trainers.distribute.worker_constants import WorkerConstants
from trainers.training.runner import TrainingContext
from trainers.training.step import VALIDATION_TOTAL_COUNT, StepFunctions

_MAX_VALIDATION_BATCHES_PER_CALL = 16  # Each result is a heartbeat for the watchdog.


def get_max_shard_count(context: TrainingContext, strategy: tf.distribute.Strategy) -> int:
    """Returns the number of useful workers: each of their micro-batches needs one video."""
    micro_batch_count = context.accumulation_count * strategy.num_replicas_in_sync
    return max(1, context.training_pipeline.videos_per_batch // micro_batch_count)


class ParameterServerRunner:
    """Runs on the chief.

    Args:
        strategy: Provides the replicas of one worker.
        scheduler: Runs calls on the workers.
        context: The model, its state and its input pipelines.
        wire_dtype: The dtype in which weights and gradients are transferred.
        constants_path: A temporary file on storage that the workers share.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        scheduler: Scheduler,
        context: TrainingContext,
        wire_dtype: str,
        constants_path: str,
    ) -> None:
        self._strategy, self._scheduler, self._context = strategy, scheduler, context
        self._max_shard_count = get_max_shard_count(context, strategy)
        self._aggregator = GradientAggregator(context.state, wire_dtype, self._max_shard_count)
        constants = context.step_functions.non_trainable_weights
        self._constants = WorkerConstants(constants, constants_path)
        self._publish_weights = tf.function(self._aggregator.publish_weights, autograph=False)
        self._count_shards = tf.function(self._aggregator.count_shards, autograph=False)
        self._shard_function = scheduler.trace_function(self._compute_shard)
        self._validation_function = scheduler.trace_function(self._validate_range)

    def train(
        self, start: int, stop: int, should_stop: Callable[[], bool] = lambda: False
    ) -> Iterator[np.ndarray]:
        self._publish_weights()
        batch_scale = self._context.step_functions.config.batch_scale
        for step in range(start, stop):
            worker_count = max(self._scheduler.count_available_workers(), 1)
            # With few workers, each gets several shards, none larger than the unscaled batch.
            shard_count = worker_count * math.ceil(batch_scale / worker_count)
            shard_count = min(shard_count, self._max_shard_count)
            inputs = [(step, index, shard_count) for index in range(shard_count)]
            metrics = list(self._run_calls(self._shard_function, inputs, should_stop))
            if len(metrics) < shard_count:
                return  # Stopped: the weights have no part of this step.
            result, counts = self._apply_update(
                tf.constant(np.sum(metrics, 0)), tf.constant(step, tf.int64)
            )
            if (counts.numpy() != shard_count).any():
                message = f"Step {step} has {shard_count} shards. The servers added {counts}."
                raise tf.errors.InternalError(None, None, message)
            yield result.numpy()

    def reduce_any(self, value: bool) -> bool:
        return value  # Only the chief runs the loop.

    def validate(self, should_stop: Callable[[], bool] = lambda: False) -> Iterator[np.ndarray]:
        """Schedules ranges of batches, because each call fetches the weights."""
        batch_count = self._context.validation_pipeline.steps_per_epoch
        size = math.ceil(batch_count / max(self._scheduler.count_available_workers(), 1))
        size = min(size, _MAX_VALIDATION_BATCHES_PER_CALL)
        ranges = [(start, min(start + size, batch_count)) for start in range(0, batch_count, size)]
        return self._run_calls(self._validation_function, ranges, should_stop)

    def _run_calls(
        self, function: object, inputs: list, should_stop: Callable[[], bool]
    ) -> Iterator[np.ndarray]:
        return self._scheduler.run_calls(
            function, inputs, should_stop, lambda: self._count_shards(tf.zeros([], tf.int64))
        )

    def _create_step_functions(self) -> StepFunctions:
        constants = self._constants.read_values()
        return dataclasses.replace(self._context.step_functions, non_trainable_weights=constants)

    @tf.function(autograph=False)
    def _compute_shard(self, arguments: tf.Tensor) -> tf.Tensor:
        """Runs on a worker. Sends a shard's gradient to the servers; returns its metric totals."""
        step, shard_index, shard_count = tf.unstack(arguments, 3)
        context, replica_count = self._context, self._strategy.num_replicas_in_sync
        step_functions, weights = self._create_step_functions(), self._aggregator.read_weights()
        micro_batch_count = shard_count * replica_count * context.accumulation_count

        @tf.autograph.experimental.do_not_convert
        def run_replica() -> list[tf.Tensor]:
            return step_functions.compute_gradients(
                weights,
                lambda index: context.training_pipeline.load_batch(step, index, micro_batch_count),
                step,
                replica_offset=shard_index * replica_count,
            )

        totals = self._strategy.run(run_replica)
        if replica_count > 1:  # A worker with several GPUs.
            totals = self._strategy.reduce("SUM", totals, axis=None)
        metrics, *gradients = totals
        gradients = context.state.partition_gradients(gradients)
        self._aggregator.add_gradients(gradients, step, shard_index)
        return metrics

    @tf.function(autograph=False)
    def _apply_update(self, metrics: tf.Tensor, step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Runs on the servers. Returns `StepFunctions.apply_update`'s result and shard counts."""
        context, counts = self._context, self._aggregator.count_shards(step)
        totals = [metrics, *self._aggregator.take_gradients()]
        result = context.step_functions.apply_update(context.state, totals, step)
        self._aggregator.publish_weights()
        return result, counts

    @tf.function(autograph=False)
    def _validate_range(self, arguments: tf.Tensor) -> tf.Tensor:
        """Runs on a worker. Returns the totals of the validation batches [start, stop)."""
        start, stop = tf.unstack(arguments, 2)
        context, step_functions = self._context, self._create_step_functions()
        weights = context.state.read_weights(for_inference=True)

        def accumulate_totals(step: tf.Tensor, totals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            batch = context.validation_pipeline.load_batch(step)
            return step + 1, totals + step_functions.compute_totals(weights, batch)

        loop_variables = (start, tf.zeros([VALIDATION_TOTAL_COUNT]))
        return tf.while_loop(
            lambda step, _: step < stop, accumulate_totals, loop_variables, parallel_iterations=1
        )[1]
