"""Cluster membership: the startup barrier, the task server and the watchdog.

TensorFlow blocks indefinitely on an unreachable task, and cannot recover once a parameter server
has lost its state. So a task that stalls or loses a required peer exits with a code of 128 or more,
which tells its launcher to restart it. It then resumes from the last checkpoint.
"""

import contextlib
import math
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn

import tensorflow as tf

from mql_tf.errors import MqlError, format_list
from mql_tf.runs.run import Run
from mql_tf.runtime.progress import log_status
from mql_tf.runtime.signals import DeferredSignals
from trainers.distribute import probes, worker_hardware
from trainers.distribute.restarts import MAX_STARTS_WITHOUT_PROGRESS, read_restart_record
from trainers.distribute.topology import Topology
from trainers.distribute.worker_pool import summarize_error
from trainers.job.job import WorkerHardware

_RESTART_EXIT_CODE = 175
_CHIEF_PROBES_PER_SECOND = 100  # Total across all tasks.
_TASKS_PER_TIMEOUT = 1000  # A scheduler takes minutes to create this many tasks.
_ALARM_GRACE_SECONDS = 30
SHUTDOWN_GRACE_SECONDS = 120  # From SIGTERM to SIGKILL, for the final checkpoint.
_TASK_FAILURE_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    # A restarted task has lost the remote eager context, functions and variables.
    tf.errors.InvalidArgumentError,
    tf.errors.NotFoundError,
    tf.errors.FailedPreconditionError,
    tf.errors.InternalError,
    tf.errors.UnknownError,
)


def configure_process() -> None:
    """Sets the limits and gRPC options of a cluster task. Call it before any connection."""
    with contextlib.suppress(ValueError, OSError):  # A server has a socket or two per worker.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    os.environ["GRPC_FAIL_FAST"] = "use_caller"  # Fail RPCs to an unreachable task, not block.
    # Despite its name, this is gRPC's connection timeout, 20 s by default.
    milliseconds = round(1000 * probes.PROBE_TIMEOUT_SECONDS)
    os.environ.setdefault(
        "TF_GRPC_DEFAULT_OPTIONS", f"grpc.min_reconnect_backoff_ms={milliseconds}"
    )


def wait_for_quorum(
    topology: Topology, run: Run, min_worker_count: int, timeout: float
) -> WorkerHardware | None:
    """Blocks until enough tasks have started, and replies to their probes meanwhile.

    With parameter servers, the quorum is all servers and `min_worker_count` workers, and the result
    is the hardware of one worker. Without them, it is every task, and the result is None.
    """
    timeout, start_time = _scale_timeout(timeout, topology), time.monotonic()
    pending_tasks, tasks = topology.peer_addresses, topology.addresses
    workers = [name for name in tasks if name.startswith("worker ") and topology.server_count]
    with probes.serve_probes(topology.task_name, tasks[topology.task_name]):
        while True:
            pending_tasks = probes.find_unresponsive_tasks(pending_tasks)
            ready_workers = [name for name in workers if name not in pending_tasks]
            has_workers = len(ready_workers) >= min(min_worker_count, len(workers))
            if has_workers and not pending_tasks.keys() - workers:
                if not workers:
                    return None
                if hardware := worker_hardware.read_hardware(tasks[ready_workers[0]]):
                    return hardware
                pending_tasks |= {name: tasks[name] for name in ready_workers}
            if time.monotonic() - start_time >= timeout:
                _raise_if_chief_failed(run)
                _exit_for_restart(
                    f"Tasks did not start within {timeout:g} s:\n{_format_tasks(pending_tasks)}\n"
                    "Check their logs. If they start slowly, increase --wait_seconds."
                )
            time.sleep(0.25)


