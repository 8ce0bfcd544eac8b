import numpy as np
import pytest
import tensorflow as tf

from tests import batches
from tests.references import htreemn as reference
from tests.references.common import get_weights

TREE_MODELS = ["htreemn", "htreemn_noh", "treemn"]


def generate_edge_case_questions(rng):
    return [
        batches.create_random_question(rng, 2, length=1, visual=True),
        batches.create_random_question(rng, 0, length=1, visual=False),
        batches.create_random_question(rng, 1, length=14, tree=batches.create_chain_tree(14)),
        batches.create_random_question(rng, 0, length=6, visual=False),
        batches.create_random_question(rng, 2, length=2, tree=[[[0]], 1]),
        *(batches.create_random_question(rng, int(rng.integers(3))) for _ in range(8)),
    ]


def compute_reference(name, weights, frames, questions):
    return np.array(
        [reference.compute_logits(name, weights, frames[q.video], q) for q in questions]
    )


@pytest.mark.parametrize("name", TREE_MODELS)
@pytest.mark.parametrize("seed", range(3))
def test_logits_match_reference(name, seed):
    rng = np.random.default_rng(seed)
    model = batches.create_random_model(name, answer_text=seed == 0)
    frames, regions = batches.create_random_videos(rng, 3)
    questions = generate_edge_case_questions(rng)
    actual = model(batches.create_inputs(frames, regions, questions))
    np.testing.assert_allclose(
        actual, compute_reference(name, get_weights(model), frames, questions), atol=2e-4
    )


@pytest.mark.parametrize("name", TREE_MODELS)
def test_gradients_match_finite_differences(name):
    rng, model = np.random.default_rng(5), batches.create_random_model(name)
    frames, regions = batches.create_random_videos(rng, 3)
    questions = generate_edge_case_questions(rng)
    loss_weights = rng.normal(size=(len(questions), batches.DIMENSIONS.answers))

    @tf.function(autograph=False)
    def compute_gradients(inputs):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(inputs) * loss_weights)
        return list(map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_variables)))

    weights = get_weights(model)
    actual = compute_gradients(batches.create_inputs(frames, regions, questions))
    for variable, gradient in zip(model.trainable_variables, actual, strict=True):
        path, direction = variable.path.removeprefix("model/"), rng.normal(size=variable.shape)
        loss_plus, loss_minus = (
            (
                compute_reference(name, weights | {path: weights[path] + d}, frames, questions)
                * loss_weights
            ).sum()
            for d in (1e-6 * direction, -1e-6 * direction)
        )
        derivative = (gradient.numpy() * direction).sum()
        assert derivative == pytest.approx((loss_plus - loss_minus) / 2e-6, rel=2e-3, abs=1e-3), (
            path
        )


@pytest.mark.parametrize("name", TREE_MODELS)
def test_batch_invariance(name):
    rng, model = np.random.default_rng(7), batches.create_random_model(name)
    frames, regions = batches.create_random_videos(rng, 3)
    questions = generate_edge_case_questions(rng)
    batched_logits = model(batches.create_inputs(frames, regions, questions))
    for index, question in enumerate(questions[:6]):
        video_slice, question.video = slice(question.video, question.video + 1), 0
        unbatched_logits = model(
            batches.create_inputs(frames[video_slice], regions[video_slice], [question])
        )
        np.testing.assert_allclose(unbatched_logits[0], batched_logits[index], atol=1e-4)


def test_verbal_question_ignores_video():
    rng, model = np.random.default_rng(8), batches.create_random_model("htreemn")
    questions = [
        batches.create_random_question(rng, 0, 5, is_visual) for is_visual in (False, True)
    ]
    first_logits, second_logits = (
        model(batches.create_inputs(*batches.create_random_videos(rng, 1), questions)) for _ in "12"
    )
    np.testing.assert_array_equal(first_logits[0], second_logits[0])
    assert np.abs(first_logits[1] - second_logits[1]).max() > 1e-3
