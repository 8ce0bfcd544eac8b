"""Trains and evaluates several models, and writes the papers' tables and figures.

Usage: mql compare --data DATA --models A,B,... [--runs RUN ...] --out DIR

Rerun the command to resume. A hyperparameter flag applies to every model that supports it. A list
of values, such as --width 64,128, gives one row per value.
"""

from typing import Any

from mql_tf.errors import MqlError
from mql_tf.models.registry import MODELS
from trainers.cli.command import Command
from trainers.cli.flag_set import FlagSet
from trainers.cli.hyperparameter_flags import define_hyperparameter_flags, expand_model_options
from trainers.comparison.experiments import VARIED_SETTINGS
from trainers.job.options import RuntimeOptions


def define_flags(flags: FlagSet) -> None:
    flags.add_flag("data", "Dataset directory from mql build.", required=True)
    model_help = f"all, or a comma-separated list of: {', '.join(MODELS)}, FILE.py:CLASS."
    flags.add_flag("models", model_help)
    flags.add_path_list(
        "runs", "Existing runs to add as rows; seeds of one configuration share a row."
    )
    flags.add_flag("out", "Output directory for the runs, tables and figures.", required=True)
    flags.add_flag("seeds", "Number of seeds per model.", int, 3)
    description = "Split to evaluate. Default: test, or val if a setting has a list of values."
    flags.add_flag("split", description, choices=("val", "test"))
    flags.add_flag(
        "blind",
        "Models to also train as question-only baselines, or none. Default: the first "
        "single-question model and the first multi-question model.",
    )
    flags.add_flag(
        "set_sizes",
        "Values of M_Q for the first multi-question model, or none; 1 applies to every such model. "
        "Default: 1 to 5.",
    )
    flags.add_boolean("overwrite", "Retrain runs whose hyperparameters or dataset differ.")
    flags.add_fields(RuntimeOptions, show_defaults=True, include=("preset", "precision"))
    define_hyperparameter_flags(flags, exclude=VARIED_SETTINGS, accept_lists=True)


def run_command(
    out: str,
    models: str = "",
    blind: str | None = None,
    set_sizes: str | None = None,
    **options: Any,
) -> None:
    from mql_tf.io import files
    from trainers.comparison import summary, tables
    from trainers.comparison.compare import compare

    if not all(set_size.isdecimal() for set_size in _parse_list(set_sizes or "")):
        raise MqlError(f"--set_sizes must be comma-separated integers, not {set_sizes!r}.")
    comparison = compare(
        models=_parse_list(models),
        out=out,
        blind=None if blind is None else _parse_list(blind),
        set_sizes=None if set_sizes is None else list(map(int, _parse_list(set_sizes))),
        **expand_model_options(options),
    )
    print(tables.create_overall_table(comparison).to_text())
    if (variant_table := tables.create_variant_table(comparison)).rows:
        print(f"\n{variant_table.to_text()}")
    report_path = files.join_path(out, comparison.split, summary.REPORT_NAME)
    print(f"\nAll tables and figures: {report_path}")


def _parse_list(text: str) -> list[str]:
    """Splits `text` at commas and spaces, preserving case and spaces in `FILE.py:CLASS`."""
    groups = ([part.strip()] if ":" in part else part.lower().split() for part in text.split(","))
    return [item for group in groups for item in group if item != "none"]


COMMAND = Command("compare", __doc__, define_flags, run_command)

if __name__ == "__main__":
    COMMAND.main()