def run_server(topology: Topology, run: Run, timeout: float) -> None:
    """Executes the chief's remote calls, across chief restarts, until the run is finished."""
    timeout, address = _scale_timeout(timeout, topology), topology.addresses[topology.task_name]
    with probes.serve_probes(topology.task_name, address):
        pass  # TensorFlow aborts the process if the port is in use.
    initial_record = read_restart_record(run)
    # The chief sends the other tasks' addresses when it connects.
    cluster = {topology.job: {topology.index: address}}
    server = tf.distribute.Server(cluster, topology.job, topology.index, protocol="grpc")
    worker_hardware.publish_hardware(server)
    log_status(f"{topology.task_name} is serving at {server.target}.")
    chief, last_response_time = {"chief 0": topology.jobs["chief"][0]}, time.monotonic()
    interval = max(1.0, len(topology.addresses) / _CHIEF_PROBES_PER_SECOND)
    # A launcher signals all tasks at once, but the chief's final checkpoint needs this server.
    with DeferredSignals() as signals:
        while signals.elapsed_seconds < SHUTDOWN_GRACE_SECONDS:
            time.sleep(interval)
            if not probes.find_unresponsive_tasks(chief):
                last_response_time = time.monotonic()
                continue
            if signals.received or run.read_status().finished:
                return
            silent_seconds = time.monotonic() - last_response_time
            # An unchanged record may be from an earlier launch, whose chief is yet to be replaced.
            if silent_seconds > timeout or read_restart_record(run) != initial_record:
                _raise_if_chief_failed(run)
            # The chief may have failed without a record, so a restart could wait indefinitely.
            if silent_seconds > timeout * MAX_STARTS_WITHOUT_PROGRESS:
                raise MqlError(
                    f"chief 0 ({chief['chief 0']}) has been unreachable for {silent_seconds:.0f} "
                    "s, and the run is unfinished. Check its log. If it is slow, increase "
                    "--wait_seconds."
                )


@contextlib.contextmanager
def start_watchdog(topology: Topology, timeout: float) -> Iterator[Callable[[], None]]:
    """Yields a heartbeat function, and exits the process after `timeout` seconds with no call."""
    timeout = _scale_timeout(timeout, topology)
    last_heartbeat_time, stop_event = time.monotonic(), threading.Event()

    def heartbeat() -> None:
        nonlocal last_heartbeat_time
        last_heartbeat_time = time.monotonic()
        # Some TensorFlow calls block while holding the GIL, so only SIGALRM can abort them.
        signal.alarm(math.ceil(timeout) + _ALARM_GRACE_SECONDS)

    def monitor_heartbeat() -> None:
        while not stop_event.wait(min(1.0, timeout)):
            if time.monotonic() - last_heartbeat_time > timeout:
                _exit_after_failure(topology, format_watchdog_message(timeout))

    heartbeat()
    threading.Thread(target=monitor_heartbeat, daemon=True).start()
    try:
        yield heartbeat
    except _TASK_FAILURE_ERRORS as error:
        _exit_after_failure(topology, f"The cluster failed with {summarize_error(error)}.")
    finally:
        stop_event.set()
        signal.alarm(0)


def format_watchdog_message(timeout: float) -> str:
    return f"No progress for {timeout:g} s (--wait_seconds)."


def _scale_timeout(timeout: float, topology: Topology) -> float:
    return timeout * max(1.0, len(topology.addresses) / _TASKS_PER_TIMEOUT)


def _raise_if_chief_failed(run: Run) -> None:
    if error := read_restart_record(run).error:
        raise MqlError(f"The chief has failed: {error}")


def _exit_after_failure(topology: Topology, reason: str) -> NoReturn:
    if tasks := probes.find_unresponsive_tasks(topology.peer_addresses):
        reason += f"\nThese tasks are not responding:\n{_format_tasks(tasks)}"
    _exit_for_restart(f"{reason}\nThe same command resumes from the last checkpoint.")


def _exit_for_restart(message: str) -> NoReturn:
    """Exits immediately, because TensorFlow's shutdown can block on an unreachable task."""
    print(f"mql train: {message}", file=sys.stderr, flush=True)
    os._exit(_RESTART_EXIT_CODE)


def _format_tasks(tasks: Mapping[str, str]) -> str:
    return format_list([f"{name} ({address})" for name, address in tasks.items()])
