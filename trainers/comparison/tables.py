"""The papers' tables, and the paired differences that test their claims."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from mql_tf.io.table_formats import Cell, Table
from mql_tf.metrics.scores import LENGTH_BUCKETS, METRICS, QUESTION_WORDS
from trainers.comparison.results import Comparison, ExperimentResult

_LABEL_COLUMNS = ["Model", "Companions seen"]
_INTERVAL_COLUMNS = ["95% low", "95% high"]
_DIFFERENCE_COLUMNS = ["Difference", *_INTERVAL_COLUMNS, "Verdict"]
# In each pair, the papers report a higher accuracy for the first model.
_PAPER_PAIRS = (
    *(("htreemn", other) for other in ("htreemn_noh", "treemn", "e_sa", "e_ss", "simple")),
    *(("htreemn_noh", "treemn"), ("treemn", "e_sa"), ("e_sa", "simple"), ("e_ss", "simple")),
    *(("mql", "sql"), ("mql", "mql, M-S"), ("mql, M-S", "sql")),
    *(
        pair
        for name in ("san", "mlan", "r_stan")
        for pair in ((f"{name}_mql", name), ("mql", f"{name}_mql"), ("sql", name))
    ),
)


def create_tables(comparison: Comparison) -> dict[str, Table]:
    """Returns the non-empty tables by file name."""
    tables = {"overall": _create_detailed_table(comparison)}
    masks = comparison.get_group_masks("type")
    for metric, name in METRICS.items():
        title = f"{name} by question type, %"
        tables[f"{metric}_by_type"] = _create_group_table(comparison, title, metric, masks)
    masks = comparison.get_group_masks("question_word", QUESTION_WORDS)
    title = "Accuracy by question word, %"
    tables["accuracy_by_question_word"] = _create_group_table(comparison, title, "accuracy", masks)
    masks = comparison.get_group_masks("length_bucket", LENGTH_BUCKETS)
    title = "Accuracy by words in the question, %"
    tables["accuracy_by_length"] = _create_group_table(comparison, title, "accuracy", masks)
    tables["differences"] = _create_difference_table(comparison, _generate_pairs(comparison))
    tables["variants"] = create_variant_table(comparison)
    tables["companions"] = _create_companion_table(comparison)
    tables["set_sizes"] = _create_set_size_table(comparison)
    all_pairs = itertools.combinations(comparison.main_results, 2)
    tables["all_differences"] = _create_difference_table(comparison, all_pairs)
    return {name: table for name, table in tables.items() if table.rows}


def create_overall_table(comparison: Comparison) -> Table:
    results = comparison.main_results
    rows = [[*_get_label_cells(r), *comparison.estimate_accuracy(r)] for r in results]
    return Table("Accuracy, %", [*_LABEL_COLUMNS, "Accuracy", *_INTERVAL_COLUMNS], rows)


def create_variant_table(comparison: Comparison) -> Table:
    """Compares each variant with its model's first, and each existing run with the first run."""
    groups = collections.defaultdict(list)
    for result in comparison.results.values():
        experiment = result.experiment
        if (experiment.variant or experiment.run_directories) and not experiment.single_question:
            groups[experiment.variant and experiment.model].append(result)
    pairs = ((result, first) for first, *others in groups.values() for result in others)
    table = _create_difference_table(comparison, pairs)
    return dataclasses.replace(table, title="Paired differences between settings or runs, points")


def _get_label_cells(result: ExperimentResult) -> list[Cell]:
    return [result.experiment.name, "yes" if result.experiment.uses_companions else "no"]


def _create_detailed_table(comparison: Comparison) -> Table:
    header = [*_LABEL_COLUMNS, "Accuracy", *_INTERVAL_COLUMNS]
    if comparison.seed_counts[-1] > 1:
        header.append("Deviation of seeds")
    wups_metrics = {metric: name for metric, name in METRICS.items() if metric != "accuracy"}
    for name in wups_metrics.values():
        header += [name, f"{name} low", f"{name} high"]
    rows = []
    for result in comparison.main_results:
        row = [*_get_label_cells(result), *comparison.estimate_accuracy(result)]
        if comparison.seed_counts[-1] > 1:
            seed_accuracies = result.scores["accuracy"].mean(1)
            row.append(float(seed_accuracies.std(ddof=1)) if len(seed_accuracies) > 1 else None)
        for metric in wups_metrics:
            row += comparison.resample_scores(result, metric=metric).to_estimate()
        rows.append([*row, result.parameter_count, result.training_minutes])
    return Table("Overall, %", [*header, "Weights", "Training minutes"], rows)


