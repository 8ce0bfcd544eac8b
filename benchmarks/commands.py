"""Times each command end to end with the default presets, and `Answerer.ask` after warm-up.

python benchmarks/commands.py --videos DIR --msvd DIR
"""

import argparse
import csv
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

QUESTIONS = [
    *("who is talking", "what is a man playing in the room", "where are the people standing"),
    *("what does the woman cut with a knife on a wooden board", "how many dogs run"),
]


def measure_command_seconds(arguments, until_prefix):
    """Returns the time to exit, or to the first stderr line that starts with `until_prefix`."""
    command = [sys.executable, "-m", "trainers.cli.main", *map(str, arguments)]
    environment, start_time = os.environ | {"MQL_PROGRESS_SECONDS": "0"}, time.perf_counter()
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        lines = [(time.perf_counter(), line) for line in process.stderr]
    if process.returncode:
        sys.exit("".join(line for _, line in lines))
    end_time = (
        next(timestamp for timestamp, line in lines if line.startswith(until_prefix))
        if until_prefix
        else time.perf_counter()
    )
    return end_time - start_time


def time_command(label, *arguments, until_prefix=None, run_count=1):
    """Prints the median duration of `run_count` runs and, if there are several, their range."""
    durations = [measure_command_seconds(arguments, until_prefix) for _ in range(run_count)]
    duration_range = f" ({min(durations):.1f} to {max(durations):.1f})" if run_count > 1 else ""
    print(f"{label:<64}{statistics.median(durations):7.1f} s{duration_range}", flush=True)


def time_warm_questions(export_directory, video_path):
    from mql_tf.serving.ask import Answerer

    answerer, durations = Answerer(export_directory), []
    features = answerer.watch(video_path)
    answerer.ask(features, ["what is it"])
    for index in range(40):
        question = f"{QUESTIONS[index % 5]}{' then' * (index // 5)}"  # Bypasses the cache.
        start_time = time.perf_counter()
        answerer.ask(features, [question])
        durations.append(time.perf_counter() - start_time)
    label = f"warm ask latency of {export_directory.name}: median, maximum"
    print(
        f"{label:<64}{1000 * statistics.median(durations):7.0f} ms, {1000 * max(durations):.0f} ms"
    )


def time_preprocessing(directory, msvd, video_directory, video_paths):
    """Writes the datasets `directory/msvd` and `directory/small`."""
    time_command("--help", "train", "--help")
    time_command("parse, one question", "parse", QUESTIONS[0])
    flags = [f"--{split}={msvd}/{split}_qa.json" for split in ("train", "val", "test")]
    flags += [f"--features={msvd}/features", f"--id_map={msvd}/youtube_mapping.txt"]
    time_command("build from features, MSVD-QA sample", "build", *flags, f"--out={directory}/msvd")
    time_command("inspect", "inspect", f"--data={directory}/msvd")
    rows = [(path.stem, text, text.split()[-1]) for path in video_paths for text in QUESTIONS]
    with open(directory / "small.csv", "w", newline="") as file:
        csv.writer(file).writerows([("video", "question", "answer"), *rows])
    flags = f"--train={directory}/small.csv", f"--videos={video_directory}", "--regions=20"
    time_command("build from 3 videos, with regions", "build", *flags, f"--out={directory}/small")


def time_model_commands(directory, model, video_path):
    """Writes the export `directory/model`."""
    run, export = directory / "run", directory / model
    msvd_flag, small_flag = f"--data={directory}/msvd", f"--data={directory}/small"
    arguments = "train", f"--model={model}", "--max_steps=1", "--overwrite", f"--out={run}"
    label = f"train {model} to its first step"
    time_command(label, *arguments, msvd_flag, until_prefix="training:")
    flags = f"--run={run}", msvd_flag, f"--report={directory}/report.html"
    time_command(f"evaluate {model} on 4,109 questions, with --report", "evaluate", *flags)
    time_command(f"train {model} for one step on 3 videos", *arguments, small_flag)
    time_command(f"export {model}", "export", f"--run={run}", f"--out={export}")
    flags = f"--model={export}", f"--video={video_path}"
    time_command(f"ask {model} about a video file", "ask", *flags, QUESTIONS[0], run_count=3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=pathlib.Path, required=True)
    parser.add_argument("--msvd", type=pathlib.Path, required=True)
    args = parser.parse_args()
    video_paths = sorted(args.videos.iterdir())[:3]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = pathlib.Path(temporary_directory)
        time_preprocessing(directory, args.msvd, args.videos, video_paths)
        for model in ("htreemn", "mql"):
            time_model_commands(directory, model, video_paths[0])
        for model in ("htreemn", "mql"):
            time_warm_questions(directory / model, video_paths[0])


if __name__ == "__main__":
    main()
