import csv
import dataclasses
import itertools
import random

import numpy as np
import pytest

from mql_tf.errors import MqlError
from mql_tf.metrics import wups
from mql_tf.metrics.scores import Prediction, compute_scores
from mql_tf.metrics.wups import compute_wups
from tests import samples
from trainers.evaluate import evaluate
from trainers.reports.predictions import write_predictions
from trainers.reports.text import format_scores

CORRECT_PREDICTION = Prediction("1", "v", "who?", "object", 5, ["dog", "puppy"], "dog", 0.5, False)


@pytest.mark.parametrize(
    ("prediction", "answers", "threshold", "expected"),
    [
        ("dog", ["dog"], 0.9, 1),
        ("xyzzy", ["xyzzy"], 0.9, 1),
        ("xyzzy", ["dog"], 0.0, 0),
        ("car", ["automobile"], 0.9, 1),
        # The lowest common hypernym, carnivore, is 2 levels up, at depth 12 in WordNet 3.0.
        ("dog", ["cat"], 0.0, 24 / 28),
        ("dog", ["cat"], 0.9, 2.4 / 28),
        ("dog", ["xyzzy", "cat"], 0.0, 24 / 28),
        ("dog, cat", ["cat,dog"], 0.9, 1),
        ("dog", ["dog, cat"], 0.0, 24 / 28),
    ],
)
def test_wups(prediction, answers, threshold, expected):
    assert compute_wups(prediction, answers, threshold) == pytest.approx(expected)


def test_wu_palmer_matches_nltk():
    words = [
        "man",
        "woman",
        "dog",
        "cat",
        "car",
        "food",
        "guitar",
        "water",
        "person",
        "entity",
        "paris",
        "two",
        "red",
        "ball",
        "game",
    ]
    synsets = [s for word in words for s in wups._load_wordnet().synsets(word, pos="n")]
    for first, second in random.Random(0).sample(list(itertools.product(synsets, synsets)), 2000):
        assert wups._compute_similarity(first, second) == first.wup_similarity(second)


def test_scores_by_group():
    incorrect_prediction = dataclasses.replace(
        CORRECT_PREDICTION, prediction="xyzzy", type="time", answer_in_companion=True
    )
    scores = compute_scores(
        [
            CORRECT_PREDICTION,
            dataclasses.replace(CORRECT_PREDICTION, words=6),
            dataclasses.replace(incorrect_prediction, words=40),
        ]
    )
    assert (scores["questions"], scores["accuracy"]) == (3, pytest.approx(2 / 3))
    question_counts = {name: row["questions"] for name, row in scores["by_length"].items()}
    assert question_counts == {"1-5": 1, "6-10": 1, "21+": 1}
    assert scores["calibration_error"] == pytest.approx(2 / 3 - 0.5)
    assert scores["by_type"]["time"]["wups_0.0"] == 0
    assert scores["by_companions"]["answer in no companion"]["accuracy"] == 1


def build_with_test_split(toy_sources, directory, rows, **options):
    directory.mkdir(exist_ok=True)
    test_table = samples.write_table(directory / "test.csv", rows, **options)
    return samples.build_toy_dataset(toy_sources, directory / "data", test=test_table).directory


def test_no_label_leakage(toy_sources, get_trained_run, tmp_path):
    questions = ["What animal is running?", "Where is the dog?", "What color is the ball?"]
    results = {}
    for name, answers in {
        "true": ["dog", "kitchen", "red"],
        "false": ["yak", "moon", "cat"],
    }.items():
        rows = [("v000", *pair) for pair in zip(questions, answers, strict=True)]
        data_directory = build_with_test_split(toy_sources, tmp_path / name, rows)
        results[name] = evaluate(get_trained_run("mql").directory, data_directory)
    rows = [("v000", question) for question in questions]
    data_directory = build_with_test_split(
        toy_sources, tmp_path / "none", rows, header=("video", "question")
    )
    results["none"] = evaluate(get_trained_run("mql").directory, data_directory)
    predictions = [[(p.prediction, p.probability) for p in r.predictions] for r in results.values()]
    assert predictions[0] == predictions[1] == predictions[2]
    assert [p.answer_in_companion for p in results["true"].predictions] == [True, False, False]
    # Out-of-vocabulary answers count as incorrect.
    assert (results["false"].scores["questions"], results["false"].scores["accuracy"]) == (3, 0)
    assert "no answers to score" in format_scores(results["none"].scores)


def test_scores_report_companion_use(toy_dataset, get_trained_run):
    multi_question_result, single_question_result = (
        evaluate(get_trained_run("mql").directory, toy_dataset.directory, single_question=s)
        for s in (False, True)
    )
    assert "up to 4 companion questions seen" in format_scores(multi_question_result.scores)
    assert "no companions seen" in format_scores(single_question_result.scores)
    assert [p.probability for p in multi_question_result.predictions] != [
        p.probability for p in single_question_result.predictions
    ]
    assert (
        multi_question_result.scores["questions"]
        == toy_dataset.summary["splits"]["test"]["questions"]
    )


def test_rejects_incompatible_dataset(get_trained_run, toy_sources, tmp_path):
    dataset = samples.build_toy_dataset(toy_sources, tmp_path, frames=2)
    with pytest.raises(MqlError, match="frames: 2, not 4"):
        evaluate(get_trained_run("htreemn").directory, dataset.directory)


def test_csv_escapes_formulas(tmp_path):
    write_predictions(
        tmp_path / "p.CSV", [dataclasses.replace(CORRECT_PREDICTION, question="=1+1")]
    )
    with open(tmp_path / "p.CSV", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["question"], row["answers"], row["correct"]) == ("'=1+1", "dog | puppy", "True")
    np.testing.assert_equal(float(row["probability"]), 0.5)
