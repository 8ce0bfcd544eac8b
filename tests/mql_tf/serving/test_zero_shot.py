"""Compares zero-shot answers with the reference implementation's, from `make_pretrained`."""

import json

import numpy as np
import pytest
from PIL import Image

from mql_tf.errors import MqlError
from mql_tf.serving import zero_shot
from mql_tf.serving.model_source import ModelSource
from mql_tf.serving.zero_shot import ZeroShotAnswerer
from tests import samples
from tests.references.common import softmax
from tests.references.make_pretrained import CHOICES, OUTPUTS, QUESTIONS, create_test_images
from trainers.cli import ask
from trainers.predict import predict

pytestmark = pytest.mark.slow
EXPECTED, IMAGES = np.load(OUTPUTS), create_test_images(384)


@pytest.fixture(scope="module")
def answerer():
    return ZeroShotAnswerer(precision="float32")


@pytest.fixture(scope="module")
def image_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("zero_shot") / "disc.png"
    Image.fromarray(IMAGES[1]).save(path)
    return path


@pytest.fixture(scope="module")
def video(answerer):
    return answerer.encode_images(IMAGES)


def test_command_gives_greedy_answers(answerer, image_path, monkeypatch, capsys):
    monkeypatch.setattr(ModelSource, "create_answerer", lambda *_, **__: answerer)
    json_path = image_path.with_suffix(".json")
    ask.run_command(QUESTIONS, str(image_path), top=3, json=str(json_path))
    rows = [row["answers"] for row in json.loads(json_path.read_text())]
    assert [row[0]["answer"] for row in rows] == EXPECTED["blip_answers"].tolist()
    assert all(len({answer["answer"] for answer in row}) == 3 for row in rows)
    assert "not trained on your data" in capsys.readouterr().err


def test_predict_needs_no_model(answerer, image_path, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelSource, "create_answerer", lambda *_, **__: answerer)
    rows = [("disc", question, "") for question in (QUESTIONS[0], "ᚠᚢ ᚦᚨ")]
    table = samples.write_table(tmp_path / "q.csv", rows)
    predict(table, tmp_path / "a.json", videos=image_path.parent, top=1)
    answered_row, invalid_row = json.loads((tmp_path / "a.json").read_text())
    assert answered_row["prediction"] == EXPECTED["blip_answers"][0]
    assert invalid_row["error"] == "most of its words are unknown"


def test_choice_probabilities_match_reference(answerer, video, monkeypatch):
    monkeypatch.setattr(zero_shot, "_ANSWERS_PER_BATCH", 6)
    choices = [CHOICES, CHOICES[:2], CHOICES]
    results = answerer.ask(video, QUESTIONS, choices=choices)
    for answers, row, scores in zip(
        results, choices, EXPECTED["blip_log_likelihoods"], strict=True
    ):
        expected = dict(zip(row, softmax(scores[: len(row)]), strict=True))
        assert [answer.answer for answer in answers] == sorted(row, key=expected.get)[::-1]
        assert {a.answer: a.probability for a in answers} == pytest.approx(expected, rel=0.01)


def test_generated_probability_is_the_likelihood(answerer, video):
    (generated,) = answerer.ask(video, QUESTIONS[:1], top=2)
    (ranked,) = answerer.ask(video, QUESTIONS[:1], choices=[[a.answer for a in generated]])
    total = sum(answer.probability for answer in generated)
    expected = {answer.answer: answer.probability / total for answer in generated}
    assert {a.answer: a.probability for a in ranked} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"questions": "who?"}, "Pass a list"),
        ({"questions": ["who?"], "top": 0}, "--top must be at least 1"),
        ({"questions": ["who?"], "choices": [["a", "b " * 65]]}, "more than 64 wordpieces"),
        ({"questions": ["zqxj" * 20 + " zqxj" * 90]}, "more than 256 wordpieces"),
        ({"questions": ["who?", "кто ᚠᚢ ᚦᚨ ᚱᚲ ᚷᚹ"]}, "Question 2 .* most of its words are unknown"),
    ],
)
def test_invalid_arguments(answerer, video, arguments, message):
    with pytest.raises(MqlError, match=message):
        answerer.ask(video, **arguments)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"video": "a.mp4", "explain": "page.html"}, "need --model or --server"),
        ({"video": "a.npy"}, "has features, which need --model"),
        ({"video": "missing.mp4"}, "missing.mp4"),
        ({"choices": ["red"]}, "from 2 to 100 different choices"),
        ({"questions": ["???"]}, "the question has no words"),
    ],
)
def test_invalid_flags_fail_before_loading(monkeypatch, image_path, flags, message):
    monkeypatch.delattr(zero_shot.blip.assets, "fetch_blip")
    with pytest.raises(MqlError, match=message):
        ask.run_command(**{"questions": ["who?"], "video": str(image_path), "top": 1} | flags)


def test_wordpieces_are_joined():
    wordpieces = ["a", "man", "'", "s", "skate", "##board", ",", "t", "-", "shirt"]
    assert zero_shot.join_wordpieces(wordpieces) == "a man's skateboard, t - shirt"
