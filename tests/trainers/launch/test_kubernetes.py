"""Checks the manifests, and submits them to a real API server and Job controller."""

import dataclasses
import json
import os
import re
import subprocess
from unittest import mock

import pytest
import yaml

from mql_tf.errors import MqlError
from tests.namespaces import poll_until
from tests.trainers.launch import fake_tasks
from tests.trainers.launch.fake_tasks import ARGUMENTS
from tests.trainers.launch.kubernetes_cluster import start_control_plane
from trainers.cli import train
from trainers.distribute.topology import Topology
from trainers.launch.cluster_size import ClusterSize
from trainers.launch.kubernetes import render_kubernetes_job
from trainers.launch.resources import Resources

RESOURCES = Resources(image="mql-tf:1", volume_claim="videos", gpus=1, time_limit_minutes=90)
PAPER_SIZE = ClusterSize(100, 2000)


def render_manifests(size, **resource_fields):
    return render_kubernetes_job(size, dataclasses.replace(RESOURCES, **resource_fields), ARGUMENTS)


def expand_references(text):
    """Expands `$$` and `$(NAME)` as the kubelet would if every variable were defined."""
    return re.sub(r"\$\$|\$\(\w+\)", lambda match: "$" if match[0] == "$$" else "expanded", text)


def resolve_environment(container, annotations):
    def resolve_value(variable):
        if "value" in variable:
            return variable["value"]
        return annotations[variable["valueFrom"]["fieldRef"]["fieldPath"].split("'")[1]]

    return {variable["name"]: resolve_value(variable) for variable in container["env"]}


def test_selectors_and_resources():
    text = render_manifests(PAPER_SIZE, name="n" * 48)
    assert len(text) < 20_000
    policy, service, *jobs = yaml.safe_load_all(text)
    assert service["spec"]["publishNotReadyAddresses"]
    assert [job["spec"]["parallelism"] for job in jobs] == [1, 100, 2000]
    for job, expected_gpu_count in zip(jobs, [None, None, "1"], strict=True):
        pod = job["spec"]["template"]
        pod_selector = {"matchLabels": pod["metadata"]["labels"]}
        assert policy["spec"]["podSelector"] == pod_selector
        assert policy["spec"]["ingress"] == [{"from": [{"podSelector": pod_selector}]}]
        assert service["spec"]["selector"] == pod["metadata"]["labels"]
        assert job["spec"]["activeDeadlineSeconds"] == 5400
        assert pod["spec"]["shareProcessNamespace"]
        (container,) = pod["spec"]["containers"]
        assert container["resources"]["limits"].get("nvidia.com/gpu") == expected_gpu_count
        assert {"name": "TF_NUM_INTRAOP_THREADS", "value": "15"} in container["env"]


def test_container_command(tmp_path):
    fake_tasks.install_fake_mql(tmp_path, "((start_count == 2)) || exit 175; exit 3")
    *_, job = yaml.safe_load_all(render_manifests(PAPER_SIZE))
    (container,) = job["spec"]["template"]["spec"]["containers"]
    command = list(map(expand_references, container["command"] + container["args"]))
    environment = {"PATH": f"{tmp_path}/bin:{os.defpath}", "MQL_RESTART_DELAY_SECONDS": "0"}
    assert subprocess.run(command, cwd=tmp_path, env=environment, timeout=30).returncode == 3
    subcommand, *train_flags = fake_tasks.read_arguments(tmp_path, 0)
    assert (subcommand, train.parse_train_arguments(train_flags)) == ("train", ARGUMENTS)


def test_invalid_arguments():
    with pytest.raises(MqlError, match="Every pod must reach --data"):
        render_kubernetes_job(PAPER_SIZE, RESOURCES, dataclasses.replace(ARGUMENTS, data="data"))
    with pytest.raises(MqlError, match="Every pod must reach --data"):
        render_manifests(PAPER_SIZE, volume_claim="")
    with pytest.raises(MqlError, match="needs --image"):
        render_manifests(PAPER_SIZE, image="")


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    with start_control_plane(tmp_path_factory.mktemp("kubernetes")) as started_control_plane:
        started_control_plane.create_restricted_namespace("validation")
        yield started_control_plane


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "resource_fields"),
    [
        (PAPER_SIZE, {"name": "n" * 48}),
        (ClusterSize(0, 8), {"name": "y", "volume_claim": "1e3", "time_limit_minutes": 0}),
    ],
    ids=["paper", "synchronous_with_ambiguous_scalars"],
)
def test_api_server_accepts_manifests(control_plane, size, resource_fields):
    text = render_manifests(size, **resource_fields)
    output = control_plane.apply("validation", text, "--dry-run=server").stdout
    assert output.count("created") == 2 + len(size.task_counts)


