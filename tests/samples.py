"""Test helpers that write small video, feature and annotation files, and run `mql`."""

import csv
import os
import re
import subprocess
import sys

import av
import numpy as np

from tfrecords_builder.build import build_dataset
from trainers.job.arguments import TrainArguments
from trainers.job.job import Job

ANIMALS, COLORS, LOCATIONS = ("dog", "cat", "horse"), ("red", "blue"), ("kitchen", "street")
MARKUP = "</script><img src=x.png onerror=\"document.title='ran'\"> {{ 7*7 }} &amp; =1+1"
TINY_SETTINGS = {
    "htreemn": {"width": 16, "batch_size": 16},
    "mql": {"width": 16, "heads": 2, "feed_forward": 16, "batch_size": 4, "warmup_steps": 0},
    "mlan_mql": {"width": 16, "batch_size": 4},
}
NO_REGULARIZATION = {"dropout": 0, "word_dropout": 0, "feature_noise": 0}
NO_REGULARIZATION |= {"feature_dropout": 0, "video_dropout": 0, "state_dropout": 0}
SHORT_TRAINING = {
    "learning_rate": 0.008,
    "epochs": 10,
    "validate_every": 10,
    "precision": "float32",
}


def write_table(path, rows, header=("video", "question", "answer")):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_toy_sources(directory, video_count=48):
    """Writes features that encode an animal, a color and a location; 1 to 7 questions per video."""
    rng, rows = np.random.default_rng(0), []
    (directory / "features").mkdir(parents=True)
    for video_index in range(video_count):
        animal, color, location = video_index % 3, video_index // 3 % 2, video_index // 6 % 2
        frames = rng.normal(0, 0.05, (4, 12))
        frames[:, [animal, 3 + color, 5 + location]] += 1
        np.save(directory / "features" / f"v{video_index:03}.npy", frames.astype(np.float32))
        questions = [
            ("What animal is running?", ANIMALS[animal]),
            ("What color is the ball?", COLORS[color]),
            ("Where is the man standing?", LOCATIONS[location]),
            ("Which animal does the woman feed?", ANIMALS[animal]),
            ("What is the color of the toy?", COLORS[color]),
            ("Where does the child play?", LOCATIONS[location]),
            ("What animal sleeps on the very old rug near the door of the house?", ANIMALS[animal]),
        ]
        rows += [(f"v{video_index:03}", *pair) for pair in questions[: 7 - video_index % 7]]
    write_table(directory / "questions.csv", rows)
    return rows


def write_word_vectors(path, texts):
    """Writes random vectors for the words in `texts`, so that exports omit GloVe's 200 MB."""
    rng, words = np.random.default_rng(0), sorted({*re.findall(r"\w+", " ".join(texts).lower())})
    path.write_text("".join(f"{w} {' '.join(map(str, rng.normal(0, 0.4, 24)))}\n" for w in words))
    return path


def build_toy_dataset(directory, name="data", **options):
    table = options.pop("train", directory / "questions.csv")
    return build_dataset(directory / name, table, features=directory / "features", **options)


def write_video(path, images, codec="mpeg4", layout=None, **options):
    height, width = images[0].shape[:2]
    with av.open(str(path), "w", container_options=layout) as container:
        stream = container.add_stream(codec, 10, options, width=width, height=height)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    return path


def format_flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def create_command(*arguments):
    return [sys.executable, "-m", "trainers.cli.main", *map(str, arguments)]


def run_mql(*arguments, stdin="", **environment):
    return subprocess.run(
        create_command(*arguments),
        input=stdin,
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=300,
    )


def create_job(data, model, out, **settings):
    return Job.create(TrainArguments(data, model, out, settings))
