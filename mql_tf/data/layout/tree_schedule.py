"""Schedules the phrases of a batch's trees on a grid of steps and lanes, children first.

The phrases of all trees are concatenated and wrapped into lanes (McNaughton's rule), so that only
the last lane has padding. No tree has more phrases than there are steps, so a tree occupies
distinct steps even if it wraps. Its phrases take those steps in increasing order.
"""

from typing import NamedTuple

import tensorflow as tf

from mql_tf.data.layout import indexing
from mql_tf.data.layout.groups import Groups, create_groups
from mql_tf.data.layout.indexing import Size, pad_rows


class TreeSchedule(NamedTuple):
    """The nodes are ordered: visual words, verbal words, then the grid's slots in row-major order.

    A node's `message_row` is 2 × its parent's slot, plus 1 if the node is verbal. That of a root or
    of padding is 2 × the slot count. Other padding is 0 unless stated.
    """

    visual_words: tf.Tensor  # [visual words]: rows of `Inputs.words.values`
    verbal_words: tf.Tensor  # [verbal words]
    visual_word_groups: Groups  # [visual words], by video
    word_groups: Groups  # [visual words + verbal words]
    word_message_rows: tf.Tensor  # [visual words + verbal words]
    phrase_groups: Groups  # [steps, lanes], by video within a step
    phrase_message_rows: tf.Tensor  # [steps, lanes]
    is_visual_phrase: tf.Tensor  # bool [steps, lanes]
    roots: tf.Tensor  # [questions]: node indices
    node_grid: tf.Tensor  # [questions, nodes]: node indices in input order, right-padded with -1


class ScheduleSizes(NamedTuple):
    questions: Size
    visual_words: Size
    verbal_words: Size
    phrases: Size
    steps: Size  # At least the largest phrase count of one tree.
    nodes_per_tree: Size
    questions_per_video: Size | None = None
    words_per_video: Size | None = None


def measure_trees(parents: tf.RaggedTensor, visual_mask: tf.RaggedTensor) -> ScheduleSizes:
    node_counts, word_counts = (tf.cast(x.row_lengths(), tf.int32) for x in (parents, visual_mask))
    visual_word_count = tf.reduce_sum(tf.cast(visual_mask.values, tf.int32))
    return ScheduleSizes(
        questions=tf.size(node_counts),
        visual_words=visual_word_count,
        verbal_words=tf.reduce_sum(word_counts) - visual_word_count,
        phrases=tf.reduce_sum(node_counts - word_counts),
        steps=tf.maximum(tf.reduce_max(node_counts - word_counts), 1),
        nodes_per_tree=tf.reduce_max(node_counts),
    )


def schedule_trees(
    parents: tf.RaggedTensor,
    visual_mask: tf.RaggedTensor,
    video_indices: tf.Tensor,
    sizes: ScheduleSizes | None = None,
) -> TreeSchedule:
    """Schedules the trees of these `Inputs` fields, with padding to `sizes` if given.

    A phrase is visual unless all of its children are verbal (HTreeMN, section III-D).
    """
    if sizes is None:
        sizes = measure_trees(parents, visual_mask)
        sizes = sizes._replace(
            visual_words=indexing.round_up_size(sizes.visual_words),
            verbal_words=indexing.round_up_size(sizes.verbal_words),
            phrases=indexing.round_up_size(sizes.phrases),
        )
    lane_count = indexing.ceil_div(sizes.phrases, sizes.steps)
    node_splits, word_splits = map(indexing.get_row_splits, (parents, visual_mask))
    question_indices = tf.cast(parents.value_rowids(), tf.int32)
    tree_starts, input_indices = tf.gather(node_splits, question_indices), tf.range(node_splits[-1])
    word_counts = tf.gather(word_splits[1:] - word_splits[:-1], question_indices)
    phrase_positions = input_indices - tree_starts - word_counts  # Negative for a word.
    is_word = phrase_positions < 0
    word_indices = tf.cumsum(tf.cast(is_word, tf.int32)) - 1
    is_visual_word = is_word & tf.gather(visual_mask.values, word_indices)
    parent_indices = tf.where(parents.values < 0, -1, tree_starts + parents.values)
    is_visual = indexing.mark_reachable(is_visual_word, parent_indices)

    phrase_splits = node_splits - word_splits
    starts, stops = (tf.gather(phrase_splits, question_indices + i) for i in (0, 1))
    first_lanes = starts // sizes.steps
    # The phrases that wrap into the next lane are the tree's first, as they run earlier.
    wrapped_counts = tf.maximum(stops - (first_lanes + 1) * sizes.steps, 0)
    slots = tf.where(
        phrase_positions < wrapped_counts,
        phrase_positions * lane_count + first_lanes + 1,
        (starts % sizes.steps + phrase_positions - wrapped_counts) * lane_count + first_lanes,
    )
    slot_count, word_count = sizes.steps * lane_count, sizes.visual_words + sizes.verbal_words
    visual_ranks = tf.cumsum(tf.cast(is_visual_word, tf.int32))
    word_nodes = tf.where(
        is_visual_word, visual_ranks - 1, sizes.visual_words + word_indices - visual_ranks
    )
    node_indices = tf.where(is_word, word_nodes, word_count + slots)
    message_rows = 2 * tf.gather(slots, tf.maximum(parent_indices, 0))
    message_rows += tf.cast(~is_visual, tf.int32)
    message_rows = tf.where(parent_indices < 0, 2 * slot_count, message_rows)

    def reorder_nodes(values: tf.Tensor, padding: Size = 0) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the words' values and the phrases' grid, from values in input order."""
        padded_values = tf.fill([word_count + slot_count], padding)
        values = tf.tensor_scatter_nd_update(padded_values, node_indices[:, None], values)
        return values[:word_count], tf.reshape(values[word_count:], [sizes.steps, lane_count])

    words = reorder_nodes(word_indices)[0]
    word_videos, phrase_videos = reorder_nodes(tf.gather(video_indices, question_indices), -1)
    # Phrases are ranked within a video and a step, which has one phrase per tree at most.
    step_videos = phrase_videos * sizes.steps + tf.range(sizes.steps)[:, None]
    step_videos = tf.reshape(tf.maximum(step_videos, -1), [-1])
    _, ranks, columns = create_groups(step_videos, sizes.questions_per_video)
    phrase_ranks = tf.reshape(ranks, tf.shape(phrase_videos))
    word_message_rows, phrase_message_rows = reorder_nodes(message_rows, 2 * slot_count)
    input_grid = indexing.create_index_grid(parents, sizes.nodes_per_tree)
    node_grid = tf.gather(tf.pad(node_indices, [[1, 0]], constant_values=-1), input_grid + 1)
    return TreeSchedule(
        visual_words=words[: sizes.visual_words],
        verbal_words=words[sizes.visual_words :],
        visual_word_groups=create_groups(word_videos[: sizes.visual_words], sizes.words_per_video),
        word_groups=create_groups(word_videos, sizes.words_per_video),
        word_message_rows=word_message_rows,
        phrase_groups=Groups(tf.maximum(phrase_videos, 0), phrase_ranks, columns),
        phrase_message_rows=phrase_message_rows,
        is_visual_phrase=reorder_nodes(tf.cast(is_visual, tf.int32))[1] > 0,
        roots=pad_rows(tf.gather(node_indices, node_splits[1:] - 1), sizes.questions),
        node_grid=pad_rows(node_grid, sizes.questions, -1),
    )
