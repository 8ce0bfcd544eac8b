"""Predicts an answer for every question of a dataset's split."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mql_tf.config.hyperparameters import MultiQuestionConfig
from mql_tf.data.batch import Inputs
from mql_tf.data.dataset import Dataset
from mql_tf.data.pipeline import BatchingConfig, InputPipeline
from mql_tf.layers.answer_head import score_answers, score_choices
from mql_tf.layers.transformer_block import MASKED_LOGIT
from mql_tf.metrics.scores import Prediction
from mql_tf.models import batching, calibration
from mql_tf.models.base import VideoQaModel
from mql_tf.runs.run import TrainingVideos
from mql_tf.runtime.progress import Progress
from mql_tf.text.tokenizer import tokenize_texts
from mql_tf.video.clip import get_video_id

_ZERO_SHOT_BATCH_SIZE = 256

# Maps a question's index and choices to its predicted answer and probability.
type _AnswerSelector = Callable[[int, Sequence[str]], tuple[str, float]]


def predict_split(
    model: VideoQaModel,
    dataset: Dataset,
    split: str,
    training_batch_size: int,
    training_videos: TrainingVideos,
    single_question: bool,
) -> list[Prediction]:
    metadata = model.metadata
    batching.validate_dataset(dataset, model.config, metadata.dataset)
    batch_size = batching.EVALUATION_BATCH_FACTOR * training_batch_size
    config = batching.get_evaluation_batching(model, dataset, batch_size)
    config = dataclasses.replace(config, single_question=single_question)
    smoothing, temperature = metadata.get_calibration(bool(dataset.origin.shape.choices))
    select_answer = _predict_answers(
        model, dataset, split, config, metadata.dataset.answers, smoothing, temperature
    )
    # Single-question scores are grouped by the companions that MQL would use, for comparison.
    set_size = model.set_size if model.set_size > 1 else MultiQuestionConfig.set_size
    predictions = _create_predictions(dataset, split, select_answer, model.companion_rule, set_size)
    dataset.validate_unchanged()
    return [
        dataclasses.replace(p, video_seen=get_video_id(p.video) in training_videos.ids)
        for p in predictions
    ]


def select_scored(
    predictions: Sequence[Prediction], dataset: Dataset, split: str
) -> list[Prediction]:
    """Excludes unlabelled questions and, if the split was automatic, training videos."""
    is_automatic = split in dataset.split_rule.held_out_splits
    return [p for p in predictions if p.answers and not (is_automatic and p.video_seen)]


def predict_most_frequent_answer(dataset: Dataset, split: str) -> list[Prediction]:
    """Predicts the most frequent training answer or choice: the majority-class baseline."""
    answers = dataset.origin.answers
    rank_by_answer = {text: index for index, text in enumerate(answers)}

    def select_answer(_: int, choices: Sequence[str]) -> tuple[str, float]:
        candidates = choices or answers[:1]
        return min(candidates, key=lambda text: rank_by_answer.get(text, len(rank_by_answer))), 1.0

    return _create_predictions(dataset, split, select_answer)


def predict_zero_shot(dataset: Dataset, split: str) -> list[Prediction]:
    """Predicts the training answer or choice with the highest pretrained score, untrained."""
    config = BatchingConfig(_ZERO_SHOT_BATCH_SIZE, _ZERO_SHOT_BATCH_SIZE, use_states=True)
    columns = dataset.origin.shape.decoder_columns
    answer_vectors = dataset.read_answer_vectors()[:, columns].astype(np.float32)

    def compute_logits(inputs: Inputs) -> tf.Tensor:
        states = tf.cast(tf.gather(inputs.answer_states, 0, axis=1), tf.float32)
        if inputs.choices is None:
            logits = score_answers(states, answer_vectors.T)
        else:
            vectors = tf.cast(inputs.choices.values[:, columns], tf.float32)
            flat_logits = score_choices(tf.gather(states, inputs.choices.value_rowids()), vectors)
            logits = inputs.choices.with_values(flat_logits).to_tensor(MASKED_LOGIT)
        return tf.gather(logits, tf.gather_nd(inputs.sets, inputs.target_indices))

    select_answer = _predict_answers(compute_logits, dataset, split, config, dataset.origin.answers)
    return _create_predictions(dataset, split, select_answer)


def _predict_answers(
    compute_logits: Callable[[Inputs], tf.Tensor],
    dataset: Dataset,
    split: str,
    config: BatchingConfig,
    vocabulary: Sequence[str],
    smoothing: float = 0.0,
    temperature: float = 1.0,
) -> _AnswerSelector:
    pipeline = InputPipeline(dataset, split, config)
    batches = pipeline.create_dataset()

    @tf.function(input_signature=[batches.element_spec[0]], autograph=False)
    def predict_batch(inputs: Any) -> tuple[tf.Tensor, tf.Tensor]:
        logits = compute_logits(inputs)
        labels, probabilities = calibration.select_top_answers(logits, smoothing, 1, temperature)
        return labels[:, 0], probabilities[:, 0]

    labels = np.zeros(pipeline.question_count, int)
    probabilities = np.zeros(pipeline.question_count)
    progress = Progress("predicting", pipeline.question_count, "questions")
    with dataset.report_read_errors(), progress:
        for inputs, targets in batches:
            question_indices = targets.question_indices.numpy()
            labels[question_indices], probabilities[question_indices] = predict_batch(inputs)
            progress.advance(len(question_indices))

    def select_answer(index: int, choices: Sequence[str]) -> tuple[str, float]:
        return (choices or vocabulary)[labels[index]], float(probabilities[index])

    return select_answer


def _create_predictions(
    dataset: Dataset,
    split: str,
    select_answer: _AnswerSelector,
    companion_rule: str = "varied",
    set_size: int = MultiQuestionConfig.set_size,
) -> list[Prediction]:
    fields = ["id", "text", "type", "tokens", "answers", companion_rule]
    if dataset.origin.shape.choices:
        fields.append("choices")
    videos = list(dataset.read_questions(split, fields))
    unique_answers = list({text for _, rows in videos for row in rows for text in row["answers"]})
    answer_tokens = dict(zip(unique_answers, tokenize_texts(unique_answers), strict=True))
    predictions: list[Prediction] = []
    for video, rows in videos:
        for row in rows:
            answer_in_companion = any(
                _contains_phrase(rows[companion_index]["tokens"], answer_tokens[text])
                for companion_index in row[companion_rule][: set_size - 1]
                for text in row["answers"]
            )
            prediction, probability = select_answer(len(predictions), row.get("choices", ()))
            predictions.append(
                Prediction(
                    id=row["id"],
                    video=video,
                    question=row["text"],
                    type=row["type"],
                    words=sum(any(map(str.isalnum, token)) for token in row["tokens"]),
                    answers=row["answers"],
                    prediction=prediction,
                    probability=probability,
                    answer_in_companion=answer_in_companion,
                )
            )
    return predictions


def _contains_phrase(tokens: Sequence[str], phrase: Sequence[str]) -> bool:
    return bool(phrase) and f" {' '.join(phrase)} " in f" {' '.join(tokens)} "
