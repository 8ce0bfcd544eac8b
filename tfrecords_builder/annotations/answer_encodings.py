"""Parsers of multiple-choice answers. Has no heavy imports, because flags depend on it."""

import re
from collections.abc import Callable


def _parse_index(answer: str, base: int) -> int | None:
    """Accepts `2`, `2.`, `2)`, `(2)` and `2.0`."""
    match = re.fullmatch(r"\(?(\d{1,3})[.)]?|(\d{1,3})\.0+", answer)
    return int(match[1] or match[2]) - base if match else None


def _parse_letter(answer: str, choices: list[str]) -> int | None:
    """Accepts `b`, `b.`, `b)` and `(b)`, and also those followed by that choice's text."""
    if not (match := re.fullmatch(r"\(?([a-z])(?:[.:)] ?(?:(-?\d+)\.0+|(.*)))?", answer)):
        return None
    index, text = ord(match[1]) - ord("a"), match[2] or match[3]
    return index if not text or [text] == choices[index : index + 1] else None


# Each parser maps an answer and the choices to a choice index.
ANSWER_PARSERS: dict[str, Callable[[str, list[str]], int | None]] = {
    "text": lambda answer, choices: choices.index(answer) if answer in choices else None,
    "letter": _parse_letter,
    "from_0": lambda answer, _: _parse_index(answer, base=0),
    "from_1": lambda answer, _: _parse_index(answer, base=1),
}
