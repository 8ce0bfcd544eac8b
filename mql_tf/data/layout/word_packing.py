"""Packs a batch's questions end to end into lanes, which a recurrent layer runs in parallel.

One lane per question would be mostly padding, as the longest question is several times the mean.
"""

from typing import NamedTuple

import tensorflow as tf

from mql_tf.data.layout import indexing
from mql_tf.data.layout.indexing import Size, pad_rows


class WordPacking(NamedTuple):
    """A word's index is its row in `Inputs.words.values`. Padding is 0 unless stated."""

    word_indices: tf.Tensor  # [steps, lanes]: the word in each slot
    is_first: tf.Tensor  # bool [steps, lanes]: whether that word is its question's first
    is_last: tf.Tensor
    slot_indices: tf.Tensor  # [words]: each word's slot, in row-major order
    question_indices: tf.Tensor  # [words]; padding has the last, which is then padding too
    positions: tf.Tensor  # [words]: each word's index in its question
    first_words: tf.Tensor  # [questions]
    last_words: tf.Tensor
    word_grid: tf.Tensor  # [questions, steps]: each question's words, right-padded with -1


class PackingSizes(NamedTuple):
    questions: Size
    words: Size
    steps: Size  # At least the longest question's length.
    lanes: Size  # At least `count_lanes`.


def count_lanes(words: tf.RaggedTensor, step_count: Size) -> tf.Tensor:
    return tf.reduce_max(_assign_lanes(words, step_count)[0]) + 1


def pack_words(words: tf.RaggedTensor, sizes: PackingSizes | None = None) -> WordPacking:
    """Packs `words`, `[questions, (tokens), ...]`, with padding to `sizes` if given."""
    row_splits = indexing.get_row_splits(words)
    first_words, last_words = row_splits[:-1], row_splits[1:] - 1
    step_count = sizes.steps if sizes else tf.reduce_max(last_words - first_words) + 1
    lanes, first_steps = _assign_lanes(words, step_count)
    if sizes is None:
        lane_count = indexing.round_up_size(tf.reduce_max(lanes) + 1)
        sizes = PackingSizes(tf.size(first_words), row_splits[-1], step_count, lane_count)
    word_indices = tf.range(row_splits[-1])
    question_indices = tf.cast(words.value_rowids(), tf.int32)
    positions = word_indices - tf.gather(first_words, question_indices)
    first_slots = first_steps * sizes.lanes + lanes
    slot_indices = tf.gather(first_slots, question_indices) + positions * sizes.lanes

    def scatter_to_slots(slots: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        flat_values = tf.scatter_nd(slots[:, None], values, [step_count * sizes.lanes])
        return tf.reshape(flat_values, [step_count, sizes.lanes])

    ones = tf.ones_like(first_slots)
    return WordPacking(
        word_indices=scatter_to_slots(slot_indices, word_indices),
        is_first=scatter_to_slots(first_slots, ones) > 0,
        is_last=scatter_to_slots(tf.gather(slot_indices, last_words), ones) > 0,
        slot_indices=pad_rows(slot_indices, sizes.words),
        question_indices=pad_rows(question_indices, sizes.words, sizes.questions - 1),
        positions=pad_rows(positions, sizes.words),
        first_words=pad_rows(first_words, sizes.questions),
        last_words=pad_rows(last_words, sizes.questions),
        word_grid=pad_rows(indexing.create_index_grid(words, step_count), sizes.questions, -1),
    )


def _assign_lanes(words: tf.RaggedTensor, step_count: Size) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each question's lane and first step, by next-fit decreasing bin packing."""
    lengths = tf.cast(words.row_lengths(), tf.int32)
    order, question_count = tf.argsort(-lengths, stable=True), tf.size(lengths)
    stops = tf.cumsum(tf.gather(lengths, order))
    starts = tf.pad(stops[:-1], [[1, 0]])
    # If a question is the first of a lane, its successor is the first of the next lane.
    successors = tf.searchsorted(stops, starts + step_count, side="right")
    successors = tf.where(successors < question_count, successors, -1)
    is_lane_start = indexing.mark_reachable(tf.range(question_count) == 0, successors)
    lanes = tf.cumsum(tf.cast(is_lane_start, tf.int32)) - 1
    first_steps = starts - tf.gather(tf.boolean_mask(starts, is_lane_start), lanes)
    ranks = tf.math.invert_permutation(order)
    return tf.gather(lanes, ranks), tf.gather(first_steps, ranks)
