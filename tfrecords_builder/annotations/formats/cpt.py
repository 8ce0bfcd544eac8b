"""CPT-QA: no header; a video id, then up to five groups of a question and three answers.

Cells are unquoted, so a misplaced comma shifts them, often without changing the cell count. A
line is accepted only if every question and answer is in its expected column.
"""

import itertools
import re
from collections.abc import Iterator

from tfrecords_builder.annotations.annotation import Annotation, RejectedRow
from tfrecords_builder.annotations.cells import find_line_break_error, parse_answers
from tfrecords_builder.annotations.layout import TableLayout
from tfrecords_builder.annotations.tables import Row, Table

MISSING_ANSWERS_HINT = "All of its answers are 0, as in CPT-QA's test file."
_GROUP_SIZE, _MAX_CELL_COUNT = 4, 21
_SAMPLE_LINE_COUNT = 20
_QUESTION_PATTERN = re.compile(r"(what|where|which|who|why|when|how|is|are|was|does|did)( \S+){2}")
_TYPE_PATTERNS = {  # The MQL paper's Table 4. The first matching pattern applies.
    "either-or": r"\bor\b",
    "number": r"\bhow (many|much)\b",
    "color": r"\bcolou?rs?\b",
    "location": r"\bwhere\b|\b(what|which) (room|place)\b",
    "action": r"\bdoing\b|^what (does|did|do) .*\bdo\b|\bhappen",
    "object": r"\b(what|which|who|whose)\b",
    "other": "",
}


def matches_format(table: Table) -> bool:
    lines = [_get_cells(row) for row in table.rows[:_SAMPLE_LINE_COUNT]]
    full_line_count = sum(len(cells) == _MAX_CELL_COUNT for cells in lines)
    return not table.columns and 2 * full_line_count >= len(lines)


def read_annotations(table: Table, layout: TableLayout) -> Iterator[Annotation | RejectedRow]:
    lines = [(row.location, _get_cells(row)) for row in table.rows]
    while len(lines) > 1 and len(list(filter(None, lines[0][1]))) <= 2:
        del lines[0]  # Skips a title line.
    errors = [_find_error(cells) for _, cells in lines]
    valid_lines = [cells for (_, cells), error in zip(lines, errors, strict=True) if not error]
    groups = (group for cells in valid_lines for group in _group_cells(cells))
    is_labelled = any(set(answers) != {"0"} for _, *answers in groups)  # All 0 in the test file.
    for (location, cells), error in zip(lines, errors, strict=True):
        if error:
            yield RejectedRow(location, error, max(1, round((len(cells) - 1) / _GROUP_SIZE)))
            continue
        for index, (question, *answers) in enumerate(_group_cells(cells), start=1):
            types = (k for k, regex in _TYPE_PATTERNS.items() if re.search(regex, question.lower()))
            labels = parse_answers(answers) if is_labelled else ()
            question_id = f"{cells[0]}_{index}"
            yield Annotation(location, cells[0], question, labels, question_id, next(types))


def _get_cells(row: Row) -> list[str]:
    cells = [str(cell).strip() for cell in row.cells.values()]
    return cells if any(cells[_MAX_CELL_COUNT:]) else cells[:_MAX_CELL_COUNT]


def _group_cells(cells: list[str]) -> list[tuple[str, ...]]:
    return [*filter(any, itertools.batched(cells[1:], _GROUP_SIZE, strict=False))]


def _find_error(cells: list[str]) -> str:
    has_valid_length = len(cells) % _GROUP_SIZE == 1 and len(cells) <= _MAX_CELL_COUNT
    if not (has_valid_length and cells[0] and _group_cells(cells)):
        return f"expected an id and 1 to 5 questions with 3 answers each, got {len(cells)} cells"
    if error := find_line_break_error(cells, "row"):
        return error
    for question, *answers in _group_cells(cells):
        for answer in answers:
            if _QUESTION_PATTERN.match(answer.lower()):
                return f"misplaced comma: expected an answer, got {answer[:60]!r}"
        if not all(answers):
            return f"misplaced comma: an answer to {question[:60]!r} is empty"
        if len(question.split()) < 2:
            return f"misplaced comma: expected a question, got {question[:60]!r}"
    return ""
