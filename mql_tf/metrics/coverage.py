"""Accuracy against coverage, for a model that abstains below a probability threshold."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from mql_tf.errors import MqlError

COVERAGES = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)
MIN_ANSWERED_COUNT = 20  # The accuracy of fewer answers is too noisy to choose a threshold by.


@dataclasses.dataclass(frozen=True)
class OperatingPoint:
    threshold: float  # The lowest probability that is answered.
    coverage: float  # The fraction of the questions that are answered.
    accuracy: float  # Of the answered questions; 0 if there are none.


class CoverageCurve:
    def __init__(self, probabilities: Sequence[float], is_correct: Sequence[bool]) -> None:
        order = np.argsort(probabilities)[::-1]
        self._probabilities = np.asarray(probabilities)[order]
        self._correct_counts = np.cumsum([0, *np.asarray(is_correct)[order]])

    def apply_threshold(self, threshold: float) -> OperatingPoint:
        count = int((self._probabilities >= threshold).sum())
        accuracy = float(self._correct_counts[count]) / max(count, 1)
        return OperatingPoint(threshold, count / len(self._probabilities), accuracy)

    def list_points(self, coverages: Sequence[float] = COVERAGES) -> list[OperatingPoint]:
        """Returns the distinct points that have at least these coverages."""
        indices = [math.ceil(round(x * len(self._probabilities), 6)) - 1 for x in coverages]
        return list(map(self.apply_threshold, dict.fromkeys(self._probabilities[indices].tolist())))

    def choose_threshold(self, target_accuracy: float) -> OperatingPoint:
        """Returns the point with the highest coverage whose accuracy reaches `target_accuracy`."""
        values, tie_counts = np.unique(self._probabilities, return_counts=True)  # Ascending.
        counts = np.cumsum(tie_counts[::-1])[::-1]
        accuracies = np.where(counts < MIN_ANSWERED_COUNT, 0, self._correct_counts[counts] / counts)
        if accuracies.max() < target_accuracy:
            raise MqlError(
                f"No threshold reaches --target_accuracy {target_accuracy:g} with at least "
                f"{MIN_ANSWERED_COUNT} of the {counts[0]:,} validation questions answered. The "
                f"highest accuracy is {math.floor(1000 * accuracies.max()) / 1000:g}."
            )
        index = int((accuracies >= target_accuracy).argmax())
        # Halfway to the next probability, so that rounding in an export does not cross it.
        return self.apply_threshold(float(values[index - 1 : index + 1].mean()) if index else 0.0)
