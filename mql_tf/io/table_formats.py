"""Formats a table as text, Markdown, CSV or LaTeX, escaping user text."""

import csv
import dataclasses
import io
import re
from collections.abc import Iterable
from typing import Any

Cell = str | int | float | None

_FORMULA_PATTERN = re.compile(r"(?!-[0-9]+([.,][0-9]+)?\Z)(\s*[=+@-]|[\t\r])")  # Not a number.
_LATEX_ESCAPES = {character: rf"\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, [ and * would parse as arguments of the preceding \\.
    "*": "{*}",
}


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]  # Floats are shown to one decimal place.

    def format_cells(self) -> list[list[str]]:
        """Returns the header and the rows as strings."""
        rows: list[Iterable[Cell]] = [self.header, *self.rows]
        return [[_format_cell(cell) for cell in row] for row in rows]

    def find_numeric_columns(self) -> list[bool]:
        columns = zip(*self.rows, strict=True)
        return [not any(isinstance(cell, str) for cell in column) for column in columns]

    def to_text(self) -> str:
        """Returns the table as aligned plain text."""
        columns, aligned_columns = zip(*self.format_cells(), strict=True), []
        for cells, is_numeric in zip(columns, self.find_numeric_columns(), strict=True):
            justify, width = str.rjust if is_numeric else str.ljust, max(map(len, cells))
            aligned_columns.append([justify(cell, width) for cell in cells])
        return "\n".join("  ".join(row).rstrip() for row in zip(*aligned_columns, strict=True))

    def to_markdown(self) -> str:
        header, *rows = ([escape_markdown(cell) for cell in row] for row in self.format_cells())
        alignment = ["---:" if is_numeric else "---" for is_numeric in self.find_numeric_columns()]
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, alignment, *rows))

    def to_csv(self) -> str:
        rows = ([round(c, 3) if isinstance(c, float) else c for c in row] for row in self.rows)
        return format_delimited([self.header, *rows], ",")

    def to_latex(self) -> str:
        """Returns a `tabular` environment that requires no LaTeX package."""
        escapes = str.maketrans(_LATEX_ESCAPES)
        escaped_rows = ([cell.translate(escapes) for cell in row] for row in self.format_cells())
        header, *rows = (" & ".join(row) + r" \\" for row in escaped_rows)
        alignment = "".join("r" if numeric else "l" for numeric in self.find_numeric_columns())
        lines = [f"% {escape_control_characters(self.title)}", rf"\begin{{tabular}}{{{alignment}}}"]
        lines += [r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""]
        return "\n".join(lines)


def format_delimited(rows: Iterable[Iterable[Any]], separator: str) -> str:
    """Returns CSV or TSV text. Cells that a spreadsheet would evaluate get an apostrophe prefix."""

    def escape_formula(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell

    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows(map(escape_formula, row) for row in rows)
    return buffer.getvalue()


def escape_markdown(text: str) -> str:
    """Escapes characters that could start markup, an entity, math or a link."""
    return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", text)


def escape_control_characters(text: str) -> str:
    """Replaces newlines and other non-printable characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def _format_cell(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:z.1f}"
    return f"{cell:,}" if isinstance(cell, int) else escape_control_characters(cell or "")
