"""Writes the user's table with the predictions as additional columns."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.io.table_formats import format_delimited
from tfrecords_builder.annotations.tables import Table, normalize_column_name
from trainers.prediction.worker import Result

_SEPARATORS = {"csv": ",", "tsv": "\t"}
_FORMATS = (*_SEPARATORS, "jsonl", "json")
_ROWS_PER_WRITE = 1024


def get_output_format(path: files.PathLike) -> str:
    extension = str(path).lower().rpartition(".")[2]
    if extension not in _FORMATS:
        raise MqlError(f"--out must end in .{', .'.join(_FORMATS)}. Got {path}.")
    return extension


def write_table(
    path: files.PathLike, table: Table, get_result: Callable[[str], Result], top: int
) -> None:
    """Replaces `path` atomically. `get_result` maps a row's location to its result."""
    keys = (key for row in table.rows if isinstance(row.source, dict) for key in row.source)
    header = list(table.header or dict.fromkeys(keys))
    added_names = _name_added_columns(header, top)

    def generate_rows() -> Iterator[tuple[list | dict, list]]:
        for row in table.rows:
            result = get_result(row.location)
            yield row.source or {}, _create_cells(result, top, row.source, len(header))

    output_format = get_output_format(path)
    if separator := _SEPARATORS.get(output_format):
        lines = _format_delimited(header, added_names, generate_rows(), separator)
    else:
        lines = _format_json(header, added_names, generate_rows(), output_format == "json")
    with files.replace_atomically(path) as temp_path, files.gfile.GFile(temp_path, "wb") as file:
        for batch in itertools.batched(lines, _ROWS_PER_WRITE, strict=False):
            file.write("".join(batch).encode(errors="backslashreplace"))


def _name_added_columns(header: Sequence[str], top: int) -> list[str]:
    """Prefixes all names with `new_` until none of them is a column of the table."""
    names = ["prediction", "probability", "abstained"]
    names += [
        f"top_{rank}{suffix}" for rank in range(1, top + 1) for suffix in ("", "_probability")
    ]
    names.append("error")
    while not set(map(normalize_column_name, header)).isdisjoint(names):
        names = [f"new_{name}" for name in names]
    return names


def _create_cells(result: Result, top: int, source: Any, column_count: int) -> list:
    if "error" in result:
        extra_cells = source[column_count:] if isinstance(source, list) else []
        suffix = f". Its remaining cells: {extra_cells}" if any(extra_cells) else ""
        return [None] * (3 + 2 * top) + [result["error"] + suffix]
    pairs = [(x["answer"], round(x["probability"], 4)) for x in result["answers"]]
    prediction = None if result["abstained"] else pairs[0][0]
    padded_pairs = itertools.chain(*pairs, [None] * 2 * (top - len(pairs)))
    return [prediction, pairs[0][1], result["abstained"], *padded_pairs, None]


def _format_delimited(
    header: list[str],
    added_names: list[str],
    rows: Iterable[tuple[list | dict, list]],
    separator: str,
) -> Iterator[str]:
    def serialize_cell(cell: Any) -> Any:
        return json.dumps(cell, ensure_ascii=False) if isinstance(cell, list | dict) else cell

    yield format_delimited([header + added_names], separator)
    for source, added_cells in rows:
        if isinstance(source, dict):
            cells = [serialize_cell(source.get(name)) for name in header]
        else:
            cells = (source + [""] * len(header))[: len(header)]
        yield format_delimited([cells + added_cells], separator)


def _format_json(
    header: list[str],
    added_names: list[str],
    rows: Iterable[tuple[list | dict, list]],
    is_list: bool,
) -> Iterator[str]:
    names = [name or f"column_{number}" for number, name in enumerate(header, start=1)]
    for index, (source, added_cells) in enumerate(rows):
        entry = source if isinstance(source, dict) else dict(zip(names, source, strict=False))
        text = json.dumps(
            entry | dict(zip(added_names, added_cells, strict=True)), ensure_ascii=False
        )
        yield ("," if index else "[") + f"\n {text}" if is_list else f"{text}\n"
    yield "\n]\n" if is_list else ""
