"""Exports a run's best checkpoint as a SavedModel, in the next version directory under --out.

Usage: mql export --run RUN --out DIR
"""

from typing import Any

from trainers.cli.command import Command
from trainers.cli.flag_set import FlagSet


def define_flags(flags: FlagSet) -> None:
    flags.add_flag("run", "Run directory from mql train.", required=True)
    flags.add_flag("out", "Base directory for the export's versions.", required=True)
    flags.add_flag("top", "Number of answers that the model returns per question.", int, 10)
    flags.add_flag("word_vectors", "New path of mql build's --word_vectors file, if it has moved.")
    description = (
        "Abstain below the probability at which validation accuracy reaches this fraction."
    )
    flags.add_flag("target_accuracy", description, float)
    flags.add_flag(
        "data", "Dataset to score for the model card. Default: the run's, with --target_accuracy."
    )
    flags.add_custom_model_flag()


def run_command(**flag_values: Any) -> None:
    from mql_tf.export.saved_model import export_model

    print(export_model(**flag_values))


COMMAND = Command("export", __doc__, define_flags, run_command)

if __name__ == "__main__":
    COMMAND.main()
