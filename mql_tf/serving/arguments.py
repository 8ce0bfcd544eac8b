"""The arguments and results of `ask`, for a trained model and for the zero-shot model alike."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from mql_tf.config import limits
from mql_tf.errors import MqlError
from mql_tf.features.extractor import VideoFeatures
from mql_tf.io import files
from mql_tf.text import answers
from mql_tf.text.parsing.trees import ParsedQuestion


@dataclasses.dataclass(frozen=True)
class Query:
    """Questions about one video, which a multi-question model answers jointly.

    The fields are the arguments of `Answerer.ask`, except that an empty tree selects the parser's.
    """

    video: VideoFeatures
    questions: Sequence[str]
    trees: Sequence[str] = ()
    choices: Sequence[Sequence[str]] = ()


@dataclasses.dataclass(frozen=True)
class Answer:
    answer: str
    probability: float


@dataclasses.dataclass(frozen=True)
class Explanation:
    """A model's attention weights for one question. Unsupported fields are None or empty."""

    question: str
    tokens: tuple[str, ...]
    parse: ParsedQuestion | None
    frames: np.ndarray | None  # [rows, frames]; rows follow `ExportManifest.attention_rows`.
    regions: np.ndarray | None  # [frames, regions]
    companions: list[tuple[str, float | None]]  # (question, attention weight if any)


class RankedAnswers(list[Answer]):
    """A question's answers, the best first.

    Attributes:
        abstained: Whether the best answer's probability is below the export's threshold.
        explanation: The attention weights, if they were requested and the model has them.
    """

    def __init__(
        self,
        answers: Iterable[Answer],
        abstained: bool = False,
        explanation: Explanation | None = None,
    ) -> None:
        super().__init__(answers)
        self.abstained, self.explanation = abstained, explanation

    def to_dict(self) -> dict:
        return {"answers": list(map(dataclasses.asdict, self)), "abstained": self.abstained}


def validate_top(top: int) -> None:
    if top < 1:
        raise MqlError(f"--top must be at least 1, not {top}.")


def validate_video_path(path: files.PathLike) -> None:
    if not files.gfile.isdir(path):
        files.validate_file(path)


def is_feature_file(path: files.PathLike) -> bool:
    return str(path).lower().endswith((".npy", ".npz"))


def validate_question_count(questions: Sequence[str]) -> None:
    if isinstance(questions, str) or not 0 < len(questions) <= limits.MAX_QUESTIONS_PER_VIDEO:
        raise MqlError(f"Pass a list of 1 to {limits.MAX_QUESTIONS_PER_VIDEO:,} questions.")


def split_query(
    questions: Sequence[str], trees: Sequence[str], choices: Sequence[Sequence[str]]
) -> list[Callable[[VideoFeatures], Query]]:
    """Returns, for each question, a function from a video to a query with only that question."""
    validate_question_count(questions)
    if trees and len(trees) != len(questions):
        raise MqlError(f"Expected one tree per question ({len(questions)}). Got {len(trees)}.")
    rows = validate_choices(choices, len(questions)) if choices else []
    return [
        functools.partial(Query, questions=[text], trees=trees[i : i + 1], choices=rows[i : i + 1])
        for i, text in enumerate(questions)
    ]


def split_choices(texts: Iterable[str]) -> list[list[str]]:
    """Splits each text at `|`, or at commas if it has no `|`."""
    return [text.split("|" if "|" in text else ",") for text in texts]


def validate_choices(
    choices: Sequence[Sequence[str]], question_count: int
) -> list[tuple[str, ...]]:
    """Returns each question's normalized choices, from one shared list or one list per question."""
    if any(isinstance(row, str) for row in choices) or len(choices) not in (1, question_count):
        raise MqlError(f"Expected one list of choices, or one per question ({question_count}).")
    try:
        return list(map(answers.validate_choices, choices)) * (question_count // len(choices))
    except MqlError as error:
        raise MqlError(f"Invalid choices: {error}.") from None
