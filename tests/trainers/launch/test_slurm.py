"""Runs the generated script on a real Slurm."""

import os
import re
from unittest import mock

import pytest

from mql_tf.runs.run import Run
from tests import samples
from tests.namespaces import poll_until
from tests.trainers.launch import fake_tasks
from tests.trainers.launch.fake_tasks import ARGUMENTS
from tests.trainers.launch.slurm_cluster import start_slurm_cluster
from trainers.cli import train
from trainers.distribute.topology import Topology
from trainers.job.arguments import TrainArguments
from trainers.launch.cluster_size import ClusterSize
from trainers.launch.resources import Resources
from trainers.launch.slurm import render_slurm_script

pytestmark = pytest.mark.slow

NODE_NAMES = ["n9", "n10", "n11", "n12"]  # As strings, they sort in another order.
FAST_HEARTBEAT_FLAG = "--export=ALL,MQL_HEARTBEAT_SECONDS=0.2"


def render_script(server_count, worker_count, arguments=ARGUMENTS, **resource_fields):
    resources = Resources(cores=1, memory_gb=2, **resource_fields)
    return render_slurm_script(ClusterSize(server_count, worker_count), resources, arguments)


def wait_for_starts(directory, ranks):
    poll_until(lambda: all((directory / f"started-{rank}").exists() for rank in ranks), 30)


def count_starts(directory, task_count):
    return [len(fake_tasks.read_pids(directory, rank)) for rank in range(task_count)]


def assert_consistent_topology(directory, server_count, task_names):
    """Checks that all ranks compute the same addresses, and that each is on the rank's node."""
    topologies = []
    for rank in range(len(task_names)):
        environment = fake_tasks.read_environment(directory, rank)
        with mock.patch.dict(os.environ, environment, clear=True):
            topologies.append(topology := Topology.from_environment(server_count))
        assert (
            topology.addresses[topology.task_name].split(":")[0] == environment["SLURMD_NODENAME"]
        )
        assert topology.jobs == topologies[0].jobs
    assert [topology.task_name for topology in topologies] == task_names
    assert len(set(topologies[0].addresses.values())) == len(task_names)


@pytest.fixture(scope="module")
def cluster():
    with start_slurm_cluster(NODE_NAMES, core_count=3) as slurm_cluster:
        yield slurm_cluster


