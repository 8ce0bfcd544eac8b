"""Measures zero-shot BLIP-VQA on MSRVTT-QA: its agreement with transformers, speed and accuracy.

    python benchmarks/blip.py agreement --table val.csv --videos DIR --torch_python PYTHON
    python benchmarks/blip.py speed --table val.csv --videos DIR --torch_python PYTHON
    python benchmarks/blip.py accuracy --table val.csv --videos DIR --frames 1 2 4

The table has the columns video, question and answer. The video N is the file videoN.mp4.
Both implementations take the same decoded and resized frames, in float32.
"""

import argparse
import collections
import csv
import json
import pathlib
import statistics
import subprocess
import tempfile
import time
import timeit

import numpy as np

from mql_tf.config.features import DEFAULT_BLIP_FRAME_COUNT
from mql_tf.pretrained import blip
from mql_tf.serving.zero_shot import ZeroShotAnswerer
from mql_tf.video import decoding
from mql_tf.video.clip import Clip


def read_rows(args):
    """Returns the table's rows by video path."""
    rows_by_video = collections.defaultdict(list)
    with args.table.open(newline="") as file:
        for row in csv.DictReader(file):
            rows_by_video[str(args.videos / f"video{row['video']}.mp4")].append(row)
    return rows_by_video


def load_sample(args, video_count, frame_count, question_count):
    rows_by_video = read_rows(args)
    paths = [p for p, rows in rows_by_video.items() if len(rows) >= question_count][:video_count]
    assert len(paths) == video_count
    return {
        "images": [decoding.read_frames(Clip(p), frame_count, blip.IMAGE_SIZE) for p in paths],
        "questions": [
            [row["question"] for row in rows_by_video[p][:question_count]] for p in paths
        ],
    }


def run_baseline(args, sample, *flags):
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, **sample)
        script = pathlib.Path(__file__).with_name("blip_baseline.py")
        command = [args.torch_python, script, file.name, *flags]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def run_product(answerer, sample):
    answers, durations = [], []
    for images, questions in zip(sample["images"], sample["questions"], strict=True):
        start_time = time.perf_counter()
        answers += answerer.ask(answerer.encode_images(images), questions, top=1)
        durations.append(time.perf_counter() - start_time)
    return {"seconds": statistics.median(durations), "answers": [x.answer for (x,) in answers]}


def measure_agreement(args):
    sample = load_sample(args, video_count=20, frame_count=1, question_count=10)
    results = run_product(ZeroShotAnswerer(precision="float32"), sample), run_baseline(args, sample)
    pairs = list(zip(*(result["answers"] for result in results), strict=True))
    differences = [pair for pair in pairs if pair[0] != pair[1]]
    print(f"{len(pairs) - len(differences)} of {len(pairs)} answers are equal", *differences)


def measure_speed(args):
    answerer, sample = (
        ZeroShotAnswerer(precision="float32"),
        load_sample(args, 3, args.frames[0], question_count=24),
    )
    first_video = {name: values[:1] for name, values in sample.items()}
    run_product(answerer, first_video)
    for _ in range(args.rounds):
        seconds = run_product(answerer, sample)["seconds"]
        batched_ratio = run_baseline(args, sample, "--batched")["seconds"] / seconds
        first_seconds = run_product(answerer, first_video)["seconds"]
        unbatched_ratio = run_baseline(args, first_video)["seconds"] / first_seconds
        print(
            f"{seconds:.2f} s per video: {batched_ratio:.1f}× batched transformers, "
            f"{unbatched_ratio:.1f}× one call per question",
            flush=True,
        )
    video = answerer.encode_images(sample["images"][0])
    for top in (1, 5):
        durations = [
            timeit.timeit(lambda q=question, top=top: answerer.ask(video, [q], top), number=1)
            for question in sample["questions"][0]
        ]
        print(f"a further question, top {top}: median {1000 * statistics.median(durations):.0f} ms")


def measure_accuracy(args):
    for frame_count in args.frames:
        answerer, is_correct = ZeroShotAnswerer(frame_count), []
        for path, rows in read_rows(args).items():
            answers = answerer.ask(answerer.watch(path), [row["question"] for row in rows], top=1)
            is_correct += [
                x.answer == row["answer"] for (x,), row in zip(answers, rows, strict=True)
            ]
        print(f"{frame_count} frames: {np.mean(is_correct):.1%} of {len(is_correct):,}", flush=True)


MEASUREMENTS = {
    "agreement": measure_agreement,
    "speed": measure_speed,
    "accuracy": measure_accuracy,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=MEASUREMENTS)
    parser.add_argument("--table", type=pathlib.Path, required=True)
    parser.add_argument("--videos", type=pathlib.Path, required=True)
    parser.add_argument("--torch_python", help="Python with torch and transformers")
    parser.add_argument("--frames", type=int, nargs="+", default=[DEFAULT_BLIP_FRAME_COUNT])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    MEASUREMENTS[args.measurement](args)


if __name__ == "__main__":
    main()
