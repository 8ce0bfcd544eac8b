"""Elastic membership: evicts workers that fail or hang, and admits those that respond."""

import collections
import threading
import time
from collections.abc import Callable, Collection, Mapping

import tensorflow as tf

from mql_tf.errors import format_list
from trainers.distribute import connections, probes
from trainers.distribute.coordinator import ElasticCoordinator, Worker
from trainers.distribute.topology import Topology
from trainers.training.events import report_status

_PROBE_AFTER_SECONDS = 5.0  # The duration of a call after which its worker is probed.
_PROBES_PER_SECOND = 200
_MIN_STALL_SECONDS = 30.0
_MAX_BACKOFF_SECONDS = 300.0
_ADMISSION_INTERVAL_FACTOR = 4  # Limits membership changes to a fifth of the run time.
_MAX_ADMISSION_INTERVAL_SECONDS = 120.0


class WorkerPool:
    """Keeps up to `max_size` workers connected. Further workers are standbys that replace them.

    Two background threads probe tasks. The caller's thread changes the cluster, in `admit_workers`.
    """

    def __init__(self, coordinator: ElasticCoordinator, topology: Topology, max_size: int) -> None:
        self._coordinator, self._topology, self._max_size = coordinator, topology, max_size
        self._addresses = dict(enumerate(topology.jobs["worker"]))
        self._workers: dict[int, Worker] = {}
        self._eviction_counts = collections.Counter[int]()
        self._retry_times = dict.fromkeys(self._addresses, 0.0)
        self._candidates = self._find_candidates()
        self._next_admission_time = self._longest_call_seconds = 0.0
        self._last_admission_time: float | None = None
        self._last_outcome_time, self._is_connecting = time.monotonic(), False
        self._unresponsive_servers: set[int] = set()
        self._lock, self._stop_event = threading.Lock(), threading.Event()
        self.required_calls: Collection[object] = ()  # Calls whose result is still awaited.
        for probe in (self._probe_members, self._probe_standbys):
            threading.Thread(target=self._repeat_probe, args=(probe,), daemon=True).start()

    def close(self) -> None:
        self._stop_event.set()

    @property
    def workers(self) -> list[Worker]:
        with self._lock:
            return list(self._workers.values())

    def record_success(self, seconds: float) -> None:
        self._last_outcome_time = time.monotonic()
        self._longest_call_seconds = max(self._longest_call_seconds, seconds)

    def evict_workers(self, reasons: Mapping[Worker, str]) -> None:
        """Removes workers and fails their calls. Each may rejoin after an exponential backoff."""
        with self._lock:
            workers = [worker for worker in reasons if self._workers.get(worker.index) is worker]
            for worker in workers:
                worker.is_evicted = True
                del self._workers[worker.index]
                if time.monotonic() - worker.creation_time > _MAX_BACKOFF_SECONDS:
                    self._eviction_counts[worker.index] = 0
                backoff = min(2 ** self._eviction_counts[worker.index], _MAX_BACKOFF_SECONDS)
                self._retry_times[worker.index] = time.monotonic() + backoff
                self._eviction_counts[worker.index] += 1
        if workers:
            connections.abort_connections(set().union(*(worker.endpoints for worker in workers)))
        for worker in workers:
            report_status(
                f"worker {worker.index} ({self._addresses[worker.index]}) {reasons[worker]}. "
                f"Continuing with {len(self._workers):,} of {len(self._addresses):,} workers."
            )

    def admit_workers(self) -> None:
        """Connects the workers that have become available, unless that was done too recently."""
        start_time = time.monotonic()
        if self._last_admission_time is not None:
            # An admission's cost includes the next update, as every worker reloads its functions.
            interval = _ADMISSION_INTERVAL_FACTOR * (start_time - self._last_admission_time)
            self._next_admission_time = start_time + min(interval, _MAX_ADMISSION_INTERVAL_SECONDS)
            self._last_admission_time = None
        if not self._candidates or (self._workers and start_time < self._next_admission_time):
            return
        candidates, self._candidates = self._candidates, []
        # A membership change needs a reply from every member.
        self._evict_unresponsive(self.workers)
        members = [worker.index for worker in self.workers]
        addresses = {index: self._addresses[index] for index in set(candidates) - set(members)}
        indices = sorted(addresses.keys() - probes.find_unresponsive_tasks(addresses))
        if not (indices := indices[: self._max_size - len(members)]):
            return
        self._connect_workers(members, indices)
        self._last_admission_time = start_time

    def _connect_workers(self, members: list[int], indices: list[int]) -> None:
        new_workers = [self._coordinator.create_worker(index) for index in indices]
        with self._lock:
            self._workers |= {worker.index: worker for worker in new_workers}
        self._last_outcome_time, self._is_connecting = time.monotonic(), True
        try:
            self._coordinator.connect_workers([*members, *indices])
        except tf.errors.OpError as error:
            reason = f"could not be connected: {summarize_error(error)}"
            self.evict_workers(dict.fromkeys(new_workers, reason))
            return
        finally:
            self._is_connecting = False
            for worker in new_workers:
                worker.start()
        names = ", ".join(f"worker {index}" for index in indices[:3])
        names += f" and {len(indices) - 3:,} more" if len(indices) > 3 else ""
        counts = f"{len(self._workers):,} of {len(self._addresses):,}"
        report_status(f"Connected {names}. Training with {counts} workers.")

    def _repeat_probe(self, probe: Callable[[], int]) -> None:
        """Calls `probe`, which returns the number of tasks that it probed, until `close`."""
        probe_count = 0
        while not self._stop_event.wait(1 + probe_count / _PROBES_PER_SECOND):
            probe_count = probe()

    def _probe_standbys(self) -> int:
        if len(self._workers) >= self._max_size:
            return 0
        self._candidates = self._find_candidates()
        return len(self._addresses) - len(self._workers)

    def _find_candidates(self) -> list[int]:
        now = time.monotonic()
        addresses = {
            index: address
            for index, address in self._addresses.items()
            if index not in self._workers and now >= self._retry_times[index]
        }
        return list(addresses.keys() - probes.find_unresponsive_tasks(addresses))

    def _probe_members(self) -> int:
        now, workers = time.monotonic(), self.workers
        calls = {worker: call for worker in workers if (call := worker.current_call)}
        suspects = [w for w, call in calls.items() if now - call.start_time > _PROBE_AFTER_SECONDS]
        if now - self._last_outcome_time > _PROBE_AFTER_SECONDS:
            self._report_unresponsive_servers()
            suspects = workers if self._is_connecting else suspects
        self._evict_unresponsive(suspects)
        # A worker may reply to probes and still hang, e.g. if it cannot reach one server.
        timeout = max(_MIN_STALL_SECONDS, 3 * self._longest_call_seconds)
        stalled_workers = [
            worker
            for worker, call in calls.items()
            if now - call.start_time > timeout
            and worker.is_ready
            and call.handle not in self.required_calls
        ]
        reason = f"has not finished a call in {timeout:.0f} s"
        self.evict_workers(dict.fromkeys(stalled_workers, reason))
        return len(suspects)

    def _evict_unresponsive(self, workers: list[Worker]) -> None:
        addresses = {worker: self._addresses[worker.index] for worker in workers}
        unresponsive_workers = probes.find_unresponsive_tasks(addresses)
        self.evict_workers(dict.fromkeys(unresponsive_workers, "is not responding"))

    def _report_unresponsive_servers(self) -> None:
        servers = probes.find_unresponsive_tasks(dict(enumerate(self._topology.jobs["ps"])))
        if new_indices := sorted(servers.keys() - self._unresponsive_servers):
            names = format_list([f"ps {index} ({servers[index]})" for index in new_indices])
            report_status(f"Waiting for parameter servers that are not responding:\n{names}")
        self._unresponsive_servers = set(servers)


def summarize_error(error: Exception) -> str:
    """Returns the error's type and the line of its message that states the cause."""
    message = str(getattr(error, "message", error)).removeprefix("Graph execution error:")
    lines = [line for line in message.splitlines() if line[:1].strip()]
    cause = next((line for line in lines if not line.startswith("Detected at node")), "")
    return f"{type(error).__name__}: {cause[:300].rstrip('.')}"
