"""The node of each rank of a Slurm job step, from the environment that `srun` sets."""

import itertools
import pathlib
import re
from collections.abc import Mapping

from mql_tf.errors import MqlError


def get_rank_hosts(environment: Mapping[str, str]) -> list[str]:
    """Returns the node names, indexed by rank (`SLURM_PROCID`).

    Raises:
        MqlError: If a variable is missing or malformed, or this task is not on its computed node.
    """
    distribution = re.split("[:,=]", environment.get("SLURM_DISTRIBUTION", "block"))[0]
    try:
        task_count = int(environment["SLURM_STEP_NUM_TASKS"])
        if distribution == "arbitrary":
            hosts = _read_arbitrary_hosts(environment)[:task_count]
        else:
            hosts = _compute_rank_hosts(environment, distribution)
        rank = int(environment["SLURM_PROCID"])
    except KeyError as error:
        raise MqlError(f"srun did not set {error.args[0]}.") from None
    except (ValueError, OSError) as error:
        raise MqlError(f"Cannot read the layout of the Slurm job step: {error}") from None
    host = environment.get("SLURMD_NODENAME")
    if len(hosts) != task_count or rank >= task_count or host not in (None, hosts[rank]):
        raise MqlError(
            f"Rank {rank} of {task_count} runs on {host}, which contradicts the Slurm job step's "
            f"node list and {distribution} distribution. Pass --distribution=block to srun."
        )
    return hosts


def expand_hostlist(hostlist: str) -> list[str]:
    """Expands `r[1-2]n[09-10]-ib,login` in Slurm's order, preserving zero padding."""
    hosts: list[str] = []
    for pattern in re.split(r"[,\s]+(?![^\[]*\])", hostlist.strip()):
        # The odd items are the contents of brackets.
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_expand_ranges(part) if i % 2 else [part] for i, part in enumerate(parts)]
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _expand_ranges(ranges: str) -> list[str]:
    numbers = []
    for item in ranges.split(","):
        first, _, last = item.partition("-")
        numbers += [str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1)]
    return numbers


def _expand_task_counts(text: str) -> list[int]:
    """Expands `2(x3),1` to `[2, 2, 2, 1]`."""
    counts = []
    for item in text.split(","):
        count, _, repetitions = item.removesuffix(")").partition("(x")
        counts += [int(count)] * int(repetitions or 1)
    return counts


def _compute_rank_hosts(environment: Mapping[str, str], distribution: str) -> list[str]:
    step_hosts = expand_hostlist(environment["SLURM_STEP_NODELIST"])
    counts = _expand_task_counts(environment["SLURM_STEP_TASKS_PER_NODE"])
    task_counts = dict(zip(step_hosts, counts, strict=True))
    # The number of consecutive ranks that a node gets in each round.
    if distribution == "plane":
        plane_size = int(environment["SLURM_DIST_PLANESIZE"])
    else:
        plane_size = 1 if distribution == "cyclic" else max(counts)
    # A heterogeneous step numbers its ranks component by component, but sorts its node list.
    components = [
        expand_hostlist(environment[f"SLURM_JOB_NODELIST_HET_GROUP_{index}"])
        for index in range(int(environment.get("SLURM_HET_SIZE", 0)))
    ]
    hosts = []
    for component in components or [step_hosts]:
        for offset in range(0, max(counts), plane_size):
            for host in component:
                hosts += [host] * min(plane_size, task_counts.get(host, 0) - offset)
    return hosts


def _read_arbitrary_hosts(environment: Mapping[str, str]) -> list[str]:
    # The host file takes precedence: some Slurm versions sort and deduplicate the variable.
    if "SLURM_HOSTFILE" not in environment and "SLURM_ARBITRARY_NODELIST" in environment:
        text = environment["SLURM_ARBITRARY_NODELIST"]
    else:
        text = re.sub("#.*", "", pathlib.Path(environment["SLURM_HOSTFILE"]).read_text())
    hosts = []
    for item in expand_hostlist(text):
        host, _, repetitions = item.partition("*")
        hosts += [host] * int(repetitions or 1)
    return hosts
