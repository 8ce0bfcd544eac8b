"""Answers a table of questions, and writes it with the predictions. Rerun the command to resume.

Usage: mql predict --model DIR --questions F (--videos DIR | --features DIR) --out F

With neither --model nor --server, the pretrained BLIP-VQA answers, with no training.
"""

from typing import Any

from mql_tf.errors import format_list
from tfrecords_builder.annotations.layout import TableLayout
from trainers.cli.build import define_source_flags
from trainers.cli.command import Command
from trainers.cli.features import define_beam_flags, define_stills_flag
from trainers.cli.flag_set import FlagSet
from trainers.cli.model_flags import define_model_flags


def define_flags(flags: FlagSet) -> None:
    define_model_flags(flags)
    flags.add_flag(
        "questions", "Any table that mql build reads; it needs no answers.", required=True
    )
    flags.add_flag("out", "Output file: .csv, .tsv, .json or .jsonl.", required=True)
    flags.add_flag("top", "Number of ranked answers per row, up to the export's --top.", int, 3)
    define_source_flags(flags)
    define_stills_flag(flags)
    define_beam_flags(flags)
    flags.start_group("The table")
    flags.add_fields(TableLayout, exclude=("answer_column", "answer_is"))


def run_command(**flag_values: Any) -> None:
    from trainers.predict import predict

    summary = predict(**flag_values)
    counts = f"{summary.answered_count:,} answered, {summary.abstained_count:,} abstained"
    print(f"{flag_values['out']}: {counts}, {len(summary.errors):,} marked in the error column.")
    if summary.errors:
        print(format_list(summary.errors))


COMMAND = Command("predict", __doc__, define_flags, run_command, skips_shutdown=True)

if __name__ == "__main__":
    COMMAND.main()
