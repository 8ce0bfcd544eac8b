"""The loss and the accuracy of all models."""

from collections.abc import Sequence

import tensorflow as tf

from mql_tf.data.batch import Targets
from mql_tf.layers.transformer_block import MASKED_LOGIT
from mql_tf.models.outputs import ModelOutputs


def compute_total_loss(
    outputs: ModelOutputs,
    targets: Targets,
    layer_losses: Sequence[tf.Tensor],
    label_smoothing: float | None,
) -> tf.Tensor:
    """Returns the loss of `fit` and `mql train`, summed over the questions.

    With `label_smoothing` None, it is the validation loss: the negative log-likelihood alone.
    `layer_losses`, from Keras regularizers and `add_loss`, count once per question.
    """
    if label_smoothing is None:
        return compute_summed_loss(outputs.logits, targets)
    loss = compute_summed_loss(outputs.logits, targets, label_smoothing)
    loss += tf.reduce_sum(outputs.auxiliary_loss * targets.weights)
    for layer_loss in layer_losses:
        loss += tf.cast(tf.reduce_sum(layer_loss), tf.float32) * count_questions(targets)
    return loss


def compute_summed_loss(logits: tf.Tensor, targets: Targets, smoothing: float = 0.0) -> tf.Tensor:
    """Returns −Σ_questions weight × Σ_correct answers log p(a) (MQL, Eq. 2).

    With one question per set and one answer per question, this is standard cross-entropy.
    """
    question_indices = _get_label_rows(targets)
    label_indices = tf.stack([question_indices, targets.labels.values], 1)
    log_p = tf.nn.log_softmax(logits)
    mean_log_p = tf.reduce_sum(log_p * create_uniform_targets(logits), 1)
    mean_log_p = tf.gather(mean_log_p, question_indices)
    log_likelihood = (1 - smoothing) * tf.gather_nd(log_p, label_indices) + smoothing * mean_log_p
    return -tf.reduce_sum(tf.gather(targets.weights, question_indices) * log_likelihood)


def count_correct(logits: tf.Tensor, targets: Targets) -> tf.Tensor:
    """Counts questions whose argmax (MQL, Eq. 3) is in `targets.labels`, ignoring padding."""
    correctness = compute_correctness(logits, targets)
    return tf.reduce_sum(correctness * tf.cast(targets.weights > 0, tf.float32))


def compute_correctness(logits: tf.Tensor, targets: Targets) -> tf.Tensor:
    question_indices = _get_label_rows(targets)
    predictions = tf.gather(tf.argmax(logits, 1, tf.int32), question_indices)
    is_correct = tf.cast(predictions == targets.labels.values, tf.float32)
    return tf.math.unsorted_segment_sum(is_correct, question_indices, tf.shape(logits)[0])


def create_uniform_targets(logits: tf.Tensor) -> tf.Tensor:
    """Returns a uniform distribution over each question's unmasked answers or choices."""
    mask = tf.cast(logits > MASKED_LOGIT / 2, tf.float32)
    return mask / tf.reduce_sum(mask, 1, keepdims=True)


def count_questions(targets: Targets) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(targets.weights > 0, tf.float32))


def _get_label_rows(targets: Targets) -> tf.Tensor:
    """Returns `targets.labels.value_rowids()`, with a shape that XLA infers."""
    row_stops = tf.cast(targets.labels.row_splits[1:], tf.int32)
    return tf.searchsorted(row_stops, tf.range(tf.size(targets.labels.values)), side="right")
