"""Tests the scheduler's policy with scripted workers."""

import collections
import dataclasses
import queue
import time

import numpy as np
import pytest
import tensorflow as tf

from trainers.distribute.coordinator import Call, Outcome
from trainers.distribute.scheduler import Scheduler

HANG = "hang"
LOST_CONNECTION = tf.errors.UnavailableError(None, None, "Connection refused")
CORRUPT_RECORD = tf.errors.DataLossError(None, None, "corrupt record")
OUT_OF_MEMORY = tf.errors.ResourceExhaustedError(None, None, "From a worker that never succeeded")


@dataclasses.dataclass(eq=False)
class FakeWorker:
    index: int
    is_idle: bool = True
    is_healthy: bool = True
    is_evicted: bool = False
    current_call: Call | None = None
    resume_time: float = 0.0


class FakeCluster:
    """A coordinator and pool, in which worker n gets input n.

    `script[n]` lists that input's first calls, each a duration, an error or `HANG`.
    """

    queued_call_count = 0

    def __init__(self, script):
        self.script, self.outcomes, self.scheduled_inputs = script, queue.SimpleQueue(), []
        self.workers, self.eviction_reasons = list(map(FakeWorker, range(3))), []
        self.scheduler = Scheduler(self, self)

    def schedule(self, function, arguments):
        (number,), handle = arguments, object()
        self.scheduled_inputs.append(number)
        action, worker = (self.script.get(number) or [0.01]).pop(0), self.workers[number]
        if action is HANG:
            self.workers.append(FakeWorker(3, is_idle=False, current_call=Call(handle, 0.0)))
        elif isinstance(action, float):
            self.outcomes.put(Outcome(handle, worker, action, np.array(number), None, True))
        else:
            worker.is_evicted = action is LOST_CONNECTION
            was_healthy = action is not OUT_OF_MEMORY
            self.outcomes.put(Outcome(handle, worker, 0.01, None, action, was_healthy))
        return handle

    def record_success(self, seconds):
        pass

    def evict_workers(self, reasons):
        self.eviction_reasons += reasons.values()

    def run_calls(self, should_stop=lambda: False, validate_servers=lambda: None):
        results = self.scheduler.run_calls("f", [[0], [1], [2]], should_stop, validate_servers)
        return list(map(int, results))


def test_overdue_calls_get_one_backup_at_a_time():
    cluster = FakeCluster({0: [HANG, HANG]})
    assert cluster.run_calls() == [1, 2, 0]
    assert collections.Counter(cluster.scheduled_inputs) == {0: 3, 1: 1, 2: 1}


def test_connection_errors_are_retried_without_a_limit():
    cluster = FakeCluster({1: [LOST_CONNECTION] * 5})
    assert cluster.run_calls() == [0, 2, 1]
    assert set(cluster.eviction_reasons) == {"failed with UnavailableError: Connection refused"}


def test_input_errors_are_raised_at_the_third_attempt():
    assert FakeCluster({1: [CORRUPT_RECORD] * 2}).run_calls() == [0, 2, 1]
    with pytest.raises(tf.errors.DataLossError):
        FakeCluster({1: [CORRUPT_RECORD] * 3}).run_calls()


def test_worker_errors_are_raised_only_if_no_worker_is_healthy():
    assert FakeCluster({1: [OUT_OF_MEMORY] * 9}).run_calls() == [0, 2, 1]
    cluster = FakeCluster({1: [OUT_OF_MEMORY] * 9})
    for worker in cluster.workers:
        worker.is_healthy = False
    with pytest.raises(tf.errors.ResourceExhaustedError):
        cluster.run_calls()


def test_server_failure_evicts_no_worker():
    def raise_server_error():
        raise LOST_CONNECTION

    cluster = FakeCluster({0: [LOST_CONNECTION]})
    with pytest.raises(tf.errors.UnavailableError):
        cluster.run_calls(validate_servers=raise_server_error)
    assert not cluster.eviction_reasons


def test_stop_request_abandons_pending_calls():
    cluster = FakeCluster({0: [HANG] * 100})
    assert cluster.run_calls(should_stop=lambda: len(cluster.scheduled_inputs) > 4) == [1, 2]


def test_only_a_worker_slower_than_its_peers_is_paused():
    """All calls become 100 times slower after the first update, as when workers are lost."""
    cluster = FakeCluster(
        {0: [0.01, 1.0, 1.0, 1.0], 1: [0.01, 1.0, 1.0, 1.0], 2: [0.01, 5.0, 5.0, 5.0]}
    )
    paused_indices = []
    for _ in range(4):
        cluster.run_calls()
        paused_indices.append(
            [w.index for w in cluster.workers if w.resume_time > time.monotonic()]
        )
    assert paused_indices == [[], [], [], [2]]
