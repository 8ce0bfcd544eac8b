"""Maps columns to roles and parses rows by role, for all formats that have a header."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mql_tf.errors import MqlError
from mql_tf.video.clip import TimeSpan
from tfrecords_builder.annotations import conversations
from tfrecords_builder.annotations.annotation import Annotation, RejectedRow
from tfrecords_builder.annotations.cells import parse_answers, parse_cell_text, strip_decimal_point
from tfrecords_builder.annotations.choices import ChoiceReader, find_columns
from tfrecords_builder.annotations.layout import TableLayout
from tfrecords_builder.annotations.tables import Row, Table, normalize_column_name

# Candidate column names by role, in priority order.
DEFAULT_COLUMN_NAMES = {
    "video": (
        *("video", "video_id", "video_name", "video_file", "video_path", "gif_name"),
        *("clip", "clip_id", "clip_name", "file", "filename", "file_name", "image"),
        *("vid_name", "vid_filename", "image_id"),
    ),
    "question": ("question", "questions", "question_text", "q", "q_body"),
    "id": ("question_id", "qid", "id"),
    "type": ("question_type", "type"),
    "start": ("start", "start_time", "start_s", "start_sec", "start_seconds"),
    "end": ("end", "end_time", "end_s", "end_sec", "end_seconds"),
    "span": ("ts",),  # TVQA's `start-end`.
    "tree": ("tree", "parse", "parse_tree"),
}
_SPAN_PATTERN = re.compile(r"([\d.:]+|nan) ?[-–] ?([\d.:]+|nan)", re.IGNORECASE)
_ANSWER_COLUMN = re.compile(r"(correct_)?answers?(_?\d+)?")


def get_header_names(layout: TableLayout) -> tuple[list[str], list[str]]:
    """Returns `required_names` and `optional_names` for header detection in `read_table`."""
    configured_names = layout.get_column_names().values()
    custom_names = [normalize_column_name(name) for names in configured_names for name in names]
    required_names = [*DEFAULT_COLUMN_NAMES["question"], *conversations.COLUMNS]
    if layout.question_column:
        required_names.append(normalize_column_name(layout.question_column))
    return required_names, [*DEFAULT_COLUMN_NAMES["video"], "answer", "answers", *custom_names]


def read_rows(
    table: Table, layout: TableLayout, answer_is: str = "auto", **column_overrides: Sequence[str]
) -> Iterator[Annotation | RejectedRow]:
    """Parses each row. `column_overrides` replaces the default column names of some roles.

    `answer_is` is the format's answer encoding; `layout.answer_is` takes precedence.
    """
    roles = _resolve_roles(table, layout, {**DEFAULT_COLUMN_NAMES, **column_overrides})
    encoding = answer_is if layout.answer_is == "auto" else layout.answer_is
    choice_reader = None
    if not layout.reads_answers:
        roles["answer"] = []
    if layout.whole_videos:
        roles["start"] = roles["end"] = []
    if (
        layout.whole_videos
        or roles["start"]
        or roles["end"]
        or not _has_spans(table, roles["span"])
    ):
        roles["span"] = []
    if roles["choices"]:
        choice_reader = ChoiceReader(table, roles["choices"], roles["answer"], encoding)
    if choice_reader and layout.open_ended and choice_reader.encoding == "text":
        choice_reader = None  # The answers are already text, so the choices are not needed.
    for row in table.rows:
        try:
            annotation = _parse_row(row, roles)
            if choice_reader:
                choices, answers = choice_reader.read_choices(row, annotation.question)
                choices = () if layout.open_ended else choices
                annotation = dataclasses.replace(annotation, answers=answers, choices=choices)
            yield annotation
        except MqlError as error:
            yield RejectedRow(row.location, str(error))


def _has_spans(table: Table, columns: list[str]) -> bool:
    """Returns whether the column has time ranges, as opposed to timestamps of the annotations."""
    texts = (str(_join_pair(row.cells.get(name))).strip() for name in columns for row in table.rows)
    return any(map(_SPAN_PATTERN.fullmatch, texts))


def _join_pair(value: Any) -> Any:
    return f"{value[0]}-{value[1]}" if isinstance(value, list) and len(value) == 2 else value


def _parse_span(text: str) -> TimeSpan:
    if not (match := _SPAN_PATTERN.fullmatch(text)):
        raise MqlError(f"the time range {text[:40]!r} is not START-END")
    return TimeSpan.parse(*("" if time.lower() == "nan" else time for time in match.groups()))


def _resolve_roles(
    table: Table, layout: TableLayout, defaults: Mapping[str, Sequence[str]]
) -> dict[str, list[str]]:
    hint = f"its columns are {', '.join(table.columns)}"
    if not table.columns:
        hint = table.rows[0].error or "its first rows contain no recognized header"
    roles = {role: [n for n in names if n in table.columns][:1] for role, names in defaults.items()}
    roles["answer"] = [column for column in table.columns if _ANSWER_COLUMN.fullmatch(column)]
    for role, column_names in layout.get_column_names().items():
        roles[role] = [normalize_column_name(name) for name in column_names]
        missing_columns = [name for name in roles[role] if name not in table.columns]
        is_unlabelled = role == "answer" and missing_columns == roles[role]  # Valid for --test.
        if missing_columns and not is_unlabelled:
            raise MqlError(
                f"{table.path} has no column {missing_columns[0]} (--{role}_column); {hint}."
            )
    for role in ("question", "video"):
        if not roles[role]:
            raise MqlError(
                f"{table.path} has no {role} column; {hint}. Specify it with --{role}_column."
            )
    assigned_columns = {column for names in roles.values() for column in names}
    unassigned_columns = [column for column in table.columns if column not in assigned_columns]
    roles["choices"], answer_columns = find_columns(
        unassigned_columns, [] if layout.answer_column else roles["answer"], roles.get("choices")
    )
    roles["answer"] = roles["answer"] if layout.answer_column else answer_columns
    return roles


def _parse_row(row: Row, roles: Mapping[str, list[str]]) -> Annotation:
    def get_text(role: str) -> str:
        value = row.cells.get(roles[role][0]) if roles[role] else None
        value = _join_pair(value) if role == "span" else value
        return parse_cell_text(value, role, required=role in ("video", "question"))

    if row.error:
        raise MqlError(row.error)
    return Annotation(
        row.location,
        video=get_text("video"),
        question=get_text("question"),
        answers=parse_answers(row.cells.get(column) for column in roles["answer"]),
        id=get_text("id"),
        type=strip_decimal_point(get_text("type").lower()),
        span=_parse_span(text)
        if (text := get_text("span"))
        else TimeSpan.parse(get_text("start"), get_text("end")),
        bracketed_tree=get_text("tree"),
    )
