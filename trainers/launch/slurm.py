"""Renders an `sbatch` script that runs a cluster as one job step."""

import math
import shlex

from trainers.distribute.membership import SHUTDOWN_GRACE_SECONDS
from trainers.job.arguments import TrainArguments
from trainers.launch import task_setup
from trainers.launch.cluster_size import ClusterSize
from trainers.launch.resources import Resources


def render_slurm_script(size: ClusterSize, resources: Resources, arguments: TrainArguments) -> str:
    """Returns the script, which requires `mql` on the PATH and a shared working directory."""
    task_setup.validate_restartable(size, arguments)
    components = _create_components(size, resources)
    # The explicit values override the site's KillOnBadExit and WaitTime.
    srun_flags = [f"--cpus-per-task={resources.cores}", "--kill-on-bad-exit=0", "--wait=0"]
    srun_flags.append("--export=ALL")
    if size.servers:
        srun_flags.append("--no-kill")
    if len(components) > 1:
        srun_flags.append("--het-group=0,1")
    command = ["mql", "train", *arguments.replace_settings(ps=size.servers).to_flags()]
    environment = task_setup.create_environment(resources)
    lines = [
        "#!/bin/bash",
        "\n#SBATCH hetjob\n".join(
            "\n".join(f"#SBATCH {flag}" for flag in flags) for flags in components
        ),
        "",
        "# TensorFlow's servers have no authentication: use this only on a network that you trust.",
        f"job_name={resources.name}",
        f"server_count={size.servers}",
        f"train_command=({shlex.join(command)})",
        f"srun_flags=({shlex.join(srun_flags)})",
        *(f"export {name}={value}" for name, value in environment.items()),
        "",
        task_setup.read_script("restart.sh"),
        task_setup.read_script("slurm_job.sh"),
    ]
    return "\n".join(lines)


def _create_components(size: ClusterSize, resources: Resources) -> list[list[str]]:
    """Returns the `sbatch` flags of each job component. The first component has rank 0."""
    flags = [
        f"--job-name={resources.name}",
        f"--cpus-per-task={resources.cores}",
        f"--mem-per-cpu={math.ceil(1024 * resources.memory_gb / resources.cores)}M",
        f"--output={resources.name}-%j.log",
        "--open-mode=append",
        "--requeue",
    ]
    if size.servers:
        flags.append("--no-kill")
    if minutes := resources.time_limit_minutes:
        # Slurm's own delay between SIGTERM and SIGKILL, KillWait, is 30 s by default.
        grace_seconds = min(SHUTDOWN_GRACE_SECONDS, 60 * minutes // 4)
        flags += [f"--time={minutes}", f"--signal=TERM@{grace_seconds}"]
    gpu_flags = [f"--gpus-per-task={resources.gpus}"] if resources.gpus else []
    if not (size.servers and resources.gpus):
        return [[*flags, f"--ntasks={sum(size.task_counts.values())}", *gpu_flags]]
    # Only a heterogeneous job allocates GPUs to some tasks and not to others.
    return [
        [*flags, *_create_size_flags(1 + size.servers)],
        [*flags, *_create_size_flags(size.workers), *gpu_flags],
    ]


def _create_size_flags(task_count: int) -> list[str]:
    """Requests two nodes or more: Slurm ignores `--no-kill` if any component has a single node."""
    node_range = f"{min(2, task_count)}-{task_count}"
    return [f"--ntasks={task_count}", f"--nodes={node_range}", "--use-min-nodes"]
