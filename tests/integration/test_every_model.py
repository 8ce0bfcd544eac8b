"""Tests of every registered model, and of `mql compare` over all of them."""

import csv
import dataclasses
import functools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from mql_tf.data.dataset import Dataset
from mql_tf.data.pipeline import BatchingConfig, InputPipeline
from mql_tf.errors import MqlError
from mql_tf.export.manifest import ExportManifest
from mql_tf.export.saved_model import export_model
from mql_tf.models import registry
from mql_tf.runs.run import Run
from mql_tf.serving.arguments import Query
from mql_tf.serving.preprocessing import Preprocessor
from tests import batches, grounding_task, samples
from trainers.cli import compare as compare_command
from trainers.comparison.compare import compare

pytestmark = pytest.mark.slow

SETTINGS = samples.NO_REGULARIZATION | {"width": 32, "heads": 2, "feed_forward": 16, "blocks": 1}
SETTINGS |= {"normalize": False, "separation": 0.5, "precision": "float32", "warmup_steps": 0}
SETTINGS |= {"learning_rate": 0.006, "epochs": 16, "validate_every": 4, "patience": 16}
REGION_MODELS = ["mql", "sql", "san", "san_mql", "r_stan", "r_stan_mql"]
# E-SS has no attention, and SAN attends only to regions.
FRAME_ATTENTION_MODELS = [n for n in registry.MODELS if n not in ("e_ss", "san", "san_mql")]
BFLOAT16_TOLERANCE = 0.03  # Maximum relative error of the logits.


@pytest.fixture(scope="module")
def videos():
    return grounding_task.generate_videos()


