import shutil
import subprocess
import time
import types

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.runs.run import Run
from tests import samples
from tests.fast_model import MeanPooling
from tfrecords_builder.build import build_dataset
from trainers.distribute.synchronous import SynchronousRunner
from trainers.evaluate import evaluate
from trainers.job import memory
from trainers.train import create_training_context, train
from trainers.training import loop
from trainers.training.step import VALIDATION_TOTAL_COUNT

pytestmark = pytest.mark.slow
TINY_SETTINGS = samples.TINY_SETTINGS["htreemn"]


def test_resume_after_kill_is_exact(toy_dataset, tmp_path):
    settings = TINY_SETTINGS | {"epochs": 3, "patience": 12, "checkpoint_seconds": 0, "seed": 3}
    reference_run = train(toy_dataset.directory, "htreemn", tmp_path / "reference", **settings)
    path_flags = [
        "--data",
        toy_dataset.directory,
        "--model",
        "htreemn",
        "--out",
        tmp_path / "killed",
    ]
    command = samples.create_command("train", *path_flags, *samples.format_flags(settings))
    # With `checkpoint_seconds=0`, the kill most likely interrupts a checkpoint write.
    with subprocess.Popen(command) as process:
        checkpoint_directory = tmp_path / "killed/checkpoints"
        while len(list(checkpoint_directory.glob("step-*"))) < 2 and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    killed_run = Run.open(tmp_path / "killed")
    assert 0 < killed_run.read_status().step < reference_run.read_status().step
    with pytest.raises(MqlError, match="width: 16, not 32"):
        train(toy_dataset.directory, "htreemn", killed_run.directory, **settings | {"width": 32})
    train(toy_dataset.directory, "htreemn", killed_run.directory, **settings)
    expected_loss = reference_run.read_status().history[-1]["val_loss"]
    assert killed_run.read_status().history[-1]["val_loss"] == expected_loss
    for name, weight in reference_run.read_best_weights().items():
        np.testing.assert_array_equal(killed_run.read_best_weights()[name], weight)
    assert [path.name for path in checkpoint_directory.iterdir()] == [killed_run.read_status().best]


def test_early_stopping_saves_best_weights(toy_dataset, tmp_path, monkeypatch):
    """Fakes validation so that epoch 2 of 4 is the first to reach the best accuracy."""
    correct_counts, weights_by_epoch = iter([1, 3, 2, 3]), []

    def run_fake_validation(runner, should_stop):
        state = runner._context.state
        weights_by_epoch.append(
            {shard.path: shard.inference_weight.numpy() for shard in state.shards}
        )
        yield np.pad([1.0, next(correct_counts), 4], (0, VALIDATION_TOTAL_COUNT - 3))

    monkeypatch.setattr(SynchronousRunner, "validate", run_fake_validation)
    run = train(toy_dataset.directory, "treemn", tmp_path, **TINY_SETTINGS, patience=2)
    status = run.read_status()
    assert [entry["val_accuracy"] for entry in status.history] == [0.25, 0.75, 0.5, 0.75]
    assert status.best == f"best-{status.history[1]['step']}"
    best_weights = run.read_best_weights()
    matches = [
        all(np.array_equal(best_weights[path], value) for path, value in weights.items())
        for weights in weights_by_epoch
    ]
    assert matches == [False, True, False, False]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("val_accuracy")
    assert [event.step for event in events] == [entry["step"] for entry in status.history]
    with pytest.raises(MqlError, match="is a finished run"):
        train(toy_dataset.directory, "treemn", tmp_path, **TINY_SETTINGS)


def test_divergence_preserves_finite_checkpoint(toy_dataset, tmp_path):
    settings = {"learning_rate": 1e6, "weight_decay": 1.0, "checkpoint_seconds": 0}
    with pytest.raises(MqlError, match="diverged at step .* last good checkpoint"):
        train(toy_dataset.directory, "htreemn", tmp_path, **TINY_SETTINGS, **settings)
    run = Run.open(tmp_path)
    reader = tf.train.load_checkpoint(run.get_checkpoint_prefix(run.read_status().latest))
    assert all(np.isfinite(reader.get_tensor(n)).all() for n in reader.get_variable_to_shape_map())
    assert not run.read_status().finished


