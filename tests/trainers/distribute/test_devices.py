"""Tests GPU assignment against a fake device list."""

import os
from unittest import mock

import pytest
import tensorflow as tf

from mql_tf.errors import MqlError
from trainers.distribute import devices
from trainers.distribute.topology import Topology

JOBS = {"chief": ["a:1"], "ps": ["b:1"], "worker": ["c:1"]}


@pytest.fixture(autouse=True)
def restore_environment():
    with mock.patch.dict(os.environ):
        for name in ("CUDA_VISIBLE_DEVICES", "TF_FORCE_GPU_ALLOW_GROWTH", "MQL_GPUS_PER_WORKER"):
            os.environ.pop(name, None)
        yield


def install_fake_gpus(monkeypatch, gpu_count):
    gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{i}", "GPU") for i in range(gpu_count)]
    details = {"device_name": "Fake GPU", "compute_capability": (9, 0)}
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: gpus)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: gpus)
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: details)


@pytest.mark.parametrize("job", ["chief", "ps"])
def test_gpus_hidden_before_devices_are_listed(monkeypatch, job):
    os.environ.update({"CUDA_VISIBLE_DEVICES": "0", "MQL_GPUS_PER_WORKER": "1"})
    monkeypatch.setattr(tf.config, "get_visible_devices", list_devices := mock.Mock())
    devices.configure_devices(Topology(JOBS, job, 0))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    list_devices.assert_not_called()


@pytest.mark.parametrize(
    "topology",
    [
        None,
        Topology(JOBS, "worker", 0),
        Topology({"chief": ["a:1"], "worker": ["b:1"]}, "chief", 0),
    ],
    ids=["single", "worker", "synchronous_chief"],
)
def test_requested_gpu_count(monkeypatch, topology):
    install_fake_gpus(monkeypatch, 2)
    os.environ["MQL_GPUS_PER_WORKER"] = "2"
    devices.configure_devices(topology)
    assert "CUDA_VISIBLE_DEVICES" not in os.environ
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    os.environ["MQL_GPUS_PER_WORKER"] = "3"
    with pytest.raises(MqlError, match=r"requests 3 GPU\(s\) per worker .* finds 2"):
        devices.configure_devices(topology)


def test_invalid_gpu_count():
    os.environ["MQL_GPUS_PER_WORKER"] = "all"
    with pytest.raises(MqlError, match="non-negative integer. Got 'all'"):
        devices.configure_devices(None)


@pytest.mark.parametrize(
    ("gpu_count", "expected"),
    [(0, "CPU (3 intra-op threads)"), (2, "2 x Fake GPU (compute capability 9.0)")],
)
def test_describe_devices(monkeypatch, gpu_count, expected):
    install_fake_gpus(monkeypatch, gpu_count)
    os.environ["TF_NUM_INTRAOP_THREADS"] = "3"
    assert devices.describe_devices() == expected


@pytest.mark.parametrize(
    ("gpu_count", "visible_devices", "expected"),
    [
        (0, None, ["", "", ""]),
        (2, None, ["0", "1", "0"]),
        (7, None, ["0,1", "2,3", "4,5"]),
        (3, "5, GPU-1f,2", ["5", "GPU-1f", "2"]),
        (1, "4,-1,2", ["4", "4", "4"]),  # CUDA ignores the entries after an invalid one.
    ],
)
def test_assign_local_gpus(monkeypatch, gpu_count, visible_devices, expected):
    install_fake_gpus(monkeypatch, gpu_count)
    if visible_devices:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_devices
    assert devices.assign_local_gpus({"chief": 1, "ps": 1, "worker": 3}) == {
        ("chief", 0): "",
        ("ps", 0): "",
        **{("worker", index): value for index, value in enumerate(expected)},
    }
