import dataclasses
import math

import numpy as np
import pytest
import tensorflow as tf

from mql_tf.data.batch import Targets
from mql_tf.models import calibration, losses
from tests import batches
from tests.references import mql as reference
from tests.references.common import get_weights

SETS = [[0, 1, 2, 3, 4], [5, 6], [7], [2, 0, 4]]


@pytest.fixture
def sample():
    rng = np.random.default_rng(0)
    questions = [batches.create_random_question(rng, video) for video in (0, 0, 0, 0, 0, 1, 1, 1)]
    return *batches.create_random_videos(rng, 2), questions


@pytest.mark.parametrize("readout", ["attention", "concat"])
@pytest.mark.parametrize("padding", ["zero", "duplicate"])
@pytest.mark.parametrize("region_count", [0, 2])
def test_logits_match_reference(sample, readout, padding, region_count):
    frames, regions, questions = sample
    regions = regions[:, :, :region_count]
    dimensions = dataclasses.replace(batches.DIMENSIONS, regions=region_count)
    model = batches.create_random_model("mql", dimensions, readout=readout, padding=padding)
    expected = []
    for indices in SETS:
        members = [questions[index] for index in indices]
        video = frames[members[0].video], regions[members[0].video]
        expected += list(
            reference.compute_logits(model.config, get_weights(model), *video, members)
        )
    actual = model(batches.create_inputs(frames, regions, questions, SETS, 5))
    np.testing.assert_allclose(actual, expected, atol=2e-4)


def test_padding_invariance(sample):
    outputs = [
        batches.create_random_model("mql", readout="attention", set_size=set_size)(
            batches.create_inputs(*sample, [[5, 6]], set_size)
        )
        for set_size in (2, 3, 9)
    ]
    np.testing.assert_allclose(outputs[1], outputs[0], atol=1e-5)
    np.testing.assert_allclose(outputs[2], outputs[0], atol=1e-5)


@pytest.mark.parametrize(("readout", "invariant"), [("attention", True), ("concat", False)])
def test_permutation_invariance(sample, readout, invariant):
    model, order = batches.create_random_model("mql", readout=readout), [3, 0, 4, 1, 2]
    original_logits = model(batches.create_inputs(*sample, [[0, 1, 2, 3, 4]], 5)).numpy()
    shuffled_logits = model(batches.create_inputs(*sample, [order], 5)).numpy()
    assert np.allclose(shuffled_logits, original_logits[order], atol=1e-5) == invariant


def test_companions_affect_logits(sample):
    model = batches.create_random_model("mql", readout="attention")
    singleton_logits, pair_logits = (
        model(batches.create_inputs(*sample, [s], 5))[0] for s in ([0], [0, 1])
    )
    assert np.abs(singleton_logits - pair_logits).max() > 1e-3


def test_sql_matches_mql_with_singleton_sets(sample):
    sql, mql = (batches.create_random_model(name, readout="attention") for name in ("sql", "mql"))
    singleton_logits = mql(batches.create_inputs(*sample, set_size=5))
    np.testing.assert_allclose(sql(batches.create_inputs(*sample)), singleton_logits, atol=1e-5)


def test_weighted_loss_known_values():
    logits = tf.math.log([[0.5, 0.25, 0.25], [0.1, 0.1, 0.8], [0.2, 0.2, 0.6], [0.7, 0.2, 0.1]])
    labels = tf.ragged.constant([[0, 1], [1], [], [0]])
    targets = Targets(labels, tf.constant([1.0, 0.4, 1.0, 0.0]), tf.range(4))
    loss = -(math.log(0.5) + math.log(0.25) + 0.4 * math.log(0.1))
    assert float(losses.compute_summed_loss(logits, targets)) == pytest.approx(loss)
    uniform_loss = -(2 * math.log(0.5 * 0.25 * 0.25) + 0.4 * math.log(0.1 * 0.1 * 0.8)) / 3
    smoothed_loss = losses.compute_summed_loss(logits, targets, 0.2)
    assert float(smoothed_loss) == pytest.approx(0.8 * loss + 0.2 * uniform_loss)
    # The out-of-vocabulary answer counts as incorrect; the padding row is ignored.
    assert (losses.count_correct(logits, targets), losses.count_questions(targets)) == (1, 3)


def test_probabilities_undo_label_smoothing():
    probabilities = np.array([[0.1, 0.9, 0, 0]], np.float32)
    labels, actual = calibration.select_top_answers(
        tf.math.log(0.6 * probabilities + 0.4 / 4), 0.4, 2
    )
    assert labels.numpy().tolist() == [[1, 0]]
    np.testing.assert_allclose(actual, [[0.9, 0.1]], atol=1e-6)
