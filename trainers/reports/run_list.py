"""The table of `mql runs`."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from mql_tf.data import dataset
from mql_tf.errors import MqlError
from mql_tf.features import cache
from mql_tf.io import files
from mql_tf.io.table_formats import Cell, Table, escape_control_characters
from mql_tf.runs import run as run_files
from mql_tf.runs.run import Run
from mql_tf.runtime.progress import log_status

_MAX_DEPTH = 4
_SKIPPED_MARKERS = {dataset.MANIFEST_NAME, cache.MANIFEST_NAME, "saved_model.pb"}


@dataclasses.dataclass(frozen=True)
class RunSummary:
    directory: str
    model: str
    finished: bool
    val_accuracy: float | None  # Of the best checkpoint, from 0 to 1.
    best_epoch: float | None
    minutes: float
    settings: dict[str, Any]  # With `data`, the dataset's checksum, `preset` and `init_from`.


def list_runs(directories: Sequence[files.PathLike]) -> list[RunSummary]:
    """Returns the runs in and under `directories`, by descending validation accuracy."""
    summaries = {}
    for directory in directories:
        if not files.gfile.isdir(directory):
            raise MqlError(f"{directory} is not a directory.")
        for path in _find_runs(str(directory), _MAX_DEPTH):
            try:
                summaries[files.to_absolute_path(path)] = _summarize_run(Run.open(path))
            except MqlError as error:
                log_status(f"Skipped: {error}")
    if not summaries:
        names = ", ".join(map(str, directories))
        raise MqlError(f"There are no runs in {names}, down to {_MAX_DEPTH} levels.")
    return sorted(
        summaries.values(), key=lambda run: (run.val_accuracy is None, -(run.val_accuracy or 0))
    )


def format_runs(runs: Sequence[RunSummary]) -> str:
    """Shows a setting only where it differs from its most frequent value."""
    counts: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for run in runs:
        for name, value in run.settings.items():
            counts[name][str(value)] += 1
    modes = {name: c.most_common(1)[0][0] for name, c in counts.items() if len(c) > 1}
    rows: list[list[Cell]] = []
    for run in runs:
        values = {name: str(run.settings.get(name, mode)) for name, mode in modes.items()}
        differences = [f"{n}={value}" for n, value in values.items() if value != modes[n]]
        accuracy = None if run.val_accuracy is None else 100 * run.val_accuracy
        state = "finished" if run.finished else "unfinished"
        scores = accuracy, run.best_epoch, run.minutes
        rows.append([run.directory, run.model, state, *scores, " ".join(differences)])
    header = ["Run", "Model", "State", "Val accuracy", "Best epoch", "Minutes", "Differs in"]
    lines = [Table("Runs", header, rows).to_text()]
    if modes:
        settings = " ".join(f"{name}={value}" for name, value in modes.items())
        lines += ["", escape_control_characters(f"Unless shown: {settings}")]
    if "data" in modes:
        lines.append("The runs have different datasets, so their accuracies are not comparable.")
    return "\n".join(lines)


def _find_runs(directory: str, depth: int) -> Iterator[str]:
    names = files.list_visible_entries(directory)
    if run_files.MANIFEST_NAME in names:
        yield directory.removeprefix("./")
    elif depth and _SKIPPED_MARKERS.isdisjoint(names):
        for name in names:
            if files.gfile.isdir(path := files.join_path(directory, name)):
                yield from _find_runs(path, depth - 1)


def _summarize_run(run: Run) -> RunSummary:
    status = run.read_status()
    entry = status.best_entry if status.history else {}
    minutes = sum(entry["seconds"] for entry in status.history) / 60
    settings = {"data": run.data_checksum, "preset": run.preset, "init_from": run.init_from or None}
    scores = entry.get("val_accuracy"), entry.get("epoch"), minutes
    all_settings = settings | run.read_all_settings()
    return RunSummary(run.directory, run.model, status.finished, *scores, all_settings)
