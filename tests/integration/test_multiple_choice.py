"""End-to-end multiple-choice tests, from annotations and backbone features to an export."""

import random

import numpy as np
import pytest
import tensorflow_datasets as tfds

from mql_tf.config.features import FeatureConfig
from mql_tf.errors import MqlError
from mql_tf.export.saved_model import export_model
from mql_tf.features import cache, extractor
from mql_tf.io import files
from mql_tf.runs.predictions import predict_most_frequent_answer
from mql_tf.serving.ask import Answerer
from mql_tf.text import answers
from tests import samples
from tests.fast_model import MeanPooling
from tfrecords_builder.build import build_dataset
from trainers.evaluate import evaluate
from trainers.train import train

pytestmark = pytest.mark.slow
TRAIN_ANSWERS = ["dog", "red car", "pizza", "guitar", "beach"]
TEST_ANSWERS = ["snow", "bicycle", "baby"]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Builds a dataset in which a video's features are its answer's text embedding plus noise."""
    directory, rng = tmp_path_factory.mktemp("choices"), random.Random(0)
    texts = TRAIN_ANSWERS + TEST_ANSWERS
    vectors = dict(zip(texts, answers.AnswerEmbedder("siglip").embed_texts(texts), strict=True))
    provenance = extractor.get_provenance(FeatureConfig(frames=2, backbone="siglip"))
    manifest = {"format_version": 1, "provenance": provenance, "finished": True}
    files.write_json(directory / "features" / cache.MANIFEST_NAME, manifest)
    for split, split_answers, video_count in (
        ("train", TRAIN_ANSWERS, 60),
        ("test", TEST_ANSWERS, 12),
    ):
        rows = []
        for index in range(video_count):
            choices = rng.sample(split_answers, rng.choice([2, 3]))
            rows.append(
                [f"{split}{index}", "what is shown?", "|".join(choices), rng.choice(choices)]
            )
            noise = np.random.default_rng(index).normal(0, 0.002, (2, 768))
            np.save(directory / f"features/{split}{index}.npy", vectors[rows[-1][-1]] + noise)
        samples.write_table(
            directory / f"{split}.csv", rows, ("video", "question", "choices", "answer")
        )
    word_vectors_path = samples.write_word_vectors(
        directory / "v.txt", ["what is shown", *TRAIN_ANSWERS, *TEST_ANSWERS]
    )
    tables = {split: directory / f"{split}.csv" for split in ("train", "test")}
    return build_dataset(
        directory / "data",
        **tables,
        features=directory / "features",
        word_vectors=word_vectors_path,
    )


def test_text_tower_scores_unseen_answers(dataset, tmp_path):
    settings = {"width": 16, "batch_size": 16, "components": 4, "precision": "float32"}
    run = train(dataset.directory, MeanPooling, tmp_path / "run", **settings, max_steps=8)
    result = evaluate(run.directory, dataset.directory)
    assert result.scores["multiple_choice"] and result.scores["accuracy"] == 1
    assert not all(p.correct for p in predict_most_frequent_answer(dataset, "test"))

    answerer = Answerer(export_model(run.directory, tmp_path / "export"))
    videos = dataset.read_questions("test", ["choices"])
    for prediction, (video, (row,)) in zip(result.predictions[:3], videos, strict=False):
        features = answerer.watch(f"{dataset.directory}/../features/{video}.npy")
        ((top_answer, *other_answers),) = answerer.ask(
            features, ["what is shown"], choices=[row["choices"]]
        )
        assert (top_answer.answer, len(other_answers) + 1) == (
            prediction.prediction,
            len(row["choices"]),
        )
        assert top_answer.probability == pytest.approx(prediction.probability, abs=0.02)


def test_tfds_reads_choices(dataset):
    records = tfds.builder_from_directory(dataset.directory).as_dataset(split="test")
    record = next(iter(records))["questions"]
    assert record["choices"][0][record["labels"][0][0]] == record["answers"][0][0]
    assert record["choice_vectors"][0].shape[-1] == 24 + 768


def test_rejects_incompatible_model_and_mixed_tables(dataset, tmp_path):
    with pytest.raises(MqlError, match="multiple choice, which needs a model with --answer_text"):
        train(dataset.directory, "simple", tmp_path / "run", preset="paper")
    open_ended_table = samples.write_table(
        tmp_path / "open.csv", [("test0", "what is shown", "snow")]
    )
    with pytest.raises(MqlError, match="multiple choice and some are not"):
        build_dataset(
            tmp_path / "mixed",
            f"{dataset.directory}/../train.csv",
            open_ended_table,
            features=f"{dataset.directory}/../features",
        )
