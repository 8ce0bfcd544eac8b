"""Property tests of the index tensors against plain Python."""

import collections

import numpy as np
import pytest
import tensorflow as tf

from mql_tf.data.layout import indexing
from mql_tf.data.layout.choices import list_choices
from tests import batches


def generate_inputs(seed):
    rng = np.random.default_rng(seed)
    lengths = [[1], range(1, 9), [2, 3, 40]][seed % 3]
    inputs, _ = batches.create_random_batch(rng, rng.integers(1, 6, 1 + seed), lengths)
    return inputs.with_layout(use_trees=True)


@pytest.mark.parametrize("seed", range(9))
def test_packing_keeps_questions_contiguous(seed):
    inputs = generate_inputs(seed)
    packing = tf.nest.map_structure(np.array, inputs.layout.packing)
    decoded_questions = []
    for words, is_first, is_last in zip(*(x.T for x in packing[:3]), strict=True):
        spans = zip(np.flatnonzero(is_first), np.flatnonzero(is_last), strict=True)
        decoded_questions += [words[first : last + 1].tolist() for first, last in spans]
    word_indices = np.arange(len(inputs.words.values))
    assert sorted(decoded_questions) == inputs.words.with_values(word_indices).to_list()
    np.testing.assert_array_equal(packing.word_indices.flat[packing.slot_indices], word_indices)


@pytest.mark.parametrize("seed", range(9))
def test_schedule_runs_children_first(seed):
    inputs = generate_inputs(seed)
    schedule = tf.nest.map_structure(np.array, inputs.layout.trees)
    word_count, lane_count = len(schedule.word_message_rows), schedule.is_visual_phrase.shape[1]
    rows = np.concatenate([schedule.word_message_rows, schedule.phrase_message_rows.flat])
    scheduled_nodes = []
    for index, parents in enumerate(inputs.parents.to_list()):
        nodes = schedule.node_grid[index, : len(parents)]
        is_visual = inputs.visual_mask[index].numpy().tolist()
        is_visual += [False] * (len(parents) - len(is_visual))
        for child, parent in enumerate(parents[:-1]):
            is_visual[parent] |= is_visual[child]
            parent_slot, child_slot = nodes[parent] - word_count, nodes[child] - word_count
            assert rows[nodes[child]] == 2 * parent_slot + (not is_visual[child])
            assert child_slot // lane_count < parent_slot // lane_count
            assert schedule.is_visual_phrase.flat[parent_slot] >= is_visual[child]
        assert schedule.roots[index] == nodes[-1]
        scheduled_nodes += nodes.tolist()
    assert len(set(scheduled_nodes)) == len(scheduled_nodes)
    # Only the roots and the padding have no parent.
    child_count = len(scheduled_nodes) - len(schedule.roots)
    assert (rows != 2 * schedule.is_visual_phrase.size).sum() == child_count


@pytest.mark.parametrize("seed", range(3))
def test_queries_have_distinct_cells(seed):
    layout = generate_inputs(seed + 4).layout
    trees = layout.trees
    for groups in (*layout[1:3], trees.visual_word_groups, trees.word_groups, trees.phrase_groups):
        for indices, ranks in zip(*np.atleast_2d(groups.indices, groups.ranks), strict=True):
            cell_counts = collections.Counter(zip(indices, ranks, strict=True))
            shared_columns = {rank for (_, rank), count in cell_counts.items() if count > 1}
            assert shared_columns <= {len(groups.columns) - 1}


def test_one_long_question_does_not_widen_each_step():
    rng = np.random.default_rng(0)
    questions = [batches.create_random_question(rng, 0, 2) for _ in range(60)]
    questions.append(batches.create_random_question(rng, 0, 31, tree=batches.create_chain_tree(31)))
    inputs = batches.create_inputs(*batches.create_random_videos(rng, 1), questions)
    groups = inputs.with_layout(use_trees=True).layout.trees.phrase_groups
    assert len(groups.columns) == 90 // 30 + 1


def test_choices_are_listed_without_padding():
    choices = tf.RaggedTensor.from_row_lengths(tf.zeros([9, 1]), [2, 5, 2])
    rows, target_indices, grid = map(
        np.ndarray.tolist, map(np.array, list_choices(choices, [2, 1]))
    )
    assert (rows, target_indices) == ([7, 8, 2, 3, 4, 5, 6], [0, 0, 1, 1, 1, 1, 1])
    assert grid == [[0, 1, -1, -1, -1], [2, 3, 4, 5, 6]]


def test_rounded_sizes():
    sizes = [0, 1, 31, 32, 33, 100, 1001, 2**20 + 1]
    actual = [int(indexing.round_up_size(tf.constant(size))) for size in sizes]
    assert actual == [1, 1, 31, 32, 34, 100, 1024, 2**20 + 2**16]
