"""Compares `mql predict` from stored features with `mql evaluate`: answers, time and memory.

python benchmarks/predict.py --run RUN --data DATA --model EXPORT --table test.csv --features DIR

The large table has ten copies of each video's features, with the questions reworded in each copy.
"""

import argparse
import csv
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

SUFFIXES = ["", " now", " here", " first", " today"]
SUFFIXES += [" again", " there", " then", " later", " outside"]


def run_mql(*arguments):
    """Returns the seconds and the peak memory in MB."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "trainers.cli.main", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - start_time, usage.ru_maxrss / 1024


def read_json_lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def write_large_inputs(table, features, directory):
    (directory / "features").mkdir()
    (directory / "features/features.json").symlink_to(features.resolve() / "features.json")
    rows = list(csv.DictReader(table.read_text().splitlines()))
    with open(directory / "large.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["video", "question"])
        for copy, suffix in enumerate(SUFFIXES):
            writer.writerows([f"{r['video']}_{copy}", r["question"] + suffix] for r in rows)
            for video in {row["video"] for row in rows}:
                path = directory / f"features/{video}_{copy}.npy"
                path.symlink_to(features.resolve() / f"video{video}.npy")
    return len(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "data", "model", "table", "features"):
        parser.add_argument(f"--{name}", type=pathlib.Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = pathlib.Path(name)
        expected_path, actual_path = directory / "expected.jsonl", directory / "actual.jsonl"
        evaluate = (
            "evaluate",
            "--run",
            args.run,
            "--data",
            args.data,
            "--predictions",
            expected_path,
        )
        predict = "predict", "--model", args.model, "--out", actual_path
        small_inputs = "--questions", args.table, "--features", args.features
        rounds = [
            (run_mql(*evaluate), run_mql(*predict, *small_inputs)) for _ in range(args.rounds)
        ]
        expected = {row["id"]: row for row in read_json_lines(expected_path)}
        pairs = [(row, expected[row["qid"]]) for row in read_json_lines(actual_path)]
        equal_count = sum(a["top_1"] == b["prediction"] for a, b in pairs)
        error = max(abs(a["probability"] - b["probability"]) for a, b in pairs)
        print(f"equal answers: {equal_count} of {len(expected)}; probabilities within {error:.4f}")
        for label, runs in zip(("evaluate", "predict"), zip(*rounds, strict=True), strict=True):
            seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
            print(f"{label}: {seconds:.1f} s, {megabytes:,.0f} MB")
        print("speed ratios:", *(f"{a[0] / b[0]:.2f}" for a, b in rounds))
        row_count = len(SUFFIXES) * write_large_inputs(args.table, args.features, directory)
        large_inputs = "--questions", directory / "large.csv", "--features", directory / "features"
        print(
            "predict, {:,} rows: {:.1f} s, {:,.0f} MB".format(
                row_count, *run_mql(*predict, *large_inputs)
            )
        )


if __name__ == "__main__":
    main()
