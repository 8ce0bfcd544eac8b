"""End-to-end tests that run the `mql` commands on video files."""

import contextlib
import importlib
import io
import json
import os
import pathlib
import re
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import tensorflow_datasets as tfds

from mql_tf.data.dataset import Dataset
from mql_tf.errors import MqlError
from mql_tf.runtime import hardware
from tests import samples
from tests.processes import wait_until
from tfrecords_builder import beam
from trainers.cli import main
from trainers.demo import synthetic_videos

pytestmark = pytest.mark.slow
BEAM_OPTIONS = "--runner=FnApiRunner --direct_num_workers=2 --direct_running_mode=multi_processing"
BEAM_SCRIPT = """
import sys
from mql_tf.runtime.progress import Progress
from tfrecords_builder import beam
executor = beam.create_executor(sys.argv[1], sys.argv[2])
assert executor(iter, [1, 2, 3], 1, Progress("items", 3, "items")) == [1, 2, 3]
"""


def check_mql_output(*arguments, **options):
    result = samples.run_mql(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_in_process(command_name, *arguments):
    """Returns a command's standard output. Unlike a subprocess, it reuses the loaded models."""
    command = importlib.import_module(f"trainers.cli.{command_name}").COMMAND
    positional_args, flag_values = command.parse_arguments(list(map(str, arguments)))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        command.run(*([positional_args] if command.takes_arguments else []), **flag_values)
    return output.getvalue()


@pytest.fixture(scope="module")
def source_flags(tmp_path_factory):
    """Returns `build` flags for 9 videos, with questions on each video and on its first half."""
    directory = tmp_path_factory.mktemp("synthetic")
    synthetic_videos.generate_dataset(directory, 9)
    header, *lines = (directory / "questions.csv").read_text().splitlines()
    lines = [f"{line},{'0.5' if index % 4 == 0 else ''}" for index, line in enumerate(lines)]
    (directory / "questions.csv").write_text("\n".join([f"{header},end", *lines]))
    paths = {"train": directory / "questions.csv", "videos": directory / "videos"}
    return samples.format_flags(paths | {"frames": 2, "regions": 3})


@pytest.fixture(scope="module")
def data_directory(source_flags, tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    output = run_in_process("build", *source_flags, "--out", directory)
    assert re.search(r"train +14 +28 ", output)
    return directory


def read_shards(directory):
    paths = sorted(directory.glob("**/*.tfrecord-*"))
    assert len(paths) == 9
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def test_clips_share_split_and_have_regions(data_directory):
    full_clip, half_clip = Dataset.open(data_directory).read_clip_ids("val")
    assert half_clip == f"{full_clip}@0-0.5"
    builder = tfds.builder_from_directory(data_directory / "regions")
    first_record, second_record = builder.as_dataset(split="val")
    assert (first_record["regions"].shape, first_record["boxes"].shape) == ((2, 3, 4096), (2, 3, 4))
    assert not np.array_equal(first_record["regions"], second_record["regions"])


def test_end_to_end(data_directory, source_flags, tmp_path):
    settings = samples.format_flags(samples.TINY_SETTINGS["mql"] | {"max_steps": 3})
    run_in_process(
        "train", "--data", data_directory, "--model", "mql", "--out", tmp_path / "run", *settings
    )
    output_flags = samples.format_flags(
        {
            "json": tmp_path / "s.json",
            "predictions": tmp_path / "p.json",
            "report": tmp_path / "r.html",
        }
    )
    output = check_mql_output(
        "evaluate", "--run", tmp_path / "run", "--data", data_directory, *output_flags
    )
    assert "companion questions seen" in output
    scores = json.loads((tmp_path / "s.json").read_text())
    assert scores["questions"] == 4 and scores["accuracy"] <= scores["wups_0.9"] <= 1
    run_in_process("export", "--run", tmp_path / "run", "--out", tmp_path / "export")
    predictions = json.loads((tmp_path / "p.json").read_text())[:3]
    video = f"{source_flags[1].partition('=')[2]}/{predictions[0]['video']}.mp4"
    flags = {"model": tmp_path / "export", "video": video, "json": "-"}
    flags["explain"] = tmp_path / "explanation.html"
    output = check_mql_output(
        "ask", *samples.format_flags(flags), *(row["question"] for row in predictions)
    )
    for row, response in zip(predictions, json.loads(output), strict=True):
        assert response["answers"][0]["answer"] == row["prediction"]
        assert response["answers"][0]["probability"] == pytest.approx(row["probability"], rel=1e-3)
    assert predictions[0]["question"] in (tmp_path / "r.html").read_text()
    page = (tmp_path / "explanation.html").read_text()
    # 2 frames, with 3 boxes per frame for each of 3 questions.
    assert (page.count("data:image/jpeg"), page.count('class="box"')) == (2, 18)


def test_killed_build_resumes(data_directory, source_flags, tmp_path):
    command = samples.create_command("build", *source_flags, "--out", tmp_path)
    with subprocess.Popen(command) as process:
        # Up to 5 videos are written concurrently, so 8 stamps imply 3 complete videos.
        wait_until(lambda: len(list(tmp_path.glob("features/sources/*.json"))) >= 8)
        process.kill()
    source_metadata_paths = tmp_path.glob("features/sources/*.json")
    extracted_paths = [
        tmp_path / f"features/{p.stem}.npy"
        for p in source_metadata_paths
        if json.loads(p.read_text())["bytes"]
    ]
    inodes = [path.stat().st_ino for path in extracted_paths]
    assert 3 <= len(extracted_paths) < 18
    run_in_process("build", *source_flags, "--out", tmp_path)
    assert [path.stat().st_ino for path in extracted_paths] == inodes
    # The resumed build has other batches, so its features are equal only up to rounding.
    tolerance = 0.1 if hardware.has_bfloat16() else 2e-3
    expected_paths = list(data_directory.glob("features/**/*.npy"))
    assert len(expected_paths) == 3 * 18
    for path in expected_paths:
        actual = np.load(tmp_path / path.relative_to(data_directory))
        np.testing.assert_allclose(actual, np.load(path), rtol=tolerance, atol=tolerance)
    actual_sizes, expected_sizes = (
        {path: len(content) for path, content in read_shards(directory).items()}
        for directory in (tmp_path, data_directory)
    )
    assert actual_sizes == expected_sizes


def is_listening(pid):
    """Returns whether `pid` has a listening TCP socket in its network namespace."""
    directory = pathlib.Path(f"/proc/{pid}")
    lines = [
        line for table in directory.glob("net/tcp*") for line in table.read_text().splitlines()
    ]
    sockets = {f"socket:[{row[9]}]" for row in map(str.split, lines) if row[3] == "0A"}
    return not sockets.isdisjoint(map(os.readlink, directory.glob("fd/*")))


def test_isolated_beam_runner_rejects_remote_paths():
    runners = ["Direct", "Prism", "Flink", "Spark", "PortableRunner --job_endpoint=embed"]
    for options in ("", BEAM_OPTIONS, *(f"--runner={runner}" for runner in runners)):
        with pytest.raises(MqlError, match="no network to reach ram://videos.* --expose_ports"):
            beam.create_executor(options, "out", ["ram://videos"])
    assert beam.create_executor(BEAM_OPTIONS, "out", ["ram://videos"], expose_ports=True)
    assert beam.create_executor(
        "--runner=FlinkRunner --flink_master=localhost:1", "out", ["ram://videos"]
    )


def assert_ports_are_isolated(command):
    """Runs `command`, and asserts that it listens only in other network namespaces."""
    test_namespace, namespaces = os.readlink("/proc/self/ns/net"), set()
    with psutil.Popen(command) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                for descendant in (process, *process.children(recursive=True)):
                    if is_listening(descendant.pid):
                        namespaces.add(os.readlink(f"/proc/{descendant.pid}/ns/net"))
            time.sleep(0.2)
    assert process.returncode == 0
    assert namespaces and test_namespace not in namespaces


def test_beam_worker_processes_are_isolated(tmp_path):
    assert_ports_are_isolated([sys.executable, "-c", BEAM_SCRIPT, BEAM_OPTIONS, tmp_path])


def test_local_beam_runner_isolation_and_output(data_directory, source_flags, tmp_path):
    # Worker processes would each import TensorFlow, in each of the build's three pipelines.
    options = BEAM_OPTIONS.replace("multi_processing", "multi_threading")
    assert_ports_are_isolated(
        samples.create_command("build", *source_flags, "--out", tmp_path, "--beam", options)
    )
    assert read_shards(tmp_path) == read_shards(data_directory)
    assert not list(tmp_path.glob("**/.*"))


def test_parse_output_aligns_with_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Who runs?\n\nwhy\n"))
    lines = run_in_process("parse", "--marks").splitlines()
    assert lines == ["(SBARQ (WP who) (VBZ runs))\truns", "", "(WRB why)\t"]


def test_help_and_usage_errors():
    script = """
import sys
from trainers.cli import main
for command_name in main.COMMAND_NAMES:
    sys.argv = ["mql", command_name, "--help"]
    main.main()
assert not {"tensorflow", "numpy"} & set(sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.count("Usage: mql ") == len(main.COMMAND_NAMES)
    assert "Did you mean train?" in samples.run_mql("trian").stderr
    result = samples.run_mql("train", "--modle", "mql")
    assert result.returncode == 2
    assert "Unknown command line flag 'modle'" in result.stderr


def test_user_error_is_single_line(tmp_path):
    for data_path, expected_message in (
        (tmp_path, "is not a dataset"),
        ("nosuch://x", "no file system for nosuch://,"),
    ):
        result = samples.run_mql("inspect", "--data", data_path)
        assert result.returncode == 1
        assert re.fullmatch(f"mql inspect: .* {expected_message} .*\n", result.stderr)
