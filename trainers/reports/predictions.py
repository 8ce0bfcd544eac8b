"""Writes per-question predictions to a file."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from mql_tf.io import files
from mql_tf.io.table_formats import format_delimited
from mql_tf.metrics.scores import Prediction


def write_predictions(path: files.PathLike, predictions: Sequence[Prediction]) -> None:
    """Writes CSV, TSV or a JSON list according to the extension, otherwise JSON Lines."""
    rows = list(map(_to_row, predictions))
    extension = str(path).lower().rpartition(".")[2]
    if extension == "json":
        files.write_json(path, rows)
    elif extension in ("csv", "tsv"):
        cells = [(row | {"answers": " | ".join(row["answers"])}).values() for row in rows]
        separator = "," if extension == "csv" else "\t"
        files.write_text(path, format_delimited([rows[0], *cells], separator))
    else:
        files.write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def _to_row(prediction: Prediction) -> dict[str, Any]:
    row = dataclasses.asdict(prediction)
    video_seen = row.pop("video_seen")
    is_correct = prediction.correct if prediction.answers else None
    return row | {"correct": is_correct, "video_seen": video_seen}
