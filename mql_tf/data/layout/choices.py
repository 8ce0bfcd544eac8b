"""Lists the choices of a batch's targets, so that the answer head scores no padding choice."""

from typing import NamedTuple

import tensorflow as tf

from mql_tf.data.layout.indexing import Size, create_index_grid, pad_rows


class ChoiceList(NamedTuple):
    """Has one entry per choice of each target. Padding is 0 unless stated."""

    rows: tf.Tensor  # [entries]: rows of `Inputs.choices.values`
    target_indices: tf.Tensor  # [entries]
    grid: tf.Tensor  # [targets, choices]: each target's entries, right-padded with -1


class ChoiceSizes(NamedTuple):
    entries: Size
    targets: Size
    choices_per_target: Size


def list_choices(
    choices: tf.RaggedTensor, target_questions: tf.Tensor, sizes: ChoiceSizes | None = None
) -> ChoiceList:
    """Lists the `choices` of the questions `target_questions`, with padding to `sizes` if given."""
    row_indices = choices.with_values(tf.range(tf.shape(choices.values)[0]))
    entries = tf.gather(row_indices, target_questions)
    rows, target_indices = entries.values, tf.cast(entries.value_rowids(), tf.int32)
    if sizes is None:
        return ChoiceList(rows, target_indices, create_index_grid(entries))
    grid = pad_rows(create_index_grid(entries, sizes.choices_per_target), sizes.targets)
    return ChoiceList(pad_rows(rows, sizes.entries), pad_rows(target_indices, sizes.entries), grid)
