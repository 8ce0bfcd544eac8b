"""The cluster spec and this process's task in it, from TF_CONFIG, a task index or Slurm."""

import collections
import dataclasses
import json
import os
import re
from typing import Any

import tensorflow as tf

from mql_tf.errors import MqlError
from trainers.distribute import slurm_layout

# An indexed cluster. Unlike TF_CONFIG, these variables do not grow with the task count.
TASK_COUNTS_VARIABLE = "MQL_TASK_COUNTS"  # chief=1,ps=100,worker=2000
ADDRESS_TEMPLATE_VARIABLE = "MQL_ADDRESS_TEMPLATE"  # mql-{job}-{index}.mql:2222
TASK_TYPE_VARIABLE = "MQL_TASK_TYPE"
TASK_INDEX_VARIABLE = "MQL_TASK_INDEX"

_JOB_NAMES = ("chief", "ps", "worker")
_EXAMPLE_TF_CONFIG = (
    '{"cluster": {"chief": ["a:2222"], "ps": ["b:2222"], "worker": ["c:2222"]}, '
    '"task": {"type": "worker", "index": 0}}'
)
_FIRST_SLURM_PORT, _PORTS_PER_SLURM_JOB, _SLURM_PORT_BLOCKS = 20_000, 128, 96


@dataclasses.dataclass(frozen=True)
class Topology:
    jobs: dict[str, list[str]]  # Each job's `host:port` addresses.
    job: str
    index: int

    @classmethod
    def from_environment(cls, slurm_server_count: int = 0) -> Topology | None:
        """Returns the topology, or None unless the cluster has at least two tasks."""
        if os.environ.get("TF_CONFIG", "").strip() not in ("", "{}"):
            topology = _parse_tf_config(os.environ["TF_CONFIG"])
        elif os.environ.get(TASK_COUNTS_VARIABLE):
            topology = _resolve_indexed_topology()
        elif (task_count := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
            topology = _resolve_slurm_topology(task_count, slurm_server_count)
        else:
            return None
        return topology if len(topology.addresses) > 1 else None

    @property
    def task_name(self) -> str:
        return f"{self.job} {self.index}"

    @property
    def addresses(self) -> dict[str, str]:
        """The `host:port` addresses by task name."""
        return {
            f"{job} {index}": address
            for job, addresses in self.jobs.items()
            for index, address in enumerate(addresses)
        }

    @property
    def peer_addresses(self) -> dict[str, str]:
        return {name: address for name, address in self.addresses.items() if name != self.task_name}

    @property
    def server_count(self) -> int:
        return len(self.jobs.get("ps", []))

    @property
    def is_chief(self) -> bool:
        return (self.job, self.index) == ("chief" if "chief" in self.jobs else "worker", 0)

    @property
    def is_remote_executor(self) -> bool:
        """Whether this task executes the chief's remote calls instead of a training loop."""
        return bool(self.server_count) and not self.is_chief

    def create_resolver(
        self, gpu_count: int | None = None
    ) -> tf.distribute.cluster_resolver.ClusterResolver:
        """Returns a resolver with `gpu_count` GPUs per worker, by default as many as this task."""
        if gpu_count is None:
            gpu_count = len(tf.config.get_visible_devices("GPU"))
        return tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec(self.jobs),
            task_type=self.job,
            task_id=self.index,
            num_accelerators={"GPU": gpu_count},
            rpc_layer="grpc",
        )


def _parse_tf_config(text: str) -> Topology:
    try:
        config: Any = json.loads(text)
        jobs = {job: list(addresses) for job, addresses in config["cluster"].items() if addresses}
        topology = Topology(jobs, config["task"]["type"], int(config["task"].get("index", 0)))
        _validate_topology(topology, source="TF_CONFIG")
    except ValueError, KeyError, TypeError, AttributeError:
        raise MqlError(f"TF_CONFIG is not JSON of the form {_EXAMPLE_TF_CONFIG}.") from None
    return topology


