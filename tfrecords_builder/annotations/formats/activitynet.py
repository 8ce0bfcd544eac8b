"""ActivityNet-QA: `X_q.json`, joined on `question_id` with its sibling file `X_a.json`."""

import dataclasses
import re
from collections.abc import Iterator

from mql_tf.errors import MqlError
from mql_tf.io import files
from tfrecords_builder.annotations.annotation import Annotation, RejectedRow
from tfrecords_builder.annotations.columns import read_rows
from tfrecords_builder.annotations.layout import TableLayout
from tfrecords_builder.annotations.tables import Row, Table, read_table

MISSING_ANSWERS_HINT = "The answers to X_q.json must be in X_a.json, in the same directory."
_TYPES = (
    *("motion", "spatial", "temporal", "yes/no"),
    *("color", "object", "location", "number", "other"),
)
_TYPE_NAMES = {str(index): name for index, name in enumerate(_TYPES)}
_QUESTION_COLUMNS = {"video_name", "question", "question_id"}
_ANSWER_COLUMNS = {"answer", "type", "question_id"}


def matches_format(table: Table) -> bool:
    return set(table.columns) in (_QUESTION_COLUMNS, _ANSWER_COLUMNS)


def read_annotations(table: Table, layout: TableLayout) -> Iterator[Annotation | RejectedRow]:
    if set(table.columns) == _ANSWER_COLUMNS:
        raise MqlError(f"{table.path} contains only answers. Pass the question file, X_q.json.")
    answers_path = re.sub(r"_q(\.\w+)$", r"_a\1", table.path)
    if layout.reads_answers and answers_path != table.path and files.gfile.exists(answers_path):
        table = _join_answers(table, read_table(answers_path, _ANSWER_COLUMNS, (), layout.encoding))
    for row in read_rows(table, layout):
        if isinstance(row, Annotation):
            row = dataclasses.replace(row, type=_TYPE_NAMES.get(row.type, row.type))
        yield row


def _join_answers(questions: Table, answers: Table) -> Table:
    if not {"question_id", "answer"} <= set(answers.columns):
        raise MqlError(f"{answers.path} needs the columns question_id and answer.")
    answers_by_id: dict[str, list[Row]] = {}
    for row in answers.rows:
        answers_by_id.setdefault(str(row.cells.get("question_id")).strip(), []).append(row)
    rows = []
    for row in questions.rows:
        matches = answers_by_id.get(str(row.cells.get("question_id")).strip(), [])
        count_error = f"{answers.path} has {len(matches)} answers for its question_id"
        error = matches[0].error if len(matches) == 1 else count_error
        cells = (matches[0].cells if matches else {}) | row.cells
        rows.append(Row(row.location, cells, row.error or error))
    return Table(questions.path, [*dict.fromkeys(questions.columns + answers.columns)], rows)
