"""Runs a set of idempotent calls on the worker pool, with backup copies of overdue calls."""

import bisect
import collections
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainers.distribute.coordinator import ElasticCoordinator, Outcome, Worker
from trainers.distribute.worker_pool import WorkerPool, summarize_error
from trainers.training.events import report_status

_POLL_SECONDS = 0.05
_BACKUP_FACTOR = 2.0  # A call is overdue after this multiple of its peers' median duration.
_STRAGGLER_FACTOR, _STRAGGLER_CALL_COUNT, _STRAGGLER_PAUSE_SECONDS = 4.0, 3, 20.0
_MAX_ATTEMPTS = 3  # Per input; see `_is_input_error`.
_CONNECTION_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)


class Scheduler:
    def __init__(self, coordinator: ElasticCoordinator, pool: WorkerPool) -> None:
        self._coordinator, self._pool = coordinator, pool
        # For each unfinished call, the sorted durations of the finished calls of its `run_calls`.
        self._peer_durations: dict[object, list[float]] = {}
        self._failure_reasons: dict[Worker, str] = {}  # The workers to evict at the next poll.
        self._slow_call_counts = collections.Counter[int]()  # Consecutive, by worker index.

    def trace_function(self, function: Any) -> Any:
        return self._coordinator.trace_function(function)

    def count_available_workers(self) -> int:
        """Admits new workers, and returns the number that can start a call."""
        self._pool.admit_workers()
        workers = [worker for worker in self._pool.workers if not worker.is_evicted]
        return sum(worker.is_idle or not worker.is_ready for worker in workers)

    def run_calls(
        self,
        function: Any,
        inputs: Sequence[Sequence[int]],
        should_stop: Callable[[], bool],
        validate_servers: Callable[[], object],
    ) -> Iterator[np.ndarray]:
        """Yields one result per input, in order of completion, until `should_stop`.

        Args:
            function: A result of `trace_function`. It may run more than once per input.
            inputs: The argument of each call.
            should_stop: Polled while waiting.
            validate_servers: Raises if a parameter server has failed, which fails every call.
        """
        indices: dict[object, int] = {}  # The input index of each unfinished call.
        pending_indices, error_counts = set(range(len(inputs))), collections.Counter[int]()
        durations: list[float] = []
        self._pool.required_calls = indices.keys()

        def schedule_call(index: int) -> None:
            handle = self._coordinator.schedule(function, inputs[index])
            indices[handle], self._peer_durations[handle] = index, durations

        for index in range(len(inputs)):
            schedule_call(index)
        next_poll_time = time.monotonic() + _POLL_SECONDS
        while pending_indices and not should_stop():
            if time.monotonic() >= next_poll_time:
                self._update_pool(validate_servers)
                if len(durations) >= len(pending_indices):  # The median is representative.
                    for index in self._select_backups(durations, indices, pending_indices):
                        schedule_call(index)
                next_poll_time = time.monotonic() + _POLL_SECONDS
            try:
                outcome = self._coordinator.outcomes.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            self._record_outcome(outcome)
            if (index := indices.pop(outcome.handle, -1)) not in pending_indices:
                continue
            if outcome.value is not None:
                pending_indices.remove(index)
                yield outcome.value
                continue
            error_counts[index] += self._is_input_error(outcome)
            if outcome.error and error_counts[index] >= _MAX_ATTEMPTS:
                raise outcome.error
            if index not in indices.values():
                schedule_call(index)
        self._pool.required_calls = ()
        self._update_pool(validate_servers)

    def _update_pool(self, validate_servers: Callable[[], object]) -> None:
        if self._failure_reasons:
            validate_servers()
            self._pool.evict_workers(self._failure_reasons)
            self._failure_reasons = {}
        if not self._pool.workers:
            self._pool.admit_workers()

    def _is_input_error(self, outcome: Outcome) -> bool:
        """Returns whether the error is likely to recur on any worker."""
        if isinstance(outcome.error, _CONNECTION_ERRORS):
            return False
        # A misconfigured worker fails every call, so its errors count only if no other can work.
        workers = self._pool.workers
        return outcome.was_healthy or not any(w.is_healthy or w.current_call for w in workers)

    def _select_backups(
        self, durations: list[float], indices: dict[object, int], pending_indices: set[int]
    ) -> list[int]:
        """Returns the inputs whose calls are all overdue, at most one per idle worker."""
        workers = self._pool.workers
        idle_count = sum(worker.is_idle for worker in workers) - self._coordinator.queued_call_count
        if idle_count <= 0:
            return []
        cutoff = time.monotonic() - _BACKUP_FACTOR * durations[len(durations) // 2]
        calls = filter(None, (worker.current_call for worker in workers))
        overdue_handles = {call.handle for call in calls if call.start_time < cutoff}
        on_time = {index for handle, index in indices.items() if handle not in overdue_handles}
        return sorted(pending_indices - on_time)[:idle_count]

    def _record_outcome(self, outcome: Outcome) -> None:
        durations, worker = self._peer_durations.pop(outcome.handle, []), outcome.worker
        if outcome.error is None:
            self._pool.record_success(outcome.seconds)
            median_seconds = durations[len(durations) // 2] if durations else outcome.seconds
            self._pause_straggler(worker, outcome.seconds / median_seconds)
            bisect.insort(durations, outcome.seconds)
        elif worker.is_evicted:
            self._failure_reasons[worker] = f"failed with {summarize_error(outcome.error)}"

    def _pause_straggler(self, worker: Worker, slowdown: float) -> None:
        """Pauses a worker that is repeatedly slow, as each of its calls delays an update."""
        count = self._slow_call_counts[worker.index] + 1 if slowdown > _STRAGGLER_FACTOR else 0
        self._slow_call_counts[worker.index] = count
        if count >= _STRAGGLER_CALL_COUNT:
            worker.resume_time = time.monotonic() + _STRAGGLER_PAUSE_SECONDS
        if count == _STRAGGLER_CALL_COUNT:
            report_status(
                f"worker {worker.index} is {slowdown:.0f} times slower than the median. Until it "
                f"recovers, it gets one call every {_STRAGGLER_PAUSE_SECONDS:g} s."
            )
