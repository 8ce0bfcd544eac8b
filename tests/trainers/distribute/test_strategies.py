"""Tests that every distribution strategy matches the weights of single-device training."""

import functools
import json
import os
import shutil
import subprocess

import numpy as np
import pytest

from mql_tf.models import registry
from mql_tf.runs.run import Run
from mql_tf.runtime.process_group import ProcessGroup
from tests import samples
from tests.fast_model import REFERENCE, MeanPooling
from tests.processes import Cluster
from trainers.train import train

pytestmark = pytest.mark.slow


def get_settings(model):
    # `clip_norm=0.5` is below the gradient norm, so clipping is active.
    overrides = {"precision": "float32", "max_steps": 10, "clip_norm": 0.5, "validate_every": 9}
    return (
        samples.TINY_SETTINGS.get(model, {"width": 16, "batch_size": 16})
        | samples.NO_REGULARIZATION
        | overrides
    )


@pytest.fixture(scope="module")
def assert_matches_single_device(toy_dataset, tmp_path_factory):
    @functools.cache
    def train_single_device(model, **overrides):
        return train(
            toy_dataset.directory,
            model,
            tmp_path_factory.mktemp(model),
            **get_settings(model) | overrides,
        )

    def assert_matches(run_directory, **overrides):
        registry.register_model(MeanPooling)
        actual = Run.open(run_directory)
        expected = train_single_device(actual.model, **overrides)
        weights = actual.read_best_weights()
        for name, weight in expected.read_best_weights().items():
            # The key bias's gradient is only rounding error, which Adam amplifies.
            if not name.endswith("query_key_value/bias"):
                np.testing.assert_allclose(weights[name], weight, atol=2e-5, err_msg=name)
        for name in ("step", "loss", "accuracy", "val_loss", "val_accuracy"):
            scores = [run.read_status().history[-1][name] for run in (actual, expected)]
            assert scores[0] == pytest.approx(scores[1], rel=1e-4), name

    return assert_matches


@pytest.mark.parametrize("model", ["htreemn", "mlan_mql"])
def test_mirrored(toy_dataset, tmp_path, assert_matches_single_device, model):
    train(toy_dataset.directory, model, tmp_path, strategy="mirrored", **get_settings(model))
    assert_matches_single_device(tmp_path)


@pytest.mark.parametrize(
    "settings", [{}, {"strategy": "mirrored", "batch_size": 8, "accumulate": 2}]
)
def test_compiled_step(toy_dataset, tmp_path, assert_matches_single_device, settings):
    settings = get_settings("MeanPooling") | {"jit_compile": "true"} | settings
    train(toy_dataset.directory, MeanPooling, tmp_path, **settings)
    assert_matches_single_device(tmp_path)


def test_gradient_accumulation(toy_dataset, tmp_path, assert_matches_single_device):
    settings = get_settings("MeanPooling") | {"batch_size": 4, "accumulate": 4}
    train(toy_dataset.directory, MeanPooling, tmp_path, **settings)
    assert_matches_single_device(tmp_path)


@pytest.mark.parametrize(
    ("model", "server_count", "worker_count"),
    [(REFERENCE, 0, 2), ("htreemn", 1, 2)],
    ids=["multi_worker", "parameter_server"],
)
def test_local_cluster(
    toy_dataset, tmp_path, assert_matches_single_device, model, server_count, worker_count
):
    settings = get_settings(model) | {"jit_compile": "true" if server_count else "false"}
    with Cluster(
        toy_dataset.directory, tmp_path, server_count, worker_count, model, **settings
    ) as cluster:
        cluster.wait_for_success()
    assert_matches_single_device(tmp_path)


@pytest.mark.skipif(not shutil.which("ip") or os.geteuid(), reason="needs iproute2 and root")
def test_multi_host_tf_config(toy_dataset, tmp_path, assert_matches_single_device):
    """Runs each task in its own network namespace, on a bridge in an isolated namespace."""
    hosts = [("chief", 0), ("ps", 0), ("ps", 1), ("worker", 0)]
    jobs = {}
    for host_id, (job, _) in enumerate(hosts, 1):
        jobs.setdefault(job, []).append(f"10.0.0.{host_id}:2222")
    host_script = """
        until ip link show port$0 >/dev/null 2>&1; do sleep 0.1; done
        ip address add 10.0.0.$0/24 dev port$0 && ip link set port$0 up && ip link set lo up
        exec "$@"
    """
    link_script = """
        while [ $(readlink /proc/$1/ns/net) = $(readlink /proc/self/ns/net) ] ||
            [ $(cat /proc/$1/comm) = nsenter ]; do sleep 0.1; done
        ip link add veth$0 master switch up type veth peer name port$0 netns $1
    """
    sharded_settings = {"readout": "concat", "feed_forward": 1024}  # Large enough to partition.
    flags = samples.format_flags({"data": toy_dataset.directory, "model": "mql", "out": tmp_path})
    command = samples.create_command(
        "train", *flags, *samples.format_flags(get_settings("mql") | sharded_settings)
    )
    with ProcessGroup(isolate_network=True) as process_group:
        bridge_command = ["ip", "link", "add", "switch", "up", "type", "bridge"]
        assert process_group.start(bridge_command).wait() == 0
        tasks = []
        for host_id, (job, index) in enumerate(hosts, 1):
            config = json.dumps({"cluster": jobs, "task": {"type": job, "index": index}})
            environment = os.environ | {"TF_CONFIG": config, "no_grpc_proxy": "10.0.0.0/24"}
            host_command = ["unshare", "--net", "sh", "-c", host_script, str(host_id), *command]
            tasks.append(
                process_group.start(host_command, env=environment, stdout=subprocess.DEVNULL)
            )
            link_command = ["sh", "-c", link_script, str(host_id), str(tasks[-1].pid)]
            assert process_group.start(link_command).wait(30) == 0
        assert [task.wait(200) for task in tasks] == [0] * len(hosts)
    assert_matches_single_device(tmp_path, **sharded_settings)
