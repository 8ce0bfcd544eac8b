"""The papers' figures: HTreeMN's Fig. 8 and MQL's Fig. 4."""

import collections
import statistics
from collections.abc import Sequence

from mql_tf.metrics.bootstrap import Estimate
from mql_tf.metrics.scores import LENGTH_BUCKETS
from trainers.comparison.results import Comparison, ExperimentResult
from trainers.reports.figures import Chart, Series


def create_charts(comparison: Comparison) -> dict[str, Chart]:
    """Returns the charts by file name."""
    results = [result for result in comparison.main_results if result.histories]
    results = [result for result in results if not result.experiment.single_question]
    length_masks = comparison.get_group_masks("length_bucket", LENGTH_BUCKETS)
    bucket_labels = [f"{name} ({mask.sum():,})" for name, mask in length_masks.items()]
    series = []
    for result in results:
        estimates = [comparison.estimate_accuracy(result, mask) for mask in length_masks.values()]
        series.append(_create_series(result, bucket_labels, estimates))
    curve_series = [_create_learning_curve(result) for result in results]
    length_chart = Chart("Accuracy by question length", "Words (questions)", "Accuracy, %", series)
    curve_chart = Chart("Learning curves", "Epoch", "Validation accuracy, %", curve_series)
    charts = {"accuracy_by_length": length_chart, "learning_curves": curve_chart}
    if comparison.names_by_set_size:
        results = [comparison.results[name] for name in comparison.names_by_set_size.values()]
        estimates = [comparison.estimate_accuracy(result) for result in results]
        line_series = _create_series(results[-1], list(comparison.names_by_set_size), estimates)
        title = f"{results[-1].experiment.model}, with M_Q − 1 companions seen"
        charts["set_sizes"] = Chart(title, "M_Q", "Accuracy, %", [line_series])
    return charts


def _format_label(result: ExperimentResult) -> str:
    name = result.experiment.name
    return f"{name} (companions seen)" if result.experiment.uses_companions else name


def _create_series(result: ExperimentResult, x: Sequence, estimates: Sequence[Estimate]) -> Series:
    means, lower_bounds, upper_bounds = zip(*estimates, strict=True)
    interval, is_question_only = (lower_bounds, upper_bounds), result.experiment.role == "blind"
    return Series(_format_label(result), x, means, interval, dashed=is_question_only)


def _create_learning_curve(result: ExperimentResult) -> Series:
    """Returns the mean validation accuracy over seeds, for epochs common to all seeds."""
    accuracies = collections.defaultdict(list)
    for history in result.histories:
        for entry in history:
            accuracies[entry["epoch"]].append(100 * entry["val_accuracy"])
    epochs = [e for e, values in accuracies.items() if len(values) == len(result.histories)]
    means = [statistics.fmean(accuracies[epoch]) for epoch in epochs]
    return Series(_format_label(result), epochs, means, dashed=result.experiment.role == "blind")
