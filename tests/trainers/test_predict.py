import csv
import json
import shutil
from unittest import mock

import numpy as np
import pytest

from mql_tf.errors import MqlError
from mql_tf.features.extractor import FeatureExtractor
from mql_tf.serving.ask import Answerer
from tests import samples
from tests.color_task import COLOR_QUESTION, SIDE_QUESTION
from tests.servers import FakeServer
from trainers.cli import predict as predict_command
from trainers.evaluate import evaluate
from trainers.predict import predict
from trainers.prediction import worker

ADDED_COLUMNS = ["prediction", "probability", "abstained", "top_1", "top_1_probability", "error"]


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def read_entries(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.fixture
def run_predict(color_task, tmp_path):
    def call_predict(questions, name="out.csv", **options):
        options = {"model": color_task.export, "videos": color_task.videos, "top": 1} | options
        return predict(questions, tmp_path / name, **options)

    return call_predict


@pytest.fixture
def decoded_clips(monkeypatch):
    clips, decode_clip = [], FeatureExtractor._decode_clip
    monkeypatch.setattr(
        FeatureExtractor, "_decode_clip", lambda self, x: clips.append(x) or decode_clip(self, x)
    )
    return clips


@pytest.mark.parametrize("model", ["htreemn", "mql"])
def test_matches_evaluate(get_trained_run, get_export, toy_dataset, toy_sources, tmp_path, model):
    predict(
        toy_sources / "questions.csv",
        tmp_path / "a.jsonl",
        get_export(model),
        features=toy_sources / "features",
    )
    actual = read_entries(tmp_path / "a.jsonl")
    predictions = evaluate(
        get_trained_run(model).directory, toy_dataset.directory, "train"
    ).predictions
    for expected in predictions:
        row = actual[int(expected.id) - 1]
        assert (row["question"], row["prediction"]) == (expected.question, expected.prediction)
        assert row["probability"] == pytest.approx(expected.probability, abs=1e-3)


def test_keeps_rows_and_marks_errors(color_task, tmp_path, decoded_clips, capsys):
    videos = shutil.copytree(color_task.videos, tmp_path / "videos")
    (videos / "5.mp4").write_text("not a video")
    lines = ["My questions", ";Notes;Video ID;QUESTION;answer", f"a;=1+1;2.mp4;{COLOR_QUESTION};"]
    lines += [f"b;-5;0;{SIDE_QUESTION};left", "c;;missing;What color?;", f"d;é;5;{COLOR_QUESTION};"]
    lines += ["e;;0;xqz blorp;", "f;;0;;", "g;;0;red;or;blue", f"h;;0;{COLOR_QUESTION};"]
    (tmp_path / "q.csv").write_text("\n".join(lines))
    flags = {"model": color_task.export, "videos": videos, "top": 1}
    flags |= {"questions": tmp_path / "q.csv", "out": tmp_path / "a.csv"}
    predict_command.run_command(
        **predict_command.COMMAND.parse_arguments(samples.format_flags(flags))[1]
    )
    assert "2 answered, 1 abstained, 5 marked" in capsys.readouterr().out
    header, *rows = read_rows(tmp_path / "a.csv")
    assert header == ["", "Notes", "Video ID", "QUESTION", "answer", *ADDED_COLUMNS]
    assert [row[:3] + row[5:6] + row[7:8] for row in rows] == [
        ["a", "'=1+1", "2.mp4", "blue", "False"],
        ["b", "-5", "0", "", "True"],
        ["c", "", "missing", "", ""],
        ["d", "é", "5", "", ""],
        *([name, "", "0", "", ""] for name in "efg"),
        ["h", "", "0", "red", "False"],
    ]
    causes = ["no file for video", "cannot be decoded", "no word vector", "is empty", "['blue']"]
    assert all(cause in row[-1] for cause, row in zip(causes, rows[2:7], strict=True))
    assert sorted(clip.path[-5:] for clip in decoded_clips) == ["0.mp4", "2.mp4", "5.mp4"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "q.csv", "videos"]


def test_json_keeps_types_and_existing_predictions(run_predict, tmp_path):
    entry = {"video": 1, "question": COLOR_QUESTION, "options": ["Blue", "Green"], "score": 0.5}
    entry |= {"prediction": {"a": [None]}}
    (tmp_path / "q.json").write_text(json.dumps([entry, 7]))
    run_predict(tmp_path / "q.json", "a.json", top=3)
    row, invalid_row = json.loads((tmp_path / "a.json").read_text())
    assert (
        dict(list(row.items())[:5]) == entry and invalid_row["new_error"] == "not a JSON object: 7"
    )
    assert [row[f"new_top_{rank}"] for rank in (1, 2, 3)] == ["green", "blue", None]


def test_headerless_lines_become_rows(run_predict, tmp_path):
    groups = [COLOR_QUESTION, "0", "0", "0"] * 5
    samples.write_table(
        tmp_path / "q.txt", [["1", *groups[1:], "x"], ["2", *groups]], ["0", *groups]
    )
    run_predict(tmp_path / "q.txt")
    rows = read_rows(tmp_path / "out.csv")[1:]
    assert [row[3] for row in rows] == [*["red"] * 5, "", *["blue"] * 5]
    assert rows[0][:3] == ["0_1", "0", COLOR_QUESTION] and "misplaced comma" in rows[5][-1]


def test_resumes_and_detects_changed_inputs(
    color_task, run_predict, tmp_path, monkeypatch, decoded_clips
):
    monkeypatch.setattr(worker, "_MAX_CLIPS_PER_PART", 1)
    videos = shutil.copytree(color_task.videos, tmp_path / "videos")
    table = samples.write_table(
        tmp_path / "q.csv", [(i, COLOR_QUESTION + "?" * i, "") for i in range(4)]
    )
    ask_batch = Answerer.ask_batch

    def interrupt_last_part(self, *arguments):
        if len(decoded_clips) == 4:
            raise KeyboardInterrupt
        return ask_batch(self, *arguments)

    with (
        mock.patch.object(Answerer, "ask_batch", interrupt_last_part),
        pytest.raises(KeyboardInterrupt),
    ):
        run_predict(table, videos=videos)
    assert not (tmp_path / "out.csv").exists()
    shutil.copy(videos / "2.mp4", videos / "1.mp4")
    decoded_clips.clear()
    run_predict(table, videos=videos)
    assert [clip.path[-5:] for clip in decoded_clips] == ["1.mp4", "3.mp4"]
    assert [row[3] for row in read_rows(tmp_path / "out.csv")[1:]] == ["red", "blue", "blue", "red"]


def test_sources_agree(color_task, run_predict, tmp_path, c_loader, decoded_clips):
    table = color_task.tables["test"]
    run_predict(table, "videos.jsonl", features=tmp_path / "cache")
    run_predict(table, "cached.jsonl", features=tmp_path / "cache")
    assert len(decoded_clips) == 24
    with FakeServer(
        c_loader, "mql", {3: str(color_task.export / "1")}
    ).listen_on_loopback() as ports:
        run_predict(table, "server.jsonl", model=None, server=f"grpc://127.0.0.1:{ports[1]}/mql")
    run_predict(
        table, "beam.jsonl", videos=None, features=color_task.features, beam="--runner=FnApiRunner"
    )
    expected = read_entries(tmp_path / "videos.jsonl")
    assert all(row["prediction"] == row["answer"] for row in expected[::3])
    for name in ("cached", "server", "beam"):
        actual = read_entries(tmp_path / f"{name}.jsonl")
        assert actual == [pytest.approx(row, abs=2e-4) for row in expected]


def test_invalid_arguments(color_task, run_predict, tmp_path):
    table = samples.write_table(tmp_path / "q.csv", [(0, COLOR_QUESTION, "")])
    (tmp_path / "external").mkdir()
    np.save(tmp_path / "external/0.npy", np.ones((4, 3)))
    for options, message in (
        ({"name": "q.csv"}, "would replace the table"),
        ({"name": "a.xls"}, "must end in .csv, .tsv, .jsonl, .json"),
        ({"videos": None}, "Pass --videos or --features"),
        ({"videos": None, "features": tmp_path / "external"}, "backbone: external, not vgg16"),
        ({"video_column": "question", "question_column": "video"}, "No row can be answered"),
        ({"model": None, "features": color_task.features}, "--features needs --model"),
    ):
        with pytest.raises(MqlError, match=message):
            run_predict(table, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["external", "q.csv"]
