"""Trains on a local multi-process cluster, or writes a Kubernetes or Slurm job file.

Usage: mql cluster --ps N --workers N [--kubernetes F | --slurm F] -- <train flags>
"""

from typing import Any

from mql_tf.errors import MqlError
from mql_tf.models import registry
from trainers.cli import train
from trainers.cli.command import Command
from trainers.cli.flag_set import FlagSet
from trainers.launch.cluster_size import ClusterSize
from trainers.launch.resources import Resources


def define_flags(flags: FlagSet) -> None:
    flags.add_flag("ps", "Parameter server count; 0 for synchronous training.", int, required=True)
    flags.add_flag("workers", "Number of workers.", int, required=True)
    flags.add_boolean("expose_ports", "Disable network isolation: other hosts can reach the tasks.")
    flags.add_output_file("kubernetes", "Write Kubernetes manifests to this file, and exit.")
    flags.add_output_file("slurm", "Write an sbatch script to this file, and exit.")
    flags.add_fields(Resources, show_defaults=True)


def run_command(
    train_flags: list[str],
    ps: int,
    workers: int,
    expose_ports: bool,
    kubernetes: str = "",
    slurm: str = "",
    **resource_flags: Any,
) -> None:
    from mql_tf.io import files
    from trainers.launch.kubernetes import render_kubernetes_job
    from trainers.launch.slurm import render_slurm_script

    size, arguments = ClusterSize(ps, workers), train.parse_train_arguments(train_flags)
    if not (kubernetes or slurm):
        from trainers.launch.local import train_locally

        if resource_flags:
            raise MqlError(f"--{next(iter(resource_flags))} requires --kubernetes or --slurm.")
        train.print_result(train_locally(size, arguments, expose_ports))
        return
    # Validate the hyperparameters now, before the job waits in the scheduler's queue. A custom
    # model's path may exist only on the cluster.
    if ":" not in (model := str(arguments.model)):
        registry.resolve_hyperparameters(model, arguments.options.preset, arguments.overrides)
    for path, render, submit_command in (
        (kubernetes, render_kubernetes_job, "kubectl apply -f"),
        (slurm, render_slurm_script, "sbatch"),
    ):
        if path:
            files.write_text(path, render(size, Resources(**resource_flags), arguments))
        if path not in ("", "-"):
            print(submit_command, path)


COMMAND = Command("cluster", __doc__, define_flags, run_command, takes_arguments=True)

if __name__ == "__main__":
    COMMAND.main()