@pytest.mark.slow
def test_api_server_rejects_unknown_field(control_plane):
    text = render_manifests(PAPER_SIZE).replace("subdomain:", "subDomain:")
    result = control_plane.apply("validation", text, "--dry-run=server", check=False)
    assert result.returncode and 'unknown field "spec.template.spec.subDomain"' in result.stderr


@pytest.mark.slow
def test_pod_security_restricted(control_plane):
    _, _, *jobs = yaml.safe_load_all(render_manifests(PAPER_SIZE))
    pods = [{"apiVersion": "v1", "kind": "Pod", **job["spec"]["template"]} for job in jobs]
    for index, pod in enumerate(pods):
        pod["metadata"]["name"] = f"pod-{index}"
    control_plane.apply("validation", "".join(map(json.dumps, pods)))
    assert list(control_plane.read_objects("validation", "pods")) == ["pod-0", "pod-1", "pod-2"]

    pods[0]["metadata"]["name"] = "unrestricted"
    del pods[0]["spec"]["securityContext"]
    result = control_plane.apply("validation", json.dumps(pods[0]), check=False)
    assert 'is forbidden: violates PodSecurity "restricted' in result.stderr


@pytest.mark.slow
def test_job_controller(control_plane):
    """Reports the pods' exit statuses in place of a kubelet, and checks the Jobs' reactions."""
    namespace = "lifecycle"
    control_plane.create_restricted_namespace(namespace)
    control_plane.apply(namespace, render_manifests(ClusterSize(2, 5)))

    def read_pending_pods():
        pods = control_plane.read_objects(namespace, "pods").values()
        return {pod["spec"]["hostname"]: pod for pod in pods if pod["status"]["phase"] == "Pending"}

    def read_conditions(job):
        status = control_plane.read_objects(namespace, "jobs")[job]["status"]
        return {condition["type"] for condition in status.get("conditions", [])}

    def report_exit(hostname, exit_code, conditions=()):
        # An old finish time lets the controller's back-off expire at once.
        state = {"terminated": {"exitCode": exit_code, "finishedAt": "2020-01-01T00:00:00Z"}}
        status = {
            "phase": "Failed" if exit_code else "Succeeded",
            "conditions": [{"type": name, "status": "True"} for name in conditions],
            "containerStatuses": [{"name": "tensorflow", "state": state}],
        }
        control_plane.run_kubectl(
            *("patch", "pod", pods[hostname]["metadata"]["name"], f"--namespace={namespace}"),
            *("--subresource=status", "--type=merge", f"--patch={json.dumps({'status': status})}"),
        )

    poll_until(lambda: len(read_pending_pods()) == 8, timeout=60)
    pods = read_pending_pods()
    addresses = {f"{name}.{pod['spec']['subdomain']}:2222" for name, pod in pods.items()}
    for hostname, pod in pods.items():
        environment = resolve_environment(
            pod["spec"]["containers"][0], pod["metadata"]["annotations"]
        )
        with mock.patch.dict(os.environ, environment, clear=True):
            topology = Topology.from_environment()
        assert set(topology.addresses.values()) == addresses
        assert topology.addresses[topology.task_name] == f"{hostname}.mql:2222"

    report_exit("mql-worker-0", 1)
    report_exit("mql-worker-1", 137)
    report_exit("mql-worker-2", 1, conditions=["DisruptionTarget"])
    report_exit("mql-ps-0", 175)
    poll_until(lambda: read_pending_pods().keys() == pods.keys() - {"mql-worker-0"}, timeout=60)
    worker_status = control_plane.read_objects(namespace, "jobs")["mql-worker"]["status"]
    assert worker_status["failedIndexes"] == "0"
    assert read_conditions("mql-worker") == read_conditions("mql-ps") == set()

    report_exit("mql-worker-3", 0)
    report_exit("mql-chief-0", 1)
    poll_until(lambda: "SuccessCriteriaMet" in read_conditions("mql-worker"), timeout=60)
    poll_until(lambda: "Failed" in read_conditions("mql-chief"), timeout=60)
    poll_until(lambda: "Complete" in read_conditions("mql-worker"), timeout=60)
    assert read_pending_pods().keys() == {"mql-ps-0", "mql-ps-1"}
