"""Backward compatibility with the artifacts of release 0.2.0 (commit 157a239)."""

import pathlib

import numpy as np
import pytest

from mql_tf.config.features import FeatureConfig
from mql_tf.data.dataset import Dataset
from mql_tf.export.saved_model import export_model
from mql_tf.features.cache import extract_features
from mql_tf.features.store import FeatureStore
from mql_tf.runs.run import Run
from mql_tf.serving.ask import Answerer
from mql_tf.video import sampling
from mql_tf.video.discovery import find_videos
from tests import samples
from tests.released.datasets import assert_readable_without_writes
from tfrecords_builder.build import build_dataset
from trainers.evaluate import evaluate
from trainers.train import train

pytestmark = pytest.mark.slow
ARCHIVE = "format-2.tar.xz"
SETTINGS = samples.TINY_SETTINGS["htreemn"] | {
    "components": 4,
    "precision": "float32",
    "max_steps": 12,
}


def assert_same_predictions(predictions, expected):
    *_, answers, probabilities = zip(*expected, strict=True)
    assert tuple(p.prediction for p in predictions) == answers
    np.testing.assert_allclose([p.probability for p in predictions], probabilities, rtol=1e-3)


@pytest.mark.parametrize(
    ("run_directory", "data_directory"),
    [("htreemn", "data"), ("mql", "data"), ("choice_run", "choice_data")],
)
def test_predictions_are_unchanged(stored_answers, run_directory, data_directory):
    predictions = evaluate(run_directory, data_directory, "train").predictions
    assert_same_predictions(predictions, stored_answers[run_directory])


def test_features_are_reused():
    settings = FeatureConfig(frames=2, regions=2, backbone="siglip")
    extraction = extract_features(find_videos("videos"), "features", settings)
    assert (extraction.extracted_count, extraction.reused_count) == (0, 10)
    features = FeatureStore("features").read_features("clip000", frames=2, regions=2)
    assert (features.regions.shape, features.boxes.shape) == ((2, 2, 768), (2, 2, 4))
    expected = Dataset.open("data").origin.features | {"sampling": sampling.SAMPLING}
    assert FeatureStore("features").get_provenance((), ()) == expected


def test_old_and_new_exports(stored_answers):
    video, question, answer, probability = stored_answers["htreemn"][0]
    old_answerer = Answerer("export")
    new_version = export_model("htreemn", "export")
    assert new_version == "export/2"
    features = old_answerer.watch(f"features/{video}.npy")
    for answerer in (old_answerer, Answerer(new_version)):
        ((top_answer,),) = answerer.ask(features, [question], top=1)
        assert top_answer.answer == answer
        assert top_answer.probability == pytest.approx(probability, rel=1e-3)
    (ranked_answers,) = old_answerer.ask(features, [question], choices=[["red", "green", "blue"]])
    expected = [(text, pytest.approx(value, abs=0.02)) for text, value in stored_answers["choices"]]
    assert [(choice.answer, choice.probability) for choice in ranked_answers] == expected


def test_resume_matches_stored_answers(stored_answers):
    assert Run.open("unfinished").read_status().step == 1
    train("data", "htreemn", "unfinished", **SETTINGS)
    predictions = evaluate("unfinished", "data", "train").predictions
    assert_same_predictions(predictions, stored_answers["htreemn"])


def test_rebuild_preserves_splits():
    old_dataset = Dataset.open("data")
    old_ids = {split: old_dataset.get_video_ids(split) for split in old_dataset.splits}
    assert evaluate("htreemn", "data").scores["seen_videos"]["is_complete"]
    new_dataset = build_dataset(
        "data",
        "questions.csv",
        features="features",
        word_vectors="vectors.txt",
        regions=0,
        overwrite=True,
    )
    assert old_dataset.split_rule.overrides and new_dataset.split_rule == old_dataset.split_rule
    assert {split: new_dataset.get_video_ids(split) for split in new_dataset.splits} == old_ids
    assert not pathlib.Path("data/regions").exists()
    assert not evaluate("htreemn", "choice_data").scores["seen_videos"]["is_complete"]


def test_unfinished_run_resumes_from_its_own_manifest():
    expected = Run.open("unfinished").settings
    assert samples.create_job("data", "htreemn", "unfinished").run.preset is None
    assert samples.create_job("data", "htreemn", "unfinished").run.settings == expected
    assert (
        expected["width"]
        == 16
        != samples.create_job("data", "htreemn", "new").run.settings["width"]
    )


def test_dataset_is_read_without_writes():
    assert_readable_without_writes("data")
