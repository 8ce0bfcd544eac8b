import dataclasses
import os
import resource

import pytest

from mql_tf.errors import MqlError
from mql_tf.runs.run import RunStatus
from tests import samples
from trainers.distribute import membership, probes, restarts
from trainers.distribute.topology import Topology


class Killed(BaseException):
    """Stands for an exit that runs no Python handler."""


@pytest.fixture
def run(toy_dataset, tmp_path):
    return samples.create_job(toy_dataset.directory, "simple", tmp_path).run


def crash_chief(run, count):
    for _ in range(count):
        with pytest.raises(Killed), restarts.record_chief_start(run):
            raise Killed


def test_progress_resets_the_start_count(run):
    crash_chief(run, 8)
    run.write_status(dataclasses.replace(RunStatus(), step=7))
    crash_chief(run, 8)
    with pytest.raises(MqlError, match="started 8 times from step 7"):
        crash_chief(run, 1)
    assert "started 8 times" in restarts.read_restart_record(run).error
    with restarts.record_chief_start(run):  # The user submits the job again.
        assert restarts.read_restart_record(run) == restarts.RestartRecord(7, 1)
    assert os.listdir(run.directory).count("restarts.json") == 0


def test_waiting_task_reports_the_chief_error(run, monkeypatch):
    with pytest.raises(MqlError), restarts.record_chief_start(run):
        raise MqlError("Training diverged.")
    monkeypatch.setattr(probes, "find_unresponsive_tasks", dict)
    topology = Topology({"worker": ["localhost:1", "localhost:0"]}, "worker", 1)
    with pytest.raises(MqlError, match="The chief has failed: Training diverged."):
        membership.wait_for_quorum(topology, run, 1, timeout=0.1)


def test_file_limit_is_raised(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit - 1, hard_limit))
    try:
        membership.configure_process()
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard_limit, hard_limit)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
