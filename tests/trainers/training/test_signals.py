"""SIGTERM and SIGINT write a checkpoint, and then exit with code 128 + the signal number."""

import re
import signal
import subprocess

import numpy as np
import pytest

from mql_tf.errors import MqlError
from mql_tf.runs.run import Run
from tests import samples
from tests.fast_model import REFERENCE
from tests.processes import Cluster, is_alive, wait_until
from trainers.train import train
from trainers.training.loop import TrainingLoop

pytestmark = pytest.mark.slow
# `validate_every` and `checkpoint_seconds` are too large to trigger a checkpoint.
LONG_RUN_SETTINGS = {"width": 16, "batch_size": 4, "epochs": 10**5, "validate_every": 10**5}
LONG_RUN_SETTINGS |= {"precision": "float32", "checkpoint_seconds": 10**5}


def assert_checkpoint_reported(run_directory, output):
    status = Run.open(run_directory).read_status()
    assert status.step > 0 and status.latest == f"step-{status.step}"
    assert f"Saved a checkpoint at step {status.step:,}." in output


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_single_process(toy_dataset, tmp_path, monkeypatch, signal_number):
    monkeypatch.setenv("MQL_PROGRESS_SECONDS", "0")
    flags = samples.format_flags(
        {"data": toy_dataset.directory, "model": REFERENCE, "out": tmp_path, **LONG_RUN_SETTINGS}
    )
    command = samples.create_command("train", *flags)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if line.startswith("training: "))
            with pytest.raises(
                MqlError, match=f"Another command is writing .*process {process.pid}"
            ):
                train(toy_dataset.directory, REFERENCE, tmp_path, **LONG_RUN_SETTINGS)
            process.send_signal(signal_number)
            output = process.stderr.read()
        finally:
            process.terminate()
    assert process.returncode == 128 + signal_number
    assert_checkpoint_reported(tmp_path, output)
    assert re.search(r"\nmql train: (terminated|interrupted)\.\n$", output)  # No trailing warning.


def test_resume_after_signal_during_validation(toy_dataset, tmp_path, monkeypatch):
    settings = samples.TINY_SETTINGS["htreemn"] | {"epochs": 2, "precision": "float32"}
    expected = train(toy_dataset.directory, REFERENCE, tmp_path / "uninterrupted", **settings)
    run_validation = TrainingLoop._run_validation

    def interrupt_validation(*arguments):
        signal.raise_signal(signal.SIGINT)
        run_validation(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingLoop, "_run_validation", interrupt_validation)
        train(toy_dataset.directory, REFERENCE, tmp_path / "run", **settings)
    status = Run.open(tmp_path / "run").read_status()
    assert (status.step, status.history) == (expected.read_status().history[0]["step"], ())
    actual = train(toy_dataset.directory, REFERENCE, tmp_path / "run", **settings)
    losses = [
        [entry["val_loss"] for entry in run.read_status().history] for run in (actual, expected)
    ]
    np.testing.assert_array_equal(*losses)


def test_parameter_server_graceful_shutdown(toy_dataset, tmp_path):
    """Signals every process, as Slurm and Kubernetes do."""
    tasks = ["ps-0", "worker-0", "chief-0"]
    with Cluster(toy_dataset.directory, tmp_path, 1, 1, REFERENCE, **LONG_RUN_SETTINGS) as cluster:
        wait_until(cluster.read_step)
        for task in tasks[:2]:
            cluster.send_signal(task, signal.SIGTERM)
        cluster.process.terminate()
        output = cluster.process.communicate(timeout=60)[0]
    assert cluster.process.returncode == 128 + signal.SIGTERM
    assert_checkpoint_reported(tmp_path, output)
    assert not any(is_alive(pid) for task in tasks for pid in cluster.list_pids(task))


def test_multi_worker_graceful_shutdown(toy_dataset, tmp_path):
    with Cluster(toy_dataset.directory, tmp_path, 0, 2, REFERENCE, **LONG_RUN_SETTINGS) as cluster:
        wait_until(lambda: cluster.read_step("worker-0"))
        cluster.send_signal("worker-1", signal.SIGTERM)
        wait_until(lambda: len(cluster.list_pids("worker-0")) == 2)
        assert_checkpoint_reported(tmp_path, cluster.read_log("worker-0"))
