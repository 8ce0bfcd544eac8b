"""Tests abstention thresholds and the model card."""

import shutil

import pytest

from mql_tf.errors import MqlError
from mql_tf.export.manifest import Abstention, ExportManifest
from mql_tf.export.saved_model import export_model
from mql_tf.metrics.scores import create_curve
from mql_tf.serving.ask import Answerer
from tests.color_task import COLOR_QUESTION, SIDE_QUESTION, LateAttention
from trainers.cli import ask
from trainers.evaluate import evaluate


def test_threshold_reaches_the_target_on_validation_data(color_task):
    abstention = ExportManifest.read(color_task.export / "1").abstention
    result = evaluate(color_task.run, color_task.data, "val", model=LateAttention)
    point = create_curve(result.predictions).apply_threshold(abstention.threshold)
    assert result.scores["accuracy"] < 0.85 and point.accuracy >= 0.97 and point.coverage >= 2 / 3
    row = (
        f"| {100 * point.threshold:.1f} | {100 * point.coverage:.1f} | {100 * point.accuracy:.1f} |"
    )
    card = (color_task.export / "1/MODEL_CARD.md").read_text()
    assert f"| val | no | 72 | {100 * result.scores['accuracy']:.1f} |" in card and row in card
    for text in ("| parent run | run |", "| training videos | 24 |", "| test |", "takes 4 frames"):
        assert text in card
    assert str(color_task.run.parent) not in card and "<img" not in card.replace("\\<", "")


def test_ask_abstains_only_in_the_training_format(color_task, capsys):
    answerer = Answerer(color_task.export)
    video = answerer.watch(color_task.videos / "0.mp4")
    assert [x.abstained for x in answerer.ask(video, [COLOR_QUESTION, SIDE_QUESTION])] == [
        False,
        True,
    ]
    assert not answerer.ask(video, [SIDE_QUESTION], choices=[["left", "right", "top"]])[0].abstained
    ask.run_command([SIDE_QUESTION], str(color_task.videos / "0.mp4"), 1, model=color_task.export)
    assert "No answer: the model abstains" in capsys.readouterr().out


def test_companions_have_their_own_threshold(color_task):
    manifest = ExportManifest.read(color_task.export / "1")
    manifest = ExportManifest(**vars(manifest) | {"abstention": Abstention(0.6, 0.5, 0.25)})
    assert [manifest.get_threshold(count, has_choices=False) for count in (1, 2)] == [0.5, 0.25]


def test_invalid_targets_are_rejected(color_task, tmp_path):
    with pytest.raises(MqlError, match="a fraction, such as 0.6. Got 60"):
        export_model(color_task.run, tmp_path / "out", target_accuracy=60)
    manifest_path = shutil.copytree(color_task.run, tmp_path / "run") / "run.json"
    manifest_path.write_text(manifest_path.read_text().replace(str(color_task.data), str(tmp_path)))
    with pytest.raises(MqlError, match="was not found unchanged. Pass --data"):
        export_model(tmp_path / "run", tmp_path / "out", target_accuracy=0.6, model=LateAttention)
    assert not (tmp_path / "out").exists()
