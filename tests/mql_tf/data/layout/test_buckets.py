import numpy as np
import pytest
import tensorflow as tf

from mql_tf.data.batch import flatten_batch
from mql_tf.data.layout.buckets import BatchLimits, Buckets, Counts, Lengths
from tests import batches

LIMITS = BatchLimits(videos=32, questions_per_video=4, sets_per_video=4, choices_per_question=0)
LENGTHS = [4, 5, 5, 6, 6, 7, 7, 8, 9, 10, 14]


def generate_batch(rng, video_count=32, lengths=LENGTHS):
    return batches.create_random_batch(rng, rng.choice([2, 4, 4, 4], video_count), lengths)


@pytest.fixture(scope="module")
def buckets():
    rng = np.random.default_rng(0)
    return Buckets.from_batches([generate_batch(rng) for _ in range(16)], LIMITS)


def test_few_shapes_and_little_padding(buckets):
    rng, shapes, used_counts, slot_counts = np.random.default_rng(1), set(), 0, 0
    for _ in range(12):
        inputs, targets = generate_batch(rng)
        padded_inputs, padded_targets = buckets.pad_batch((inputs, targets), use_trees=True)
        shapes.add(tuple(tuple(x.shape) for x in flatten_batch(padded_inputs, padded_targets)))
        assert min(padded_inputs.words.row_lengths()) == 1  # A mean over words is finite.
        packing, trees = padded_inputs.layout.packing, padded_inputs.layout.trees
        used_counts += np.array([len(inputs.words.values), len(inputs.parents.values)])
        node_count = tf.size(trees.word_message_rows) + tf.size(trees.phrase_message_rows)
        slot_counts += np.array([tf.size(packing.word_indices), node_count])
    assert len(shapes) <= 2
    assert (1 - used_counts / slot_counts < 0.25).all()


def test_long_question_does_not_multiply_the_slots(buckets):
    inputs, targets = batches.create_random_batch(np.random.default_rng(2), [1], [128])
    lengths, counts = buckets.select_sizes((inputs, targets))
    assert 128 <= lengths.word_steps < 256
    assert counts.word_slots < buckets.counts.word_slots


def test_outlier_does_not_set_the_typical_size():
    rng = np.random.default_rng(3)
    sample = [generate_batch(rng, 4, [length]) for length in (8, 8, 8, 8, 100)]
    assert Buckets.from_batches(sample, LIMITS).lengths.word_steps <= 24


def test_overflow_is_bounded_by_the_limits():
    batch = batches.create_random_batch(np.random.default_rng(4), [4] * 32, [8])
    buckets = Buckets(Lengths(8, 8), Counts(32, *[128] * 4, *[300] * 6), LIMITS)
    counts = buckets.select_sizes(batch)[1]
    assert list(map(int, counts[:4])) == [32, 128, 128, 128]
    assert counts.word_slots == 1428  # 300 × 2**2.25 is the first size that holds 1,024.


def test_batch_above_the_limits_takes_the_next_scale():
    batch = batches.create_random_batch(np.random.default_rng(5), [4, 4], [8])
    buckets = Buckets(Lengths(8, 8), Counts(1, 4, 4, 4, 8, *[32] * 6), LIMITS._replace(videos=1))
    counts = buckets.select_sizes(batch)[1]
    assert (counts.videos, counts.questions, counts.word_slots) == (3, 10, 77)  # 2**1.25 times
