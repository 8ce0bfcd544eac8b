"""Reads JSON and JSON Lines as a sequence of entries, each an object or an array."""

import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from mql_tf.errors import MqlError

type Entry = tuple[str, Any]  # The location and the value, which is bytes for invalid JSON.

_MAX_INTEGER_LENGTH = 100
_DECODER = json.JSONDecoder(
    parse_int=lambda text: int(text) if len(text) < _MAX_INTEGER_LENGTH else text,
    parse_constant=lambda _: None,
)


def is_json(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*([{\[\]]|"[^"]*"\s*,)|\{\s*["}])', text))


def read_entries(path: str, text: str, is_question_key: Callable[[str], bool]) -> Iterator[Entry]:
    """Yields the rows of a list, of JSON Lines, or of an object keyed by id or by column."""
    try:
        document = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        if re.match(r"\s*(\{.*\}|\[.*\])[ \t]*[\r\n]", text):
            yield from _read_lines(path, text)
            return
        raise MqlError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except RecursionError:
        raise MqlError(f"{path} is nested too deeply to be a list of questions.") from None
    rows = _list_rows(document, is_question_key) if isinstance(document, dict) else document
    for index, row in enumerate(rows, start=1):
        yield f"{path}, entry {index}", row


def _read_lines(path: str, text: str) -> Iterator[Entry]:
    for line_number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if line.strip():
            try:
                value = _DECODER.decode(line)
            except json.JSONDecodeError, RecursionError:
                value = line.encode(errors="replace")
            yield f"{path}, line {line_number}", value


def _list_rows(document: dict[str, Any], is_question_key: Callable[[str], bool]) -> list:
    def has_questions(value: Any) -> bool:
        return isinstance(value, dict) and any(map(is_question_key, value))

    values = list(document.values())
    object_lists = {
        k: v for k, v in document.items() if isinstance(v, list) and v and isinstance(v[0], dict)
    }
    if any(map(has_questions, values)) and all(
        isinstance(value, dict) for value in values
    ):  # Keyed by question id.
        return [{"id": key} | row for key, row in document.items()]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [document["columns"], *document["data"]]  # pandas's `orient="split"`.
    question_lists = [rows for rows in object_lists.values() if has_questions(rows[0])]
    if len(question_lists) == 1:
        return question_lists[0]
    if has_questions(document):  # Keyed by column, as pandas and `datasets` write it.
        if all(isinstance(v, dict) and v.keys() == values[0].keys() for v in values):
            return [{name: column[key] for name, column in document.items()} for key in values[0]]
        if all(isinstance(v, list) and len(v) == len(values[0]) for v in values):
            return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    elif len(object_lists) == 1:
        return next(iter(object_lists.values()))
    return [document]
