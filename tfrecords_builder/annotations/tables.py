"""Reads CSV, TSV, Excel, Parquet, JSON and JSON Lines files as rows of named cells."""

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.io.user_text import read_user_text
from tfrecords_builder.annotations import conversations, json_tables, parquet, sheets
from tfrecords_builder.annotations.json_tables import Entry
from tfrecords_builder.annotations.rows import CompressedRows, Row
from tfrecords_builder.annotations.sheets import Sheet

_MAX_QUOTED_LENGTH = 200


@dataclasses.dataclass(frozen=True)
class Table:
    path: str
    columns: list[str]  # Empty without a header; cells are then keyed by index.
    rows: Sequence[Row]
    header: Sequence[str] = ()  # As stored. It names the cells of a `Row.source` that is a list.


@functools.lru_cache(maxsize=1024)  # It is called for every key of every JSON object.
def normalize_column_name(name: str) -> str:
    """Converts to snake case: `Video ID`, `videoId` and `video-id` all become `video_id`."""
    spaced_name = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)
    return re.sub(r"[\W_]+", "_", spaced_name.casefold()).strip("_")


def read_table(
    location: files.PathLike,
    required_names: Collection[str],
    optional_names: Collection[str] = (),
    encoding: str = "auto",
) -> Table:
    """Reads a table, detecting the file type from the content.

    The header is the first row with a name in `required_names` and another recognized name.
    """

    def score_header(cells: list[str]) -> int:
        names = {normalize_column_name(cell) for cell in cells}
        if len(cells) < 2 or names.isdisjoint(required_names):
            return 0
        return len(names & {*required_names, *optional_names})

    path, sheet_name = files.split_fragment(location)
    sheets.validate_file_size(path)
    with files.open_binary(path) as file:
        is_workbook, is_parquet = files.is_zip(file), file.read(4) == parquet.SIGNATURE
    if is_workbook:
        table = _create_table(path, sheets.read_workbook_sheets(path, sheet_name), score_header)
    elif is_parquet:
        table = _collect_rows(path, _convert_entries(parquet.read_entries(path)))
    elif json_tables.is_json(text := read_user_text(location, encoding)):
        entries = json_tables.read_entries(
            path, text, lambda key: normalize_column_name(key) in required_names
        )
        table = _collect_rows(path, _convert_entries(entries))
    else:
        table = _create_table(path, sheets.read_text_sheets(path, text), score_header)
    if set(table.columns).isdisjoint(conversations.COLUMNS):
        return table
    rows = itertools.chain.from_iterable(map(conversations.expand_conversation, table.rows))
    return dataclasses.replace(_collect_rows(path, rows), header=table.header)


def _create_table(
    path: str, candidates: list[Sheet], score_header: Callable[[list[str]], int]
) -> Table:
    headers = [(s, *line) for s in candidates for line in s.first_lines if score_header(line[1])]
    if not headers:
        sheet = max(candidates, key=lambda sheet: sum(len(cells) for _, cells in sheet.first_lines))
        lines = ((f"{sheet.location_prefix} {n}", cells) for n, cells in sheet.read_lines_after(0))
        rows = (
            Row(location, {str(i): c for i, c in enumerate(row)}, source=row)
            for location, row in lines
        )
        return Table(path, [], CompressedRows(rows))
    min_score = min(max(score_header(cells) for *_, cells in headers), 2)
    matches = [header for header in headers if score_header(header[2]) >= min_score]
    sheet = min(matches, key=lambda header: (header[1], -score_header(header[2])))[0]
    # The first match is the header, even if a later row scores more, unless it is a short title.
    header_lines = [
        (number, cells) for other_sheet, number, cells in matches if other_sheet is sheet
    ]
    cell_count = len(
        list(filter(None, max(header_lines, key=lambda line: score_header(line[1]))[1]))
    )
    line_number, cells = next(
        x for x in header_lines if len(list(filter(None, x[1]))) >= cell_count
    )
    names = list(dict.fromkeys(s.name for s, _, row in headers if score_header(row) >= min_score))
    if len(names) > 1:
        raise MqlError(
            f"{path} has a matching table on multiple sheets ({', '.join(names)}). "
            f"Select one: {path}#{names[0]}"
        )
    return _read_body(path, sheet, line_number, cells)


