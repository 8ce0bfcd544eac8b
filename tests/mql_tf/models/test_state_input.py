"""Tests how the models take BLIP-VQA's question states."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf

from mql_tf.errors import MqlError
from mql_tf.models import presets, registry
from tests import batches
from tests.references.common import get_weights

DIMENSIONS = dataclasses.replace(batches.DIMENSIONS, state_width=3)


def create_model(name, **settings):
    return batches.create_random_model(name, DIMENSIONS, use_states=True, **settings)


def generate_inputs(set_size=1, video_count=2):
    rng = np.random.default_rng(0)
    inputs, _ = batches.create_random_batch(rng, [2] * video_count, set_size=set_size)
    return batches.add_random_states(rng, inputs, DIMENSIONS.state_width)


def scale_variants(inputs, scales):
    """Scales the states with the video by `scales[0]`, and those without it by `scales[1]`."""
    scales = tf.constant(scales, tf.float32)[:, None]
    word_states = inputs.word_states.with_values(inputs.word_states.values * scales)
    return inputs._replace(word_states=word_states, answer_states=inputs.answer_states * scales)


@pytest.mark.parametrize("name", registry.MODELS)
def test_states_are_added_to_the_words(name):
    model, plain_model = create_model(name), batches.create_random_model(name, DIMENSIONS)
    weights = {variable.path: variable for variable in model.weights}
    for variable in plain_model.weights:
        variable.assign(weights[variable.path])
    inputs, w = generate_inputs(model.set_size), get_weights(model.state_input)
    mean, scale, kernel, bias = (
        next(value for path, value in w.items() if path.endswith(suffix))
        for suffix in ("mean", "scale", "kernel", "bias")
    )
    terms = (inputs.word_states.values[:, 0].numpy() - mean) * scale @ kernel + bias
    words = inputs.words.with_values(inputs.words.values + terms.astype(np.float32))
    expected = plain_model(inputs._replace(words=words))
    np.testing.assert_allclose(model(inputs), expected, atol=1e-4)
    assert np.abs(plain_model(inputs) - expected).max() > 1e-3


@pytest.mark.parametrize(("blind", "unused_scales"), [(False, [1, 0]), (True, [0, 1])])
def test_only_one_variant_is_used(blind, unused_scales):
    model, inputs = create_model("simple", blind=blind, answer_text=True), generate_inputs()
    np.testing.assert_array_equal(model(scale_variants(inputs, unused_scales)), model(inputs))
    assert np.abs(model(scale_variants(inputs, unused_scales[::-1])) - model(inputs)).max() > 0.01


def test_modality_dropout_replaces_the_states_of_masked_videos():
    model = create_model("simple", video_dropout=0.5, answer_text=True)
    inputs, seed = generate_inputs(video_count=8), tf.constant([1, 2], tf.int64)

    def find_changed_questions(changed_inputs):
        return np.abs(model(changed_inputs, seed=seed) - model(inputs, seed=seed)).max(1) > 0

    has_video = find_changed_questions(inputs._replace(frames=2 * inputs.frames))
    assert 0 < has_video.mean() < 1
    for scales, expected in (([0, 1], has_video), ([1, 0], ~has_video)):
        actual = find_changed_questions(scale_variants(inputs, scales))
        np.testing.assert_array_equal(actual, expected)


def test_keras_file_keeps_the_state_weights(tmp_path):
    model, inputs = create_model("simple", answer_text=True), generate_inputs()
    model.save(tmp_path / "model.keras")
    reloaded_model = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(reloaded_model(inputs), model(inputs))


def test_frames_cannot_be_subsampled():
    with pytest.raises(MqlError, match="--frames is 2, but .* states are computed from all 3"):
        create_model("simple", frames=2)


@pytest.mark.parametrize("blind", [False, True])
def test_adapt_standardizes_the_used_variant(blind):
    layer = create_model("simple", blind=blind).state_input
    states = np.random.default_rng(0).normal([[5], [-2]], [[3], [0.5]], (200, 2, 3))
    layer.adapt(states)
    standardized_states = (states[:, int(blind)] - layer.mean.numpy()) * layer.scale.numpy()
    np.testing.assert_allclose(standardized_states.mean(0), 0, atol=1e-6)
    np.testing.assert_allclose(standardized_states.std(0), 0.03, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "preset", "overrides", "expected"),
    [
        ("htreemn", "default", {}, presets.STATE_OVERRIDES["dropout"]),
        ("htreemn", "default", {"dropout": 0.05}, 0.05),
        ("htreemn", "default", {"use_states": False}, 0.3),
        ("htreemn", "paper", {}, 0.0),
        ("mql", "default", {}, 0.1),
    ],
)
def test_state_overrides(name, preset, overrides, expected):
    config, _ = registry.resolve_hyperparameters(name, preset, overrides, has_states=True)
    assert config.dropout == expected


@pytest.mark.parametrize("name", registry.MODELS)
def test_only_the_default_preset_uses_states(name):
    for preset in ("default", "paper"):
        config, _ = registry.resolve_hyperparameters(name, preset, has_states=True)
        assert config.use_states == (preset == "default")
