"""Trains a model. Rerun the command to resume an unfinished run.

Usage: mql train --data DATA --model NAME --out RUN

Hyperparameters default to the preset's values or, when resuming, to the run's own.
"""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from mql_tf.config.fields import Settings
from mql_tf.models.registry import MODELS
from trainers.cli.command import Command
from trainers.cli.flag_set import FlagSet
from trainers.cli.hyperparameter_flags import define_hyperparameter_flags, expand_model_options
from trainers.job.arguments import TrainArguments
from trainers.job.options import RuntimeOptions

if TYPE_CHECKING:
    from mql_tf.runs.run import Run

_CLUSTER_OPTIONS = ("strategy", "ps", "min_workers", "server_buffer_gb", "wire", "wait_seconds")


def define_flags(flags: FlagSet) -> None:
    flags.add_flag("data", "Dataset directory from mql build.", required=True)
    flags.add_flag("model", f"{', '.join(MODELS)}, or a custom FILE.py:CLASS.", required=True)
    flags.add_flag("out", "Output directory for the run.", required=True)
    flags.add_fields(RuntimeOptions, show_defaults=True, exclude=_CLUSTER_OPTIONS)
    flags.start_group("Distributed training")
    flags.add_fields(RuntimeOptions, show_defaults=True)
    define_hyperparameter_flags(flags)


def parse_train_arguments(flags: Sequence[str], optional: Collection[str] = ()) -> TrainArguments:
    """Parses the flags of `mql train` that follow `--` in another command."""
    return _create_arguments(COMMAND.parse_arguments(flags, optional)[1])


def _create_arguments(flag_values: Settings) -> TrainArguments:
    settings = expand_model_options(flag_values)
    data, model, out = (settings.pop(name, "") for name in ("data", "model", "out"))
    return TrainArguments(data, model, out, settings)


def run_command(**flag_values: Any) -> None:
    from trainers.train import run_training

    print_result(run_training(_create_arguments(flag_values)))


def print_result(run: Run) -> None:
    status = run.read_status()
    if status.finished:  # A worker may exit before the chief has written the status.
        accuracy, epoch = status.best_entry["val_accuracy"], status.best_entry["epoch"]
        uses_companions = getattr(run.model_config, "set_size", 1) > 1
        qualifier = " with companion questions" if uses_companions else ""
        summary = f"best validation accuracy {accuracy:.2%}{qualifier}, in epoch {epoch}."
        print(f"{run.directory}: {summary}")


COMMAND = Command("train", __doc__, define_flags, run_command, skips_shutdown=True)

if __name__ == "__main__":
    COMMAND.main()
