"""The per-question scores of a comparison."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mql_tf.metrics.bootstrap import Bootstrap, Estimate, Samples
from mql_tf.metrics.scores import METRICS, Prediction
from mql_tf.video.clip import get_video_id
from trainers.comparison.experiments import Experiment

MOST_FREQUENT = Experiment("most frequent answer", "", "", {}, role="baseline")
ZERO_SHOT = Experiment("BLIP-VQA, zero-shot", "", "", {}, role="baseline")


@dataclasses.dataclass(frozen=True)
class ExperimentResult:
    """One experiment's results over all seeds. Questions are in the split's order."""

    experiment: Experiment
    scores: dict[str, np.ndarray]  # Per key of `METRICS`, in percent: [seeds, questions].
    answer_in_companion: np.ndarray  # bool [questions]: whether a companion contains the answer.
    histories: list[Sequence[dict[str, Any]]]  # One per seed.
    parameter_count: int | None = None

    @classmethod
    def from_predictions(
        cls,
        experiment: Experiment,
        predictions_by_seed: Sequence[Sequence[Prediction]],
        histories: list[Sequence[dict[str, Any]]],
        parameter_count: int | None = None,
    ) -> ExperimentResult:
        scores = {}
        for metric in METRICS:
            rows = [[p.compute_metric(metric) for p in row] for row in predictions_by_seed]
            scores[metric] = 100 * np.array(rows)
        answer_in_companion = np.array([p.answer_in_companion for p in predictions_by_seed[0]])
        return cls(experiment, scores, answer_in_companion, histories, parameter_count)

    def average_over_seeds(self, metric: str = "accuracy") -> np.ndarray:
        """Returns each question's score, averaged over the seeds."""
        return np.asarray(self.scores[metric].mean(0))

    @property
    def training_minutes(self) -> float | None:
        """The mean training and validation time per seed."""
        seconds = [sum(entry["seconds"] for entry in history) for history in self.histories]
        return float(np.mean(seconds)) / 60 if seconds else None


@dataclasses.dataclass(frozen=True)
class Comparison:
    split: str
    questions: Sequence[Prediction]  # Supplies the video IDs, types and lengths.
    results: dict[str, ExperimentResult]  # By experiment name.
    names_by_set_size: dict[int, str]  # The experiment name per M_Q.

    @functools.cached_property
    def bootstrap(self) -> Bootstrap:
        # Clips of one video are resampled together.
        return Bootstrap([get_video_id(question.video) for question in self.questions])

    @property
    def main_results(self) -> list[ExperimentResult]:
        """The results outside the M_Q sweep, sorted by `uses_companions`, False first."""
        results = [result for result in self.results.values() if result.experiment.role != "sweep"]
        return sorted(results, key=lambda result: result.experiment.uses_companions)

    @property
    def seed_counts(self) -> list[int]:
        """The distinct numbers of seeds of the trained models, ascending."""
        return sorted({len(result.histories) for result in self.results.values()} - {0}) or [1]

    def resample_scores(
        self, result: ExperimentResult, mask: np.ndarray | None = None, metric: str = "accuracy"
    ) -> Samples:
        return self.bootstrap.resample_mean(result.scores[metric], mask, result.experiment.run_name)

    def estimate_accuracy(
        self, result: ExperimentResult, mask: np.ndarray | None = None
    ) -> Estimate:
        return self.resample_scores(result, mask).to_estimate()

    def get_group_masks(self, attribute: str, names: Sequence[str] = ()) -> dict[str, np.ndarray]:
        """Returns a question mask per occurring value of the `Prediction` field `attribute`."""
        values = np.array([getattr(question, attribute) for question in self.questions], object)
        masks = {name: values == name for name in names or sorted(set(values))}
        return {name: mask for name, mask in masks.items() if mask.any()}
