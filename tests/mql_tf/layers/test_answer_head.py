import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from mql_tf.data.batch import Targets
from mql_tf.layers.answer_head import AnswerHead, AnswerHeadInputs
from mql_tf.layers.pca_projection import PcaProjection
from mql_tf.layers.transformer_block import MASKED_LOGIT
from mql_tf.models import calibration, losses
from mql_tf.normalization import l2_normalize
from tests import batches
from tests.references.common import apply_linear, get_weights, softmax

DIMENSIONS = dataclasses.replace(batches.DIMENSIONS, word_width=30, tower_width=5)


def to_ragged(rows):
    return tf.RaggedTensor.from_row_lengths(np.vstack(rows).astype("f4"), list(map(len, rows)))


def test_logits_match_reference():
    rng, head = np.random.default_rng(0), AnswerHead(8, DIMENSIONS, True, True, name="h")
    for variable in head.trainable_weights:
        variable.assign(rng.normal(size=variable.shape))
    glove, tower = rng.normal(size=(9, 30)), l2_normalize(rng.normal(size=(9, 5)))
    answer_vectors = np.hstack([glove, tower])  # Seven answers, then two out-of-vocabulary choices.
    head.adapt_to_answers(answer_vectors[:7])
    head.adapt(training_frames := rng.normal(size=(50, 5)))
    x, frames = rng.normal(size=(2, 8)).astype("f4"), rng.normal(size=(1, 3, 5))
    choices = [[8, 1, 7], [4, 7]]
    head_inputs = AnswerHeadInputs(
        tf.constant(frames),
        video_indices=tf.constant([0, 0]),
        choices=to_ragged([answer_vectors[row] for row in choices]),
    )
    answer_logits, choice_logits = head.call(tf.constant(x), head_inputs)

    w, e = get_weights(head), l2_normalize(glove - glove[:7].mean(0))
    gate, video_mean = apply_linear(w, "h/gate", x) + 0.5, l2_normalize(training_frames).mean(0)
    similarity = (
        tower
        @ (l2_normalize(frames[0]).mean(0) - video_mean)
        / ((l2_normalize(training_frames) - video_mean) @ tower[:7].T).std()
    )
    dense_logits = apply_linear(w, "h/free", x)
    text_logits = 2 * apply_linear(w, "h/to_text", x) @ e.T + gate * similarity
    np.testing.assert_allclose(answer_logits, dense_logits + text_logits[:, :7], atol=1e-4)
    for index, row in enumerate(choices):
        interpolated_logits = softmax(30 * e[row] @ e[:7].T) @ dense_logits[index]
        np.testing.assert_allclose(
            choice_logits[index, : len(row)],
            interpolated_logits + text_logits[index, row],
            atol=1e-3,
        )
    assert choice_logits[1, 2] == MASKED_LOGIT
    assert float(choice_logits[0, 1]) == pytest.approx(float(answer_logits[0, 1]), abs=1e-3)


@pytest.mark.parametrize("use_tower", [False, True])
def test_decoder_term_matches_reference(use_tower):
    rng, dimensions = np.random.default_rng(0), dataclasses.replace(DIMENSIONS, state_width=3)
    head = AnswerHead(8, dimensions, True, use_tower, use_states=True, name="h")
    for variable in head.trainable_weights:
        variable.assign(rng.normal(size=variable.shape))
    answer_vectors, choices = rng.normal(size=(9, 30 + 5 + 2 * 3)), [[8, 1, 7], [4, 7]]
    head.adapt_to_answers(answer_vectors[:7])
    head.adapt(rng.normal(size=(50, 5)))
    x, states = rng.normal(size=(2, 8)).astype("f4"), rng.normal(size=(2, 3))
    head_inputs = AnswerHeadInputs(
        tf.constant(rng.normal(size=(1, 3, 5))),
        video_indices=tf.constant([0, 0]),
        choices=to_ragged([answer_vectors[row] for row in choices]),
    )
    logits, other_terms = (
        head.call(tf.constant(x), head_inputs._replace(answer_states=tf.constant(scale * states)))
        for scale in (1, 0)
    )
    scores = np.maximum(states @ answer_vectors[:, 35:38].T, states @ answer_vectors[:, 38:].T)
    expected = (apply_linear(get_weights(head), "h/decoder_gate", x) + 0.7) * scores
    np.testing.assert_allclose(logits[0] - other_terms[0], expected[:, :7], atol=1e-3)
    for index, row in enumerate(choices):
        actual = (logits[1] - other_terms[1])[index, : len(row)]
        np.testing.assert_allclose(actual, expected[index, row], atol=1e-3)


def test_loss_ignores_padded_choices():
    targets = Targets(tf.ragged.constant([[1]]), tf.ones(1), tf.range(1))
    unpadded_logits = tf.constant([[0.3, 1.0]])
    padded_logits = tf.constant([[0.3, 1.0, MASKED_LOGIT]])
    loss_values = [
        float(losses.compute_summed_loss(logits, targets, 0.2))
        for logits in (unpadded_logits, padded_logits)
    ]
    assert loss_values[0] == pytest.approx(loss_values[1])
    actual = calibration.compute_probabilities(padded_logits, 0.2, 1.5)
    np.testing.assert_allclose(
        actual,
        np.pad(calibration.compute_probabilities(unpadded_logits, 0.2, 1.5), [(0, 0), (0, 1)]),
    )


@pytest.mark.parametrize("overconfidence", [1.0, 2.0])
def test_calibration_recovers_temperature(overconfidence):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (20_000, 5))
    sampled_labels = (logits + rng.gumbel(size=logits.shape)).argmax(1).astype(np.int32)
    labels = tf.RaggedTensor.from_row_lengths(sampled_labels, np.ones_like(sampled_labels))
    targets = Targets(labels, tf.ones(len(sampled_labels)), tf.range(len(sampled_labels)))
    errors = calibration.compute_calibration_errors(
        tf.constant(overconfidence * logits, "float32"), targets, 0
    )
    assert calibration.TEMPERATURES[np.argmin(errors)] == pytest.approx(overconfidence)


def test_pca_matches_exact_svd():
    rng, layer = np.random.default_rng(0), PcaProjection(60, 4)
    features = 1 + rng.normal(size=(400, 60)) * 0.7 ** np.arange(60)
    layer.adapt(features)
    centered_features = l2_normalize(features) - l2_normalize(features).mean(0)
    stddevs, components = (
        factor[:4] for factor in np.linalg.svd(centered_features / 20, False)[1:]
    )
    expected = centered_features @ components.T / np.sqrt(stddevs * stddevs.mean())
    np.testing.assert_allclose(np.abs(layer(tf.constant(features))), np.abs(expected), atol=2e-3)


@pytest.mark.parametrize("features", [np.ones((1, 6)), np.zeros((9, 6)), np.eye(6)[[0, 1, 0]]])
def test_pca_on_rank_deficient_input(features):
    layer = PcaProjection(6, 4)
    layer.adapt(features)
    assert np.abs(layer(tf.eye(6))).max() < 10