def _resolve_indexed_topology() -> Topology:
    counts_text = os.environ[TASK_COUNTS_VARIABLE]
    if not re.fullmatch(r"\w+=\d+(,\w+=\d+)*", counts_text):
        raise MqlError(
            f"{TASK_COUNTS_VARIABLE} must have the form chief=1,ps=2,worker=8. Got {counts_text!r}."
        )
    for name in (ADDRESS_TEMPLATE_VARIABLE, TASK_TYPE_VARIABLE, TASK_INDEX_VARIABLE):
        if not os.environ.get(name):
            raise MqlError(f"{TASK_COUNTS_VARIABLE} is set, but {name} is not.")
    if not (index_text := os.environ[TASK_INDEX_VARIABLE]).isdecimal():
        raise MqlError(f"{TASK_INDEX_VARIABLE} must be a non-negative integer. Got {index_text!r}.")
    template = os.environ[ADDRESS_TEMPLATE_VARIABLE]
    jobs = {
        job: [template.replace("{job}", job).replace("{index}", str(i)) for i in range(int(count))]
        for job, count in re.findall(r"(\w+)=(\d+)", counts_text)
        if int(count)
    }
    topology = Topology(jobs, os.environ[TASK_TYPE_VARIABLE], int(index_text))
    source = f"The cluster of {TASK_COUNTS_VARIABLE} and {ADDRESS_TEMPLATE_VARIABLE}"
    _validate_topology(topology, source)
    return topology


def _validate_topology(topology: Topology, source: str) -> None:
    jobs, addresses = topology.jobs, topology.addresses
    invalid_addresses = [a for a in addresses.values() if not re.fullmatch(r".+:\d{1,5}", a)]
    if set(jobs) - set(_JOB_NAMES):
        raise MqlError(f"{source} has a job other than {', '.join(_JOB_NAMES)}: {list(jobs)}.")
    if invalid_addresses:
        raise MqlError(f"{source} has an address that is not host:port ({invalid_addresses[0]}).")
    if len(set(addresses.values())) < len(addresses):
        raise MqlError(f"{source} has a duplicate address.")
    if (task_name := topology.task_name) not in addresses:
        raise MqlError(f"{source} does not include this task, {task_name}.")
    if len(jobs.get("chief", [])) > 1:
        raise MqlError(f"{source} has more than one chief.")
    if topology.server_count and len(jobs) < len(_JOB_NAMES):
        raise MqlError(f"{source} has parameter servers, which need a chief and a worker.")


def _resolve_slurm_topology(task_count: int, server_count: int) -> Topology:
    """Assigns Slurm ranks in order: the chief, `server_count` parameter servers, workers."""
    if server_count and task_count < (min_count := server_count + 2):
        raise MqlError(f"--ps {server_count} needs {min_count} or more tasks. Got {task_count}.")
    hosts = slurm_layout.get_rank_hosts(os.environ)
    # Jobs that share a node must not share ports. Heterogeneous components have separate job IDs.
    job_id = os.environ.get("SLURM_JOB_ID_HET_GROUP_0") or os.environ.get("SLURM_JOB_ID", "0")
    first_port = _FIRST_SLURM_PORT + int(job_id) % _SLURM_PORT_BLOCKS * _PORTS_PER_SLURM_JOB
    task_types = ["chief", *["ps"] * server_count] if server_count else []
    task_types += ["worker"] * (task_count - len(task_types))
    jobs: dict[str, list[str]] = {}
    used_port_counts: collections.Counter[str] = collections.Counter()
    for job, host in zip(task_types, hosts, strict=True):
        jobs.setdefault(job, []).append(f"{host}:{first_port + used_port_counts[host]}")
        used_port_counts[host] += 1
    rank = int(os.environ["SLURM_PROCID"])
    return Topology(jobs, task_types[rank], rank - task_types.index(task_types[rank]))
