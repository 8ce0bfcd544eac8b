import dataclasses
import math

import numpy as np
import pytest
import tensorflow as tf

from mql_tf.data.layout.word_packing import pack_words
from mql_tf.layers.attention import Attention
from mql_tf.layers.gru import Gru
from mql_tf.layers.lstm import Lstm
from mql_tf.layers.sequences import Bidirectional
from tests import batches
from tests.references import baselines as reference
from tests.references import htreemn
from tests.references.common import compute_classifier_logits, get_weights

SINGLE_QUESTION_MODELS = ["simple", "e_sa", "e_ss", "san", "mlan", "r_stan"]
SETS = [[0, 1, 2], [3], [2, 0]]


def generate_sample(region_count=2):
    rng = np.random.default_rng(0)
    questions = [
        batches.create_random_question(rng, v, n) for v, n in ((1, 4), (1, 1), (1, 2), (0, 3))
    ]
    frames, regions = batches.create_random_videos(rng, 2)
    return frames, regions[:, :, :region_count], questions


def compute_reference(name, weights, frames, regions, questions):
    encode_question = getattr(reference, f"encode_{name.removesuffix('_mql')}")
    return [encode_question(weights, frames[q.video], regions[q.video], q.words) for q in questions]


def test_attention_known_values():
    """`w_q` outputs 1, so the scores are 2 tanh(1 − 1) and 2 tanh(1 + atanh(ln 3 / 2) − 1)."""
    layer = Attention(1)
    for weight, value in ((layer.w_q.kernel, 1), (layer.w_v.kernel, 1), (layer.w_p, 2)):
        weight.assign([[value]])
    items = tf.constant([[[-1.0], [math.atanh(math.log(3) / 2) - 1]]])
    attended_items, p = layer(tf.ones([1, 1]), tf.constant([0]), items)
    np.testing.assert_allclose(p, [[0.25, 0.75]], atol=1e-6)
    np.testing.assert_allclose(attended_items, [0.25 * items[0, 0] + 0.75 * items[0, 1]], atol=1e-6)
    prior = tf.math.log([[3.0, 1.0]])
    np.testing.assert_allclose(
        layer(tf.ones([1, 1]), tf.constant([0]), items, prior=prior)[1], 0.5, 1e-5
    )


@pytest.mark.parametrize(
    ("name", "region_count"),
    [*((name, 2) for name in SINGLE_QUESTION_MODELS), ("san", 0), ("r_stan", 0)],
)
def test_outputs_match_reference(name, region_count):
    model = batches.create_random_model(
        name, dataclasses.replace(batches.DIMENSIONS, regions=region_count)
    )
    actual = model(batches.create_inputs(*generate_sample(region_count)), return_outputs=True)
    weights = get_weights(model)
    for index, (vector, attention) in enumerate(
        compute_reference(name, weights, *generate_sample(region_count))
    ):
        np.testing.assert_allclose(
            actual.logits[index], compute_classifier_logits(weights, vector), atol=1e-4
        )
        assert actual.attention.keys() == attention.keys()
        for key, rows in attention.items():
            actual_rows = actual.attention[key][index]
            np.testing.assert_allclose(actual_rows[: len(rows)], rows, atol=1e-5)
            assert not np.any(actual_rows[len(rows) :])


@pytest.mark.parametrize("name", ["san_mql", "mlan_mql", "r_stan_mql"])
def test_mql_forms_match_reference(name):
    model = batches.create_random_model(name, set_size=3)
    weights = get_weights(model)
    vectors = np.array(
        [vector for vector, _ in compute_reference(name, weights, *generate_sample())]
    )
    set_vectors = np.vstack(
        [reference.encode_set(weights, vectors[members], 3) for members in SETS]
    )
    actual = model(batches.create_inputs(*generate_sample(), SETS, 3))
    np.testing.assert_allclose(actual, compute_classifier_logits(weights, set_vectors), atol=2e-4)


