"""End-to-end tests of `--backbone blip`, from image files to an export."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

import mql_tf
from mql_tf.errors import MqlError
from mql_tf.export.saved_model import export_model
from mql_tf.features import cache
from mql_tf.models import calibration
from mql_tf.runs.predictions import predict_zero_shot
from mql_tf.serving.ask import Answerer
from tests import samples
from tests.fast_model import MeanPooling
from tests.references.make_pretrained import (
    ANSWER_TOKENS,
    OUTPUTS,
    STATE_QUESTION,
    create_test_images,
)
from tfrecords_builder.build import build_dataset
from trainers.comparison.compare import compare

pytestmark = pytest.mark.slow
EXPECTED = np.load(OUTPUTS)
QUESTIONS = [STATE_QUESTION, "which color does the big round object in the picture have"]
SETTINGS = {"width": 8, "components": 2, "max_steps": 2, "precision": "float32"}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("blip")


@pytest.fixture(scope="module")
def dataset(directory):
    """Builds a dataset of three discs, each named after its color."""
    (directory / "videos").mkdir()
    for shift, color in enumerate(ANSWER_TOKENS):
        image = np.roll(create_test_images(384)[1], shift, -1)
        Image.fromarray(image).save(directory / f"videos/{color}.png")
    rows = [(color, question, color) for color in ANSWER_TOKENS for question in QUESTIONS]
    table = samples.write_table(directory / "questions.csv", rows)
    vectors = samples.write_word_vectors(directory / "v.txt", [*QUESTIONS, *ANSWER_TOKENS])
    return build_dataset(
        directory / "data",
        table,
        table,
        videos=directory / "videos",
        backbone="blip",
        word_vectors=vectors,
        precision="float32",
    )


@pytest.fixture(scope="module")
def comparison(dataset, directory):
    return compare(
        dataset.directory, [MeanPooling], directory / "out", seeds=1, split="val", **SETTINGS
    )


@pytest.fixture(scope="module")
def records(dataset):
    examples = tfds.builder_from_directory(dataset.directory).as_dataset(split="val")
    return {example["video"].numpy().decode(): example["questions"] for example in examples}


def test_stored_states_match_transformers(dataset, records):
    states = EXPECTED["blip_states"].astype(np.float32)  # [CLS], 4 words, 3 wordpieces, ?, [SEP]
    expected = [*states[1:5], states[5:8].mean(0)]
    np.testing.assert_allclose(records["red"]["word_states"][0], expected, atol=0.02)
    labels = list(map(dataset.origin.answers.index, ANSWER_TOKENS))
    weights = dataset.read_answer_vectors()[labels, -2 * 768 : -768].astype(np.float32)
    answer_states = tf.cast(records["red"]["answer_state"][0], tf.float32).numpy()
    # The tolerance covers the output bias, which the reference includes.
    np.testing.assert_allclose(answer_states @ weights.T, EXPECTED["blip_logits"], atol=0.15)


def test_question_only_states_are_equal_across_videos(records):
    for name in ("word_states", "answer_state"):
        red, blue = (records[color][name][1].numpy() for color in ("red", "blue"))
        np.testing.assert_array_equal(red[..., 1, :], blue[..., 1, :])
        assert np.abs(red[..., 0, :] - blue[..., 0, :]).max() > 0.1


def test_comparison_has_zero_shot_row(comparison, directory):
    accuracies = {name: x.average_over_seeds().mean() for name, x in comparison.results.items()}
    assert accuracies["BLIP-VQA, zero-shot"] == accuracies["MeanPooling"] == 100
    assert accuracies["MeanPooling, blind"] == pytest.approx(100 / 3)
    assert "BLIP-VQA, zero-shot" in (directory / "out/val/tables/overall.csv").read_text()


@pytest.fixture(scope="module")
def create_answerer(dataset, tmp_path_factory):
    """Returns a function that exports an untrained model whose logits depend on `word_states`."""

    def export_random_model(blind):
        model = mql_tf.create_model(MeanPooling, dataset.directory, width=8, blind=blind)
        kernel = model.state_input.dense.kernel
        kernel.assign(np.random.default_rng(0).normal(0, 3, kernel.shape))
        answerer = Answerer(export_model(model, tmp_path_factory.mktemp("export")))
        answerer.load_model()
        return model, answerer

    return export_random_model


@pytest.mark.parametrize("blind", [False, True])
def test_export_matches_builder(dataset, directory, records, create_answerer, blind):
    model, answerer = create_answerer(blind)
    batches = mql_tf.load_dataset(dataset.directory, "val", model)
    logits = model.predict(batches, verbose=0)
    expected = calibration.compute_probabilities(logits, model.metadata.label_smoothing, 1.0)
    for color in ("red", "blue"):
        video = answerer.watch(directory / f"videos/{color}.png")
        request = answerer.request(video, QUESTIONS)
        stored_states = records[color]["word_states"].to_tensor()[:, :, int(blind)]
        np.testing.assert_allclose(request["word_states"][0], stored_states, atol=0.02)
        start = len(QUESTIONS) * list(records).index(color)
        for answers, row in zip(answerer.ask(video, QUESTIONS), expected[start:], strict=False):
            actual = {answer.answer: answer.probability for answer in answers}
            np.testing.assert_allclose([actual[x] for x in dataset.origin.answers], row, atol=0.02)
    if blind:
        return
    # Neither choice is a training answer.
    [answers] = answerer.ask(video, ["is the ball blue"], choices=[["no", "yes"]])
    assert answers[0].answer == "yes"
    with pytest.raises(MqlError, match="requires patches, which .*red.npy lacks"):
        answerer.watch(directory / "data/features/red.npy")
    states = request["word_states"]
    for invalid_states in (states[:, :, :-1], np.concatenate([states[:, :, :1], states], 2)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="one row for each token"):
            answerer._backend.call_signature(
                "serving_default", request | {"word_states": invalid_states}
            )
    model.state_input.dense.kernel.assign(0 * model.state_input.dense.kernel)
    assert np.abs(model.predict(batches, verbose=0) - logits).max() > 0.5


@pytest.mark.usefixtures("dataset")
def test_choices_are_scored_without_training(directory, tmp_path):
    rows = [
        (color, "what color is it", "|".join(f"a {x} disc" for x in choices), f"a {color} disc")
        for color, choices in (("red", ["blue", "red"]), ("blue", ANSWER_TOKENS))
    ]
    table = samples.write_table(
        tmp_path / "choices.csv", rows, ("video", "question", "choices", "answer")
    )
    paths = {"features": directory / "data/features", "word_vectors": directory / "v.txt"}
    dataset = build_dataset(tmp_path / "data", table, table, **paths, frames=1)
    assert [p.correct for p in predict_zero_shot(dataset, "val")] == [True, True]


@pytest.mark.usefixtures("dataset")
def test_invalid_patches_are_reported(directory, tmp_path):
    features = shutil.copytree(directory / "data/features", tmp_path / "features")
    tf.io.gfile.remove(cache.get_patches_path(features, "green"))
    np.save(cache.get_patches_path(features, "red"), np.zeros((2, 577, 768), np.float16))
    paths = {"features": features, "word_vectors": directory / "v.txt"}
    with pytest.raises(MqlError, match=r"green\.patches\.npy") as error:
        build_dataset(tmp_path / "data", directory / "questions.csv", **paths)
    assert "expected float16 of shape [4, 577, 768]" in str(error.value)