def _normalize_header(source: str, header: Sequence[str]) -> list[str]:
    columns = list(map(normalize_column_name, header))
    if duplicates := [column for column in columns if column and columns.count(column) > 1]:
        raise MqlError(f"{source} has two columns named {duplicates[0]}.")
    return columns


def _read_body(path: str, sheet: Sheet, header_line_number: int, header: list[str]) -> Table:
    columns = _normalize_header(path, header)
    rows = _read_body_rows(sheet, header_line_number, header, columns)
    return Table(path, list(filter(None, columns)), CompressedRows(rows), header)


def _read_body_rows(
    sheet: Sheet, header_line_number: int, header: list[str], columns: list[str]
) -> Iterator[Row]:
    def normalize_cells(cells: list[str]) -> list[tuple[str, bool]]:
        return [(normalize_column_name(cell), "?" in cell) for cell in cells[:column_count]]

    column_count = max(index for index, column in enumerate(columns, start=1) if column)
    lines, header_key = sheet.read_lines_after(header_line_number), normalize_cells(header)
    # Extra trailing cells, even if empty, imply an unquoted delimiter unless in every row.
    max_cell_count = max(len(columns), min((len(cells) for _, cells in lines), default=0))
    for line_number, cells in sheet.read_lines_after(header_line_number):
        if normalize_cells(cells) == header_key:
            continue  # A repeated header, from concatenated files.
        if merged_lines := sheet.split_merged_lines(cells, column_count):
            error = (
                f"unmatched quotes join lines {line_number} to {line_number + merged_lines[-1][0]}"
                ", which resemble separate rows; remove the quotes or the line break"
            )
            for offset, line_cells in merged_lines:
                yield Row(f"{sheet.location_prefix} {line_number + offset}", {}, error, line_cells)
            continue
        has_extra_cells = len(cells) > max_cell_count or any(map(str.strip, cells[column_count:]))
        error = f"expected {column_count} cells, got {len(cells)}"
        if has_extra_cells and not sheet.name:
            error += "; quote cells that contain the delimiter"
        elif len(cells) >= column_count:
            error = ""
        location = f"{sheet.location_prefix} {line_number}"
        yield Row(location, dict(zip(columns, cells, strict=False)), error, cells)


def _collect_rows(path: str, rows: Iterable[Row]) -> Table:
    stored_rows = CompressedRows(rows)
    columns = dict.fromkeys(name for row in stored_rows for name in row.cells if name)
    return Table(path, list(columns), stored_rows)


def _convert_entries(entries: Iterable[Entry]) -> Iterator[Row]:
    """Converts objects to rows. If the first entry is an array, it names the others' elements."""
    header: list[str] = []
    for index, (location, value) in enumerate(entries):
        if isinstance(value, list) and not index:
            _normalize_header(location, header := list(map(str, value)))
            continue
        if isinstance(value, list) and header and len(value) == len(header):
            value = dict(zip(header, value, strict=True))
        if isinstance(value, dict):
            cells = {normalize_column_name(key): cell for key, cell in value.items()}
            yield Row(location, cells, source=value)
        elif isinstance(value, bytes):
            yield Row(
                location, {}, f"not valid JSON: {value.decode().strip()[:_MAX_QUOTED_LENGTH]!r}"
            )
        else:
            error = f"not an array of {len(header)} values" if header else "not a JSON object"
            yield Row(location, {}, f"{error}: {json.dumps(value)[:_MAX_QUOTED_LENGTH]}")