def test_mlan_auxiliary_loss():
    model, (frames, regions, questions) = batches.create_random_model("mlan"), generate_sample()
    concepts = np.zeros(model.concepts.shape)
    concepts[[5, 9]] = questions[0].words[[0, 3]]
    model.concepts.assign(concepts)
    log_probabilities = np.log(reference.detect_concepts(get_weights(model), frames[1]))
    actual = model(
        batches.create_inputs(frames, regions, questions), return_outputs=True
    ).auxiliary_loss
    np.testing.assert_allclose(
        actual, [-(log_probabilities[5] + log_probabilities[9]) / 2, 0, 0, 0], atol=1e-5
    )


def compute_loss_and_gradients(encode, sources):
    with tf.GradientTape() as tape:
        tape.watch([source for source in sources if isinstance(source, tf.Tensor)])
        outputs = encode()
        loss = tf.reduce_sum(tf.sin(outputs + tf.range(outputs.shape[-1], dtype=tf.float32)))
    return [loss, *map(tf.convert_to_tensor, tape.gradient(loss, sources))]


def assert_gradients_match(actual_function, expected_function, sources):
    results = (compute_loss_and_gradients(f, sources) for f in (actual_function, expected_function))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


def generate_words(rng):
    """Returns five questions, which share three lanes."""
    values = tf.constant(rng.normal(size=(12, 3)), "float32")
    return tf.RaggedTensor.from_row_lengths(values, [2, 4, 1, 3, 2])


@pytest.mark.parametrize("layer_class", [Lstm, Gru])
def test_recurrent_gradients_match_keras(layer_class):
    layer, words = Bidirectional(layer_class, 3, 8), generate_words(np.random.default_rng(0))
    forward_layer, backward_layer = layer.directions

    def encode_with_keras():
        questions = [question[None] for question in words]
        states = [(forward_layer(x), backward_layer(x[:, ::-1])[:, ::-1]) for x in questions]
        return tf.concat([tf.concat(pair, -1)[0] for pair in states], 0)

    sources = [words.values, *layer.trainable_weights]
    assert_gradients_match(
        lambda: layer.encode_words(words.values, pack_words(words)), encode_with_keras, sources
    )


def test_initial_state_gradients_match_keras():
    layer, rng = Lstm(3, 4), np.random.default_rng(0)
    words, (h, c) = generate_words(rng), tf.unstack(rng.normal(size=(2, 5, 4)).astype("f4"))

    def encode_with_keras():
        states = [layer(words[i][None], [h[i][None], c[i][None]])[0] for i in range(5)]
        return tf.concat(states, 0)

    sources = [words.values, h, c, *layer.trainable_weights]
    assert_gradients_match(
        lambda: layer.encode_words(words.values, pack_words(words), (h, c)),
        encode_with_keras,
        sources,
    )


def test_gated_gru_gradient():
    layer, rng = Gru(3, 4, name="g"), np.random.default_rng(0)
    x, beta, direction = rng.normal(size=(5, 3)), rng.random(5), rng.normal(size=(5, 4))
    inputs = [tf.constant(value[None], "float32") for value in (x, beta)]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        loss = tf.reduce_sum(tf.sin(layer.encode_sequence(inputs[0], beta=inputs[1])))
    d_x, d_beta = tape.gradient(loss, inputs)
    loss_plus, loss_minus = (
        np.sin(reference.run_gru(get_weights(layer), "g", x + d[:, :3], beta + d[:, 3])).sum()
        for d in (1e-6 * direction, -1e-6 * direction)
    )
    derivative = np.sum(d_x[0] * direction[:, :3]) + np.sum(d_beta[0] * direction[:, 3])
    assert derivative == pytest.approx((loss_plus - loss_minus) / 2e-6, rel=1e-3)


def test_word_context_matches_reference():
    model = batches.create_random_model("htreemn", word_context=True)
    frames, regions, questions = generate_sample()
    weights = get_weights(model) | {"embedding/kernel": np.eye(8)}
    actual = model(batches.create_inputs(frames, regions, questions))
    for logits, question in zip(actual, questions, strict=True):
        question.words = reference.run_bidirectional(
            reference.run_lstm, weights, "context", question.words
        )
        expected = htreemn.compute_logits("htreemn", weights, frames[question.video], question)
        np.testing.assert_allclose(logits, expected, atol=1e-4)
