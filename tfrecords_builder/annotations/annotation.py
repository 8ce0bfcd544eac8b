"""The format-independent representation of a question and its answers."""

import dataclasses

from mql_tf.text.parsing.trees import Tree
from mql_tf.video.clip import TimeSpan


@dataclasses.dataclass(frozen=True, slots=True)
class Annotation:
    location: str  # File and line, for messages.
    video: str
    question: str
    answers: tuple[str, ...]  # Empty in an unlabelled file.
    id: str = ""
    type: str = ""  # The dataset's question type, if it defines one.
    span: TimeSpan = TimeSpan()
    bracketed_tree: str = ""  # The user-supplied parse tree, in bracket notation.
    tokens: tuple[str, ...] = ()
    tree: Tree | None = None  # `bracketed_tree` aligned to `tokens`.
    choices: tuple[str, ...] = ()  # Multiple choice only. A superset of `answers`.


Split = dict[str, list[Annotation]]  # Keyed by clip id.


@dataclasses.dataclass(frozen=True)
class RejectedRow:
    location: str
    reason: str
    question_count: int = 1


def flatten_splits(*splits: Split) -> list[Annotation]:
    return [row for split in splits for rows in split.values() for row in rows]
