"""Tests admission and eviction with fake workers and a fake clock."""

import types

import pytest
import tensorflow as tf

from trainers.distribute import probes, worker_pool
from trainers.distribute.coordinator import Call
from trainers.distribute.topology import Topology


class FakeWorker:
    def __init__(self, index):
        self.index, self.creation_time = index, worker_pool.time.monotonic()
        self.endpoints, self.current_call, self.is_ready, self.is_evicted = set(), None, True, False

    def start(self):
        pass


@pytest.fixture
def cluster(monkeypatch):
    """Four workers, and a pool of two whose background probes run only in `advance_clock`."""
    cluster = types.SimpleNamespace(now=0.0, lost_addresses=set(), create_worker=FakeWorker)
    cluster.connect_workers = lambda indices: None

    def find_unresponsive_tasks(addresses):
        return {key: value for key, value in addresses.items() if value in cluster.lost_addresses}

    def advance_clock(seconds):
        """Returns the members' indices after the next update."""
        cluster.now += seconds
        cluster.pool._probe_members()
        cluster.pool._probe_standbys()
        cluster.pool.admit_workers()
        cluster.pool.admit_workers()
        return sorted(worker.index for worker in cluster.pool.workers)

    monkeypatch.setattr(worker_pool, "time", types.SimpleNamespace(monotonic=lambda: cluster.now))
    monkeypatch.setattr(probes, "find_unresponsive_tasks", find_unresponsive_tasks)
    topology = Topology({"ps": ["ps:1"], "worker": [f"w{i}:1" for i in range(4)]}, "chief", 0)
    cluster.pool, cluster.advance_clock = (
        worker_pool.WorkerPool(cluster, topology, 2),
        advance_clock,
    )
    cluster.pool.close()
    assert advance_clock(0) == [0, 1]
    return cluster


def test_standby_replaces_an_unresponsive_worker(cluster):
    cluster.pool.workers[0].current_call = Call("call", start_time=0.0)
    cluster.lost_addresses = {"w0:1", "w2:1"}
    assert cluster.advance_clock(4) == [0, 1]
    assert cluster.advance_clock(2) == [1, 3]


def test_responsive_worker_is_evicted_only_for_an_obsolete_call(cluster, capsys):
    for worker in cluster.pool.workers:
        worker.current_call = Call(f"call {worker.index}", start_time=0.0)
    cluster.pool.required_calls = {"call 0"}
    assert cluster.advance_clock(29) == [0, 1]
    assert cluster.advance_clock(2) == [0, 2]
    assert "worker 1 (w1:1) has not finished a call in 30 s" in capsys.readouterr().err


def test_backoff_doubles_and_resets(cluster):
    cluster.lost_addresses, delays = {"w2:1", "w3:1"}, []
    for uptime in (0, 0, 0, 301):
        cluster.now += uptime
        cluster.pool.evict_workers({cluster.pool.workers[-1]: "failed"})
        delays.append(next(n for n in range(1, 9) if cluster.advance_clock(1) == [0, 1]))
    assert delays == [1, 2, 4, 1]


def test_failed_connection_evicts_only_new_workers(cluster):
    def raise_connection_error(indices):
        raise tf.errors.UnavailableError(None, None, "Connection reset")

    cluster.pool.evict_workers({cluster.pool.workers[1]: "failed"})
    cluster.connect_workers = raise_connection_error
    assert cluster.advance_clock(0) == [0]