@pytest.fixture(scope="module")
def data_directory(videos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("grounding")
    return grounding_task.build_grounding_dataset(directory, videos).directory


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("comparison")


@pytest.fixture(scope="module")
def comparison(data_directory, output_directory):
    return compare(
        data_directory,
        ["all"],
        output_directory,
        seeds=1,
        blind=["simple"],
        set_sizes=[],
        **SETTINGS,
    )


def read_predictions(output_directory, run_name):
    path = output_directory / f"runs/{run_name}-seed0/predictions-test.json"
    return json.loads(path.read_text())["predictions"]


@pytest.mark.parametrize("name", registry.MODELS)
def test_shapes_masking_and_serialization(name, tmp_path):
    rng = np.random.default_rng(0)
    model = batches.create_random_model(name, answer_text=True, components=3)
    questions = [
        batches.create_random_question(rng, v, n, True) for v, n in ((0, 2), (1, 6), (1, 1))
    ]
    frames, regions = batches.create_random_videos(rng, 2)
    inputs = batches.create_inputs(frames, regions, questions, set_size=model.set_size)
    batch_logits = model(inputs)
    assert batch_logits.shape == (3, batches.DIMENSIONS.answers)
    # The logits are independent of padding and of the other videos in the batch.
    single_inputs = batches.create_inputs(
        frames[:1], regions[:1], questions[:1], set_size=model.set_size
    )
    np.testing.assert_allclose(model(single_inputs)[0], batch_logits[0], atol=2e-4)
    paths = [variable.path for variable in model.weights]
    assert len(set(paths)) == len(paths)
    model.save(tmp_path / "model.keras")
    reloaded_model = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(reloaded_model(inputs), batch_logits)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


# The text tower is a skip connection from frames to logits, which would mask encoder errors.
@pytest.mark.parametrize(("name", "tower_width"), [*((n, 0) for n in registry.MODELS), ("mql", 5)])
def test_bfloat16_matches_float32(name, tower_width):
    dimensions = dataclasses.replace(batches.DIMENSIONS, tower_width=tower_width)
    rng = np.random.default_rng(0)
    config, _ = registry.resolve_hyperparameters(name, overrides={"width": 32})
    float32_model, bfloat16_model = (
        registry.get_model_class(name)(config, dimensions, p) for p in ("float32", "bfloat16")
    )
    batches.randomize_weights(bfloat16_model, rng)
    for variable, source in zip(float32_model.weights, bfloat16_model.weights, strict=True):
        variable.assign(tf.cast(source.value, tf.float32))
    questions = [batches.create_random_question(rng, video, 3, True) for video in range(8)]
    frames, regions = batches.create_random_videos(rng, len(questions))
    # A per-video offset, so that pooling does not average the features to zero.
    video_offsets = 2 * rng.normal(size=frames[:, :1].shape)
    frames, regions = frames + video_offsets, regions + video_offsets[:, None]
    inputs = batches.create_inputs(frames, regions, questions, set_size=float32_model.set_size)
    # Balances the modalities: in MQL's blocks, the video's tokens outnumber the question's.
    inputs = inputs._replace(words=inputs.words * (3 if name in ("mql", "sql") else 0.5))
    expected = float32_model(inputs)
    assert 0 < compute_relative_error(bfloat16_model(inputs), expected) < BFLOAT16_TOLERANCE

    # SAN takes its frames as regions, so both are zeroed.
    zero_frames = inputs._replace(frames=0 * inputs.frames, regions=0 * inputs.regions)
    zero_words = inputs._replace(words=0 * inputs.words)
    for ablated_inputs in (zero_frames, zero_words):
        assert (
            compute_relative_error(bfloat16_model(ablated_inputs), expected)
            > 3 * BFLOAT16_TOLERANCE
        )


def compute_accuracies(output_directory, run_name, videos):
    """Returns the test accuracy on frame questions, and the test accuracy on region questions."""
    rows = read_predictions(output_directory, run_name)
    questions = [videos[row["video"]].questions[row["question"]] for row in rows]
    is_correct = np.array(
        [r["prediction"] == q.answer for r, q in zip(rows, questions, strict=True)]
    )
    is_region_question = np.array([question.frame_index is None for question in questions])
    return is_correct[~is_region_question].mean(), is_correct[is_region_question].mean()


@pytest.mark.parametrize("name", registry.MODELS)
def test_learns_grounding_task(comparison, output_directory, videos, name):
    frame_accuracy, region_accuracy = compute_accuracies(output_directory, name, videos)
    # Without frame selection, predicting the video's most frequent color has 59% accuracy.
    assert frame_accuracy >= 0.85
    if name in REGION_MODELS:
        assert region_accuracy >= 0.85
    else:
        assert region_accuracy < 0.55


def test_question_only_baseline_accuracy(comparison, output_directory, videos):
    accuracies = compute_accuracies(output_directory, "simple-blind", videos)
    assert accuracies == pytest.approx((1 / 3, 1 / 3), abs=0.2)


@pytest.fixture(scope="module")
def get_attention(comparison, data_directory, output_directory, videos):
    """Returns a function from a model's name to (question, attention) pairs of the test split."""

    @functools.cache
    def compute_attention(name):
        model = Run.open(output_directory / f"runs/{name}-seed0").load_model()
        rows = read_predictions(output_directory, name)
        batching = BatchingConfig(
            sets_per_batch=len(rows),
            questions_per_video=len(rows),
            set_size=model.set_size,
            use_regions=bool(model.region_count),
            companion_rule=model.companion_rule,
        )
        pipeline = InputPipeline(Dataset.open(data_directory), "test", batching)
        inputs, targets = pipeline.load_batch(np.int64(0))
        attention = {
            input_type: x.numpy()
            for input_type, x in model(inputs, return_outputs=True).attention.items()
        }
        return [
            (
                videos[rows[row_index]["video"]].questions[rows[row_index]["question"]],
                {input_type: weights[index] for input_type, weights in attention.items()},
            )
            for index, row_index in enumerate(targets.question_indices.numpy())
        ]

    return compute_attention


@pytest.mark.parametrize("name", FRAME_ATTENTION_MODELS)
def test_attends_to_target_frame(get_attention, name):
    fractions = []
    for question, attention in get_attention(name):
        if question.frame_index is None:
            continue
        weights = attention["frames"]  # [rows, frames]; a row is a word, a node or a step.
        if name in ("mql", "sql"):  # Region 0's token duplicates the frame's feature.
            weights = weights + attention["regions"][:, 0]
        fractions.append(weights[:, question.frame_index] / np.maximum(weights.sum(1), 1e-9))
    assert np.mean(fractions, 0).max() > 2 / grounding_task.FRAME_COUNT  # Twice the uniform weight.


@pytest.mark.parametrize("name", REGION_MODELS)
def test_attends_to_target_region(get_attention, name):
    frame_indices = range(grounding_task.FRAME_COUNT)
    fractions = [
        attention["regions"][frame_indices, question.region_indices].sum()
        / attention["regions"].sum()
        for question, attention in get_attention(name)
        if question.frame_index is None
    ]
    # SAN reports only its second hop, which can be near-uniform if hop 1 attends to the target.
    multiple_of_uniform = 1.2 if name.startswith("san") else 2
    assert np.mean(fractions) > multiple_of_uniform / grounding_task.REGION_COUNT


@pytest.mark.parametrize("name", registry.MODELS)
def test_c_api_export_matches_evaluation(
    comparison, output_directory, videos, c_loader, tmp_path, name
):
    export_directory = export_model(output_directory / f"runs/{name}-seed0", tmp_path)
    predictions = read_predictions(output_directory, name)
    preprocessor = Preprocessor(ExportManifest.read(export_directory))
    for video in sorted({row["video"] for row in predictions})[:4]:
        rows = [row for row in predictions if row["video"] == video]
        questions, features = [row["question"] for row in rows], videos[video].features
        queries = preprocessor.parse_queries([Query(features, questions)])
        request = preprocessor.create_inputs(queries)
        response = c_loader.predict(export_directory, "serving_default", request)
        top_answers = [answers[0] for answers in response["answers"][0]]
        assert top_answers == [row["prediction"] for row in rows]
        probabilities = [row["probability"] for row in rows]
        np.testing.assert_allclose(
            np.array(response["probabilities"])[0, :, 0], probabilities, 1e-3
        )


def test_tables_match_predictions(comparison, output_directory):
    with open(output_directory / "test/tables/overall.csv", newline="") as file:
        rows = {row["Model"]: row for row in csv.DictReader(file)}
    assert {*registry.MODELS, "most frequent answer", "mql, M-S", "simple, blind"} < rows.keys()
    companion_cells = [row["Companions seen"] for row in rows.values()]
    assert companion_cells == ["no"] * (len(rows) - 4) + ["yes"] * 4
    predictions = read_predictions(output_directory, "simple-blind")
    accuracy = np.mean([p["prediction"] in p["answers"] for p in predictions])
    assert float(rows["simple, blind"]["Accuracy"]) == pytest.approx(100 * accuracy, abs=1e-3)
    # Two LSTMs of 16 units and one of 32, attention, the fusion layer, and the answer-text head.
    lstm_parameter_count = 2 * 64 * (13 + 16 + 1) + 128 * (24 + 32 + 1)
    parameter_count = lstm_parameter_count + 32 * 66 + 32 * 65 + 33 * (6 + 24)
    assert int(rows["simple"]["Weights"]) == parameter_count
    report = (output_directory / "test/report.md").read_text()
    assert "| simple | no | simple, blind | no |" in report
    for figure in ("accuracy_by_length", "learning_curves"):
        assert f"(figures/{figure}.svg)" in report
        assert (output_directory / f"test/figures/{figure}.pdf").read_bytes().startswith(b"%PDF")


def test_compare_reuses_only_matching_runs(comparison, data_directory, output_directory, capsys):
    modification_times = {
        path: path.stat().st_mtime_ns for path in output_directory.glob("runs/*/*")
    }
    (output_directory / "test/tables/companions.md").write_text("stale")
    flags = {
        "data": data_directory,
        "out": output_directory,
        "models": "MQL, simple",
        "seeds": 1,
        "blind": "none",
    }
    arguments = samples.format_flags(flags | SETTINGS | {"set_sizes": "none"})
    compare_command.run_command(**compare_command.COMMAND.parse_arguments(arguments)[1])
    assert "mql, M-S" in capsys.readouterr().out
    assert modification_times == {
        path: path.stat().st_mtime_ns for path in output_directory.glob("runs/*/*")
    }
    assert not (output_directory / "test/tables/companions.md").exists()
    with pytest.raises(MqlError, match="other settings. It has:\n  epochs: 16, not 17"):
        compare(data_directory, ["mql"], output_directory, **SETTINGS | {"epochs": 17})
    with pytest.raises(MqlError, match="--heads is not a setting"):
        compare(data_directory, ["simple"], output_directory, heads=2)
