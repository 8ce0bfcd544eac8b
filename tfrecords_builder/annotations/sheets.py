"""Reads delimited text and Excel files as rows of string cells, before header detection."""

import csv
import dataclasses
import datetime
import functools
import io
import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from mql_tf.config import limits
from mql_tf.errors import MqlError
from mql_tf.io import files

_DELIMITERS = "\t,;|"
_HEADER_SEARCH_ROW_COUNT = 20
# openpyxl has no dedicated exception class for a corrupt workbook.
_WORKBOOK_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
    *(LookupError, SyntaxError, TypeError, ValueError),
)

Line = tuple[int, list[str]]  # The line number and the cells.


@dataclasses.dataclass(frozen=True)
class Sheet:
    """A worksheet, or a text file split on one candidate delimiter. Blank rows are omitted."""

    location_prefix: str  # Followed by a line number, it forms a row's location.
    name: str  # The worksheet title; empty for a text file.
    first_lines: list[Line]
    read_lines_after: Callable[[int], Iterator[Line]]
    delimiter: str = ""  # Empty for a worksheet.
    pads_cells: bool = False  # Whether a space usually follows the delimiter.

    def split_merged_lines(self, cells: list[str], column_count: int) -> list[Line]:
        """Returns the lines that stray quotes merged into `cells`, numbered from 0, if any.

        Such a cell has a line break, and a row's worth of delimiters that are not punctuation.
        """
        pattern = re.escape(self.delimiter) + ("" if self.pads_cells else r"(?![ \r\n])")
        multi_line_cells = (
            cell
            for cell in cells
            if self.delimiter and ("\n" in cell or "\r" in cell)
            if cell[0] + cell[-1] not in ("[]", "{}")  # NumPy wraps a long list.
        )
        if not any(len(re.findall(pattern, x)) >= column_count - 1 for x in multi_line_cells):
            return []
        numbered_lines = enumerate(re.split(r"\r\n?|\n", self.delimiter.join(cells)))
        return [(n, line.split(self.delimiter)) for n, line in numbered_lines if line.strip()]


def validate_file_size(path: files.PathLike, byte_count: int | None = None) -> None:
    files.validate_file(path)
    if (byte_count or files.gfile.stat(path).length) > limits.MAX_ANNOTATION_BYTES:
        raise MqlError(f"{path} exceeds the limit of {limits.MAX_ANNOTATION_BYTES:,} bytes.")


def read_text_sheets(name: str, text: str) -> list[Sheet]:
    sheets = []
    for delimiter in _DELIMITERS:
        read_lines = functools.partial(_read_delimited_lines, name, text, delimiter)
        first_lines = list(itertools.islice(read_lines(0, strict=False), _HEADER_SEARCH_ROW_COUNT))
        pads_cells = 2 * text.count(f"{delimiter} ") > text.count(delimiter)
        sheets.append(Sheet(f"{name}, line", "", first_lines, read_lines, delimiter, pads_cells))
    return sheets


def read_workbook_sheets(path: str, sheet_name: str) -> list[Sheet]:
    """Returns the worksheet `sheet_name` of an Excel file or all visible worksheets if unset."""
    import openpyxl

    with files.open_binary(path) as file, warnings.catch_warnings(action="ignore"):
        try:
            members = zipfile.ZipFile(file).infolist()
            validate_file_size(path, sum(member.file_size for member in members))
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = [
                _read_worksheet(path, sheet)
                for sheet in workbook.worksheets
                if (sheet.title == sheet_name if sheet_name else sheet.sheet_state == "visible")
            ]
        except _WORKBOOK_ERRORS as error:
            raise MqlError(f"{path} is not a valid Excel workbook: {error}") from None
    if not sheets:
        titles = ", ".join(workbook.sheetnames)
        raise MqlError(f"{path} has no sheet {sheet_name}; it has {titles}.")
    return sheets


def _read_worksheet(path: str, sheet: Any) -> Sheet:
    sheet.reset_dimensions()  # Some writers store incorrect dimensions.
    cells = ([_format_cell(cell) for cell in row] for row in sheet.rows)
    lines = [(index, row) for index, row in enumerate(cells, 1) if any(map(str.strip, row))]
    column_count = max((len(row) for _, row in lines), default=0)

    def read_lines_after(skip_count: int) -> Iterator[Line]:
        return ((n, row + [""] * (column_count - len(row))) for n, row in lines if n > skip_count)

    prefix = f"{path}, sheet {sheet.title}, row"
    return Sheet(prefix, sheet.title, lines[:_HEADER_SEARCH_ROW_COUNT], read_lines_after)


def _format_cell(cell: Any) -> str:
    """Formats a cell as Excel displays it: 2 for 2.0, 007, 50%, 1:30. Dates use ISO 8601."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime.time | datetime.timedelta):
        time_text = str(value).removeprefix("0") if isinstance(value, datetime.time) else str(value)
        return time_text if "s" in cell.number_format else time_text.rpartition(":")[0]
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if cell.number_format.endswith("%"):
        return f"{100 * value:g}%"
    text = str(value).removesuffix(".0")
    return text.zfill(len(cell.number_format)) if re.fullmatch("0+", cell.number_format) else text


def _read_delimited_lines(
    name: str, text: str, delimiter: str, skip_count: int, strict: bool = True
) -> Iterator[Line]:
    stream, line_number = io.StringIO(text, newline=""), skip_count + 1
    for _ in range(skip_count):
        stream.readline()
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    while (offset := stream.tell()) < len(text):
        previous_line_number = reader.line_num
        try:
            cells, line_count = next(reader), reader.line_num - previous_line_number
        except csv.Error as error:
            # Files without CSV quoting can contain literal quotes: "Hello" is said by whom?
            stream.seek(offset)
            raw_line = stream.readline()
            if strict and (raw_line.count('"') % 2 or len(raw_line) > csv.field_size_limit()):
                raise MqlError(
                    f"{name}, line {line_number}: {error}. A cell that starts with a quote must "
                    'end with one, and quotes inside it must be doubled ("").'
                ) from None
            cells, line_count = raw_line.rstrip("\r\n").split(delimiter), 1
        if any(cell.strip() for cell in cells):
            yield line_number, cells
        line_number += line_count
