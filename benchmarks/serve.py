"""Measures `mql serve` on loopback: agreement with `evaluate`, latency, throughput and memory.

python benchmarks/serve.py --model EXPORT --table test.csv --videos DIR --predictions evaluate.jsonl

The clients share this machine's cores with the server. Each request has one question, and a
randomly chosen video that is already uploaded. During the concurrent phase, two new versions of the
export are published and another client uploads corrupt files.
"""

import argparse
import collections
import csv
import http.client
import json
import os
import pathlib
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import urllib3

CLIENT_COUNT = 16


class Client:
    def __init__(self, port):
        self._connection = http.client.HTTPConnection("127.0.0.1", port)

    def post(self, fields):
        body, content_type = urllib3.encode_multipart_formdata(fields)
        self._connection.request("POST", "/v1/ask", body, {"Content-Type": content_type})
        response = self._connection.getresponse()
        return response.status, json.load(response)


def ask_until(deadline, port, requests, seed):
    """Returns each request's status, model version and latency."""
    client, rng, results = Client(port), random.Random(seed), []
    while (start_time := time.perf_counter()) < deadline:
        status, response = client.post(rng.choice(requests))
        results.append((status, response.get("model_version"), time.perf_counter() - start_time))
    return results


def upload_corrupt_files_until(deadline, port, content):
    client, rng, statuses = Client(port), random.Random(0), []
    while time.perf_counter() < deadline:
        corrupt_content = rng.choice(
            [content[: rng.randrange(len(content) // 2)], rng.randbytes(99_999)]
        )
        statuses.append(
            client.post([("video", ("a.mp4", corrupt_content)), ("question", "who")])[0]
        )
        time.sleep(0.5)
    return statuses


def upload_videos(port, args):
    """Asks each video's questions together, as `evaluate` does. Returns each one's request."""
    rows_by_video, client = collections.defaultdict(list), Client(port)
    for row in csv.DictReader(args.table.read_text().splitlines()):
        rows_by_video[row["video"]].append(row)
    requests, answers, durations = [], {}, []
    for video, rows in list(rows_by_video.items())[: args.video_count]:
        questions = [("question", row["question"]) for row in rows]
        file = "video", ("a.mp4", (args.videos / f"video{video}.mp4").read_bytes())
        start_time = time.perf_counter()
        _, response = client.post([file, *questions])
        durations.append(time.perf_counter() - start_time)
        requests += [[("video_id", response["video_id"]), question] for question in questions]
        for row, result in zip(rows, response["results"], strict=True):
            answers[row["qid"]] = result["answers"][0]["answer"]
    print(f"a new video with all its questions: median {statistics.median(durations):.2f} s")
    if args.predictions:
        expected_rows = map(json.loads, args.predictions.read_text().splitlines())
        equal_count = sum(answers.get(row["id"]) == row["prediction"] for row in expected_rows)
        print(f"answers equal to evaluate's: {equal_count} of {len(answers)}")
    return requests


def summarize_results(label, results, seconds):
    statuses, versions, latencies = zip(*results, strict=True)
    median, p99 = (1000 * statistics.quantiles(latencies, n=100)[index] for index in (49, 98))
    print(
        f"{label}: {len(results) / seconds:.1f} per second, median {median:.0f} ms, "
        f"p99 {p99:.0f} ms, statuses {dict(collections.Counter(statuses))}, "
        f"versions {dict(collections.Counter(versions))}"
    )
    return len(results) / seconds


def measure_server(port, process, args, export):
    requests, seconds = upload_videos(port, args), args.seconds
    results = ask_until(time.perf_counter() + seconds / 3, port, requests, 0)
    single_throughput = summarize_results("1 client", results, seconds / 3)
    deadline, megabytes = time.perf_counter() + seconds, []
    with ThreadPoolExecutor(CLIENT_COUNT + 1) as pool:
        futures = [pool.submit(ask_until, deadline, port, requests, n) for n in range(CLIENT_COUNT)]
        content = next(args.videos.iterdir()).read_bytes()
        corrupt_future = pool.submit(upload_corrupt_files_until, deadline, port, content)
        for step in range(12):
            if step in (2, 7):
                (export / f"step{step}").rename(export / str(step))
            time.sleep(seconds / 12)
            megabytes.append(round(process.memory_info().rss / 2**20))
    results = [result for future in futures for result in future.result()]
    throughput = summarize_results(f"{CLIENT_COUNT} clients", results, seconds)
    print(f"throughput ratio: {throughput / single_throughput:.1f}")
    print("corrupt uploads' statuses:", dict(collections.Counter(corrupt_future.result())))
    print("server memory, MB:", *megabytes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "table", "videos"):
        parser.add_argument(f"--{name}", type=pathlib.Path, required=True)
    parser.add_argument("--predictions", type=pathlib.Path, help="From `mql evaluate`.")
    parser.add_argument("--video_count", type=int)
    parser.add_argument("--seconds", type=float, default=60)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        version = max(args.model.glob("[0-9]*"), key=lambda path: int(path.name))
        for directory_name in ("1", "step2", "step7"):
            shutil.copytree(version, os.path.join(name, directory_name))
        command = [sys.executable, "-m", "trainers.cli.main", "serve", "--model", name, "--port=0"]
        with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                line = process.stderr.readline()
                port = re.search(r":(\d+)/$", line) or sys.exit(line)
                measure_server(int(port[1]), process, args, pathlib.Path(name))
            finally:
                process.terminate()
                print(process.stderr.read(), end="")


if __name__ == "__main__":
    main()
