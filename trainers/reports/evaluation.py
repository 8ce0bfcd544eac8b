"""The page of `mql evaluate --report`."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mql_tf.data.dataset import Dataset
from mql_tf.io import files
from mql_tf.io.table_formats import Cell, Table
from mql_tf.metrics.bootstrap import Bootstrap, Estimate
from mql_tf.metrics.scores import (
    GROUPINGS,
    METRICS,
    Prediction,
    compute_reliability_bins,
    create_curve,
)
from mql_tf.runs.predictions import predict_most_frequent_answer
from mql_tf.video.clip import get_video_id
from trainers.evaluate import Evaluation
from trainers.reports import pages, text
from trainers.reports.figures import Chart, Series
from trainers.reports.thumbnails import read_split_thumbnails

_MAX_CONFUSIONS, _MAX_PLOTTED_TYPES = 15, 20


def write_dataset_report(
    path: files.PathLike,
    evaluation: Evaluation,
    data: files.PathLike,
    videos: Sequence[files.PathLike] = (),
) -> None:
    """Calls `write_report` with the baseline and the thumbnails of the evaluated dataset."""
    dataset, split = Dataset.open(data), evaluation.scores["split"]
    baseline = predict_most_frequent_answer(dataset, split)
    write_report(path, evaluation, baseline, read_split_thumbnails(dataset, split, videos))


def write_report(
    path: files.PathLike,
    evaluation: Evaluation,
    baseline: Sequence[Prediction] = (),
    thumbnails: Mapping[str, str] | None = None,
) -> None:
    """Writes an HTML page of scores, plots, the most frequent confusions and all predictions.

    Args:
        baseline: The most frequent answer's predictions for the split.
        thumbnails: Data URLs by clip id, from `read_split_thumbnails`.
    """
    scores, predictions = evaluation.scores, evaluation.predictions
    tables, charts, summary = [], [], []
    if scored_predictions := evaluation.scored_predictions:
        scored_ids = {prediction.video for prediction in scored_predictions}
        scored_baseline = [prediction for prediction in baseline if prediction.video in scored_ids]
        bootstrap = Bootstrap([get_video_id(p.video) for p in scored_predictions])
        summary = _create_summary(bootstrap, scored_predictions, scored_baseline)
        tables = [_create_score_table(scores, bootstrap, scored_predictions, scored_baseline)]
        tables += [text.create_coverage_table(scores), _create_confusion_table(scored_predictions)]
        charts = list(_create_charts(scores, scored_predictions))
    charts.append(_create_learning_curve(evaluation.history))
    examples = [
        [p.video, p.question, p.type, " | ".join(p.answers), p.prediction, round(p.probability, 3)]
        + [("correct" if p.correct else "incorrect") if p.answers else ""]
        for p in predictions
    ]
    pages.write_page(
        path,
        "evaluation.html",
        script="examples.js",
        title=f"{scores['run']}: {scores['model']} on {scores['split']}",
        conditions=text.format_conditions(scores),
        warnings=text.format_warnings(scores),
        question_count=scores["questions"],
        summary=summary,
        tables=[table for table in tables if table.rows],
        charts=[(c.title, pages.encode_data_url("svg+xml", c.render_image())) for c in charts],
        types=sorted({prediction.type for prediction in predictions}),
        examples=examples,
        thumbnails=list((thumbnails or {}).items()),
    )


def _create_summary(
    bootstrap: Bootstrap, predictions: Sequence[Prediction], baseline: Sequence[Prediction]
) -> list[tuple[str, Estimate]]:
    rows = {name: [p.compute_metric(key) for p in predictions] for key, name in METRICS.items()}
    if baseline:
        rows["Most frequent answer"] = [float(p.correct) for p in baseline]
    return [(name, bootstrap.estimate_mean(100 * np.array(row))) for name, row in rows.items()]


def _create_score_table(
    scores: dict[str, Any],
    bootstrap: Bootstrap,
    predictions: Sequence[Prediction],
    baseline: Sequence[Prediction],
) -> Table:
    """Adds each group's accuracy interval and baseline to `text.create_score_table`."""
    table, masks = text.create_score_table(scores), [np.ones(len(predictions), bool)]
    values = {
        key: np.array([getattr(p, attribute) for p in predictions], object)
        for key, (attribute, _) in GROUPINGS.items()
    }
    masks += [values[key] == name for key, name in text.get_score_groups(scores).values()]
    accuracies, baseline_accuracies = (
        100 * np.array([p.correct for p in rows]) for rows in (predictions, baseline)
    )
    for row, mask in zip(table.rows, masks, strict=True):
        row[3:3] = bootstrap.estimate_mean(accuracies, mask)[1:]
        row += [float(baseline_accuracies[mask].mean())] if baseline else []
    table.header[3:3] = ["95% low", "95% high"]
    table.header.extend(["Most frequent answer"] if baseline else [])
    return table


def _create_confusion_table(predictions: Sequence[Prediction]) -> Table:
    pairs = ((" | ".join(p.answers), p.prediction) for p in predictions if not p.correct)
    most_frequent = collections.Counter(pairs).most_common(_MAX_CONFUSIONS)
    rows: list[list[Cell]] = [[*pair, count] for pair, count in most_frequent]
    return Table("Most frequent confusions", ["Expected", "Predicted", "Questions"], rows)


def _create_charts(scores: dict[str, Any], predictions: Sequence[Prediction]) -> Iterator[Chart]:
    scores_by_type = sorted(scores["by_type"].items(), key=lambda item: -item[1]["questions"])
    for title, label, groups in (
        ("By type", "Type", dict(scores_by_type[:_MAX_PLOTTED_TYPES])),
        ("By length", "Words in the question", scores["by_length"]),
    ):
        accuracies = [100 * group["accuracy"] for group in groups.values()]
        yield Chart(title, label, "Accuracy, %", [Series("", list(groups), accuracies)])
    points = create_curve(predictions).list_points(np.linspace(0.05, 1, 20).tolist())
    curve = Series("", [100 * x.coverage for x in points], [100 * x.accuracy for x in points])
    yield Chart("Accuracy against coverage", "Questions answered, %", "Accuracy, %", [curve])
    confidences, bin_accuracies, _ = 100 * np.transpose(compute_reliability_bins(predictions))
    series = [
        Series("this model", confidences, bin_accuracies),
        Series("ideal", [0, 100], [0, 100], dashed=True),
    ]
    yield Chart("Calibration", "Top-1 probability, %", "Accuracy, %", series)


def _create_learning_curve(history: Sequence[dict[str, Any]]) -> Chart:
    series = []
    for name, key in (("validation", "val_accuracy"), ("training, with dropout", "accuracy")):
        entries = [entry for entry in history if entry[key] is not None]
        epochs = [entry["epoch"] for entry in entries]
        series.append(Series(name, epochs, [100 * entry[key] for entry in entries]))
    return Chart("Learning curve", "Epoch", "Accuracy, %", series)