def test_training_survives_killed_rank(toy_dataset, tmp_path):
    settings = samples.SHORT_TRAINING | {"width": 16, "batch_size": 8, "validate_every": 1}
    arguments = TrainArguments(toy_dataset.directory, "simple", tmp_path / "run", settings)
    fake_tasks.install_real_mql(tmp_path)
    with start_slurm_cluster(["n9", "n10"], core_count=2) as cluster:
        job_id = cluster.submit(render_script(1, 1, arguments), tmp_path)

        def has_checkpoint():
            assert cluster.read_job(job_id)["JobState"] in ("PENDING", "RUNNING")
            return Run.exists(arguments.out) and Run.open(arguments.out).read_status().latest

        poll_until(has_checkpoint, timeout=300)
        cluster.nodes["n10"].run("bash", "-c", f"kill -9 {fake_tasks.read_pids(tmp_path, 2)[-1]}")
        assert not Run.open(arguments.out).read_status().finished
        assert cluster.wait_for_exit(job_id, timeout=300) == 0
    assert Run.open(arguments.out).read_status().finished
    assert "status 137. Restarting" in (tmp_path / f"mql-{job_id}/worker-0.log").read_text()
    assert count_starts(tmp_path, 3)[2] >= 2


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--distribution=cyclic"],
        ["--distribution=plane=2"],
        ["--distribution=arbitrary", "--nodelist=./hosts", "--export=ALL,SLURM_HOSTFILE=hosts"],
    ],
    ids=["block", "cyclic", "plane", "arbitrary"],
)
def test_rank_addresses(cluster, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts").write_text("n10\nn9\nn10\nn11\nn9\nn10\nn11\n")
    fake_tasks.install_fake_mql(tmp_path, "wait_for_file started-{0..6}")
    assert cluster.wait_for_exit(cluster.submit(render_script(2, 4), tmp_path, *flags)) == 0
    task_names = ["chief 0", "ps 0", "ps 1", *(f"worker {index}" for index in range(4))]
    assert_consistent_topology(tmp_path, 2, task_names)
    command, *train_flags = fake_tasks.read_arguments(tmp_path, 6)
    assert command == "train"
    assert train.parse_train_arguments(train_flags) == ARGUMENTS.replace_settings(ps=2)


def test_only_workers_get_gpus(cluster, tmp_path):
    fake_tasks.install_fake_mql(tmp_path, "wait_for_file started-{0..5}")
    # The first component's nodes sort after the second's.
    script = render_script(2, 3, gpus=1).replace("\n", "\n#SBATCH --nodelist=n[11-12]\n", 1)
    assert cluster.wait_for_exit(cluster.submit(script, tmp_path)) == 0
    task_names = ["chief 0", "ps 0", "ps 1", "worker 0", "worker 1", "worker 2"]
    assert_consistent_topology(tmp_path, 2, task_names)
    environments = [fake_tasks.read_environment(tmp_path, rank) for rank in range(6)]
    gpus = [(e["SLURMD_NODENAME"], e.get("CUDA_VISIBLE_DEVICES")) for e in environments]
    assert [gpu_id for _, gpu_id in gpus[:3]] == [None] * 3
    assert len(set(gpus[3:])) == 3 and all(gpu_id in ("0", "1") for _, gpu_id in gpus[3:])
    assert environments[5]["MQL_GPUS_PER_WORKER"] == environments[5]["OMP_NUM_THREADS"] == "1"


def test_job_ends_with_chief(cluster, tmp_path):
    """Worker 0 fails permanently, worker 1 hangs, and the chief restarts once."""
    body = """case $rank in
        0) ((start_count == 2)) || exit 175; wait_for_file started-{1..3}; exit 3;;
        2) exit 1;;
        3) trap '' TERM; kill -STOP $$;;
        esac; sleep 100"""
    fake_tasks.install_fake_mql(tmp_path, body)
    job_id = cluster.submit(render_script(1, 2), tmp_path)
    assert cluster.wait_for_exit(job_id) == 3
    assert count_starts(tmp_path, 4) == [2, 1, 1, 1]
    assert "worker-0 failed with status 1" in (tmp_path / f"mql-{job_id}.log").read_text()


@pytest.mark.parametrize("server_count", [1, 0], ids=["server", "synchronous_worker"])
def test_required_task_error_ends_job(cluster, tmp_path, server_count):
    fake_tasks.install_fake_mql(tmp_path, "((rank == 1)) && exit 2; sleep 100")
    assert cluster.wait_for_exit(cluster.submit(render_script(server_count, 2), tmp_path)) == 2


def test_time_limit_signal(cluster, tmp_path):
    """Sends the signal as Slurm would before the limit, which it checks only every 30 s."""
    body = "trap 'sleep $((rank == 0)); touch saved-$rank; exit 143' TERM; touch ready-$rank; "
    fake_tasks.install_fake_mql(tmp_path, body + "wait_for_file x")
    script = render_script(1, 1, time_limit_minutes=90)
    assert "#SBATCH --signal=TERM@120\n" in script
    job_id = cluster.submit(script, tmp_path)
    poll_until(lambda: len(list(tmp_path.glob("ready-*"))) == 3, timeout=30)
    assert cluster.read_job(job_id)["TimeLimit"] == "01:30:00"
    cluster.controller.run("scancel", "--signal=TERM", job_id)
    assert cluster.wait_for_exit(job_id) == 143
    assert (tmp_path / "saved-0").exists()
    assert count_starts(tmp_path, 3) == [1, 1, 1]


@pytest.mark.parametrize("gpu_count", [0, 1])
def test_worker_node_failure(tmp_path, gpu_count):
    fake_tasks.install_fake_mql(tmp_path, "wait_for_file finished")
    with start_slurm_cluster(NODE_NAMES, core_count=2) as cluster:
        job_id = cluster.submit(render_script(1, 3, gpus=gpu_count), tmp_path)
        wait_for_starts(tmp_path, range(5))
        cluster.fail_node(fake_tasks.read_environment(tmp_path, 4)["SLURMD_NODENAME"])
        poll_until(lambda: "Node failure" in (tmp_path / f"mql-{job_id}.log").read_text(), 30)
        assert cluster.read_job(job_id)["JobState"] == "RUNNING"
        (tmp_path / "finished").touch()
        assert cluster.wait_for_exit(job_id) == 0
    assert count_starts(tmp_path, 5) == [1] * 5


def test_server_node_failure_requeues(tmp_path):
    fake_tasks.install_fake_mql(tmp_path, "((start_count == 2)) || sleep 100")
    with start_slurm_cluster(NODE_NAMES, core_count=1) as cluster:
        job_id = cluster.submit(render_script(1, 1), tmp_path, FAST_HEARTBEAT_FLAG)
        wait_for_starts(tmp_path, range(3))
        cluster.fail_node("n10")
        assert cluster.wait_for_exit(job_id, timeout=60) == 0
        assert cluster.read_job(job_id)["Restarts"] == "1"
    assert "No heartbeat from ps-0." in (tmp_path / f"mql-{job_id}.log").read_text()
    chief_log = (tmp_path / f"mql-{job_id}/chief-0.log").read_text()
    assert re.findall(r"start (\d)", chief_log) == ["1", "2"]


def test_batch_node_failure_requeues(tmp_path):
    """With `--no-kill`, Slurm would keep the job running without its batch script."""
    fake_tasks.install_fake_mql(tmp_path, "sleep 100")
    with start_slurm_cluster(NODE_NAMES, core_count=1) as cluster:
        job_id = cluster.submit(render_script(1, 1), tmp_path, FAST_HEARTBEAT_FLAG)
        wait_for_starts(tmp_path, range(3))
        cluster.fail_node(cluster.read_job(job_id)["BatchHost"])
        poll_until(lambda: cluster.read_job(job_id)["Restarts"] == "1", timeout=60)
    assert "No heartbeat from chief-0." in (tmp_path / f"mql-{job_id}.log").read_text()
