"""Metrics over predictions: overall, by group of questions, and against coverage."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from mql_tf.metrics.coverage import CoverageCurve
from mql_tf.metrics.wups import compute_wups

METRICS = {"accuracy": "Accuracy", "wups_0.0": "WUPS@0.0", "wups_0.9": "WUPS@0.9"}
LENGTH_BUCKETS = ("1-5", "6-10", "11-15", "16-20", "21+")  # HTreeMN, Fig. 8
COMPANION_GROUPS = ("answer in a companion", "answer in no companion")
QUESTION_WORDS = ("what", "who", "how", "when", "where", "other")  # As in MSVD-QA and MSRVTT-QA.
VIDEO_GROUPS = ("seen videos", "unseen videos")
# The attribute of `Prediction` and its values, if they are fixed, by key of the scores.
GROUPINGS: dict[str, tuple[str, Sequence[str]]] = {
    "by_type": ("type", ()),
    "by_question_word": ("question_word", QUESTION_WORDS),
    "by_length": ("length_bucket", LENGTH_BUCKETS),
    "by_companions": ("companion_group", COMPANION_GROUPS),
    "by_video_overlap": ("video_group", VIDEO_GROUPS),
}


@dataclasses.dataclass(frozen=True)
class Prediction:
    id: str
    video: str
    question: str
    type: str
    words: int
    answers: list[str]
    prediction: str
    probability: float
    answer_in_companion: bool
    video_seen: bool = False  # Whether the run or an ancestor trained on the video.

    @property
    def correct(self) -> bool:
        return self.prediction in self.answers

    @property
    def length_bucket(self) -> str:
        return LENGTH_BUCKETS[min(max(self.words - 1, 0) // 5, 4)]

    @property
    def question_word(self) -> str:
        """The first word, if it is one of `QUESTION_WORDS`."""
        first_word = re.search(r"\w+", self.question.casefold())
        return first_word[0] if first_word and first_word[0] in QUESTION_WORDS else "other"

    @property
    def companion_group(self) -> str:
        return COMPANION_GROUPS[0 if self.answer_in_companion else 1]

    @property
    def video_group(self) -> str:
        return VIDEO_GROUPS[0 if self.video_seen else 1]

    def compute_metric(self, name: str) -> float:
        """Returns the value of the metric `name`, a key of `METRICS`."""
        if name == "accuracy":
            return float(self.correct)
        return compute_wups(self.prediction, self.answers, float(name.removeprefix("wups_")))


def compute_scores(predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Returns metrics in [0, 1]. An out-of-vocabulary answer counts as incorrect."""

    def score_groups(attribute: str, names: Sequence[str]) -> dict[str, Any]:
        groups = collections.defaultdict(list)
        for prediction in predictions:
            groups[getattr(prediction, attribute)].append(prediction)
        return {
            name: _average_metrics(groups[name]) for name in names or sorted(groups) if groups[name]
        }

    bins = compute_reliability_bins(predictions)
    total_error = sum(abs(confidence - accuracy) * count for confidence, accuracy, count in bins)
    return {
        **_average_metrics(predictions),
        **{key: score_groups(*grouping) for key, grouping in GROUPINGS.items()},
        "by_coverage": list(map(dataclasses.asdict, create_curve(predictions).list_points())),
        "calibration_error": total_error / len(predictions),
    }


def create_curve(predictions: Sequence[Prediction]) -> CoverageCurve:
    return CoverageCurve([p.probability for p in predictions], [p.correct for p in predictions])


def compute_reliability_bins(predictions: Sequence[Prediction]) -> list[tuple[float, float, int]]:
    """Returns (mean probability, accuracy, count) per non-empty probability bin of width 0.1."""
    bins: dict[int, list[Prediction]] = {}
    for prediction in predictions:
        bins.setdefault(min(int(prediction.probability * 10), 9), []).append(prediction)
    return [
        (fmean(p.probability for p in group), fmean(p.correct for p in group), len(group))
        for _, group in sorted(bins.items())
    ]


def _average_metrics(predictions: Sequence[Prediction]) -> dict[str, Any]:
    means = {name: fmean(p.compute_metric(name) for p in predictions) for name in METRICS}
    return {"questions": len(predictions), **means}
