"""Renders a cluster as Kubernetes manifests: a NetworkPolicy, a Service and Indexed Jobs."""

import re
from typing import Any

import yaml

from mql_tf.errors import MqlError
from trainers.distribute import topology
from trainers.distribute.membership import SHUTDOWN_GRACE_SECONDS
from trainers.job.arguments import TrainArguments
from trainers.launch import task_setup
from trainers.launch.cluster_size import ClusterSize
from trainers.launch.resources import Resources

type Manifest = dict[str, Any]

_JOB_LABEL = "mql-tf/job"
_INDEX_FIELD = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
_MOUNT_PATH = "/shared"
_PORT = 2222
# Per task. It counts only containers that are killed: `run_with_restarts` handles the rest.
_MAX_POD_FAILURES = 100


def render_kubernetes_job(
    size: ClusterSize, resources: Resources, arguments: TrainArguments
) -> str:
    """Returns YAML for `kubectl apply`, whose length does not depend on the task count."""
    task_setup.validate_restartable(size, arguments)
    if not resources.image:
        raise MqlError("--kubernetes needs --image. Build one from the Dockerfile.")
    _validate_shared_paths(resources, arguments)
    manifests = [
        _create_network_policy(resources.name),
        _create_service(resources.name),
        *(_create_job(job, size, resources, arguments) for job in size.task_counts),
    ]
    return str(yaml.dump_all(manifests, Dumper=_ManifestDumper, sort_keys=False, width=100))


def _validate_shared_paths(resources: Resources, arguments: TrainArguments) -> None:
    paths = {"data": arguments.data, "out": arguments.out, "init_from": arguments.options.init_from}
    for name, path in zip(paths, map(str, paths.values()), strict=True):
        is_on_volume = resources.volume_claim and path.startswith(f"{_MOUNT_PATH}/")
        if path and "://" not in path and not is_on_volume:
            raise MqlError(
                f"Every pod must reach --{name}. Use a gs:// path, or --volume_claim and a path "
                f"under {_MOUNT_PATH}/, not {path}."
            )


def _create_network_policy(name: str) -> Manifest:
    pod_selector = {"matchLabels": {_JOB_LABEL: name}}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": name, "labels": {_JOB_LABEL: name}},
        "spec": {
            "podSelector": pod_selector,
            "policyTypes": ["Ingress"],
            "ingress": [{"from": [{"podSelector": pod_selector}]}],
        },
    }


def _create_service(name: str) -> Manifest:
    """Returns the headless Service that gives each pod the DNS name `<hostname>.<name>`."""
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "labels": {_JOB_LABEL: name}},
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": {_JOB_LABEL: name},
            "ports": [{"name": "tensorflow", "port": _PORT}],
        },
    }


def _create_job(
    job: str, size: ClusterSize, resources: Resources, arguments: TrainArguments
) -> Manifest:
    is_optional = job == "worker" and size.servers > 0
    failure_rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {
            "action": "FailIndex" if is_optional else "FailJob",
            "onExitCodes": {"operator": "In", "values": list(range(1, 128))},
        },
    ]
    # A task exits with 0 only once the run has finished, so one success ends the pods that hang or
    # are still pending. A synchronous worker can exit before worker 0 has written the result.
    success_rule = {"succeededCount": 1} if size.servers else {"succeededIndexes": "0"}
    spec = {
        "completionMode": "Indexed",
        "completions": size.task_counts[job],
        "parallelism": size.task_counts[job],
        "backoffLimitPerIndex": _MAX_POD_FAILURES,
        **({} if is_optional else {"maxFailedIndexes": 0}),
        "podFailurePolicy": {"rules": failure_rules},
        "successPolicy": {"rules": [success_rule]},
        "template": _create_pod_template(job, size, resources, arguments),
    }
    if resources.time_limit_minutes:
        spec["activeDeadlineSeconds"] = 60 * resources.time_limit_minutes
    metadata = {"name": f"{resources.name}-{job}", "labels": {_JOB_LABEL: resources.name}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _create_pod_template(
    job: str, size: ClusterSize, resources: Resources, arguments: TrainArguments
) -> Manifest:
    container = _create_container(job, size, resources, arguments)
    spec = {
        "subdomain": resources.name,
        "restartPolicy": "Never",
        # The pause container becomes PID 1, which ignores signals that have no handler.
        "shareProcessNamespace": True,
        "terminationGracePeriodSeconds": SHUTDOWN_GRACE_SECONDS,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
    }
    if resources.volume_claim:
        container["volumeMounts"] = [{"name": "shared", "mountPath": _MOUNT_PATH}]
        claim = {"claimName": resources.volume_claim}
        spec["volumes"] = [{"name": "shared", "persistentVolumeClaim": claim}]
    metadata = {
        "labels": {_JOB_LABEL: resources.name},
        "annotations": {"sidecar.istio.io/inject": "false"},
    }
    return {"metadata": metadata, "spec": spec}


def _create_container(
    job: str, size: ClusterSize, resources: Resources, arguments: TrainArguments
) -> Manifest:
    limits = {"cpu": str(resources.cores), "memory": f"{resources.memory_gb}Gi"}
    if resources.gpus and job == "worker":
        limits["nvidia.com/gpu"] = str(resources.gpus)
    name = resources.name
    environment = task_setup.create_environment(resources) | {
        topology.TASK_COUNTS_VARIABLE: ",".join(f"{j}={n}" for j, n in size.task_counts.items()),
        topology.ADDRESS_TEMPLATE_VARIABLE: f"{name}-{{job}}-{{index}}.{name}:{_PORT}",
        topology.TASK_TYPE_VARIABLE: job,
    }
    index_source = {"fieldRef": {"fieldPath": _INDEX_FIELD}}
    # Restarting inside the container keeps the pod's address and log, and avoids the Job
    # controller's back-off, which doubles with every failure of an index.
    script = task_setup.read_script("restart.sh") + 'run_with_restarts mql train "$@"\n'
    return {
        "name": "tensorflow",
        "image": resources.image,
        "command": ["bash", "-c", _escape_references(script), "task"],
        "args": [_escape_references(flag) for flag in arguments.to_flags()],
        "env": [
            *({"name": variable, "value": value} for variable, value in environment.items()),
            {"name": topology.TASK_INDEX_VARIABLE, "valueFrom": index_source},
        ],
        "ports": [{"name": "tensorflow", "containerPort": _PORT}],
        "resources": {"limits": limits},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _escape_references(text: str) -> str:
    """Prevents Kubernetes from expanding `$(NAME)`."""
    return text.replace("$", "$$")


class _ManifestDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "|" if "\n" in data else None
        # Unlike PyYAML, kubectl's parser reads `y` as a boolean, and `1e3` and `0o7` as numbers.
        if re.fullmatch(r"[yYnN]|[-+.]?\d\S*", data):
            style = "'"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        is_numeric = all(isinstance(item, int) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=is_numeric)


_ManifestDumper.add_representer(str, _ManifestDumper.represent_str)
_ManifestDumper.add_representer(list, _ManifestDumper.represent_list)
