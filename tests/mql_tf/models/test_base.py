"""Tests of the model base class and the registry."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from mql_tf.errors import MqlError
from mql_tf.layers.dropout import apply_dropout
from mql_tf.models import registry
from tests import batches


def generate_inputs(model, seed=0):
    questions = [
        batches.create_random_question(np.random.default_rng(i), i % 2, 4, True) for i in range(4)
    ]
    videos = batches.create_random_videos(np.random.default_rng(seed), 2)
    return batches.create_inputs(*videos, questions, set_size=model.set_size)


@pytest.mark.parametrize("name", ["htreemn", "mql", "r_stan_mql"])
def test_question_only_model_ignores_video(name):
    dimensions = dataclasses.replace(
        batches.DIMENSIONS, tower_width=batches.DIMENSIONS.feature_width
    )
    model = batches.create_random_model(
        name, dimensions, blind=True, answer_text=True, answer_tower=True
    )
    np.testing.assert_array_equal(*(model(generate_inputs(model, seed)) for seed in (1, 2)))


def test_inner_dropout_only_in_training():
    model = batches.create_random_model("mql", inner_dropout=0.5)
    inputs = generate_inputs(model)
    np.testing.assert_array_equal(model(inputs), batches.create_random_model("mql")(inputs))
    assert np.abs(model(inputs, seed=tf.constant([1, 2], tf.int64)) - model(inputs)).max() > 1e-3


def test_frame_subsampling():
    model = batches.create_random_model("htreemn", frames=1)
    inputs = generate_inputs(model)
    for frame_mask, expect_equal in (([0, 1, 0], True), ([1, 0, 1], False)):
        masked_inputs = inputs._replace(frames=inputs.frames * np.array(frame_mask)[:, None])
        assert np.array_equal(model(masked_inputs), model(inputs)) == expect_equal


def test_dropout_statistics_and_seeding():
    ones, seed = tf.ones([301, 333]), tf.constant([1, 2], tf.int64)
    dropout_output = apply_dropout(ones, 0.3, seed, "a").numpy()
    assert (dropout_output == 0).mean() == pytest.approx(0.3, abs=0.005)
    assert dropout_output.mean() == pytest.approx(1, abs=0.01)
    np.testing.assert_array_equal(apply_dropout(ones, 0.3, seed, "a"), dropout_output)
    np.testing.assert_array_equal(
        apply_dropout(ones, 0.3, tf.constant([1, 2]), "a"), dropout_output
    )
    for other_output in (
        apply_dropout(ones, 0.3, seed, "b"),
        apply_dropout(ones, 0.3, seed + 1, "a"),
    ):
        assert (other_output.numpy() == dropout_output).mean() == pytest.approx(
            0.3**2 + 0.7**2, abs=0.01
        )


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("htreemn", {"heads": 2}, "--heads is not a setting of htreemn"),
        ("sql", {"set_size": 3}, "--set_size is always 1"),
        ("mql", {"width": 10, "heads": 4}, "must divide"),
        ("mql", {"dropout": float("nan")}, "--dropout must be from 0 to 0.99"),
        ("bert", {}, "There is no model 'bert'"),
    ],
)
def test_invalid_settings(name, settings, message):
    with pytest.raises(MqlError, match=message):
        registry.resolve_hyperparameters(name, overrides=settings)


@pytest.mark.parametrize(
    ("name", "settings", "question_count", "expected"),
    [
        ("htreemn", {}, 10_000, (256, 3)),
        ("htreemn", {}, 480, (20, 10)),
        ("mql", {"patience": 2}, 480, (4, 2)),
        ("mql", {"preset": "paper"}, 480, (16, 30)),
    ],
)
def test_small_dataset_preset(name, settings, question_count, expected):
    overrides = dict(settings)
    preset = overrides.pop("preset", "default")
    _, config = registry.resolve_hyperparameters(name, preset, overrides, question_count)
    assert (config.batch_size, config.patience) == expected
