import os
import subprocess

import pytest

from mql_tf.errors import MqlError
from tests.processes import wait_until
from tests.trainers.launch import fake_tasks
from trainers.launch import task_setup
from trainers.launch.cluster_size import ClusterSize
from trainers.launch.kubernetes import render_kubernetes_job
from trainers.launch.resources import Resources
from trainers.launch.slurm import render_slurm_script


def start_restart_loop(directory, body):
    fake_tasks.install_fake_mql(directory, body)
    script = task_setup.read_script("restart.sh") + "run_with_restarts bin/mql"
    environment = os.environ | {"MQL_RESTART_DELAY_SECONDS": "0", "SLURM_PROCID": "0"}
    return subprocess.Popen(["bash", "-c", script], cwd=directory, env=environment)


@pytest.mark.parametrize(
    ("body", "expected_status", "expected_start_count"),
    [
        ("exit 0", 0, 1),
        ("exit 1", 1, 1),
        ("case $start_count in 1) exit 175;; 2) kill -9 $$;; 3) exit 143;; esac; exit 3", 3, 4),
        ("((start_count == 30)) || exit 175", 0, 30),
        ("kill -9 $$", 1, 10),
        ("((start_count == 25)) && exit; ((start_count % 9)) && exit 139; exit 175", 0, 25),
    ],
    ids=["success", "error", "restart", "unlimited", "crash_loop", "crash_count_resets"],
)
def test_restarts(tmp_path, body, expected_status, expected_start_count):
    assert start_restart_loop(tmp_path, body).wait(30) == expected_status
    assert len(fake_tasks.read_pids(tmp_path, 0)) == expected_start_count


@pytest.mark.parametrize(("task_status", "expected_status"), [(143, 143), (1, 143), (0, 0)])
def test_sigterm_is_forwarded(tmp_path, task_status, expected_status):
    body = f"trap 'sleep 0.3; touch saved; exit {task_status}' TERM; touch ready; wait_for_file x"
    process = start_restart_loop(tmp_path, body)
    wait_until((tmp_path / "ready").exists, timeout=10)
    process.terminate()
    assert process.wait(10) == expected_status
    assert (tmp_path / "saved").exists()
    assert len(fake_tasks.read_pids(tmp_path, 0)) == 1


@pytest.mark.parametrize("render", [render_kubernetes_job, render_slurm_script])
@pytest.mark.parametrize(
    ("settings", "message"),
    [({"overwrite": True}, "--overwrite"), ({"strategy": "multi_worker"}, "incompatible")],
)
def test_invalid_settings(render, settings, message):
    with pytest.raises(MqlError, match=message):
        render(ClusterSize(1, 1), Resources(), fake_tasks.ARGUMENTS.replace_settings(**settings))


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"name": "x\n#SBATCH"}, "lower-case"), ({"time_limit_minutes": -1}, "at least 0")],
)
def test_invalid_resources(fields, message):
    with pytest.raises(MqlError, match=message):
        Resources(**fields)
