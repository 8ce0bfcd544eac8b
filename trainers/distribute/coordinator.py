"""`ParameterServerStrategy` and `ClusterCoordinator` with a worker set that can change.

TensorFlow requires every worker at startup, and reconnects to restarted workers only when all are
available. This module overrides both behaviors, and is the only one that uses TensorFlow's private
distribution API.
"""

import copy
import gc
import queue
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.coordinator import cluster_coordinator
from tensorflow.python.eager import context, executor

from trainers.distribute import connections
from trainers.distribute.topology import Topology


class ElasticStrategy(tf.distribute.ParameterServerStrategy):
    """Connects to the parameter servers only. `ElasticCoordinator` connects the workers."""

    def __init__(self, topology: Topology, gpus_per_worker: int) -> None:
        self.topology = topology
        super().__init__(topology.create_resolver(gpus_per_worker))
        self.extended._num_gpus_per_worker = gpus_per_worker  # Otherwise counted from devices.

    def _connect_to_cluster(self, coordinator_name: str) -> None:
        self._num_workers, self._num_ps = 0, self.topology.server_count
        cluster_spec, device_filters = self.create_cluster_spec([])
        tf.config.experimental_connect_to_cluster(
            cluster_spec, coordinator_name, protocol="grpc", cluster_device_filters=device_filters
        )
        context.ensure_initialized()

    def create_cluster_spec(self, worker_indices: Collection[int]) -> tuple[Any, Any]:
        """Returns the cluster spec, and filters that hide tasks of one job from each other."""
        jobs: dict[str, Any] = dict(self.topology.jobs)
        worker_addresses = jobs.pop("worker")
        if worker_indices:
            jobs["worker"] = {index: worker_addresses[index] for index in worker_indices}
        filters = tf.config.experimental.ClusterDeviceFilters()
        for index in worker_indices:
            filters.set_device_filters("worker", index, ["/job:ps", "/job:chief"])
        for index in range(self._num_ps):
            filters.set_device_filters("ps", index, ["/job:worker", "/job:chief"])
        return tf.train.ClusterSpec(jobs), filters


class Call(NamedTuple):
    handle: object  # As returned by `ElasticCoordinator.schedule`; None while connecting.
    start_time: float


class Outcome(NamedTuple):
    """The result of one call: a `value` or an `error`."""

    handle: object
    worker: Worker
    seconds: float
    value: np.ndarray | None
    error: Exception | None
    was_healthy: bool  # Whether the worker's previous call succeeded.


class Worker(cluster_coordinator.Worker):
    """The chief's thread for one worker. It reports each outcome instead of retrying on errors."""

    def __init__(
        self, index: int, address: str, cluster: Any, outcomes: queue.SimpleQueue[Outcome]
    ) -> None:
        self.index, self._address, self._outcomes = index, address, outcomes
        self.endpoints: set[connections.Endpoint] = set()
        self.current_call: Call | None = None
        self.is_ready = self.is_evicted = self.is_healthy = False
        self.creation_time = time.monotonic()
        self.resume_time = 0.0  # The worker takes no call before this time.
        self._executors = [executor.new_executor(False, streaming) for streaming in (True, False)]
        self._failure_count, self._start_event = 0, threading.Event()
        super().__init__(index, f"/job:worker/replica:0/task:{index}", cluster)

    @property
    def is_idle(self) -> bool:
        is_active = self.is_ready and not self.is_evicted and time.monotonic() >= self.resume_time
        return is_active and not self.current_call

    def start(self) -> None:
        """Starts taking calls, unless evicted. Call it after `connect_workers`."""
        self._start_event.set()

    def _process_queue(self) -> None:
        self.endpoints = connections.resolve_endpoints(self._address)
        self._start_event.wait()
        if self.is_evicted:
            return
        # Functions are registered on a stream, so an op on the same stream is a barrier.
        context.context().executor = self._executors[0]
        outcome = self._execute(None, tf.raw_ops.Timestamp)
        if outcome.error:
            self.is_evicted = True
            self._outcomes.put(outcome)
            return
        # Without streaming, a call blocks until it has finished or failed.
        context.context().executor = self._executors[1]
        self.is_ready = True
        super()._process_queue()

    def _process_closure(self, closure: Any) -> None:
        closure_queue = self._cluster.closure_queue
        if self.is_evicted or time.monotonic() < self.resume_time:
            closure_queue.put_back(closure)
        else:
            handle = closure.maybe_call_with_output_remote_value(lambda remote_value: remote_value)
            self._outcomes.put(self._execute(handle, lambda: closure._function(*closure._args)))
            closure_queue.mark_finished()
        if self.is_evicted:
            self.stop()
        time.sleep(max(0.0, self.resume_time - time.monotonic()))

    def _execute(self, handle: object, function: Callable[[], tf.Tensor]) -> Outcome:
        start_time, value, error = time.monotonic(), None, None
        self.current_call = Call(handle, start_time)
        try:
            with tf.device(self.device_name):
                value, self._failure_count = function().numpy(), 0
        except Exception as exception:
            error, self._failure_count = exception, self._failure_count + 1
            self.is_evicted |= self._failure_count > 1  # One failure may be transient.
            for thread_executor in self._executors:
                thread_executor.clear_error()
        was_healthy, self.is_healthy = self.is_healthy, self.is_ready and error is None
        self.current_call = None
        return Outcome(handle, self, time.monotonic() - start_time, value, error, was_healthy)


class ElasticCoordinator:
    """Schedules calls on the connected workers, and queues their `outcomes` as they complete."""

    def __init__(self, strategy: ElasticStrategy) -> None:
        self._strategy = strategy
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        self.outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()

    @property
    def queued_call_count(self) -> int:
        return int(self._coordinator._cluster.closure_queue._queue.qsize())

    def trace_function(self, function: Any) -> Any:
        """Traces a function of one int64 vector. Call it before connecting any worker."""
        context.async_wait()  # The servers create their variables asynchronously.
        with self._strategy.scope():
            self._strategy.extended._being_scheduled = True
            concrete_function = function.get_concrete_function(tf.TensorSpec([None], tf.int64))
        gc.collect()  # Otherwise, unreferenced functions would be sent to every worker.
        return concrete_function

    def schedule(self, function: Any, arguments: Sequence[int]) -> object:
        """Queues a call. Keep a reference to the result until its outcome has arrived."""
        return self._coordinator.schedule(function, [tf.constant(arguments, tf.int64)])

    def create_worker(self, index: int) -> Worker:
        address = self._strategy.topology.jobs["worker"][index]
        return Worker(index, address, self._coordinator._cluster, self.outcomes)

    def connect_workers(self, indices: Collection[int]) -> None:
        """Makes `indices` the cluster's workers. Waits for the calls in progress."""
        cluster_spec, filters = self._strategy.create_cluster_spec(indices)
        server_def = copy.deepcopy(context.get_server_def())
        server_def.cluster.CopyFrom(cluster_spec.as_cluster_def())
        server_def.cluster_device_filters.CopyFrom(filters._as_cluster_device_filters())
        context.update_server_def(server_def)
