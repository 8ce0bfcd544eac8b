"""Predicts a cluster's time per update, bandwidth, memory and number of useful workers.

Usage: mql plan --ps N --workers N -- --data DATA --model NAME <other train flags>
"""

import dataclasses
from typing import Any

from trainers.cli import train
from trainers.cli.command import Command
from trainers.cli.flag_set import FlagSet
from trainers.launch.cluster_size import ClusterSize
from trainers.planning.capacity import Hardware


def define_flags(flags: FlagSet) -> None:
    flags.add_flag("ps", "Parameter server count; 0 for all-reduce training.", int, required=True)
    flags.add_flag("workers", "Number of workers.", int, required=True)
    flags.add_fields(Hardware, show_defaults=True)
    flags.add_output_file("json", "Output file for the estimates.")


def run_command(
    train_arguments: list[str], ps: int, workers: int, json: str | None = None, **flag_values: Any
) -> None:
    from mql_tf.io import files
    from trainers.planning import plan

    arguments = train.parse_train_arguments(train_arguments, optional=["out"])
    cluster_plan = plan.create_plan(ClusterSize(ps, workers), Hardware(**flag_values), arguments)
    print(plan.format_plan(cluster_plan))
    if json:
        derived_fields = {"bytes_per_step": cluster_plan.workload.bytes_per_step}
        files.write_json(json, dataclasses.asdict(cluster_plan) | derived_fields)


COMMAND = Command("plan", __doc__, define_flags, run_command, takes_arguments=True)

if __name__ == "__main__":
    COMMAND.main()
