"""Splits a chat transcript, in LLaVA's or OpenAI's layout, into questions and answers."""

import re
from collections.abc import Iterator
from typing import Any

from tfrecords_builder.annotations.cells import deserialize_cell
from tfrecords_builder.annotations.rows import Row

COLUMNS = ("conversations", "conversation", "messages")
_MEDIA_TOKEN = re.compile(r"<(video|image)>")
_USER_ROLES, _ASSISTANT_ROLES = ("human", "user"), ("gpt", "assistant")


def expand_conversation(row: Row) -> Iterator[Row]:
    """Yields a row for each user turn of `row`'s transcript, or else `row` itself."""
    column = next((name for name in COLUMNS if name in row.cells), None)
    turns = deserialize_cell(row.cells[column]) if column and "question" not in row.cells else None
    pairs: list[dict[str, Any]] = []
    for turn in turns if isinstance(turns, list) else ():
        fields = turn if isinstance(turn, dict) else {}
        role, text = (
            str(fields.get("from", fields.get("role"))).lower(),
            fields.get("value", fields.get("content")),
        )
        if isinstance(text, list):  # OpenAI's content parts.
            text = " ".join(str(x["text"]) for x in text if isinstance(x, dict) and "text" in x)
        text = " ".join(text.split()) if isinstance(text, str) else text
        if role in _USER_ROLES:
            pairs.append(
                {"question": _MEDIA_TOKEN.sub("", text).strip() if isinstance(text, str) else text}
            )
        elif role in _ASSISTANT_ROLES and pairs:  # A list, so that a `|` does not split the text.
            pairs[-1].setdefault("answer", []).append(text)
    if not pairs:
        yield row
    for number, pair in enumerate(pairs, start=1):
        cells, location = row.cells | pair, row.location
        if len(pairs) > 1:
            location += f", turn {number}"
            cells |= {"id": f"{cells['id']}_{number}"} if cells.get("id") is not None else {}
        source = (
            row.source | {"question": pair["question"]}
            if isinstance(row.source, dict)
            else row.source
        )
        yield Row(location, cells, row.error, source)
