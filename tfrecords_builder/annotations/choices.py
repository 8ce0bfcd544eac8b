"""Multiple choice: detects the choice columns and the encoding of the answers."""

import itertools
import re
import string
from collections.abc import Sequence

from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.text.answers import normalize_answer, validate_choices
from tfrecords_builder.annotations.answer_encodings import ANSWER_PARSERS
from tfrecords_builder.annotations.cells import parse_cell_items, strip_decimal_point
from tfrecords_builder.annotations.tables import Row, Table

_CHOICE_COLUMN = re.compile(r"[a-h]|a\d+|(choice|option|candidate)s?_?(\d+|[a-h])")
_CHOICE_LIST_COLUMNS = ("choices", "options", "candidates")
_NUMBERED_ANSWER = re.compile(r"answers?_?\d+")
_CORRECT_ANSWER_COLUMNS = ("correct_answer", "correct")
_ANSWER_INDEX_COLUMNS = ("answer_idx", "answer_index", "answer_key")
_LABEL_PATTERN = r"\(?{0}[.:)]"  # `a.`, `a:`, `a)` or `(a)`.


def find_columns(
    candidates: Sequence[str], answer_names: list[str], explicit_columns: list[str] | None
) -> tuple[list[str], list[str]]:
    """Returns the choice columns and the remaining answer columns.

    Args:
        candidates: Columns that have no other role.
        answer_names: Columns whose names match the answer pattern.
        explicit_columns: The value of `--choices_column`, if set.
    """
    correct_names = [n for n in _CORRECT_ANSWER_COLUMNS if n in (*candidates, *answer_names)][:1]
    numbered_names = [name for name in answer_names if _NUMBERED_ANSWER.fullmatch(name)]
    choice_names = [name for name in candidates if _CHOICE_COLUMN.fullmatch(name)]
    if len(choice_names) < 2:
        choice_names = numbered_names if correct_names and len(numbered_names) > 1 else []
    # Letter and index answers refer to column name order, which JSON keys need not follow.
    choice_names.sort(key=lambda name: (len(name), name))
    list_names = [name for name in candidates if name in _CHOICE_LIST_COLUMNS][:1]
    choice_names = explicit_columns or list_names or choice_names
    remaining_names = [n for n in answer_names if not (n in choice_names and n in numbered_names)]
    index_names = [name for name in _ANSWER_INDEX_COLUMNS if name in candidates][:1]
    return choice_names, remaining_names or (correct_names or index_names if choice_names else [])


class ChoiceReader:
    """Reads a table's choices. `encoding` is a key of `ANSWER_PARSERS`, or `auto` to infer it."""

    def __init__(
        self, table: Table, choice_columns: list[str], answer_names: list[str], encoding: str
    ) -> None:
        self._choice_columns, self._answer_names = choice_columns, answer_names
        self.encoding = self._infer_encoding(table) if encoding == "auto" else encoding

    def read_choices(self, row: Row, question: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Returns the distinct choices in hash order, and the correct choices."""
        choices, answers = self._parse_cells(row)
        unique_choices = validate_choices(choices)
        correct_choices = _decode_answers(self.encoding, choices, answers)
        if correct_choices is None:
            hint = "" if self.encoding == "text" else f" (--answer_is {self.encoding})"
            raise MqlError(f"the answer {' | '.join(answers)[:60]!r} matches no choice{hint}")
        if len(correct_choices) == len(unique_choices):
            raise MqlError("all of its choices are correct")
        # A file may list the correct choice first, and argmax breaks ties by lowest index.
        shuffled_choices = sorted(unique_choices, key=lambda c: files.hash_json([question, c]))
        return tuple(shuffled_choices), correct_choices

    def _parse_cells(self, row: Row) -> tuple[list[str], list[str]]:
        """Returns the choices and the answers. Empty choices are kept to preserve indices."""
        cells = [row.cells.get(name) for name in self._choice_columns]
        if len(cells) == 1 and isinstance(cells[0], str) and "|" not in cells[0]:
            cells = [_split_at_labels(cells[0])]
        choices = _strip_labels(parse_cell_items(cells, "choice", split_cells=len(cells) == 1))
        answer_cells = [row.cells.get(name) for name in self._answer_names]
        answers = parse_cell_items(answer_cells, "answer")
        if answers[1:] and all(isinstance(cell, str) for cell in answer_cells):
            whole_answers = list(map(normalize_answer, map(str, answer_cells)))
            answers = whole_answers if set(whole_answers) <= set(choices) else answers  # `[1, 2]`
        return choices, list(filter(None, answers))

    def _infer_encoding(self, table: Table) -> str:
        decodings: dict[str, list[tuple[str, ...] | None]] = {name: [] for name in ANSWER_PARSERS}
        for row in table.rows:
            try:
                cells = self._parse_cells(row)
            except MqlError:
                continue  # `read_choices` reports this error.
            for encoding, decoded_answers in decodings.items():
                decoded_answers.append(_decode_answers(encoding, *cells))
        match_counts = {name: sum(map(bool, answers)) for name, answers in decodings.items()}
        best_encoding = max(match_counts, key=match_counts.__getitem__)
        if 2 * match_counts[best_encoding] <= len(table.rows):  # No majority of rows matches.
            return "text"
        # The margin prevents a few mistyped answers from determining the encoding.
        margin = len(table.rows) // 50
        for encoding, decoded_answers in decodings.items():
            pairs = zip(decoded_answers, decodings[best_encoding], strict=True)
            has_conflict = any(a and b and a != b for a, b in pairs)
            if has_conflict and match_counts[encoding] >= match_counts[best_encoding] - margin:
                raise MqlError(
                    f"{table.path}: the answer encoding is ambiguous. Pass "
                    f"--answer_is {best_encoding} or --answer_is {encoding}."
                )
        return best_encoding


def _split_at_labels(text: str) -> list[str] | str:
    """Splits `A. kite B. boat`. Returns `text` unless it starts with a label."""
    starts: list[int] = []
    is_lower = text.lstrip(" (").startswith("a")
    for letter in string.ascii_lowercase if is_lower else string.ascii_uppercase:
        pattern = re.compile(rf"(?<!\S){_LABEL_PATTERN.format(letter)}\s")
        if not (match := pattern.search(text, starts[-1] + 2 if starts else 0)):
            break
        starts.append(match.start())
    if len(starts) < 2 or text[: starts[0]].strip():
        return text
    return [text[a:b].strip().rstrip(",;") for a, b in itertools.pairwise([*starts, len(text)])]


def _strip_labels(choices: list[str]) -> list[str]:
    """Converts `a. kite` to `kite`, if every choice starts with the letter of its own index."""
    matches = [
        re.fullmatch(rf"{_LABEL_PATTERN.format(letter)} ?(.+)|()", choice)
        for letter, choice in zip(string.ascii_lowercase, choices, strict=False)
    ]
    if len(matches) < len(choices) or not all(matches):
        return choices
    return [strip_decimal_point(match[1] or "") for match in matches if match]


def _decode_answers(
    encoding: str, choices: list[str], answers: list[str]
) -> tuple[str, ...] | None:
    indices = [ANSWER_PARSERS[encoding](answer, choices) for answer in answers]
    selected_choices = [choices[i] for i in indices if i is not None and 0 <= i < len(choices)]
    is_valid = len(selected_choices) == len(answers) and all(selected_choices)
    return tuple(dict.fromkeys(selected_choices)) if is_valid else None
