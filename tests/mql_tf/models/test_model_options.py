"""Tests the input and initialization options, gradient flow, and the `paper` presets."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from mql_tf.models import registry
from tests import batches

SEED = (1, 2)
TOWER_DIMENSIONS = dataclasses.replace(
    batches.DIMENSIONS, tower_width=batches.DIMENSIONS.feature_width
)
REGION_MODELS = ["mql", "sql", "san", "san_mql", "r_stan", "r_stan_mql"]
HTREEMN_PAPER_MODELS = ["htreemn", "htreemn_noh", "treemn", "simple", "e_sa", "e_ss"]
MQL_PAPER_MODELS = [*REGION_MODELS, "mlan", "mlan_mql"]


def generate_inputs(video_count, set_size=1):
    """Returns inputs with one question of four visual words per video."""
    rng = np.random.default_rng(0)
    questions = [
        batches.create_random_question(rng, video, 4, True) for video in range(video_count)
    ]
    return batches.create_inputs(
        *batches.create_random_videos(rng, video_count), questions, set_size=set_size
    )


def compute_logits(model, inputs, seed=None):
    return model(inputs, seed=seed and tf.constant(seed, tf.int64)).numpy()


def capture_encoder_inputs(inputs, seed, **settings):
    """Returns the encoder inputs of a SAN model with `settings`, by field name."""
    model, captured_inputs = batches.create_random_model("san", **settings), []
    encode_targets = model.encode_targets
    model.encode_targets = lambda prepared_inputs, seed: (
        captured_inputs.append(prepared_inputs) or encode_targets(prepared_inputs, seed)
    )
    compute_logits(model, inputs, seed)
    return get_arrays(*captured_inputs)


def get_arrays(inputs):
    tensors = {"frames": inputs.frames, "regions": inputs.regions, "words": inputs.words.values}
    return {name: tensor.numpy() for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def large_inputs():
    return generate_inputs(400)


@pytest.mark.parametrize(
    ("option", "fields"), [("feature_dropout", {"frames", "regions"}), ("word_dropout", {"words"})]
)
def test_input_dropout(large_inputs, option, fields):
    actual = capture_encoder_inputs(large_inputs, SEED, **{option: 0.2})
    for field, original_array in get_arrays(large_inputs).items():
        if field not in fields:
            np.testing.assert_array_equal(actual[field], original_array)
            continue
        keep_mask = actual[field] != 0
        np.testing.assert_allclose(
            actual[field][keep_mask], original_array[keep_mask] / 0.8, rtol=1e-6
        )
        assert keep_mask.mean() == pytest.approx(0.8, abs=0.02)
        # The mask is independent for each component of a vector.
        assert keep_mask.all(-1).mean() == pytest.approx(0.8 ** original_array.shape[-1], abs=0.05)


def test_feature_noise(large_inputs):
    original_arrays = get_arrays(large_inputs)
    actual = capture_encoder_inputs(large_inputs, SEED, feature_noise=0.5)
    noise = (actual["frames"] - original_arrays["frames"])[:, 0]  # [videos, feature_width]
    assert noise.mean() == pytest.approx(0, abs=0.04)
    np.testing.assert_allclose(np.cov(noise.T), 0.5**2 * np.eye(noise.shape[1]), atol=0.06)
    # One noise vector per video is added to all of its frames and regions.
    np.testing.assert_allclose(
        actual["frames"], original_arrays["frames"] + noise[:, None], atol=1e-5
    )
    expected_regions = original_arrays["regions"] + noise[:, None, None]
    np.testing.assert_allclose(actual["regions"], expected_regions, atol=1e-5)
    np.testing.assert_array_equal(actual["words"], original_arrays["words"])


def test_video_dropout(large_inputs):
    original_arrays = get_arrays(large_inputs)
    actual = capture_encoder_inputs(large_inputs, SEED, video_dropout=0.3)
    keep_mask = actual["frames"].any((1, 2))
    assert keep_mask.mean() == pytest.approx(0.7, abs=0.07)
    for field in ("frames", "regions"):
        np.testing.assert_array_equal(actual[field][keep_mask], original_arrays[field][keep_mask])
        np.testing.assert_array_equal(actual[field][~keep_mask], 0)
    np.testing.assert_array_equal(actual["words"], original_arrays["words"])


@pytest.mark.parametrize(
    ("option", "field"),
    [
        ("video_dropout", "frames"),
        ("feature_noise", "frames"),
        ("feature_dropout", "frames"),
        ("word_dropout", "words"),
    ],
)
def test_regularization_depends_on_seed(option, field):
    inputs = generate_inputs(16)
    inference_array, first_array, repeated_array, second_array = (
        capture_encoder_inputs(inputs, seed, **{option: 0.5})[field]
        for seed in (None, SEED, SEED, (1, 3))
    )
    np.testing.assert_array_equal(inference_array, get_arrays(inputs)[field])
    np.testing.assert_array_equal(first_array, repeated_array)
    assert not np.array_equal(first_array, second_array)


@pytest.mark.parametrize(
    "name", ["san", *(pytest.param(name, marks=pytest.mark.slow) for name in ("htreemn", "mql"))]
)
def test_dropped_video_matches_question_only(name):
    settings = {"answer_text": True, "answer_tower": True, "components": 3, "feature_noise": 0.5}
    model, question_only_model, baseline_model = (
        batches.create_random_model(name, TOWER_DIMENSIONS, **settings | overrides)
        for overrides in ({"video_dropout": 0.5}, {"blind": True}, {})
    )
    inputs = generate_inputs(12, model.set_size)
    frames = model.video_input(inputs.frames, role="frames", seed=tf.constant(SEED, tf.int64))
    keep_mask = frames.numpy().any((1, 2))
    assert 0 < keep_mask.sum() < len(keep_mask)
    actual, blind_logits, base_logits = (
        compute_logits(m, inputs, SEED) for m in (model, question_only_model, baseline_model)
    )
    assert np.abs(base_logits - blind_logits).max(1).min() > 1e-3
    np.testing.assert_array_equal(actual, np.where(keep_mask[:, None], base_logits, blind_logits))


def test_normalize():
    inputs = generate_inputs(2)
    inputs = inputs._replace(frames=inputs.frames * np.array([1, 100, 0])[:, None])
    original_arrays = get_arrays(inputs)
    actual = capture_encoder_inputs(inputs, None, normalize=True)
    for field in ("frames", "regions"):
        norms = np.linalg.norm(original_arrays[field], axis=-1, keepdims=True)
        expected = 16 * original_arrays[field] / np.where(norms > 0, norms, 1)
        np.testing.assert_allclose(actual[field], expected, rtol=1e-5)
    np.testing.assert_array_equal(actual["words"], original_arrays["words"])


@pytest.mark.parametrize(
    ("carry", "w_b_scale", "w_a1_scale"), [(0.0, 1.0, 1.0), (0.3, 0.2, 0.1), (0.6, 0.2, 0.1)]
)
def test_carry_initialization(carry, w_b_scale, w_a1_scale):
    width = 64
    config, _ = registry.resolve_hyperparameters(
        "htreemn", "paper", {"width": width, "carry": carry}
    )
    tree = registry.get_model_class("htreemn")(config, batches.DIMENSIONS).tree
    glorot_limit = np.sqrt(6 / (2 * width))
    for layer, diagonal, scale in (
        (tree.w_b1, carry, w_b_scale),
        (tree.w_b2, carry, w_b_scale),
        (tree.w_a1, 0, w_a1_scale),
        (tree.w_a2, 0, 1),
    ):
        noise = layer.kernel.numpy() - diagonal * np.eye(width)
        assert np.abs(noise).max() == pytest.approx(scale * glorot_limit, rel=0.01), layer.name


@pytest.mark.parametrize(
    "name", [n if n == "san" else pytest.param(n, marks=pytest.mark.slow) for n in REGION_MODELS]
)
def test_use_regions(name):
    region_model, frame_model = (
        batches.create_random_model(name, use_regions=use_regions) for use_regions in (True, False)
    )
    no_region_model = batches.create_random_model(
        name, dataclasses.replace(batches.DIMENSIONS, regions=0)
    )
    inputs = generate_inputs(2, region_model.set_size)
    expected = compute_logits(no_region_model, inputs._replace(regions=inputs.regions[:, :, :0]))
    np.testing.assert_array_equal(compute_logits(frame_model, inputs), expected)
    with tf.GradientTape() as tape:
        tape.watch(inputs.regions)
        logits = region_model(inputs)[0]
    gradient = tape.gradient(logits, inputs.regions, unconnected_gradients="zero")
    # The first question depends on every region of its own video, and on none of video 1.
    is_used = tf.convert_to_tensor(gradient).numpy().any(-1)  # [videos, frames, regions]
    assert is_used[0].all() and not is_used[1].any()


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["paper", "default"])
@pytest.mark.parametrize("name", registry.MODELS)
def test_every_weight_has_gradient(name, preset):
    config, _ = registry.resolve_hyperparameters(name, preset, batches.get_small_sizes(name))
    model, rng = registry.get_model_class(name)(config, TOWER_DIMENSIONS), np.random.default_rng(0)
    batches.randomize_weights(model, rng)
    # One verbal phrase and one visual phrase under the root, so that every tree weight is used.
    questions = [
        dataclasses.replace(
            batches.create_random_question(rng, video, 4, tree=[[0, 1], [2, 3]]),
            visual=[False, False, False, True],
        )
        for video in (0, 0, 1, 1)
    ]
    sets = [[0, 1], [2, 3]] if model.set_size > 1 else None
    inputs = batches.create_inputs(
        *batches.create_random_videos(rng, 2), questions, sets, model.set_size
    )
    with tf.GradientTape() as tape:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits([0, 1, 2, 3], model(inputs))
    gradients = tape.gradient(losses, model.trainable_variables)
    magnitudes = {
        variable.path: 0 if gradient is None else np.abs(tf.convert_to_tensor(gradient)).max()
        for variable, gradient in zip(model.trainable_variables, gradients, strict=True)
    }
    # A gradient that is zero analytically can still have float32 rounding error.
    assert magnitudes and {path: m for path, m in magnitudes.items() if not m > 1e-6} == {}


# The values that disable the options that neither paper defines.
EXTENSIONS_DISABLED = {
    **dict.fromkeys(("feature_dropout", "video_dropout", "word_dropout", "feature_noise"), 0),
    **dict.fromkeys(("normalize", "answer_text", "answer_tower", "blind"), False),
    **dict.fromkeys(("warmup_steps", "weight_decay", "label_smoothing", "averaging"), 0),
    **dict.fromkeys(("components", "frames", "max_steps"), 0),
    **dict.fromkeys(("accumulate", "questions_per_video", "validate_every"), 1),
}


def assert_paper_preset(name, expected):
    model_config, train_config = registry.resolve_hyperparameters(
        name, "paper", training_question_count=100
    )
    settings = dataclasses.asdict(model_config) | dataclasses.asdict(train_config)
    expected = EXTENSIONS_DISABLED | expected
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.parametrize("name", HTREEMN_PAPER_MODELS)
def test_htreemn_paper_preset(name):
    """Checks the values in the paper's training details, which use no dropout."""
    expected = {"width": 1024, "learning_rate": 1e-4, "batch_size": 64, "clip_norm": 10}
    expected |= {"patience": 10, "dropout": 0}
    if "treemn" in name:
        expected |= {"word_context": False, "carry": 0}
    assert_paper_preset(name, expected)


@pytest.mark.parametrize("name", MQL_PAPER_MODELS)
def test_mql_paper_preset(name):
    """Checks Fig. 2 and "Compared Approaches": 30 epochs, no early stopping, no clipping.

    The paper has dropout layers but gives no rate; 0.1 is that of Vaswani et al. (2017).
    """
    expected = {"width": 1024, "learning_rate": 1e-4, "batch_size": 16, "clip_norm": 0}
    expected |= {"epochs": 30, "patience": 30, "dropout": 0.1}
    if name in ("mql", "sql"):
        expected |= {"blocks": 6, "heads": 8, "feed_forward": 4096, "readout": "concat"}
        expected |= {"inner_dropout": 0, "set_size": 1}
    if name.endswith("mql"):
        expected |= {"set_size": 5, "companions": "similar", "separation": 0, "padding": "zero"}
    if name in REGION_MODELS:
        expected |= {"use_regions": True}
    assert_paper_preset(name, expected)


def test_paper_presets_cover_all_models():
    assert sorted(HTREEMN_PAPER_MODELS + MQL_PAPER_MODELS) == sorted(registry.MODELS)
