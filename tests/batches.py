"""Random models and inputs, created without the builder or the pipeline."""

import dataclasses
import itertools

import numpy as np
import tensorflow as tf

from mql_tf.data.batch import Inputs, Targets
from mql_tf.data.schema import DataDimensions
from mql_tf.models import registry
from mql_tf.text.parsing.trees import Tree

DIMENSIONS = DataDimensions(frames=3, feature_width=5, regions=2, word_width=4, answers=7)


@dataclasses.dataclass
class Question:
    video: int
    words: np.ndarray
    visual: list
    tree: object  # A word index, or a list of trees.


def create_random_tree(rng, words):
    if len(words) == 1:
        return words[0]
    split_points = sorted(
        rng.choice(range(1, len(words)), rng.integers(1, min(len(words), 4)), False)
    )
    return [
        create_random_tree(rng, words[a:b])
        for a, b in zip([0, *split_points], [*split_points, None], strict=True)
    ]


def create_chain_tree(length):
    tree = length - 1
    for word in reversed(range(length - 1)):
        tree = [word, tree]
    return tree


def create_random_question(rng, video, length=None, visual=None, tree=None):
    length = length or int(rng.integers(1, 9))
    return Question(
        video,
        rng.normal(size=(length, DIMENSIONS.word_width)),
        [bool(rng.random() < 0.4) if visual is None else visual for _ in range(length)],
        create_random_tree(rng, list(range(length))) if tree is None else tree,
    )


def create_random_videos(rng, video_count):
    shape = video_count, DIMENSIONS.frames, DIMENSIONS.regions, DIMENSIONS.feature_width
    return rng.normal(size=(*shape[:2], shape[3])), rng.normal(size=shape)


def get_small_sizes(name):
    if hasattr(registry.get_model_spec(name).config_class, "heads"):
        return {"width": 8, "heads": 2, "blocks": 2, "feed_forward": 6}
    return {"width": 8}


def randomize_weights(model, rng):
    """Samples matrices with variance 1 / fan-in, so that every input affects the logits."""
    for variable in model.weights:
        is_matrix = len(variable.shape) > 1
        mean = 1 if variable.name in ("gamma", "video_scale", "scale") else 0
        standard_deviation = variable.shape[-2] ** -0.5 if is_matrix else 0.1
        if variable.name == "basis":  # Its inputs have norm 1, not variance 1.
            standard_deviation = 1.5
        variable.assign(rng.normal(mean, standard_deviation, variable.shape))


def create_random_model(name, dimensions=DIMENSIONS, **settings):
    """Randomizes all weights, because a value of 0 or 1 can mask a missing term."""
    sizes = get_small_sizes(name) | {"dropout": 0.0}
    config, _ = registry.resolve_hyperparameters(name, "paper", sizes | settings)
    model, rng = registry.get_model_class(name)(config, dimensions), np.random.default_rng(1)
    for variable in model.variables:
        if variable.dtype == "float32":
            variable.assign(rng.normal(0, 0.4, variable.shape))
    return model


def to_tree(tree):
    if isinstance(tree, int):
        return Tree("W", word=str(tree))
    return Tree("P", tuple(map(to_tree, tree)))


def create_inputs(frames, regions, questions, sets=None, set_size=1):
    """Returns `Inputs` in which every member of every set is a target, in order."""
    sets = sets or [[index] for index in range(len(questions))]
    words = tf.constant(np.concatenate([q.words for q in questions]), tf.float32)
    return Inputs(
        frames=tf.constant(frames, tf.float32),
        regions=tf.constant(regions, tf.float32),
        words=tf.RaggedTensor.from_row_lengths(words, [len(q.words) for q in questions]),
        visual_mask=tf.ragged.constant([q.visual for q in questions]),
        parents=tf.ragged.constant([to_tree(q.tree).get_parent_indices() for q in questions]),
        video_indices=tf.constant([q.video for q in questions]),
        sets=tf.constant([members + [-1] * (set_size - len(members)) for members in sets]),
        target_indices=tf.constant(
            [[s, slot] for s, row in enumerate(sets) for slot in range(len(row))]
        ),
    )


def add_random_states(rng, inputs, state_width):
    word_states, answer_states = (
        tf.constant(rng.normal(size=(count, 2, state_width)), tf.float32)
        for count in (len(inputs.words.values), len(inputs.video_indices))
    )
    word_states = inputs.words.with_values(word_states)
    return inputs._replace(word_states=word_states, answer_states=answer_states)


def create_random_batch(rng, question_counts, lengths=range(1, 9), set_size=1, choice_width=0):
    """Returns `(Inputs, Targets)` with `question_counts[i]` questions about video i."""
    questions = [
        create_random_question(rng, video, int(rng.choice(lengths)))
        for video, count in enumerate(question_counts)
        for _ in range(count)
    ]
    sets = [
        list(members)
        for start, stop in itertools.pairwise(np.cumsum([0, *question_counts]))
        for members in itertools.batched(range(start, stop), set_size, strict=False)
    ]
    videos = create_random_videos(rng, len(question_counts))
    inputs, question_count = create_inputs(*videos, questions, sets, set_size), len(questions)
    if choice_width:
        counts = rng.integers(2, 5, question_count)
        vectors = tf.constant(rng.normal(size=(counts.sum(), choice_width)), tf.float32)
        inputs = inputs._replace(choices=tf.RaggedTensor.from_row_lengths(vectors, counts))
    labels = tf.ragged.constant([[0, 1][: (index + 1) % 3] for index in range(question_count)])
    weights = tf.constant(rng.uniform(0.5, 1, question_count), tf.float32)
    return inputs, Targets(labels, weights, tf.range(question_count))
