import dataclasses
import types

import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from mql_tf.config.hyperparameters import ModelConfig, TrainConfig
from mql_tf.runs.run import Run
from trainers.train import train
from trainers.training.step import MetricTotals, StepFunctions
from trainers.training.summaries import SummaryWriter

CONFIG = TrainConfig(learning_rate=0.1, warmup_steps=40)


def create_writer(directory, is_chief=True):
    run = Run(str(directory), "simple", ModelConfig(), CONFIG, None, "", "default")
    context = types.SimpleNamespace(step_functions=StepFunctions(None, [], CONFIG))
    return SummaryWriter(run, context, is_chief)


def load_events(directory):
    (path,) = (directory / "tensorboard").iterdir()
    assert path.match("events.out.tfevents.*.v2")
    return EventAccumulator(str(path)).Reload()


def read_scalars(events, tag):
    return {event.step: float(tf.make_ndarray(event.tensor_proto)) for event in events.Tensors(tag)}


def test_step_summaries(tmp_path):
    writer = create_writer(tmp_path)
    for step in range(1, 61):
        writer.record_step(step, MetricTotals(12, 2, 8), 3.0, seconds=0.5 if step <= 20 else 0.1)
    writer.close()
    events = load_events(tmp_path)
    assert read_scalars(events, "learning_rate") == pytest.approx({20: 0.05, 40: 0.1, 60: 0.1})
    assert read_scalars(events, "questions_per_second") == pytest.approx({20: 16, 40: 80, 60: 80})
    assert read_scalars(events, "step_loss") == {20: 1.5, 40: 1.5, 60: 1.5}


def test_only_chief_writes(tmp_path):
    create_writer(tmp_path, is_chief=False).write_scalars(1, loss=1.0)
    assert not list(tmp_path.iterdir())


def test_training_summaries(toy_dataset, tmp_path):
    settings = {"width": 16, "batch_size": 4, "max_steps": 20, "validate_every": 99}
    run = train(
        toy_dataset.directory, "simple", tmp_path, learning_rate=0.01, warmup_steps=80, **settings
    )
    events, (entry,) = load_events(tmp_path), run.read_status().history
    assert read_scalars(events, "learning_rate") == pytest.approx({20: 0.0025})
    assert read_scalars(events, "val_accuracy") == pytest.approx({20: entry["val_accuracy"]})
    assert read_scalars(events, "questions_per_second")[20] > 0


def test_hparams(tmp_path):
    create_writer(tmp_path).close()
    events = load_events(tmp_path)
    content = events.PluginTagToContent(metadata.PLUGIN_NAME)
    session = metadata.parse_session_start_info_plugin_data(
        content[metadata.SESSION_START_INFO_TAG]
    )
    actual = {
        name: getattr(value, value.WhichOneof("kind")) for name, value in session.hparams.items()
    }
    assert actual == {
        "model": "simple",
        **dataclasses.asdict(ModelConfig()),
        **dataclasses.asdict(CONFIG),
    }
    experiment = metadata.parse_experiment_plugin_data(content[metadata.EXPERIMENT_TAG])
    assert [metric.name.tag for metric in experiment.metric_infos] == ["val_accuracy"]
