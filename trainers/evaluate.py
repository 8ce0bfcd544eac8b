"""Evaluates a run's best checkpoint on a split."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from mql_tf.data.dataset import Dataset
from mql_tf.io import files
from mql_tf.metrics import scores
from mql_tf.metrics.scores import Prediction
from mql_tf.models.registry import ModelReference
from mql_tf.runs.predictions import predict_split, select_scored
from mql_tf.runs.run import Run
from mql_tf.video.clip import get_video_id


@dataclasses.dataclass(frozen=True)
class Evaluation:
    scores: dict[str, Any]  # The output of `mql evaluate --json`.
    predictions: list[Prediction]
    history: Sequence[dict[str, Any]]  # The training history, one entry per validation.
    scored_predictions: Sequence[Prediction] = ()  # The predictions included in `scores`.


def evaluate(
    run: files.PathLike,
    data: files.PathLike,
    split: str = "test",
    *,
    single_question: bool = False,
    model: ModelReference | None = None,
) -> Evaluation:
    """Predicts an answer for every question in the split, in float32 as an export does.

    If the split was automatic, the scores exclude videos that the run or its ancestors trained
    on. If the user supplied it, they count every question, and also group by those videos.

    Args:
        run: The run directory.
        data: A dataset built with the run's preprocessing. Its answer vocabulary may differ.
        split: `train`, `val` or `test`. An unlabelled split gets predictions and no scores.
        single_question: Run a multi-question model without companions: the MQL paper's M-S.
        model: The class, or `FILE.py:CLASS`, if the run is of a custom model.
    """
    return evaluate_run(Run.open(run, model), Dataset.open(data), split, single_question)


def evaluate_run(run: Run, dataset: Dataset, split: str, single_question: bool) -> Evaluation:
    model = run.load_model()
    training_videos = run.read_training_videos(dataset)
    history = run.read_status().history
    predictions = predict_split(
        model, dataset, split, run.train_config.batch_size, training_videos, single_question
    )
    scored_predictions = select_scored(predictions, dataset, split)
    summary = {
        "model": run.model,
        "run": run.name,
        "split": split,
        "companions_seen": model.set_size > 1 and not single_question,
        "set_size": model.set_size,
        "blind": run.model_config.blind,
        "multiple_choice": bool(dataset.origin.shape.choices),
        "seen_videos": {
            "videos": len({get_video_id(p.video) for p in predictions if p.video_seen}),
            "questions": sum(prediction.video_seen for prediction in predictions),
            "excluded": split in dataset.split_rule.held_out_splits,
            "is_complete": training_videos.is_complete,
        },
    }
    summary |= scores.compute_scores(scored_predictions) if scored_predictions else {"questions": 0}
    return Evaluation(summary, predictions, history, scored_predictions)
