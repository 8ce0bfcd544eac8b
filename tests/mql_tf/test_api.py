import re
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import mql_tf
from mql_tf.errors import MqlError
from mql_tf.models import registry
from mql_tf.serving.ask import Answerer
from tests import batches, samples
from tests.fast_model import MeanPooling
from trainers.evaluate import evaluate
from trainers.train import create_training_context

RELOAD_SCRIPT = """
import sys, keras, numpy as np
import mql_tf.api
model = keras.saving.load_model(sys.argv[1])
dataset = mql_tf.load_dataset(sys.argv[2], "val", model)
np.save(sys.argv[3], model.predict(dataset, verbose=0))
print(int(model.optimizer.iterations), model.evaluate(dataset, verbose=0)[1])
"""


@pytest.fixture(scope="module")
def fitted_model(toy_dataset):
    keras.utils.set_random_seed(0)
    model = mql_tf.create_model("htreemn", toy_dataset.directory, width=16, feature_noise=0)
    model.compile(optimizer=keras.optimizers.Adam(0.01))
    model.fit(
        mql_tf.load_dataset(toy_dataset.directory, "train", "htreemn", 16), epochs=12, verbose=0
    )
    return model


def test_mapped_batches_have_no_stale_indices(fitted_model, toy_dataset):
    inputs, _ = next(iter(mql_tf.load_dataset(toy_dataset.directory, "val", fitted_model)))
    reversed_indices = len(inputs.frames) - 1 - inputs.video_indices
    reordered_inputs = inputs._replace(frames=inputs.frames[::-1], video_indices=reversed_indices)
    np.testing.assert_allclose(fitted_model(reordered_inputs), fitted_model(inputs), atol=1e-4)


@pytest.mark.slow
def test_import_is_lazy():
    script = "import sys, mql_tf; assert 'tensorflow' not in sys.modules; print(mql_tf.__all__[0])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "create_model\n"


@pytest.mark.parametrize("name", ["simple", "sql"])
def test_training_argument_enables_dropout(name):
    model, rng = batches.create_random_model(name, dropout=0.5), np.random.default_rng(0)
    questions = [batches.create_random_question(rng, 0, 4)]
    inputs = batches.create_inputs(*batches.create_random_videos(rng, 1), questions)
    np.testing.assert_array_equal(model(inputs), model(inputs, training=False))
    logits = [model(inputs, training=training).numpy() for training in (False, True, True)]
    assert len({row.tobytes() for row in logits}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.MODELS)
def test_summary_has_shapes(name):
    lines = []
    batches.create_random_model(name).summary(line_length=120, print_fn=lines.append)
    rows = re.findall(r"│ (\w+) \(\w+\) +│ (\(.*?\)|\?)", "".join(lines))
    assert dict(rows)["classifier"] == f"(None, {batches.DIMENSIONS.answers})"
    assert len(rows) > 3 and [layer for layer, shape in rows if shape[0] != "("] == []


def test_epochs_cover_the_split_in_different_orders(toy_dataset):
    dataset = mql_tf.load_dataset(toy_dataset.directory, "train", "mql", batch_size=4)
    epochs = [np.concatenate([t.question_indices for _, t in dataset]).tolist() for _ in range(2)]
    assert (
        sorted(epochs[0]) == sorted(epochs[1]) == list(range(toy_dataset.training_question_count))
    )
    assert epochs[0] != epochs[1] and len(dataset) == len(list(dataset))


def test_fit_converges_and_export_matches_predict(fitted_model, toy_dataset, toy_sources, tmp_path):
    dataset = mql_tf.load_dataset(toy_dataset.directory, "val", "htreemn", 4)
    logits, vocabulary = fitted_model.predict(dataset, verbose=0), toy_dataset.origin.answers
    questions = [
        (v, q) for v, rows in toy_dataset.read_questions("val", ["text", "answers"]) for q in rows
    ]
    labels = [vocabulary.index(question["answers"][0]) for _, question in questions]
    scores = fitted_model.evaluate(dataset, return_dict=True, verbose=0)
    assert scores["accuracy"] == pytest.approx(np.mean(logits.argmax(1) == labels))
    log_probabilities = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    assert scores["loss"] == pytest.approx(
        -log_probabilities[range(len(labels)), labels].mean(), 1e-4
    )
    assert scores["accuracy"] > 0.9

    answerer = Answerer(mql_tf.export_model(fitted_model, tmp_path))
    for (video, question), row in zip(questions, logits, strict=True):
        features = answerer.watch(toy_sources / f"features/{video}.npy")
        ranking = [answer.answer for answer in answerer.ask(features, [question["text"]], top=3)[0]]
        assert ranking == [vocabulary[label] for label in np.argsort(-row)[:3]]


