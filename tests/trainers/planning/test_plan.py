import dataclasses
import pathlib

import pytest

from tests.processes import Cluster, wait_until
from trainers.job.arguments import TrainArguments
from trainers.launch.cluster_size import ClusterSize
from trainers.planning import capacity, plan

HARDWARE = capacity.Hardware(gigabits=8)  # 1 GB/s
# 200 MB per direction, 20 MB of it from the most loaded server. A batch of 11 videos takes 1.2 s.
WORKLOAD = capacity.Workload(
    weights=10**8,
    fullest_server=10**7,
    wire_bytes=2,
    batch_seconds=1.2,
    single_video_seconds=0.2,
    add_seconds_per_weight=1e-10,
    update_seconds_per_weight=1e-8,
    videos_per_batch=11,
    videos_per_update=220,
    questions_per_update=1000,
    batch_scale=20,
    accumulate=1,
    max_gradient_count=1000,
)


@pytest.mark.parametrize(
    ("size", "worker_count", "seconds", "limit"),
    [
        (ClusterSize(10, 5), 5, 4 * 1.2 + 4 * 0.4 + 0.1, "the gradients"),
        (ClusterSize(10, 110), 110, 0.3 + 4.4 + 0.1, "the servers' network"),
        (ClusterSize(10, 2000), 220, 0.2 + 8.8 + 0.1, "the servers' network"),
        (ClusterSize(0, 20), 20, 1.2 + 0.4 * 19 / 20 + 0.1, "the gradients"),
    ],
)
def test_compute_forecast(size, worker_count, seconds, limit):
    forecast = capacity.compute_forecast(WORKLOAD, size, HARDWARE)
    assert (forecast.workers, forecast.limit) == (worker_count, limit)
    assert forecast.seconds_per_update == pytest.approx(seconds)
    assert forecast.questions_per_second == pytest.approx(1000 / seconds)


def test_find_useful_workers():
    # 19 workers need two rounds for 20 batches; beyond 20, transfers cost as much as they save.
    forecast = capacity.find_useful_workers(WORKLOAD, ClusterSize(10, 2000), HARDWARE)
    assert (forecast.workers, forecast.seconds_per_update) == (20, pytest.approx(2.1))


def test_plan_without_servers(toy_dataset):
    arguments = TrainArguments(toy_dataset.directory, "simple", "", {"width": 16, "batch_size": 2})
    hardware = dataclasses.replace(HARDWARE, batch_seconds=1)
    text = plan.format_plan(plan.create_plan(ClusterSize(0, 500), hardware, arguments))
    assert "all-reduce" in text and "(--batch_scale 8)" in text and "only 8 workers" in text


def test_network_traffic_matches_plan(toy_dataset, tmp_path):
    settings = {"width": 512, "epochs": 999, "validate_every": 999, "checkpoint_seconds": 999}
    actual_plan = plan.create_plan(
        ClusterSize(2, 1), HARDWARE, TrainArguments(toy_dataset.directory, "htreemn", "", settings)
    )
    assert "A prediction for 2 parameter servers" in plan.format_plan(actual_plan)
    with Cluster(toy_dataset.directory, tmp_path, 2, 1, **settings) as cluster:

        def read_traffic(min_step):
            wait_until(lambda: cluster.read_step() >= min_step)
            counters = pathlib.Path(f"/proc/{cluster.list_pids('ps-0')[0]}/net/dev").read_text()
            return cluster.read_step(), int(counters.partition("lo:")[2].split()[0])

        start_sample = read_traffic(5)
        end_sample = read_traffic(start_sample[0] + 60)
    bytes_per_step = (end_sample[1] - start_sample[1]) / (end_sample[0] - start_sample[0])
    ratio = bytes_per_step / 4 / actual_plan.workload.weights
    print(f"{bytes_per_step:,.0f} bytes per step, {ratio:.3f}× the float32 model size")
    assert ratio <= 1.1
    assert actual_plan.workload.bytes_per_step == pytest.approx(bytes_per_step, rel=0.1)
