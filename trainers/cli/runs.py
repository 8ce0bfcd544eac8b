"""Lists the runs under directories, with their scores and the settings in which they differ.

Usage: mql runs [DIR ...]
"""

from trainers.cli.command import Command
from trainers.cli.flag_set import FlagSet


def define_flags(flags: FlagSet) -> None:
    flags.add_output_file("json", "Output JSON file with each run's scores and all its settings.")


def run_command(directories: list[str], json: str = "") -> None:
    import dataclasses

    from mql_tf.io import files
    from trainers.reports.run_list import format_runs, list_runs

    runs = list_runs(directories or ["."])
    print(format_runs(runs))
    if json:
        files.write_json(json, list(map(dataclasses.asdict, runs)))


COMMAND = Command("runs", __doc__, define_flags, run_command, takes_arguments=True)

if __name__ == "__main__":
    COMMAND.main()
