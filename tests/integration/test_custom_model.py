"""Tests a user-defined model class that is composed of built-in Keras layers."""

import dataclasses
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import mql_tf
from mql_tf.errors import MqlError
from mql_tf.models import registry
from mql_tf.runs.run import Run
from mql_tf.serving.ask import Answerer, Query
from tests import samples
from tests.processes import Cluster
from trainers.comparison.compare import compare
from trainers.comparison.experiments import plan_experiments
from trainers.distribute import strategies
from trainers.distribute.synchronous import SynchronousRunner
from trainers.evaluate import evaluate
from trainers.train import create_training_context, train

pytestmark = pytest.mark.slow
SOURCE = """
import dataclasses, pathlib
import keras, tensorflow as tf
import mql_tf

pathlib.Path(__file__).with_name("imported").touch()

@dataclasses.dataclass(frozen=True)
class Config(mql_tf.ModelConfig):
    l2: float = 0.0

class Fusion(mql_tf.VideoQaModel):
    config_class = Config

    def create_encoder(self):
        self.norm = keras.layers.BatchNormalization(momentum=0.75)
        self.dropout = keras.layers.Dropout(self.config.dropout)
        self.scale = self.add_weight((), "ones")
        self.video_dense = keras.layers.Dense(self.config.width)
        regularizer = keras.regularizers.L2(self.config.l2)
        self.word_dense = keras.layers.Dense(self.config.width, kernel_regularizer=regularizer)

    def encode_questions(self, inputs, seed):
        videos = self.video_dense(self.norm(tf.reduce_mean(inputs.frames, 1)))
        words = self.word_dense(tf.reduce_mean(inputs.words, 1))
        vectors = self.dropout(tf.gather(videos, inputs.video_indices) * words * self.scale)
        return mql_tf.EncoderOutput(vectors, {})
"""
SETTINGS = samples.NO_REGULARIZATION | {"width": 16, "components": 0, "batch_size": 16}
TRAINING = {"learning_rate": 0.01, "epochs": 10, "validate_every": 10}


@pytest.fixture
def model_reference(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "CUSTOM_MODELS", {})
    (tmp_path / "My models").mkdir()
    (tmp_path / "My models/fusion.py").write_text(SOURCE)
    return f"{tmp_path}/My models/fusion.py:Fusion"


def test_cluster_training_evaluation_and_export(
    toy_dataset, toy_sources, model_reference, tmp_path
):
    run, marker_path = tmp_path / "run", tmp_path / "My models/imported"
    with Cluster(
        toy_dataset.directory,
        run,
        1,
        1,
        model_reference,
        **SETTINGS,
        **TRAINING,
        model_option="l2=1e-4",
    ) as cluster:
        cluster.wait_for_success()
    manifest = json.loads((run / "run.json").read_text())
    assert (manifest["model"], manifest["model_config"]["l2"]) == ("Fusion", 1e-4)

    marker_path.unlink()
    with pytest.raises(MqlError, match="--model FILE.py:Fusion"):
        evaluate(run, toy_dataset.directory)
    assert not marker_path.exists()
    with pytest.raises(MqlError, match="is a run of Fusion, not of simple"):
        evaluate(run, toy_dataset.directory, model="simple")

    result = evaluate(run, toy_dataset.directory, "val", model=model_reference)
    validation_accuracy = Run.open(run).read_status().best_entry["val_accuracy"]
    assert result.scores["accuracy"] == pytest.approx(validation_accuracy)
    assert validation_accuracy > 0.9
    flags = samples.format_flags({"run": run, "out": tmp_path / "export", "model": model_reference})
    assert samples.run_mql("export", *flags).returncode == 0
    answerer, expected = Answerer(tmp_path / "export"), result.predictions[0]
    video = answerer.watch(toy_sources / f"features/{expected.video}.npy")
    [[answers]] = answerer.ask_batch([Query(video, [expected.question])], explain=True)
    assert answers[0].probability == pytest.approx(expected.probability, rel=1e-3)


def test_moving_statistics_match_keras(toy_dataset, model_reference):
    """Checks `moving_mean` after one step with 2 replicas and `clip_norm=1e-3`."""
    job = samples.create_job(
        toy_dataset.directory, model_reference, "unused", **SETTINGS, clip_norm=1e-3
    )
    strategy = strategies.create_strategy("mirrored", None)
    context = create_training_context(job, strategy, None)
    list(SynchronousRunner(strategy, context).train(0, 1))
    batches = [context.training_pipeline.load_batch(tf.zeros([], tf.int64), i, 2) for i in (0, 1)]
    means = [inputs.frames.numpy().astype(float).mean((0, 1)) for inputs, _ in batches]
    expected = 0.25 * np.average(means, 0, [len(targets.weights) for _, targets in batches])
    (shard,) = (s for s in context.state.shards if s.path.endswith("moving_mean"))
    np.testing.assert_allclose(shard.weight.numpy(), expected, atol=1e-5)