def test_keras_file_reloads_in_another_process(fitted_model, toy_dataset, tmp_path):
    fitted_model.save(tmp_path / "model.keras")
    paths = tmp_path / "model.keras", toy_dataset.directory, tmp_path / "logits.npy"
    output = subprocess.check_output([sys.executable, "-c", RELOAD_SCRIPT, *paths], text=True)
    step_count, accuracy = map(float, output.split())
    assert step_count == int(fitted_model.optimizer.iterations) > 0 and accuracy > 0.9
    expected = fitted_model.predict(
        mql_tf.load_dataset(toy_dataset.directory, "val", "htreemn"), verbose=0
    )
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), expected, atol=1e-5)


def test_fit_and_train_have_the_same_loss_and_gradient(toy_dataset):
    settings = samples.NO_REGULARIZATION | {"width": 16, "separation": 0.0}
    job = samples.create_job(
        toy_dataset.directory, "mlan_mql", "unused", **settings, precision="float32"
    )
    context = create_training_context(job, tf.distribute.get_strategy(), None)
    batch, step = next(iter(context.training_pipeline.create_dataset())), tf.zeros([], tf.int64)
    weights = context.state.read_weights()
    totals, *gradients = context.step_functions.compute_gradients(weights, lambda _: batch, step)

    model = mql_tf.create_model("mlan_mql", toy_dataset.directory, **settings)
    for variable, weight in zip(model.trainable_weights, weights, strict=True):
        variable.assign(weight)
    model.compile(optimizer=keras.optimizers.SGD(1.0), run_eagerly=True)
    history = model.fit(tf.data.Dataset.from_tensors(batch), verbose=0).history
    assert history["loss"] == [pytest.approx(float(totals[0] / totals[2]), rel=1e-5)]
    for variable, weight, gradient in zip(model.trainable_weights, weights, gradients, strict=True):
        np.testing.assert_allclose(weight - variable.value, gradient / totals[2], atol=1e-5)


def test_loaded_model_matches_evaluate_and_takes_keras_losses(toy_dataset, get_trained_run):
    model = mql_tf.load_model(get_trained_run("mql").directory)
    dataset = mql_tf.load_dataset(toy_dataset.directory, "val", model)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(loss=loss, metrics=["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(7)])
    scores = model.evaluate(dataset, return_dict=True, verbose=0)
    expected = evaluate(get_trained_run("mql").directory, toy_dataset.directory, "val").scores[
        "accuracy"
    ]
    assert scores["accuracy"] == pytest.approx(expected)
    assert scores["sparse_top_k_categorical_accuracy"] == 1 and 0 < scores["loss"] < np.log(7)


def test_invalid_use_is_rejected(toy_dataset, tmp_path):
    with pytest.raises(MqlError, match="learning_rate is not a setting of a model"):
        mql_tf.create_model("simple", toy_dataset.directory, learning_rate=0.1)
    with pytest.raises(MqlError, match="--width must be of type int, not 'ten'"):
        mql_tf.create_model("simple", toy_dataset.directory, width="ten")
    dataset = mql_tf.load_dataset(
        shutil.copytree(toy_dataset.directory, tmp_path / "data"), "val", "simple"
    )
    path = tmp_path / "data/dataset.json"
    path.write_text(path.read_text().replace('"build_time": "2', '"build_time": "3'))
    with pytest.raises(tf.errors.OpError, match="was rebuilt"):
        list(dataset)


@pytest.mark.slow
def test_multiple_choice_logits_are_padded_across_batches(toy_sources, tmp_path):
    rows = [(f"v00{i}", "What is it?", "dog", "dog|cat" + "|cow" * (i % 2)) for i in range(4)]
    table = samples.write_table(
        tmp_path / "q.csv", rows, ["video", "question", "answer", "choices"]
    )
    directory = samples.build_toy_dataset(
        toy_sources, tmp_path / "data", train=table, val=table
    ).directory
    model = mql_tf.create_model(MeanPooling, directory, width=8)
    model.compile()
    assert np.isfinite(
        model.fit(mql_tf.load_dataset(directory, "train", model), verbose=0).history["loss"]
    )
    logits = model.predict(mql_tf.load_dataset(directory, "val", model, batch_size=1), verbose=0)
    assert (logits > -1e8).sum(1).tolist() == [2, 3, 2, 3]


def test_reload_preserves_frozen_layers_and_smoothing(toy_dataset, tmp_path):
    model = mql_tf.create_model(MeanPooling, toy_dataset.directory, width=8)
    model.frame_dense.trainable = False
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(mql_tf.load_dataset(toy_dataset.directory, "train", model).take(2), verbose=0)
    model.save(tmp_path / "model.keras")
    reloaded_model = keras.saving.load_model(tmp_path / "model.keras")
    paths = [[v.path for v in m.trainable_weights] for m in (model, reloaded_model)]
    assert paths[0] == paths[1] and int(reloaded_model.optimizer.iterations) == 2
    assert reloaded_model.metadata.label_smoothing == 0.2
    assert reloaded_model.metadata.get_calibration(has_choices=False) == (0.0, 1.0)