def test_losses_are_read_in_groups_on_a_gpu(toy_dataset, tmp_path, monkeypatch):
    events = []

    class FakeResult:
        def __array__(self, *_, **__):
            events.append("read")
            return np.array([3.0, 1, 2, 0.5])

    def run_fake_steps(_, start, stop, __):
        for _ in range(start, stop):
            events.append("step")
            yield FakeResult()

    monkeypatch.setattr(SynchronousRunner, "train", run_fake_steps)
    monkeypatch.setattr(loop, "hardware", types.SimpleNamespace(has_gpu=lambda: True))
    settings = {"width": 16, "max_steps": 20, "validate_every": 9}
    (entry,) = train(toy_dataset.directory, MeanPooling, tmp_path, **settings).read_status().history
    assert events == ["step"] * 16 + ["read"] * 16 + ["step"] * 4 + ["read"] * 4
    assert (entry["step"], entry["loss"], entry["accuracy"]) == (20, 1.5, 0.5)


def test_workers_wait_for_the_final_status(toy_dataset, tmp_path, monkeypatch):
    statuses = []

    def record_status(_, value):
        statuses.append(Run.open(tmp_path).read_status().finished)
        return value

    monkeypatch.setattr(SynchronousRunner, "reduce_any", record_status)
    train(toy_dataset.directory, MeanPooling, tmp_path, width=16, max_steps=1)
    assert statuses[-1] and not any(statuses[:-1])


def test_no_retracing_or_recompilation(toy_dataset):
    job = samples.create_job(toy_dataset.directory, "htreemn", "unused", **TINY_SETTINGS)
    strategy = tf.distribute.get_strategy()
    runner = SynchronousRunner(strategy, create_training_context(job, strategy, None))
    assert (
        len({float(result[2]) for result in runner.train(0, 12)}) > 1
    )  # The batches differ in size.
    (concrete_function,) = runner._train_step._list_all_concrete_functions()
    xla_functions = [
        f
        for f in concrete_function.graph.as_graph_def().library.function
        if "_XlaMustCompile" in f.attr
    ]
    shapes = [
        a.attr["_output_shapes"].list.shape for f in xla_functions for a in f.arg_attr.values()
    ]
    assert xla_functions and all(
        tf.TensorShape(s).is_fully_defined() for shape_list in shapes for s in shape_list
    )


def test_rejects_config_exceeding_memory(toy_dataset, tmp_path):
    with pytest.raises(MqlError, match=r"needs about [\d,.]+ GB .* Use --readout attention"):
        train(toy_dataset.directory, "mql", tmp_path / "run", preset="paper", feed_forward=10**7)
    assert not (tmp_path / "run").exists()


def test_concat_readout_is_partitioned(toy_dataset):
    job = samples.create_job(
        toy_dataset.directory, "mql", "unused", preset="paper", feed_forward=10**6
    )
    single_server, multi_server = memory.estimate_memory(job, 1), memory.estimate_memory(job, 100)
    assert multi_server.server < single_server.server / 50
    assert (
        max(multi_server.chief, multi_server.worker) - multi_server.batch < 1.5 * multi_server.state
    )


@pytest.mark.parametrize("corruption", ["truncation", "bit_flip"])
def test_corrupt_shard_error(toy_dataset, tmp_path, corruption):
    shutil.copytree(toy_dataset.directory, tmp_path / "data")
    (shard,) = (tmp_path / "data").glob("mql-train*")
    content = bytearray(shard.read_bytes())
    content[5000] ^= 1
    shard.write_bytes(content[:-9] if corruption == "truncation" else content)
    with pytest.raises(MqlError, match=f"{shard.name} is corrupt"):
        train(tmp_path / "data", "htreemn", tmp_path / "run", **TINY_SETTINGS)


def test_rejects_non_empty_output_directory(toy_dataset, tmp_path):
    (tmp_path / "thesis.tex").write_text("user content")
    with pytest.raises(MqlError, match="contains other files"):
        train(toy_dataset.directory, "htreemn", tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_remote_filesystem(toy_sources):
    """Uses ram://, which, like gs://, is accessible only through `tf.io.gfile`."""
    for path in toy_sources.glob("features/*.npy"):
        files.write_bytes(f"ram://remote/features/{path.name}", path.read_bytes())
    files.write_bytes("ram://remote/q.csv", (toy_sources / "questions.csv").read_bytes())
    build_dataset("ram://remote/data", "ram://remote/q.csv", features="ram://remote/features")
    run = train(
        "ram://remote/data",
        "htreemn",
        "ram://remote/run",
        **TINY_SETTINGS,
        precision="float32",
        epochs=2,
    )
    accuracy = evaluate(run.directory, "ram://remote/data", "val").scores["accuracy"]
    assert accuracy == pytest.approx(run.read_status().best_entry["val_accuracy"])


def test_rejects_glob_characters_in_output_path(toy_dataset, tmp_path):
    with pytest.raises(MqlError, match="as a glob pattern"):
        train(toy_dataset.directory, "htreemn", tmp_path / "runs [2026]/one")
