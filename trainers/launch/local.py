"""Starts a multi-process cluster on this machine and supervises it until the run is finished."""

import contextlib
import dataclasses
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from mql_tf.errors import MqlError
from mql_tf.io import files, locks
from mql_tf.runs.run import Run
from mql_tf.runtime import progress
from mql_tf.runtime.process_group import ProcessGroup
from mql_tf.runtime.progress import Progress, log_status
from mql_tf.runtime.signals import DeferredSignals
from trainers.distribute import devices, membership, restarts
from trainers.job import memory, run_directory
from trainers.job.arguments import TrainArguments
from trainers.job.run_directory import LOG_DIRECTORY
from trainers.launch.cluster_size import ClusterSize
from trainers.training import events

_MAX_RESTARTS = restarts.MAX_STARTS_WITHOUT_PROGRESS  # Per task, until the global step increases.
_PORT_RANGE = range(20_000, 32_000)  # Below the kernel's ephemeral port range.
_LOG_TAIL_LINES = 12


def train_locally(size: ClusterSize, arguments: TrainArguments, expose_ports: bool = False) -> Run:
    """Trains on a cluster of processes on this machine.

    With no parameter servers, the workers train synchronously. `expose_ports` uses the host's
    network namespace, where other hosts can reach the tasks.
    """
    if files.is_remote(arguments.out):
        raise MqlError("A local cluster writes its logs to --out, which must be a local directory.")
    for name, path in (("data", arguments.data), ("init_from", arguments.options.init_from)):
        if not expose_ports and files.is_remote(path):
            raise MqlError(
                f"A network-isolated cluster cannot read a remote --{name}. Copy it to this "
                "machine, or pass --expose_ports to let other hosts reach the cluster."
            )
    arguments = dataclasses.replace(arguments, worker_count=size.workers)
    with run_directory.open_job(arguments) as job:
        size.validate_strategy(job.options.strategy)
        memory.validate_memory(job, size.servers, size.workers)
        # A staged run may be finished but not yet committed.
        if not job.run.read_status().finished:
            with (
                ProcessGroup(isolate_network=not expose_ports) as group,
                events.EventPipe() as pipe,
            ):
                run_directory.initialize_run_directory(job)
                task_arguments = arguments.redirect_output(job.run.directory)
                _Supervisor(group, pipe, size, job.run, task_arguments).run()
    return dataclasses.replace(job.run, directory=files.to_absolute_path(arguments.out))


