"""Pads batches to a few shapes, since XLA compiles one program per shape.

All counts of a batch grow together, so one scale selects them: the smallest at which a typical
batch's counts cover this batch's. It is 1, about 1.2 times a power of √2, or a power of 2 below 1.
The lengths, which depend on the batch's longest question, share a power of 2.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from mql_tf.data.batch import Batch, Inputs, Targets
from mql_tf.data.layout import indexing, tree_schedule, word_packing
from mql_tf.data.layout.choices import ChoiceSizes
from mql_tf.data.layout.indexing import Size, pad_rows
from mql_tf.data.layout.layout import LayoutSizes

_OUTLIER_RATIO = 1.5  # A sampled size above this multiple of the median is not typical.
_TARGET_PACKING_DENSITY, _PACKING_SAMPLE_BATCHES = 0.9, 8
_COUNT_QUANTILE = 0.9
_COUNT_SCALES = 2 ** np.r_[-12:1, 0.25:12:0.5]
_LENGTH_SCALES = 2 ** np.arange(10)
_MAX_COUNT = 2**30


class Lengths(NamedTuple):
    word_steps: Size
    tree_steps: Size


class Counts(NamedTuple):
    videos: Size
    questions: Size
    sets: Size
    targets: Size
    labels: Size
    later_words: Size  # Excludes first words, so that each padding question can have one.
    word_slots: Size
    visual_words: Size
    verbal_words: Size
    phrases: Size
    choices: Size


class BatchLimits(NamedTuple):
    videos: int  # A batch with more is accepted, and padded to the next scale.
    questions_per_video: int
    sets_per_video: int
    choices_per_question: int


class Buckets(NamedTuple):
    """`lengths` and `counts` cover a typical batch."""

    lengths: Lengths
    counts: Counts
    limits: BatchLimits

    @classmethod
    def from_batches(cls, batches: Iterable[Batch], limits: BatchLimits) -> Self:
        """Fits the sizes to a sample of unpadded training `batches`."""
        sample = [(_drop_features(inputs), targets) for inputs, targets in batches]
        sample_lengths = [_measure_lengths(inputs) for inputs, _ in sample]
        lengths = Lengths(*_get_typical_sizes(sample_lengths, quantile=1))
        pairs = zip(sample, sample_lengths, strict=True)
        words = [inputs.words for (inputs, _), x in pairs if x.word_steps <= lengths.word_steps]
        word_steps = _choose_word_steps(words[:_PACKING_SAMPLE_BATCHES], lengths.word_steps)
        lengths = lengths._replace(word_steps=word_steps)
        counts = [
            _measure_counts(batch, tf.maximum(lengths.word_steps, batch_lengths.word_steps))
            for batch, batch_lengths in zip(sample, sample_lengths, strict=True)
        ]
        return cls(lengths, Counts(*_get_typical_sizes(counts, _COUNT_QUANTILE)), limits)

    def select_sizes(self, batch: Batch) -> tuple[Lengths, Counts]:
        """Returns the smallest bucket that covers `batch`."""
        table = _LENGTH_SCALES[:, None] * self.lengths
        lengths = Lengths(*_select_row(table, _measure_lengths(batch[0])))
        video_count, questions_per_video, sets_per_video, _ = self.limits
        max_counts = Counts(*[_MAX_COUNT] * len(Counts._fields))._replace(
            videos=video_count,
            questions=video_count * questions_per_video,
            sets=video_count * sets_per_video,
            targets=video_count * questions_per_video,
        )
        actual_counts = _measure_counts(batch, lengths.word_steps)
        counts = _select_row(np.ceil(_COUNT_SCALES[:, None] * self.counts), actual_counts)
        limited_counts = tf.where(
            tf.stack(list(actual_counts)) <= list(max_counts),
            tf.minimum(counts, max_counts),
            counts,
        )
        return lengths, Counts(*tf.unstack(limited_counts))

    def pad_batch(self, batch: Batch, use_trees: bool) -> Batch:
        """Adds the layout, and pads every tensor to the shape of the batch's bucket.

        Each question must be a target at most once, as it is in training.
        Videos and questions are padded with zeros, and sets and targets with references to the
        first question. Padding targets have weight 0. One extra question and one extra target
        hold the padding of the ragged values.
        """
        (inputs, targets), (lengths, counts) = batch, self.select_sizes(batch)
        question_count, target_count = counts.questions + 1, counts.targets + 1
        word_count = question_count + counts.later_words
        lane_count = indexing.ceil_div(counts.word_slots, lengths.word_steps)
        sizes = LayoutSizes(
            word_packing.PackingSizes(question_count, word_count, lengths.word_steps, lane_count),
            tree_schedule.ScheduleSizes(
                question_count,
                counts.visual_words,
                counts.verbal_words,
                counts.phrases,
                lengths.tree_steps,
                nodes_per_tree=lengths.word_steps + lengths.tree_steps,
                questions_per_video=self.limits.questions_per_video,
                words_per_video=self.limits.questions_per_video * lengths.word_steps,
            ),
            ChoiceSizes(counts.choices, target_count, self.limits.choices_per_question),
        )
        choices = inputs.choices
        if choices is not None:
            choices = _pad_ragged(choices, question_count, counts.choices)
        word_states = answer_states = None
        if inputs.word_states is not None:
            word_states = _pad_ragged(inputs.word_states, question_count, word_count)
            answer_states = pad_rows(inputs.answer_states, question_count)
        padded_inputs = Inputs(
            frames=pad_rows(inputs.frames, counts.videos),
            regions=pad_rows(inputs.regions, counts.videos),
            words=_pad_ragged(inputs.words, question_count, word_count),
            visual_mask=_pad_ragged(inputs.visual_mask, question_count, word_count),
            parents=_pad_ragged(inputs.parents, question_count, word_count + counts.phrases),
            video_indices=pad_rows(inputs.video_indices, question_count),
            sets=pad_rows(inputs.sets, counts.sets),
            target_indices=pad_rows(inputs.target_indices, target_count),
            choices=choices,
            layout=inputs.with_layout(use_trees, sizes).layout,
            word_states=word_states,
            answer_states=answer_states,
        )
        return padded_inputs, Targets(
            _pad_ragged(targets.labels, target_count, counts.labels),
            pad_rows(targets.weights, target_count),
            pad_rows(targets.question_indices, target_count),
        )


def _drop_features(inputs: Inputs) -> Inputs:
    """Keeps only what determines the sizes, so that a sample of batches takes little memory."""
    frames, choices = tf.zeros([len(inputs.frames), 0]), inputs.choices
    choices = None if choices is None else choices.with_values(choices.values[:, :0])
    return inputs._replace(frames=frames, regions=frames, words=inputs.visual_mask, choices=choices)


def _choose_word_steps(batches: list[tf.RaggedTensor], min_step_count: Size) -> int:
    """Returns the lowest step count, up to twice `min_step_count`, that packs `batches` densely."""
    target_slot_count = sum(len(words.values) for words in batches) / _TARGET_PACKING_DENSITY

    def count_slots(step_count: int) -> float:
        lane_count = sum(int(word_packing.count_lanes(words, step_count)) for words in batches)
        return max(step_count * lane_count, target_slot_count)

    return min(map(int, np.linspace(min_step_count, 2 * min_step_count, 9)), key=count_slots)


def _measure_lengths(inputs: Inputs) -> Lengths:
    word_steps = tf.cast(tf.reduce_max(inputs.words.row_lengths()), tf.int32)
    trees = tree_schedule.measure_trees(inputs.parents, inputs.visual_mask)
    return Lengths(word_steps, trees.steps)


def _measure_counts(batch: Batch, word_step_count: Size) -> Counts:
    inputs, targets = batch
    trees = tree_schedule.measure_trees(inputs.parents, inputs.visual_mask)
    return Counts(
        videos=tf.shape(inputs.frames)[0],
        questions=trees.questions,
        sets=tf.shape(inputs.sets)[0],
        targets=tf.size(targets.weights),
        labels=tf.size(targets.labels.values),
        later_words=trees.visual_words + trees.verbal_words - trees.questions,
        word_slots=word_step_count * word_packing.count_lanes(inputs.words, word_step_count),
        visual_words=trees.visual_words,
        verbal_words=trees.verbal_words,
        phrases=trees.phrases,
        choices=0 if inputs.choices is None else tf.shape(inputs.choices.values)[0],
    )


def _get_typical_sizes(samples: Iterable[Lengths | Counts], quantile: float) -> list[int]:
    sizes = np.array(list(samples))
    limits = np.ceil(_OUTLIER_RATIO * np.median(sizes, 0))
    typical_sizes = np.quantile(sizes, quantile, 0, method="higher")
    return list(map(int, np.clip(typical_sizes, 1, np.maximum(limits, 1))))


def _select_row(table: np.ndarray, actual_sizes: Lengths | Counts) -> list[tf.Tensor]:
    """Returns the first row of the increasing `table` that covers `actual_sizes`."""
    rows = tf.constant(np.minimum(table, _MAX_COUNT).astype(np.int32))
    actual = tf.stack(list(actual_sizes))
    row_index = tf.reduce_sum(tf.cast(tf.reduce_any(rows[:-1] < actual, 1), tf.int32))
    return list(tf.unstack(tf.maximum(rows[row_index], actual)))


def _pad_ragged(rows: tf.RaggedTensor, row_count: Size, value_count: Size) -> tf.RaggedTensor:
    """Appends rows of one zero while values remain, and gives the last row the remainder."""
    row_splits = indexing.get_row_splits(rows)
    new_row_stops = row_splits[-1] + tf.range(1, row_count - tf.size(row_splits) + 1)
    row_splits = tf.concat([row_splits, tf.minimum(new_row_stops, value_count), [value_count]], 0)
    row_splits = tf.cast(row_splits, rows.row_splits.dtype)
    values = pad_rows(rows.values, value_count)
    return tf.RaggedTensor.from_row_splits(values, row_splits, validate=False)
