"""Parses a cell's value: text, or a list or object, which may be serialized as JSON or Python."""

import ast
import contextlib
import io
import json
import re
import tokenize
import warnings
from collections.abc import Iterable
from typing import Any

from mql_tf.errors import MqlError
from mql_tf.text.answers import normalize_answer
from mql_tf.text.questions import is_unicode

# The keys under which Label Studio, STAR, VQA v2, ARC and SQuAD keep an object's text.
_TEXT_KEYS = ("choices", "choice", "options", "option", "answers", "answer", "text", "value")
_SPREADSHEET_ERRORS = {
    *("#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"),
    *("#SPILL!", "#CALC!", "#ERROR!", "#GETTING_DATA"),
}
_MAX_SERIALIZED_LENGTH = 300_000  # Above 100 choices of 2,000 characters.
_TIME_FIELDS = ("start", "end", "span")
_MAX_DEPTH = 4
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def parse_cell_text(value: Any, field_name: str, required: bool = True) -> str:
    """Returns a cell's stripped text. A spreadsheet's error value, such as #N/A, is never text."""
    if isinstance(value, list | dict):
        raise MqlError(f"the {field_name} is not a scalar value")
    text = "" if value is None else str(value).strip()
    if text in _SPREADSHEET_ERRORS:
        if required or field_name in _TIME_FIELDS:  # An empty time would select the whole video.
            raise MqlError(f"the {field_name} is the spreadsheet error {text}")
        text = ""
    if required and not text:
        raise MqlError(f"the {field_name} is empty")
    if not is_unicode(text):
        raise MqlError(f"the {field_name} is not valid Unicode text")
    return text


def strip_decimal_point(text: str) -> str:
    """Converts "12.0" to "12". pandas writes integer columns with missing values as floats."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def parse_answers(cells: Iterable[Any]) -> tuple[str, ...]:
    """Returns the distinct normalized answers in `cells`."""
    return tuple(dict.fromkeys(filter(None, parse_cell_items(cells, "answer"))))


def parse_cell_items(cells: Iterable[Any], field_name: str, split_cells: bool = True) -> list[str]:
    """Returns the normalized items, including empty ones. `split_cells` splits lists and on `|`."""
    texts = []
    for cell in cells:
        value = deserialize_cell(cell) if split_cells else cell
        if isinstance(value, str) and split_cells:
            value = value.split("|")
        items = (
            _flatten_items(value, field_name) if split_cells or isinstance(value, dict) else [value]
        )
        texts += [parse_cell_text(item, field_name, required=False) for item in items]
    if error := find_line_break_error(texts, field_name):
        raise MqlError(error)
    return [strip_decimal_point(normalize_answer(text)) for text in texts]


def find_line_break_error(texts: Iterable[str], field_name: str) -> str:
    if re.search("[\r\n]", "".join(texts)):
        return f"the {field_name} spans multiple lines; check for an unmatched quote"
    return ""


def deserialize_cell(cell: Any) -> Any:
    """Returns the list or object that JSON, Python or NumPy printed as `cell`, or else `cell`."""
    text = cell.strip() if isinstance(cell, str) else ""
    if text[:1] + text[-1:] not in ("[]", "{}", "()") or len(text) > _MAX_SERIALIZED_LENGTH:
        return cell
    with contextlib.suppress(*_PARSE_ERRORS):
        return json.loads(text, parse_float=str, parse_constant=lambda _: None)
    with contextlib.suppress(*_PARSE_ERRORS, tokenize.TokenError):
        with warnings.catch_warnings(action="ignore"):  # For an invalid escape sequence.
            value = ast.literal_eval(_convert_numpy_syntax(text))
        is_text_tuple = isinstance(value, tuple) and all(isinstance(item, str) for item in value)
        return value if is_text_tuple or isinstance(value, list | dict) else cell
    return cell


def _convert_numpy_syntax(text: str) -> str:
    """Converts `['a' 'b']`, `[np.int64(2)]`, `array([1], dtype=int8)` and `[nan]` to literals."""
    parts: list[str] = []
    follows_value = False
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.NL or token.string == "array":
            continue
        if parts[-2:] == ["np", "."]:
            del parts[-2:]  # With this token, the scalar type's name.
        elif parts[-3:] == [",", "dtype", "="]:
            del parts[-3:]  # With this token, the argument.
        else:
            is_scalar = token.type in (tokenize.STRING, tokenize.NUMBER) or token.string == "nan"
            is_sign = token.string == "-" and token.line[token.start[1] - 1] == " "
            if follows_value and (is_scalar or is_sign or token.string in ("[", "{")):
                parts.append(",")
            parts.append("None" if token.string == "nan" else token.string)
            follows_value = is_scalar or token.string in ("]", "}")
    return "".join(parts)


def _order_by_label(items: dict[str, Any]) -> list | None:
    """Places each value at the index of its letter or number; None if a key is neither."""
    if all(re.fullmatch("[a-z]", key) for key in items):
        item_by_index = {ord(key) - ord("a"): item for key, item in items.items()}
    elif all(re.fullmatch("[0-9]{1,2}", key) for key in items):
        item_by_index = {int(key) - ("0" not in items): item for key, item in items.items()}
    else:
        return None
    return [item_by_index.get(index) for index in range(max(item_by_index, default=-1) + 1)]


def _fold_keys(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    return {str(key).strip().casefold(): value for key, value in pairs}


def _flatten_items(value: Any, field_name: str, depth: int = 0) -> list:
    if depth > _MAX_DEPTH:
        raise MqlError(f"the {field_name} is nested too deeply")
    if isinstance(value, dict):
        values = _fold_keys(value.items())
        if text_key := next((key for key in _TEXT_KEYS if key in values), None):
            value, labels = values[text_key], values.get("label")
            if isinstance(labels, list) and isinstance(value, list) and len(labels) == len(value):
                value = _order_by_label(_fold_keys(zip(labels, value, strict=True))) or value
        elif (ordered_items := _order_by_label(values)) is not None:
            value = ordered_items
        else:
            raise MqlError(
                f"the {field_name} is an object with the keys {', '.join(values)[:80]}; expected "
                f"one of {', '.join(_TEXT_KEYS)}"
            )
    if not isinstance(value, list | tuple | dict):
        return [value]
    items = [value] if isinstance(value, dict) else value
    return [text for item in items for text in _flatten_items(item, field_name, depth + 1)]
