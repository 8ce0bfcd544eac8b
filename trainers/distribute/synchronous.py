"""Synchronous training: single-device, mirrored or multi-worker mirrored."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mql_tf.data.batch import Batch, flatten_batch, unflatten_batch
from mql_tf.data.pipeline import InputPipeline
from mql_tf.runtime import hardware
from trainers.training.runner import TrainingContext

_MAX_STEP = 2**48
_STOP_GROUP_KEY = 2**30  # Above the collective keys that tf.distribute allocates.


class SynchronousRunner:
    def __init__(self, strategy: tf.distribute.Strategy, context: TrainingContext) -> None:
        self._strategy, self._context = strategy, context
        replica_ids = strategy.experimental_distribute_values_from_function(
            lambda value_context: value_context.replica_id_in_sync_group
        )
        self._local_replica_ids = list(map(int, strategy.experimental_local_results(replica_ids)))
        self._devices = _list_replica_devices(strategy)
        self._batch_specs: dict[InputPipeline, Batch] = {}
        self._iterators: list[Any] = []
        self._validation_iterators: list[Any] = []
        self._next_step = -1

    def train(
        self, start: int, stop: int, should_stop: Callable[[], bool] = lambda: False
    ) -> Iterator[tf.Tensor]:
        if start != self._next_step:
            pipeline, count = self._context.training_pipeline, self._context.accumulation_count
            self._iterators = self._create_iterators(pipeline, start, count)
        # The counter stays on the device: a copy from the host would wait for the previous step.
        step_counter = tf.constant(start, tf.int64)
        for step in range(start, stop):
            if should_stop():
                return
            self._next_step = step + 1
            result, step_counter = self._train_step(self._iterators, step_counter)
            yield result

    def validate(self, should_stop: Callable[[], bool] = lambda: False) -> Iterator[np.ndarray]:
        # Creating an iterator takes about a second, so one that completes an epoch is reused.
        pipeline = self._context.validation_pipeline
        iterators = self._validation_iterators or self._create_iterators(pipeline, 0, 1)
        self._validation_iterators = []
        for _ in range(pipeline.steps_per_epoch):
            if should_stop():
                return
            yield self._run_validation_step(iterators).numpy()
        self._validation_iterators = iterators

    def reduce_any(self, value: bool) -> bool:
        process_count = self._strategy.num_replicas_in_sync // len(self._local_replica_ids)
        if process_count == 1:
            return value
        with tf.device("CPU:0"):  # On a GPU, the result would wait for the steps in its queue.
            return bool(_sum_over_processes(tf.constant([float(value)]), process_count))

    def _create_iterators(
        self, pipeline: InputPipeline, start: int, accumulation_count: int
    ) -> list[Any]:
        """Returns each local replica's flattened micro-batches, prefetched to its device."""
        count, iterators = accumulation_count * self._strategy.num_replicas_in_sync, []
        for replica_id, device in zip(self._local_replica_ids, self._devices, strict=True):
            indices = range(replica_id * accumulation_count, (replica_id + 1) * accumulation_count)
            dataset = pipeline.create_dataset(start, _MAX_STEP, indices, count)
            self._batch_specs[pipeline] = dataset.element_spec
            dataset = dataset.map(tf.autograph.experimental.do_not_convert(flatten_batch))
            if not device.endswith("CPU:0"):
                dataset = dataset.apply(tf.data.experimental.prefetch_to_device(device, 2))
            iterators.append(iter(dataset))
        return iterators

    def _get_next_batch(self, iterators: list[Any], pipeline: InputPipeline) -> Batch:
        replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
        iterator = iterators[self._local_replica_ids.index(tf.get_static_value(replica_id))]
        return unflatten_batch(self._batch_specs[pipeline], iterator.get_next())

    @tf.function(autograph=False)
    def _train_step(self, iterators: list[Any], step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        context = self._context

        @tf.autograph.experimental.do_not_convert
        def run_replica() -> tf.Tensor:
            return context.step_functions.train_step(
                context.state,
                lambda _: self._get_next_batch(iterators, context.training_pipeline),
                step,
            )

        results = self._strategy.experimental_local_results(self._strategy.run(run_replica))
        return results[0], step + 1

    @tf.function(autograph=False)
    def _run_validation_step(self, iterators: list[Any]) -> tf.Tensor:
        @tf.autograph.experimental.do_not_convert
        def run_replica() -> tf.Tensor:
            weights = self._context.state.read_weights(for_inference=True)
            batch = self._get_next_batch(iterators, self._context.validation_pipeline)
            return self._context.step_functions.compute_totals(weights, batch)

        return self._strategy.reduce("SUM", self._strategy.run(run_replica), axis=None)


def _list_replica_devices(strategy: tf.distribute.Strategy) -> Sequence[str]:
    if strategy is tf.distribute.get_strategy():  # The default strategy names no device.
        return ["GPU:0" if hardware.has_gpu() else "CPU:0"]
    return list(strategy.extended.worker_devices)


@tf.function(autograph=False)
def _sum_over_processes(value: tf.Tensor, process_count: int) -> tf.Tensor:
    return tf.raw_ops.CollectiveReduceV2(
        input=value,
        group_size=process_count,
        group_key=_STOP_GROUP_KEY,
        instance_key=_STOP_GROUP_KEY,
        ordering_token=[],
        merge_op="Add",
        final_op="Id",
    )
