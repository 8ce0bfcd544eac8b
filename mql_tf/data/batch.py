"""Model inputs and targets."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from mql_tf.data.layout.choices import list_choices
from mql_tf.data.layout.groups import create_groups
from mql_tf.data.layout.indexing import pad_rows
from mql_tf.data.layout.layout import Layout, LayoutSizes
from mql_tf.data.layout.tree_schedule import schedule_trees
from mql_tf.data.layout.word_packing import pack_words


class Inputs(NamedTuple):
    """Videos, each stored once, with several questions per video. Contains no labels.

    A set is the questions that a model encodes jointly. Single-question models have sets of one.
    """

    frames: tf.Tensor  # [videos, frames, feature_width]
    regions: tf.Tensor  # [videos, frames, regions, feature_width]; regions may be 0
    words: tf.RaggedTensor  # [questions, (tokens), word_width]
    visual_mask: tf.RaggedTensor  # bool [questions, (tokens)]
    parents: tf.RaggedTensor  # int32 [questions, (nodes)]; see `Tree.get_parent_indices`
    video_indices: tf.Tensor  # int32 [questions]: each question's row in `frames`
    sets: tf.Tensor  # int32 [sets, set_size]: question indices, right-padded with -1
    target_indices: tf.Tensor  # int32 [targets, 2]: the (set, slot) of each target question
    choices: tf.RaggedTensor | None = None  # [questions, (choices), answer_width]
    layout: Layout | None = None  # Derived from the other fields; a model adds it if it is None.
    # BLIP-VQA's states. On axis -2, the first is computed with the video and the last without it.
    word_states: tf.RaggedTensor | None = None  # [questions, (tokens), 2, state_width]
    answer_states: tf.Tensor | None = None  # [questions, 2, state_width]

    def with_layout(self, use_trees: bool, sizes: LayoutSizes | None = None) -> Inputs:
        """Returns these inputs with a new layout, which schedules the trees if `use_trees`."""
        with tf.device("CPU:0"):
            return self._replace(layout=_create_layout(self, use_trees, sizes))

    def get_layout(self) -> Layout:
        """Returns `layout`, which the inputs of a model's encoder always have."""
        assert self.layout is not None
        return self.layout


class Targets(NamedTuple):
    labels: tf.RaggedTensor  # int32 [targets, (correct answers, as columns of the logits)]
    weights: tf.Tensor  # [targets]: the weight in MQL's Eq. 2; 0 for padding
    question_indices: tf.Tensor  # int32 [targets]: the question's index in its split


Batch = tuple[Inputs, Targets]


def flatten_batch(inputs: Inputs, targets: Targets) -> tuple[tf.Tensor, ...]:
    """Returns a batch's dense components, as a ragged tensor cannot be prefetched to a GPU."""
    tensors = tf.nest.flatten((inputs, targets), expand_composites=True)
    return tuple(tensor for tensor in tensors if tensor is not None)


def unflatten_batch(spec: Batch, tensors: Sequence[tf.Tensor]) -> Batch:
    """Inverts `flatten_batch`, given the `element_spec` of a dataset of batches."""
    batch: Batch = tf.nest.pack_sequence_as(spec, list(tensors), expand_composites=True)
    return batch


def _create_layout(inputs: Inputs, use_trees: bool, sizes: LayoutSizes | None) -> Layout:
    videos, trees, choices = inputs.video_indices, None, None
    word_videos = tf.gather(videos, inputs.words.value_rowids())
    if sizes is None:
        groups = create_groups(videos), create_groups(word_videos)
    else:
        question_count, word_count, *_ = sizes.packing
        groups = (
            create_groups(pad_rows(videos, question_count, -1), sizes.trees.questions_per_video),
            create_groups(pad_rows(word_videos, word_count, -1), sizes.trees.words_per_video),
        )
    if use_trees:
        trees = schedule_trees(inputs.parents, inputs.visual_mask, videos, sizes and sizes.trees)
    if inputs.choices is not None:
        target_questions = tf.gather_nd(inputs.sets, inputs.target_indices)
        choices = list_choices(inputs.choices, target_questions, sizes and sizes.choices)
    return Layout(pack_words(inputs.words, sizes and sizes.packing), *groups, trees, choices)