def _create_group_table(
    comparison: Comparison, title: str, metric: str, group_masks: dict[str, np.ndarray]
) -> Table:
    header = [f"{name} ({mask.sum():,})" for name, mask in group_masks.items()]
    rows = []
    for result in comparison.main_results:
        scores = result.average_over_seeds(metric)
        means = [float(scores[mask].mean()) for mask in group_masks.values()]
        rows.append([*_get_label_cells(result), *means])
    return Table(title, [*_LABEL_COLUMNS, *header], rows)


def _generate_pairs(comparison: Comparison) -> Iterator[tuple[ExperimentResult, ExperimentResult]]:
    """Yields the papers' pairs, then each model with its control and its question-only baseline."""
    results = comparison.results
    yield from ((results[a], results[b]) for a, b in _PAPER_PAIRS if a in results and b in results)
    for result in comparison.main_results:
        control = results.get(f"{result.experiment.model}, M_Q = 1")
        if control and result.experiment.role == "model" and not result.experiment.run_directories:
            yield result, control
    for result in comparison.main_results:
        if result.experiment.role == "model" and (baseline := _find_baseline(comparison, result)):
            yield result, baseline


def _find_baseline(comparison: Comparison, result: ExperimentResult) -> ExperimentResult | None:
    baselines = [
        other_result
        for other_result in comparison.main_results
        if other_result.experiment.role == "blind"
        and other_result.experiment.uses_companions == result.experiment.uses_companions
    ]
    return min(baselines, key=lambda r: r.experiment.model != result.experiment.model, default=None)


def _compute_paired_difference(
    comparison: Comparison,
    result: ExperimentResult,
    other_result: ExperimentResult,
    mask: np.ndarray | None = None,
) -> list[Cell]:
    samples, other_samples = (comparison.resample_scores(x, mask) for x in (result, other_result))
    mean, lower_bound, upper_bound = (samples - other_samples).to_estimate()
    verdict = "higher" if lower_bound > 0 else "lower" if upper_bound < 0 else "not significant"
    return [mean, lower_bound, upper_bound, verdict]


def _create_difference_table(
    comparison: Comparison, pairs: Iterator[tuple[ExperimentResult, ExperimentResult]]
) -> Table:
    rows = []
    for result, other_result in pairs:
        difference = _compute_paired_difference(comparison, result, other_result)
        rows.append([*_get_label_cells(result), *_get_label_cells(other_result), *difference])
    header = [*_LABEL_COLUMNS, "Against", "Its companions seen", *_DIFFERENCE_COLUMNS]
    return Table("Paired differences in accuracy, points", header, rows)


def _create_companion_table(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = []
    for result in comparison.main_results:
        experiment, baseline = result.experiment, _find_baseline(comparison, result)
        if not (baseline and experiment.uses_companions and experiment.role == "model"):
            continue
        is_leaked = result.answer_in_companion
        for group_name, mask in (("a companion", is_leaked), ("none", ~is_leaked)):
            if mask.any():
                row: list[Cell] = [experiment.name, group_name, int(mask.sum())]
                row.append(float(result.average_over_seeds()[mask].mean()))
                row += [baseline.experiment.name, float(baseline.average_over_seeds()[mask].mean())]
                rows.append(row + _compute_paired_difference(comparison, result, baseline, mask))
    header = ["Model", "Answer is in", "Questions", "Accuracy", "Control", "Its accuracy"]
    title = "Accuracy by whether a companion contains the answer, %"
    return Table(title, [*header, *_DIFFERENCE_COLUMNS], rows)


def _create_set_size_table(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = []
    previous_result = None
    for set_size, name in comparison.names_by_set_size.items():
        result = comparison.results[name]
        leakage_percent = 100 * float(result.answer_in_companion.mean()) if set_size > 1 else 0.0
        difference: list[Cell] = [None] * len(_DIFFERENCE_COLUMNS)
        if previous_result:
            difference = _compute_paired_difference(comparison, result, previous_result)
        accuracy = comparison.estimate_accuracy(result)
        rows.append([set_size, name, *accuracy, leakage_percent, *difference])
        previous_result = result
    header = ["M_Q", "Model", "Accuracy", *_INTERVAL_COLUMNS, "Answer in a companion"]
    header += ["Gain", "Gain low", "Gain high", "Verdict"]
    return Table("Accuracy against M_Q, %", header, rows)
