import json

import pytest

from mql_tf.errors import MqlError
from trainers.distribute import strategies
from trainers.distribute.topology import Topology
from trainers.train import train

JOBS = {"chief": ["a:1"], "ps": ["b:1"], "worker": ["c:1", "c:2"]}
INDEXED_ENVIRONMENT = {
    "MQL_TASK_COUNTS": "chief=1,ps=100,worker=2000",
    "MQL_ADDRESS_TEMPLATE": "mql-{job}-{index}.mql:2222",
    "MQL_TASK_TYPE": "worker",
    "MQL_TASK_INDEX": "1999",
}


def set_environment(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def format_tf_config(jobs, job="worker", index=0):
    return json.dumps({"cluster": jobs, "task": {"type": job, "index": index}})


@pytest.mark.parametrize(
    ("config", "requested", "expected"),
    [
        ("", "auto", "single"),
        (format_tf_config({"worker": ["a:1"]}), "auto", "single"),
        (format_tf_config({"worker": ["a:1", "b:1"]}), "auto", "multi_worker"),
        (format_tf_config(JOBS), "auto", "parameter_server"),
        (format_tf_config(JOBS), "single", "single"),
    ],
)
def test_select_strategy(monkeypatch, config, requested, expected):
    monkeypatch.setenv("TF_CONFIG", config)
    assert strategies.select_strategy(requested, 0)[0] == expected


@pytest.mark.parametrize(
    ("config", "requested", "message"),
    [
        ("{cluster", "auto", "not JSON of the form"),
        ("[]", "auto", "not JSON of the form"),
        (format_tf_config(JOBS, index=2), "auto", "does not include this task, worker 2"),
        (format_tf_config(JOBS | {"chief": []}), "auto", "need a chief"),
        (format_tf_config(JOBS | {"ps": ["b"]}), "auto", r"not host:port \(b\)"),
        (format_tf_config(JOBS | {"ps": ["a:1"]}), "auto", "duplicate address"),
        (format_tf_config(JOBS), "multi_worker", "Use parameter_server"),
        ("", "parameter_server", "needs a cluster"),
    ],
)
def test_invalid_cluster(monkeypatch, config, requested, message):
    monkeypatch.setenv("TF_CONFIG", config)
    with pytest.raises(MqlError, match=message):
        strategies.select_strategy(requested, 0)


def test_slurm_rank_assignment(monkeypatch):
    step_variables = {"NUM_TASKS": "5", "NODELIST": "node[09-11]", "TASKS_PER_NODE": "2(x2),1"}
    for name, value in step_variables.items():
        monkeypatch.setenv(f"SLURM_STEP_{name}", value)
    monkeypatch.setenv("SLURM_JOB_ID", "96")
    assignments = []
    for rank in range(5):
        monkeypatch.setenv("SLURM_PROCID", str(rank))
        _, topology = strategies.select_strategy("auto", 2)
        assignments.append(f"{topology.task_name} {topology.addresses[topology.task_name]}")
    assert assignments == [
        "chief 0 node09:20000",
        "ps 0 node09:20001",
        "ps 1 node10:20000",
        "worker 0 node10:20001",
        "worker 1 node11:20000",
    ]


def test_slurm_synchronous_has_no_chief_job(monkeypatch):
    step_variables = {"NUM_TASKS": "2", "NODELIST": "n[9-10]", "TASKS_PER_NODE": "1(x2)"}
    set_environment(monkeypatch, {f"SLURM_STEP_{k}": v for k, v in step_variables.items()})
    set_environment(monkeypatch, {"SLURM_JOB_ID": "1", "SLURM_PROCID": "0"})
    topology = Topology.from_environment()
    assert topology.jobs == {"worker": ["n9:20128", "n10:20128"]} and topology.is_chief
    with pytest.raises(MqlError, match="--ps 1 needs 3 or more tasks. Got 2"):
        Topology.from_environment(1)


def test_indexed_cluster(monkeypatch):
    set_environment(monkeypatch, INDEXED_ENVIRONMENT)
    topology = Topology.from_environment()
    assert (topology.server_count, len(topology.addresses)) == (100, 2101)
    assert topology.addresses[topology.task_name] == "mql-worker-1999.mql:2222"
    assert topology.create_resolver(gpu_count=2).num_accelerators() == {"GPU": 2}
    monkeypatch.setenv("TF_CONFIG", format_tf_config(JOBS))
    assert Topology.from_environment().jobs == JOBS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"MQL_TASK_COUNTS": "worker:2"}, "must have the form"),
        ({"MQL_TASK_COUNTS": "ps=1,worker=2000"}, "need a chief"),
        ({"MQL_TASK_TYPE": ""}, "MQL_TASK_TYPE is not"),
        ({"MQL_TASK_INDEX": "-1"}, "non-negative integer"),
        ({"MQL_TASK_INDEX": "2000"}, "does not include this task, worker 2000"),
        ({"MQL_ADDRESS_TEMPLATE": "{job}:1"}, "duplicate address"),
        ({"MQL_ADDRESS_TEMPLATE": "{job}-{index}"}, "not host:port"),
    ],
)
def test_invalid_indexed_cluster(monkeypatch, changes, message):
    set_environment(monkeypatch, INDEXED_ENVIRONMENT | changes)
    with pytest.raises(MqlError, match=message):
        Topology.from_environment()


def test_cluster_task_rejects_overwrite(toy_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", format_tf_config(JOBS))
    with pytest.raises(MqlError, match="would erase the run"):
        train(toy_dataset.directory, "htreemn", tmp_path, overwrite=True)
