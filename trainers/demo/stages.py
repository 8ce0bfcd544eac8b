"""The demo: runs every stage, from synthetic videos to answers, through the Python API."""

import pathlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from mql_tf.data.dataset import Dataset
from mql_tf.errors import MqlError
from mql_tf.export import versions
from mql_tf.export.saved_model import export_model
from mql_tf.io import directories, files, locks
from mql_tf.metrics.scores import Prediction
from mql_tf.runtime.progress import log_status
from mql_tf.serving.ask import Answerer, Query
from mql_tf.video.clip import Clip
from tfrecords_builder.build import build_dataset
from trainers.demo import synthetic_videos
from trainers.evaluate import evaluate
from trainers.reports.evaluation import write_dataset_report
from trainers.reports.explanation import ExplainedAnswers, write_explanation
from trainers.reports.text import format_conditions
from trainers.train import train

_VIDEO_COUNT = 144
_MARKER_NAME = "README.txt"
_SETTINGS_BY_MODEL: dict[str, dict[str, Any]] = {
    "htreemn": {"batch_size": 32},
    "mql": {"batch_size": 8, "width": 128, "video_dropout": 0.0},
}
_SHARED_SETTINGS = {"epochs": 20, "validate_every": 4, "patience": 20}


def run_demo(out: str) -> None:
    if files.is_remote(out):
        raise MqlError("The demo's --out must be a local directory.")
    with locks.lock_directory(out):
        _initialize_output_directory(pathlib.Path(out))
        _run_stages(pathlib.Path(out))


def _run_stages(directory: pathlib.Path) -> None:
    videos, csv_path = directory / "videos", directory / "questions.csv"
    log_status(f"Generating {_VIDEO_COUNT} videos in {videos}")
    synthetic_videos.generate_dataset(directory, _VIDEO_COUNT)
    log_status("Extracting features and building the records")
    data = directory / "data"
    dataset = build_dataset(data, csv_path, videos=videos, frames=3, regions=4, overwrite=True)
    score_lines, answer_lines, page_paths = [], [], []
    for model, settings in _SETTINGS_BY_MODEL.items():
        run = directory / "runs" / model
        train(dataset.directory, model, run, overwrite=True, **_SHARED_SETTINGS, **settings)
        result = evaluate(run, dataset.directory)
        scores = result.scores
        score_lines.append(f"{scores['accuracy']:7.1%}  {model} ({format_conditions(scores)})")
        version_directory = export_model(run, directory / "export" / model)
        for version in versions.list_versions(directory / "export" / model)[:-1]:
            files.remove_path(version)
        video_id = result.predictions[0].video
        video_predictions = [p for p in result.predictions if p.video == video_id]
        clip = videos / f"{video_id}.mp4"
        answerer = Answerer(version_directory)
        video, questions = answerer.watch(clip), [p.question for p in video_predictions]
        [top_answers] = answerer.ask_batch([Query(video, questions)], top=3, explain=True)
        page_paths += [directory / f"{model}-report.html", directory / f"{model}-explained.html"]
        write_dataset_report(page_paths[-2], result, dataset.directory)
        results = [ExplainedAnswers(Clip(str(clip)), video, answers) for answers in top_answers]
        write_explanation(page_paths[-1], answerer, str(clip), results)
        answer_lines += ["", f"{model}, on {clip}:"]
        for prediction, (top_answer, *_) in zip(video_predictions, top_answers, strict=True):
            answer_lines.append(
                f"  {prediction.question:<36}{top_answer.answer:<9}{top_answer.probability:4.0%}"
                f"   (expected: {prediction.answers[0]})"
            )
    baseline_accuracy = _compute_question_only_accuracy(dataset, result.predictions)
    baseline_name = "question-only baseline: the most frequent answer per question"
    score_lines.append(f"{baseline_accuracy:7.1%}  {baseline_name}")
    print(f"\nAccuracy on {len(result.predictions)} questions about held-out videos:")
    print(*score_lines, *answer_lines, sep="\n")
    print("\nOpen these in a browser:", *(f"  {page}" for page in page_paths), sep="\n")
    print(f'\nTry it: mql ask --model {directory / "export/mql"} --video {clip} "what is moving?"')


def _initialize_output_directory(directory: pathlib.Path) -> None:
    """Writes the demo's marker file. Raises if `directory` is non-empty with no marker."""
    marker_content = b"Made by `mql demo`, which replaces what is here each time that it runs.\n"
    marker_path = directory / _MARKER_NAME
    if not (marker_path.is_file() and marker_path.read_bytes() == marker_content):
        directories.validate_output_directory(directory, "", "an output directory of `mql demo`")
    files.write_bytes(marker_path, marker_content)


def _compute_question_only_accuracy(dataset: Dataset, predictions: Sequence[Prediction]) -> float:
    answer_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for _, rows in dataset.read_questions("train", ["text", "answers"]):
        for row in rows:
            answer_counts[row["text"]].update(row["answers"])
    is_correct = [answer_counts[p.question].most_common(1)[0][0] in p.answers for p in predictions]
    return sum(is_correct) / len(is_correct)
