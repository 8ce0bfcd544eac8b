"""Fault tolerance tests that send signals to cluster processes."""

import json
import os
import pathlib
import signal
import socket
import subprocess

import pytest

from mql_tf.errors import MqlError
from mql_tf.runs.run import Run
from mql_tf.runtime.process_group import ProcessGroup
from tests import samples
from tests.fast_model import REFERENCE
from tests.processes import Cluster, is_alive, wait_until
from trainers.evaluate import evaluate
from trainers.train import train

pytestmark = pytest.mark.slow
LONG_RUN_SETTINGS = {"width": 16, "epochs": 10**5, "patience": 10**5, "checkpoint_seconds": 1}
# With `batch_size=2`, each worker receives at least one validation batch.
LONG_RUN_SETTINGS |= {"batch_size": 2, "precision": "float32"}


def wait_for_progress(cluster, chief="chief-0"):
    start_step = cluster.read_step(chief)
    return wait_until(lambda: cluster.read_step(chief) > start_step + 5)


def assert_recovers_from_kill(cluster, task, chief="chief-0"):
    """Kills `task` and asserts that the chief restarts and resumes from the last checkpoint."""
    start_count = len(cluster.list_pids(chief))
    saved_step = Run.open(cluster.out).read_status().step
    cluster.send_signal(task)
    wait_until(lambda: len(cluster.list_pids(chief)) > start_count and cluster.read_step(chief))
    resumed_step = cluster.read_log(chief).rpartition("Resuming from step ")[2].partition(".")[0]
    assert int(resumed_step.replace(",", "")) >= saved_step > 0
    wait_for_progress(cluster, chief)


def test_supervisor_restarts_tasks(toy_dataset, tmp_path):
    tasks = ["chief-0", "ps-0", "worker-0"]
    with Cluster(toy_dataset.directory, tmp_path, 1, 1, REFERENCE, **LONG_RUN_SETTINGS) as cluster:
        wait_for_progress(cluster)
        cluster.send_signal("worker-0")
        wait_until(lambda: cluster.read_log("chief-0").count("Connected worker 0") == 2)
        wait_for_progress(cluster)
        assert len(cluster.list_pids("chief-0")) == 1

        wait_until(lambda: Run.open(tmp_path).read_status().best)
        namespaces = {os.readlink(f"/proc/{cluster.list_pids(task)[-1]}/ns/net") for task in tasks}
        assert len(namespaces) == 1 and os.readlink("/proc/self/ns/net") not in namespaces
        cluster.process.kill()
        wait_until(
            lambda: not any(is_alive(p) for task in tasks for p in cluster.list_pids(task)), 10
        )

    status = Run.open(tmp_path).read_status()
    accuracy = evaluate(tmp_path, toy_dataset.directory, "val", model=REFERENCE).scores["accuracy"]
    assert accuracy == pytest.approx(status.best_entry["val_accuracy"])
    # A single process resumes from the checkpoint that a parameter server wrote.
    settings = LONG_RUN_SETTINGS | {"max_steps": status.step + 3}
    run = train(toy_dataset.directory, REFERENCE, tmp_path, **settings)
    assert run.read_status().step == status.step + 3


def test_multi_worker_restart(toy_dataset, tmp_path):
    with Cluster(toy_dataset.directory, tmp_path, 0, 2, REFERENCE, **LONG_RUN_SETTINGS) as cluster:
        wait_for_progress(cluster, "worker-0")
        assert_recovers_from_kill(cluster, "worker-1", "worker-0")


def test_startup_timeout(toy_dataset, tmp_path):
    jobs = {job: [f"127.0.0.1:{2220 + n}"] for n, job in enumerate(["chief", "ps", "worker"])}
    flags = {"data": toy_dataset.directory, "model": "htreemn", "out": tmp_path, "wait_seconds": 1}
    expected = {"chief": "did not start within 1 s:\n  ps 0 (127.0.0.1:2221)", "ps": "chief 0 ("}
    for job, message in expected.items():
        config = json.dumps({"cluster": jobs, "task": {"type": job, "index": 0}})
        with ProcessGroup(isolate_network=True) as process_group:
            task = process_group.start(
                samples.create_command("train", *samples.format_flags(flags)),
                env=os.environ | {"TF_CONFIG": config},
                stderr=subprocess.PIPE,
                text=True,
            )
            assert message in task.communicate(timeout=60)[1]
            assert task.returncode == (175 if job == "chief" else 1)


def test_watchdog_timeout(toy_dataset, tmp_path):
    settings = LONG_RUN_SETTINGS | {"wait_seconds": 25}
    with Cluster(toy_dataset.directory, tmp_path, 1, 1, REFERENCE, **settings) as cluster:
        wait_for_progress(cluster)
        cluster.send_signal("chief-0", signal.SIGALRM)
        wait_until(lambda: len(cluster.list_pids("chief-0")) == 2)
        assert "No progress for 25 s" in cluster.read_log("chief-0")
        wait_for_progress(cluster)
        cluster.send_signal("ps-0", signal.SIGSTOP)
        wait_until(lambda: len(cluster.list_pids("chief-0")) == 3, 90)
        expected = "No progress for 25 s (--wait_seconds).\nThese tasks are not responding:\n  ps 0"
        assert expected in cluster.read_log("chief-0")


def test_network_isolation():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    script = f"import socket; s = socket.create_server(('', {port})); print(flush=True); s.accept()"
    with ProcessGroup(isolate_network=True) as process_group:
        task = process_group.start(
            [samples.create_command()[0], "-c", script], stdout=subprocess.PIPE
        )
        assert task.stdout.readline()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        task.stdout.close()
    assert not is_alive(task.pid)


def test_network_namespace_unavailable(tmp_path, monkeypatch):
    for name in ("unshare", "nsenter"):
        (tmp_path / name).write_text("#!/bin/sh\necho 'Operation not permitted' >&2; exit 1\n")
        pathlib.Path(tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MqlError, match="Operation not permitted.* --expose_ports"):
        ProcessGroup(isolate_network=True)
