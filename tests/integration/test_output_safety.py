"""Tests that commands preserve user files, and previous outputs until they commit new ones."""

import json
import pathlib
import shutil
import signal
import subprocess

import numpy as np
import pytest

from mql_tf.config.features import FeatureConfig
from mql_tf.data.dataset import Dataset
from mql_tf.errors import MqlError
from mql_tf.export import versions
from mql_tf.export.manifest import ExportManifest
from mql_tf.export.saved_model import export_model
from mql_tf.features import cache, extractor
from mql_tf.features.store import FeatureStore
from mql_tf.io import files, locks
from mql_tf.runs import predictions
from mql_tf.runs.run import Run
from tests import samples
from tests.fast_model import MeanPooling
from tfrecords_builder.build import build_dataset
from tfrecords_builder.records import shards
from trainers import evaluate as evaluation
from trainers.comparison.compare import compare
from trainers.demo.stages import run_demo
from trainers.train import train
from trainers.training.loop import TrainingLoop

pytestmark = pytest.mark.slow
TINY_SETTINGS = {"width": 16, "batch_size": 16, "precision": "float32"}


def write_user_files(directory, *names):
    for name in names:
        files.write_text(directory / name, "user's")
    return {pathlib.Path(name): b"user's" for name in names}


def read_tree(directory, include_hidden=True):
    paths = [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
    return {p: (directory / p).read_bytes() for p in paths if include_hidden or str(p)[0] != "."}


@pytest.fixture(scope="module")
def run_directory(toy_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    train(toy_dataset.directory, MeanPooling, directory, **TINY_SETTINGS, max_steps=2)
    return directory


@pytest.fixture
def run_copy(run_directory, tmp_path):
    return shutil.copytree(run_directory, tmp_path / "run")


@pytest.fixture
def writers(toy_dataset, toy_sources, run_directory):
    """Returns each function that writes an output directory, keyed by its manifest's path."""
    data, table = toy_dataset.directory, toy_sources / "questions.csv"
    build_options = {"features": toy_sources / "features", "overwrite": True}
    return {
        "run.json": lambda out: train(data, "htreemn", out, overwrite=True),
        "dataset.json": lambda out: build_dataset(out, table, **build_options),
        "features.json": lambda out: cache.extract_features({"a": "a.mp4"}, out, overwrite=True),
        "2024/assets.extra/mql.json": lambda out: export_model(run_directory, out),
        "runs/a-seed0/run.json": lambda out: compare(data, ["simple"], out, overwrite=True),
        "README.txt": lambda out: run_demo(str(out)),
    }


@pytest.mark.parametrize("content", [None, "", "[]", '{"name": 1}', '{"format_version": 1}'])
def test_rejects_directory_without_valid_manifest(writers, tmp_path, content):
    for index, (manifest_name, write_output) in enumerate(writers.items()):
        output_directory = tmp_path / str(index)
        write_user_files(
            output_directory, "checkpoints/best-1/variables", "labels.npy", "2024/a.jpg"
        )
        write_user_files(
            output_directory, "tensorboard/events.out.tfevents.1.v2", "runs/a/log", "test/report.md"
        )
        if content is not None:
            files.write_text(output_directory / manifest_name, content)
        original_files = read_tree(output_directory)
        with pytest.raises(
            MqlError, match="is not |not written by mql-tf|is invalid|not valid JSON"
        ):
            write_output(output_directory)
        assert read_tree(output_directory) == original_files


def test_rejects_locked_directory(writers, tmp_path):
    with locks.lock_directory(tmp_path):
        for write_output in writers.values():
            with pytest.raises(MqlError, match="Another command is writing"):
                write_output(tmp_path)
        assert files.list_directory(tmp_path) == [locks.LEASE_NAME]


def test_export_rejects_unknown_version_directory(run_directory, tmp_path):
    export_manifest = ExportManifest.from_model(Run.open(run_directory).load_model())
    files.write_text(tmp_path / "1/assets.extra/mql.json", export_manifest.to_json())
    assert versions.get_next_version(tmp_path) == f"{tmp_path}/2"
    write_user_files(tmp_path, "2024/a.jpg")
    with pytest.raises(MqlError, match="2024 is not a version"):
        versions.get_next_version(tmp_path)


def test_interrupted_overwrite_preserves_run(toy_dataset, run_copy, monkeypatch, capsys):
    user_file_names = "checkpoints/best-7/variables.index", "tensorboard/notes.txt", "logs/user.log"
    user_files = write_user_files(run_copy, *user_file_names, "predictions-test.json")
    original_files, old_best_checkpoint = read_tree(run_copy), Run.open(run_copy).read_status().best
    settings = TINY_SETTINGS | {"init_from": run_copy, "overwrite": True, "max_steps": 4}
    should_stop, call_counter = TrainingLoop._should_stop, iter(range(10**6))

    def interrupt_after_first_step(loop):
        if loop._status.history and next(call_counter) == 1:
            signal.raise_signal(signal.SIGINT)
        return should_stop(loop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingLoop, "_should_stop", interrupt_after_first_step)
        train(toy_dataset.directory, MeanPooling, run_copy, **settings)
    assert read_tree(run_copy, include_hidden=False) == original_files

    # The staged run resumes from its own files, although `init_from` and `patience` changed.
    adapted_weights = files.read_arrays(run_copy / "adapted.npz")
    files.write_arrays(run_copy / "adapted.npz", {k: -v for k, v in adapted_weights.items()})
    run = train(toy_dataset.directory, MeanPooling, run_copy, **settings, patience=7)
    status = run.read_status()
    np.testing.assert_equal(files.read_arrays(run_copy / "adapted.npz"), adapted_weights)
    assert "Resuming from step 1." in capsys.readouterr().err
    assert (status.finished, status.step) == (True, 4)
    assert user_files.items() <= read_tree(run_copy).items()
    checkpoint_names = set(files.list_directory(run_copy / "checkpoints"))
    assert checkpoint_names == {"best-7", status.best} != {old_best_checkpoint}
    assert len(list(run_copy.glob("tensorboard/events*"))) == 2 and not list(run_copy.glob(".*"))


def test_overwrite_with_corrupt_status(toy_dataset, run_copy):
    (run_copy / "status.json").write_text("")
    run = train(
        toy_dataset.directory, MeanPooling, run_copy, **TINY_SETTINGS, max_steps=1, overwrite=True
    )
    assert run.read_status().finished


def test_failed_rebuild_preserves_dataset(toy_dataset, toy_sources, tmp_path, monkeypatch):
    shutil.copytree(toy_dataset.directory, output_directory := tmp_path / "data")
    user_files = write_user_files(
        output_directory, "mql-backup.tfrecord-0", "regions/features.json"
    )
    original_files, write_shard = read_tree(output_directory), shards.ShardWriter._write_shard

    def fail_on_test_shard(writer, shard_spec):
        if "test" in shard_spec.name:
            raise MqlError("No space left on device")
        return write_shard(writer, shard_spec)

    with monkeypatch.context() as patch, pytest.raises(MqlError, match="No space"):
        patch.setattr(shards.ShardWriter, "_write_shard", fail_on_test_shard)
        samples.build_toy_dataset(toy_sources, output_directory, frames=2, overwrite=True)
    assert read_tree(output_directory, include_hidden=False) == original_files
    assert (
        samples.build_toy_dataset(
            toy_sources, output_directory, frames=2, overwrite=True
        ).origin.shape.frames
        == 2
    )
    assert user_files.items() <= read_tree(output_directory).items()
    assert not list(output_directory.glob(".*"))


def test_full_disk_preserves_dataset(toy_dataset, toy_sources, tmp_path):
    disk_bytes = sum(map(len, read_tree(pathlib.Path(toy_dataset.directory)).values())) + 2**17
    script = (
        f'mount -t tmpfs -o size={disk_bytes} none "$0" && cp -r "$1" "$0/data" && old=$1 && shift'
    )
    script += ' && ! "$@" && diff -r -x ".mql-*" "$old" "$0/data"'
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    (disk := tmp_path / "disk").mkdir()
    sources = {"train": toy_sources / "questions.csv", "features": toy_sources / "features"}
    sources["word_vectors"] = samples.write_word_vectors(tmp_path / "vectors.txt", ["what"])
    flags = samples.format_flags(sources | {"out": disk / "data", "frames": 2, "overwrite": True})
    command = ["unshare", "-rm", "sh", "-c", script, disk, toy_dataset.directory]
    result = subprocess.run(
        [*command, *samples.create_command("build", *flags)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stderr.startswith("mql build: Cannot write ")
    assert result.stderr.endswith("No space left on device\n")


def test_features_overwrite_preserves_user_files(tmp_path, monkeypatch):
    def run_fake_network(self, images, boxes):
        return extractor.VideoFeatures(np.ones((len(images), 3), np.float16))

    monkeypatch.setattr(extractor.FeatureExtractor, "_run_network", run_fake_network)
    image, output_directory = np.zeros((16, 16, 3), np.uint8), tmp_path / "features"
    videos = {name: str(samples.write_video(tmp_path / f"{name}.mp4", [image])) for name in "ab"}
    cache.extract_features(videos, output_directory, FeatureConfig(frames=1))
    user_files = write_user_files(
        output_directory, "my_labels.npy", "notes.npy", "sources/notes.json"
    )
    original_files, settings = read_tree(output_directory), FeatureConfig(frames=2)

    (tmp_path / "c.mp4").write_text("corrupt")
    corrupt_videos = {"c": str(tmp_path / "c.mp4")}
    for input_videos, skip_unreadable, message in (
        (videos | corrupt_videos, False, "1 of 3 videos cannot be read"),
        (corrupt_videos, True, "No video can be read"),
        ({"my_labels": videos["a"]}, False, "did not write.*\n  my_labels.npy"),
    ):
        with pytest.raises(MqlError, match=message):
            cache.extract_features(
                input_videos,
                output_directory,
                settings,
                overwrite=True,
                skip_unreadable=skip_unreadable,
            )
        assert read_tree(output_directory, include_hidden=False) == original_files

    shutil.rmtree(output_directory / ".mql-staging")
    (tmp_path / "b.mp4").write_text("corrupt")
    with pytest.raises(MqlError, match="1 of 2 videos cannot be read"):
        cache.extract_features(videos, output_directory, FeatureConfig(frames=1), overwrite=True)
    assert read_tree(output_directory) == original_files

    cache.extract_features({"a": videos["a"]}, output_directory, settings, overwrite=True)
    assert FeatureStore(output_directory).read_frames("a").shape == (2, 3)
    assert not (output_directory / "b.npy").exists()
    assert user_files.items() <= read_tree(output_directory).items()


@pytest.mark.parametrize("frame_count", [4, 2], ids=["same record sizes", "different record sizes"])
def test_concurrent_rebuild_aborts_job(
    toy_dataset, toy_sources, run_directory, tmp_path, monkeypatch, frame_count
):
    for path in toy_sources.glob("features/*.npy"):
        files.write_array(tmp_path / "features" / path.name, -np.load(path))
    data_directory = shutil.copytree(toy_dataset.directory, tmp_path / "data")
    table = toy_sources / "questions.csv"

    def wrap_with_rebuild(function):
        def call_and_rebuild(*arguments):
            result = function(*arguments)
            samples.build_toy_dataset(tmp_path, train=table, frames=frame_count, overwrite=True)
            return result

        return call_and_rebuild

    with monkeypatch.context() as patch, pytest.raises(MqlError, match="was rebuilt"):
        patch.setattr(
            TrainingLoop, "_save_checkpoint", wrap_with_rebuild(TrainingLoop._save_checkpoint)
        )
        train(data_directory, MeanPooling, tmp_path / "run", **TINY_SETTINGS, checkpoint_seconds=0)
    assert Run.open(tmp_path / "run").read_status().latest == "step-1"

    shutil.copytree(toy_dataset.directory, data_directory, dirs_exist_ok=True)
    monkeypatch.setattr(predictions, "InputPipeline", wrap_with_rebuild(predictions.InputPipeline))
    with pytest.raises(MqlError, match="was rebuilt"):
        evaluation.evaluate(run_directory, data_directory)


def test_modified_features_abort_build(toy_sources, tmp_path, monkeypatch):
    shutil.copytree(toy_sources / "features", tmp_path / "features")
    plan_shards = shards.plan_shards

    def replace_features(*arguments):
        np.save(tmp_path / "features/v000.npy", np.ones((4, 12)))
        return plan_shards(*arguments)

    monkeypatch.setattr(shards, "plan_shards", replace_features)
    with pytest.raises(MqlError, match="v000.npy changed during the build"):
        samples.build_toy_dataset(tmp_path, train=toy_sources / "questions.csv")
    assert not json.loads((tmp_path / "data/dataset.json").read_text())["finished"]
    with pytest.raises(MqlError, match="is unfinished"):
        Dataset.open(tmp_path / "data")
