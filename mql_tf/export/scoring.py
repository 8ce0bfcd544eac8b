"""Scores a model for its model card and its abstention thresholds."""

import dataclasses

from mql_tf.data.dataset import Dataset
from mql_tf.errors import MqlError
from mql_tf.metrics.coverage import CoverageCurve
from mql_tf.metrics.scores import Prediction, create_curve
from mql_tf.models.base import VideoQaModel
from mql_tf.runs import predictions as split_predictions
from mql_tf.runs.run import Run, TrainingVideos

_BATCH_SIZE = 64


@dataclasses.dataclass(frozen=True)
class SplitResult:
    split: str
    uses_companions: bool
    predictions: list[Prediction]  # Those that `mql evaluate` scores.

    @property
    def curve(self) -> CoverageCurve:
        return create_curve(self.predictions)


def score_splits(model: VideoQaModel, dataset: Dataset, run: Run | None) -> list[SplitResult]:
    """Predicts `val` and a labelled `test`, without companions and, if the model has any, with."""
    if bool(dataset.origin.shape.choices) != bool(model.metadata.dataset.shape.choices):
        raise MqlError(
            f"{dataset.directory} has another question format (open-ended or multiple choice) "
            "than the model's training data, so the model is not calibrated for it."
        )
    training_videos = run.read_training_videos(dataset) if run else TrainingVideos()
    batch_size = run.train_config.batch_size if run else _BATCH_SIZE
    results = []
    for split in filter(dataset.splits.__contains__, ("val", "test")):
        for uses_companions in (False, True)[: 1 + (model.set_size > 1)]:
            predictions = split_predictions.predict_split(
                model, dataset, split, batch_size, training_videos, not uses_companions
            )
            if scored_predictions := split_predictions.select_scored(predictions, dataset, split):
                results.append(SplitResult(split, uses_companions, scored_predictions))
    return results
