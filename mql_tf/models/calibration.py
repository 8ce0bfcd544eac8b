"""Temperature scaling of the predicted probabilities."""

import tensorflow as tf

from mql_tf.data.batch import Targets
from mql_tf.models.losses import compute_correctness, create_uniform_targets

TEMPERATURES = tuple(2 ** (exponent / 6) for exponent in range(-6, 13))


def compute_probabilities(logits: tf.Tensor, smoothing: float, temperature: float) -> tf.Tensor:
    """Returns calibrated probabilities, `[questions, answers]`.

    A model trained with smoothing learns (1 − smoothing) p + smoothing / answers. This recovers p,
    then applies `temperature`, which is chosen to minimize `compute_calibration_errors`.
    """
    smoothing_term = smoothing * create_uniform_targets(logits)
    unsmoothed_scores = tf.nn.relu(tf.nn.softmax(logits) - smoothing_term)
    return tf.nn.softmax(tf.math.log(unsmoothed_scores) / temperature)


def select_top_answers(
    logits: tf.Tensor, smoothing: float, top_k: int, temperature: float = 1.0
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the `top_k` labels (Eq. 3) and their probabilities, `[questions, top_k]`."""
    labels = tf.math.top_k(logits, top_k).indices
    probabilities = compute_probabilities(logits, smoothing, temperature)
    return labels, tf.gather(probabilities, labels, batch_dims=1)


def compute_calibration_errors(logits: tf.Tensor, targets: Targets, smoothing: float) -> tf.Tensor:
    """Returns the summed squared error of the top-1 confidences, for each of `TEMPERATURES`."""
    temperatures = tf.constant(TEMPERATURES)[:, None, None]
    confidences = tf.reduce_max(compute_probabilities(logits, smoothing, temperatures), -1)
    errors = tf.square(confidences - compute_correctness(logits, targets))
    return tf.reduce_sum(errors * tf.cast(targets.weights > 0, tf.float32), 1)
