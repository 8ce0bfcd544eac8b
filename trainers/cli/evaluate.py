"""Evaluates a run: accuracy and WUPS, by question type and length, and against coverage.

Usage: mql evaluate --run RUN --data DATA
"""

from collections.abc import Sequence

from trainers.cli.command import Command
from trainers.cli.flag_set import FlagSet


def define_flags(flags: FlagSet) -> None:
    flags.add_flag("run", "Run directory from mql train.", required=True)
    flags.add_flag("data", "Dataset directory from mql build.", required=True)
    flags.add_flag("split", "Split to evaluate.", default="test", choices=("train", "val", "test"))
    flags.add_boolean("single_question", "Give a multi-question model no companions (M-S).")
    flags.add_custom_model_flag()
    flags.add_output_file("json", "Output file for the metrics.")
    flags.add_output_file("predictions", "Output file of predictions: .jsonl, .json, .csv or .tsv.")
    flags.add_output_file("report", "Output HTML file: metrics, plots, confusions and predictions.")
    flags.add_path_list("videos", "Videos for the report's thumbnails. Default: mql build's.")


def run_command(
    run: str,
    data: str,
    split: str,
    single_question: bool,
    model: str | None = None,
    json: str = "",
    predictions: str = "",
    report: str = "",
    videos: Sequence[str] = (),
) -> None:
    from mql_tf.io import files
    from trainers.evaluate import evaluate
    from trainers.reports.predictions import write_predictions
    from trainers.reports.text import format_scores

    result = evaluate(run, data, split, single_question=single_question, model=model)
    print(format_scores(result.scores))
    if json:
        files.write_json(json, result.scores)
    if predictions:
        write_predictions(predictions, result.predictions)
    if report:
        from trainers.reports.evaluation import write_dataset_report

        write_dataset_report(report, result, data, videos)


COMMAND = Command("evaluate", __doc__, define_flags, run_command)

if __name__ == "__main__":
    COMMAND.main()