class _Supervisor:
    def __init__(
        self,
        process_group: ProcessGroup,
        event_pipe: events.EventPipe,
        size: ClusterSize,
        run: Run,
        arguments: TrainArguments,
    ) -> None:
        self._process_group, self._size, self._run = process_group, size, run
        self._event_pipe, self._timeout = event_pipe, arguments.options.wait_seconds
        self._command = [sys.executable, "-m", "trainers.cli.train", *arguments.to_flags()]
        ports = _find_free_ports()
        self._jobs = {
            job: [f"127.0.0.1:{next(ports)}" for _ in range(count)]
            for job, count in size.task_counts.items()
        }
        self._tasks = [(job, i) for job, count in size.task_counts.items() for i in range(count)]
        self._gpu_ids = devices.assign_local_gpus(size.task_counts)
        self._processes: dict[tuple[str, int], subprocess.Popen] = {}
        self._restart_counts = dict.fromkeys(self._tasks, 0)
        self._progress: Progress | None = None
        self._max_step = 0
        self._log_directory = os.path.join(run.directory, LOG_DIRECTORY)
        os.makedirs(self._log_directory, exist_ok=True)

    def run(self) -> None:
        chief = self._tasks[0]
        log_status(f"Starting {len(self._tasks)} tasks. Their logs are in {self._log_directory}.")
        with DeferredSignals() as signals, contextlib.ExitStack() as stack:
            for task in self._tasks:
                self._start_task(task)
            while True:
                time.sleep(0.2)
                if signals.received:
                    self._processes[chief].terminate()
                    self._processes[chief].wait()  # The chief checkpoints before exiting.
                exit_codes = {task: process.poll() for task, process in self._processes.items()}
                for event in self._event_pipe.read_events():
                    self._handle_event(event, stack)
                exited_tasks = {task: code for task, code in exit_codes.items() if code is not None}
                if exited_tasks and self._run.read_status().finished:
                    return
                if signals.received and chief in exited_tasks:
                    break
                self._restart_tasks(exited_tasks)
        raise MqlError("Training was interrupted.")  # The caller's signal handler returned.

    def _get_log_path(self, task: tuple[str, int]) -> str:
        return os.path.join(self._log_directory, f"{task[0]}-{task[1]}.log")

    def _start_task(self, task: tuple[str, int]) -> None:
        config = {"cluster": self._jobs, "task": {"type": task[0], "index": task[1]}}
        gpu_ids = [ids for ids in self._gpu_ids.values() if ids]
        environment = os.environ | {
            "TF_CONFIG": json.dumps(config),
            devices.VISIBLE_DEVICES_VARIABLE: self._gpu_ids[task],
            devices.SHARED_GPUS_VARIABLE: "1" if len(set(gpu_ids)) < len(gpu_ids) else "",
            "no_grpc_proxy": "127.0.0.1",
            progress.INTERVAL_VARIABLE: "1",
            locks.INHERITED_LOCK_VARIABLE: self._run.directory,
        }
        descriptors = []
        if task == self._tasks[0]:  # Only the chief sends events.
            descriptors = [self._event_pipe.write_descriptor]
            environment[events.DESCRIPTOR_VARIABLE] = str(descriptors[0])
        with open(self._get_log_path(task), "a") as log:
            self._processes[task] = process = self._process_group.start(
                self._command, env=environment, stdout=log, stderr=log, pass_fds=descriptors
            )
            print(f"-- process {process.pid}", file=log)

    def _handle_event(self, event: dict[str, Any], stack: contextlib.ExitStack) -> None:
        """Echoes a message or updates the progress bar, which persists across restarts."""
        if "message" in event:
            log_status(event["message"])
            return
        step = event["step"]
        if self._progress is None:
            progress_bar = Progress("training", event["total_steps"], "steps", step)
            self._progress = stack.enter_context(progress_bar)
        self._progress.advance(step - self._progress.done)
        if step > self._max_step:
            self._max_step, self._restart_counts = step, dict.fromkeys(self._tasks, 0)

    def _restart_tasks(self, exited_tasks: dict[tuple[str, int], int]) -> None:
        for task, exit_code in list(exited_tasks.items()):
            self._restart_counts[task] += 1
            if exit_code == -signal.SIGALRM:  # The watchdog cannot log while the GIL is held.
                with open(self._get_log_path(task), "a") as log:
                    print(membership.format_watchdog_message(self._timeout), file=log)
            if 0 <= exit_code < 128 or self._restart_counts[task] > _MAX_RESTARTS:
                self._abandon_task(task, exit_code)
                del exited_tasks[task]
                continue
            reason = f"exited with code {exit_code}"
            if exit_code < 0:
                reason = f"was killed by signal {-exit_code}"
            log_status(f"{task[0]} {task[1]} {reason}. Restarting it.")
        # Synchronous workers share collective ops, so they must restart together.
        for task in self._tasks if exited_tasks and not self._size.servers else exited_tasks:
            self._processes[task].kill()
            self._processes[task].wait()
            self._start_task(task)

    def _abandon_task(self, task: tuple[str, int], exit_code: int) -> None:
        """Raises with the end of the task's log, unless other workers can continue without it."""
        with open(self._get_log_path(task), errors="replace") as log:
            lines = log.read().rpartition("-- process ")[2].splitlines()[1:]
        message = (
            f"{task[0]} {task[1]} failed with exit code {exit_code}. "
            f"End of {self._get_log_path(task)}:\n" + "\n".join(lines[-_LOG_TAIL_LINES:])
        )
        del self._processes[task]
        has_workers = any(job == "worker" for job, _ in self._processes)
        if not (self._size.servers and task[0] == "worker" and has_workers):
            raise MqlError(message)
        log_status(message)


def _find_free_ports() -> Iterator[int]:
    for port in random.SystemRandom().sample(_PORT_RANGE, len(_PORT_RANGE)):
        with contextlib.suppress(OSError):
            socket.create_server(("", port)).close()
            yield port