def test_builtin_dropout_and_regularizer(toy_dataset, model_reference):
    def compute_losses(**settings):
        job = samples.create_job(
            toy_dataset.directory, model_reference, "unused", **SETTINGS | settings
        )
        context = create_training_context(job, tf.distribute.get_strategy(), None)
        batch = next(iter(context.training_pipeline.create_dataset()))
        weights = context.state.read_weights()
        steps = [tf.constant(step, tf.int64) for step in (0, 0, 1)]
        totals = [
            context.step_functions.compute_gradients(weights, lambda _: batch, s)[0] for s in steps
        ]
        (kernel,) = (s.weight for s in context.state.shards if s.path == "model/dense_1/kernel")
        return [float(total[0] / total[2]) for total in totals], float(tf.reduce_sum(kernel**2))

    unregularized_losses, _ = compute_losses()
    l2_losses, squared_norm = compute_losses(l2=0.5)
    assert len(set(unregularized_losses)) == 1
    assert l2_losses[0] - unregularized_losses[0] == pytest.approx(0.5 * squared_norm, rel=1e-4)
    model = mql_tf.create_model(model_reference, toy_dataset.directory, width=16, dropout=0.5)
    # With `apply_dropout` disabled, only `keras.layers.Dropout` makes the loss depend on the step.
    type(model).apply_dropout = lambda self, x, seed, name: x
    first_loss, repeated_loss, second_loss = compute_losses(dropout=0.5)[0]
    assert first_loss == repeated_loss != second_loss


def test_comparison_and_fine_tuning(toy_dataset, model_reference, tmp_path):
    settings = SETTINGS | TRAINING | {"l2": 1e-4}
    comparison = compare(
        toy_dataset.directory, [model_reference], tmp_path / "out", seeds=1, blind=[], **settings
    )
    assert comparison.results["Fusion"].average_over_seeds().mean() > 90
    source = tmp_path / "out/runs/Fusion-seed0"
    model_class = registry.get_model_class("Fusion")
    run = train(
        toy_dataset.directory, model_class, tmp_path / "tuned", init_from=source, max_steps=1
    )
    expected = Run.open(source).read_status().best_entry["val_loss"]
    assert run.read_status().history[0]["val_loss"] == pytest.approx(expected, rel=1e-5)


def test_invalid_references(model_reference):
    path = model_reference.rpartition(":")[0]
    for invalid_reference, message in (
        (f"{path}:Config", "is not a subclass"),
        (f"{path}:Absent", "is not a subclass"),
        ("absent.py:Fusion", "absent.py is not a Python file"),
    ):
        with pytest.raises(MqlError, match=message):
            registry.register_model(invalid_reference)


@dataclasses.dataclass(frozen=True)
class RecurrentConfig(mql_tf.ModelConfig):
    width: int = 8
    sizes: tuple[int, ...] = (4,)
    use_tanh: bool = True


class Recurrent(mql_tf.VideoQaModel):
    config_class = RecurrentConfig

    def create_encoder(self):
        self.normalization = keras.layers.Normalization()  # It has an integer weight.
        self.lstm = keras.layers.LSTM(self.config.width, dropout=0.2)
        self.auxiliary_head = keras.layers.Dense(1)

    def encode_questions(self, inputs, seed):
        videos = self.lstm(self.normalization(inputs.frames))
        if seed is not None:
            self.add_loss(tf.reduce_mean(self.auxiliary_head(videos) ** 2))
        return mql_tf.EncoderOutput(tf.gather(videos, inputs.video_indices), {})


def test_plain_config_fields_are_converted(model_reference):
    name = registry.register_model(Recurrent)
    overrides = {"use_tanh": "false", "sizes": [4, 4]}
    config, _ = registry.resolve_hyperparameters(name, overrides=overrides)
    assert (config.use_tanh, config.sizes, config.width, config.dropout) == (False, (4, 4), 8, 0.3)
    with pytest.raises(MqlError, match=r"A setting of Recurrent is invalid \(sizes: "):
        registry.resolve_hyperparameters(name, overrides={"sizes": 8})
    mismatched = type("Mismatched", (mql_tf.MultiQuestionModel,), {"config_class": RecurrentConfig})
    with pytest.raises(MqlError, match="RecurrentConfig must be a subclass of MultiQuestionConfig"):
        registry.register_model(mismatched)


def test_comparison_overrides_field_with_default_factory(model_reference):
    field = "sizes", list[int], dataclasses.field(default_factory=list)
    config_class = dataclasses.make_dataclass(
        "ListConfig", [field], bases=(mql_tf.ModelConfig,), frozen=True
    )
    model_class = type("WithList", (mql_tf.VideoQaModel,), {"config_class": config_class})
    name = registry.register_model(model_class)
    plan = plan_experiments([name], [], None, "default", {"sizes": [2, 3]}, 480)
    assert plan.experiments[0].settings == {"sizes": [2, 3]}


def test_recurrent_dropout_and_training_only_layers(toy_dataset, model_reference, tmp_path):
    run = train(toy_dataset.directory, Recurrent, tmp_path / "run", max_steps=2)
    assert run.read_best_weights()["model/dense/kernel"].shape == (8, 1)
    assert (
        Answerer(mql_tf.export_model(run.directory, tmp_path / "export")).manifest.model
        == "Recurrent"
    )
