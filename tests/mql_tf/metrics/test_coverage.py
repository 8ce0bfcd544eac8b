import numpy as np
import pytest

from mql_tf.errors import MqlError
from mql_tf.metrics import bootstrap
from mql_tf.metrics.bootstrap import Bootstrap
from mql_tf.metrics.coverage import MIN_ANSWERED_COUNT, CoverageCurve, OperatingPoint
from mql_tf.metrics.scores import Prediction


def test_points_include_ties():
    curve = CoverageCurve([0.9, 0.5, 0.5, 0.1], [True, True, False, False])
    assert curve.list_points([1, 0.75, 0.5, 0.25]) == [
        OperatingPoint(0.1, 1, 0.5),
        OperatingPoint(0.5, 0.75, 2 / 3),
        OperatingPoint(0.9, 0.25, 1),
    ]
    assert curve.apply_threshold(0.95) == OperatingPoint(0.95, 0, 0)


@pytest.mark.parametrize("seed", range(10))
def test_threshold_has_the_highest_coverage(seed):
    rng = np.random.default_rng(seed)
    probabilities, target = rng.uniform(0.01, 1, 300).round(2), rng.uniform(0.3, 0.8)
    is_correct = rng.random(300) < probabilities
    masks = [probabilities >= threshold for threshold in probabilities]
    valid_masks = [
        m for m in masks if m.sum() >= MIN_ANSWERED_COUNT and is_correct[m].mean() >= target
    ]
    expected = max(valid_masks, key=np.sum)
    point = CoverageCurve(probabilities, is_correct).choose_threshold(target)
    for rounding_error in (-1e-5, 1e-5):
        np.testing.assert_array_equal(probabilities + rounding_error >= point.threshold, expected)
    assert (point.coverage, point.accuracy) == pytest.approx(
        (expected.mean(), is_correct[expected].mean())
    )


def test_unreachable_target_names_the_highest_accuracy():
    curve = CoverageCurve(np.linspace(1, 0, 100), np.arange(100) < 15)
    with pytest.raises(MqlError, match="20 of the 100 validation .* highest accuracy is 0.75"):
        curve.choose_threshold(0.9)


def test_question_words():
    questions = ["Who runs?", '"What" is it', "whose dog", "in what room", "HOW many", "?"]
    words = [Prediction("", "", q, "", 1, [], "", 0, False).question_word for q in questions]
    assert words == ["who", "what", "other", "other", "how", "other"]


def test_interval_includes_seed_variance():
    """Each seed has one score for all questions, so only the seeds vary."""
    seed_scores = np.random.default_rng(0).normal(30, 2, 12)
    resampler = Bootstrap(list(map(str, range(50))))
    scores = np.tile(seed_scores[:, None], 50)
    samples = resampler.resample_mean(scores, run_name="a")
    standard_error = seed_scores.std(ddof=1) / np.sqrt(12)
    assert samples.resampled_means.std() == pytest.approx(standard_error, rel=0.05)
    difference = samples - resampler.resample_mean(scores, run_name="b")
    assert difference.resampled_means.std() == pytest.approx(2**0.5 * standard_error, rel=0.05)
    assert (samples - resampler.resample_mean(scores, run_name="a")).to_estimate() == (0, 0, 0)


def test_grouped_videos_keep_the_interval(monkeypatch):
    monkeypatch.setattr(bootstrap, "_MAX_GROUP_COUNT", 500)
    scores = np.arange(5000) % 2
    estimate = Bootstrap(list(map(str, range(5000)))).estimate_mean(scores)
    assert estimate.upper_bound - estimate.lower_bound == pytest.approx(1.96 / 5000**0.5, rel=0.1)
