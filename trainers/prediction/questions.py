"""Reads a table of questions, and groups its valid rows by clip."""

import dataclasses
from collections.abc import Iterator, Sequence

from mql_tf.errors import MqlError
from mql_tf.io import files
from tfrecords_builder.annotations import reader
from tfrecords_builder.annotations.annotation import Annotation, Split
from tfrecords_builder.annotations.layout import QuestionLayout
from tfrecords_builder.annotations.rows import CompressedRows, Row
from tfrecords_builder.annotations.tables import Table
from tfrecords_builder.annotations.video_ids import VideoIdResolver


@dataclasses.dataclass(frozen=True)
class QuestionTable:
    table: Table  # It has one row per question.
    rows_by_clip: Split
    errors: dict[str, str]  # Why a row has no prediction, by its location.


def read_questions(
    path: files.PathLike, layout: QuestionLayout, resolver: VideoIdResolver
) -> QuestionTable:
    table = reader.open_table(path, layout)
    rows, rejected_rows = reader.parse_table(table, layout, require_answers=False)
    errors = {row.location: row.reason for row in rejected_rows}
    if not table.columns:  # CPT-QA has several questions per line.
        rows = [dataclasses.replace(row, location=f"{row.location}, {row.id}") for row in rows]
        table = Table(table.path, [], CompressedRows(_split_lines(table, rows, errors)))
    rows_by_clip: Split = {}
    for row in rows:
        try:
            video = resolver.resolve_name(row.video, row.span)
        except (LookupError, MqlError) as error:
            errors[row.location] = str(error).rstrip(".")
        else:
            resolved_row = dataclasses.replace(row, video=video, tokens=(), tree=None)
            rows_by_clip.setdefault(video + row.span.suffix, []).append(resolved_row)
    return QuestionTable(table, dict(sorted(rows_by_clip.items())), errors)


def _split_lines(table: Table, rows: Sequence[Annotation], errors: dict[str, str]) -> Iterator[Row]:
    """Yields a row per question, and one per line that has an error."""
    rows_by_line: Split = {}
    for row in rows:
        rows_by_line.setdefault(row.location.removesuffix(f", {row.id}"), []).append(row)
    for line in table.rows:
        for row in rows_by_line.get(line.location, ()):
            fields = {"id": row.id, "video": row.video, "question": row.question}
            yield Row(row.location, {}, source=fields)
        if line.location in errors:
            video, *cells = line.cells.values()
            fields = {"id": "", "video": video, "question": ",".join(cells)}
            yield Row(line.location, {}, source=fields)
