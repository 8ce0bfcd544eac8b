"""Tests the HTML report and explanation pages in headless Chromium."""

import dataclasses
import types

import numpy as np
import pytest
from PIL import Image

from mql_tf.features.extractor import VideoFeatures
from mql_tf.metrics.scores import Prediction, compute_scores
from mql_tf.serving.arguments import RankedAnswers
from mql_tf.serving.ask import Answer, Explanation
from mql_tf.text.parsing.trees import ParsedQuestion, Tree
from mql_tf.video import previews
from mql_tf.video.clip import Clip
from tests import samples
from tests.samples import MARKUP
from trainers.evaluate import Evaluation
from trainers.reports.evaluation import write_report
from trainers.reports.explanation import ExplainedAnswers, write_explanation

pytestmark = pytest.mark.slow
COUNT_LINES_SCRIPT = """selector => {
  const range = document.createRange();
  range.selectNodeContents(document.querySelector(selector));
  return range.getClientRects().length;
}"""


@pytest.fixture
def open_page(browser, tmp_path):
    """Yields a function that opens `page.html`; then asserts no external requests or errors."""
    page, requests, errors = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    yield lambda: page.goto((tmp_path / "page.html").as_uri()) and page
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert not errors and page.title() != "ran"
    page.close()


def create_evaluation(predictions):
    context = {
        "run": MARKUP,
        "model": "mql",
        "split": "val",
        "companions_seen": True,
        "set_size": 5,
    }
    context |= {"blind": False, "multiple_choice": False}
    context["seen_videos"] = {"videos": 0, "questions": 0, "excluded": False, "is_complete": True}
    scores = compute_scores(predictions) if predictions[0].answers else {"questions": 0}
    history = [{"epoch": n, "accuracy": n / 10, "val_accuracy": n / 20} for n in (1, 2)]
    return Evaluation(context | scores, predictions, history, [p for p in predictions if p.answers])


def test_report_filters_and_escaping(open_page, tmp_path):
    correct_row = Prediction("1", "v", "who runs", "object", 2, ["dog"], "dog", 0.9, False)
    incorrect_row = dataclasses.replace(correct_row, prediction="cat", probability=0.3)
    markup_prediction = Prediction(
        MARKUP, MARKUP, MARKUP, MARKUP, 9, [MARKUP], f"{MARKUP}!", 0.5, True
    )
    rows = [correct_row] * 60 + [incorrect_row] * 19 + [markup_prediction]
    baseline = [dataclasses.replace(row, prediction="dog") for row in rows]
    Image.new("RGB", (40, 20)).save(tmp_path / "v.png")
    thumbnails = {"v": previews.read_thumbnails(Clip(str(tmp_path / "v.png")), 1, 128)[0]}
    write_report(tmp_path / "page.html", create_evaluation(rows), baseline, thumbnails)
    page = open_page()
    assert page.inner_text("h1") == f"{MARKUP}: mql on val"
    assert page.locator("tr", has_text="who questions").locator("td").all_inner_texts() == [
        *("who questions", "79", "75.9", "75.9", "75.9", "96.6", "78.0", "100.0")
    ]
    coverage_cells = page.locator("section", has_text="against coverage").locator("td")
    assert coverage_cells.all_inner_texts() == ["100.0", "75.0", "30.0", "75.0", "100.0", "90.0"]
    assert page.locator("#examples img").first.bounding_box()["height"] == 64
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate(COUNT_LINES_SCRIPT, "#examples td:nth-child(3)") == 1
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    examples = page.locator("#examples tbody tr")
    assert "75.0%" in page.inner_text(".summary") and "--blind" in page.inner_text(".warning")
    assert page.locator("section", has_text="confusions").locator("td").all_inner_texts() == [
        *("dog", "cat", "19", MARKUP, f"{MARKUP}!", "1")
    ]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 55
    assert examples.count() == 50
    page.click("#more")
    assert examples.count() == 80 and page.is_hidden("#more")
    page.select_option("#result", "incorrect")
    assert examples.count() == 20
    page.select_option("#type", MARKUP)
    assert examples.locator("td").all_inner_texts() == [
        *[MARKUP] * 4,
        f"{MARKUP}!",
        "50%",
        "incorrect",
    ]
    page.select_option("#type", "object")
    page.fill("#search", "CAT")
    assert page.inner_text("#count") == "19 of 19 shown"


def test_unlabeled_split_report(open_page, tmp_path):
    unlabeled_row = Prediction("1", "v", "who runs", "object", 2, [], "dog", 0.9, False)
    write_report(tmp_path / "page.html", create_evaluation([unlabeled_row]))
    assert "No question can be scored" in open_page().inner_text("body")


def test_explanation_layout(open_page, tmp_path):
    leaves = [Tree("W", word=word) for word in ("who", "is", MARKUP)]
    parse = ParsedQuestion(
        Tree("S", (Tree("<i>", tuple(leaves[:2])), leaves[2])), (False, False, True)
    )
    frames = np.array([[0, 0], [0, 0], [0.25, 0.75], [0, 0], [0.6, 0.4]])
    regions = np.array([[0.9, 0.1], [0.2, 0.8]])
    boxes = np.tile([[0, 0, 1, 1], [0.5, 0.25, 1, 0.5]], (2, 1, 1))
    explanation = Explanation(MARKUP, (), parse, frames, regions, [(MARKUP, 0.125)])
    answerer = types.SimpleNamespace(
        name="m",
        manifest=types.SimpleNamespace(attention_rows="nodes"),
        blind=False,
        frame_indices=np.arange(2),
        video_loader=types.SimpleNamespace(update_features=lambda video: video),
        get_frame_selection=lambda: (4, np.array([1, 3])),
    )
    video = VideoFeatures(np.ones((2, 1)), None, boxes)
    path = str(samples.write_video(tmp_path / "<b>.mp4", [np.zeros((8, 8, 3), np.uint8)] * 80))
    results = [
        ExplainedAnswers(Clip(path), video, RankedAnswers([Answer(MARKUP, 0.5)], True, explanation))
    ]
    write_explanation(tmp_path / "page.html", answerer, path, results)
    page = open_page()
    assert page.locator(".heatmap .frame").all_inner_texts() == ["0:03.0", "0:07.0"]
    assert "abstains" in page.inner_text(".warning")
    assert (page.inner_text("h1"), page.inner_text("h2")) == ("m on <b>.mp4", MARKUP)
    assert page.locator("svg text").all_text_contents() == ["who", "is", MARKUP, "<i>", "S"]
    css_classes = [rectangle.get_attribute("class") for rectangle in page.locator("svg rect").all()]
    assert css_classes == ["verbal", "verbal", "visual", "verbal", "visual"]
    cells = page.locator(".name, .weight").all_inner_texts()
    assert cells == [MARKUP, "25", "75", f"S: who is {MARKUP}", "60", "40"]
    assert page.locator(".companions td").all_inner_texts()[:2] == [MARKUP, "12.5%"]
    frame = page.locator(".gallery .frame1")
    frame_box, box = frame.bounding_box(), frame.locator(".box").last.bounding_box()
    relative_box = [
        box["y"] - frame_box["y"],
        box["x"] - frame_box["x"],
        box["height"],
        box["width"],
    ]
    np.testing.assert_allclose(
        np.divide(relative_box, frame_box["width"]), [0.5, 0.25, 0.5, 0.25], atol=0.01
    )
    assert "data:image/jpeg" in frame.evaluate("tile => getComputedStyle(tile).backgroundImage")
