"""Groups attention queries by video, so that no query needs a copy of its video's frames."""

from typing import NamedTuple

import tensorflow as tf

from mql_tf.data.layout.indexing import Size


class Groups(NamedTuple):
    """Gives each query a cell of a `[groups, columns]` grid. Padding shares the last column."""

    indices: tf.Tensor  # [queries]: each query's group
    ranks: tf.Tensor  # [queries]: its column
    columns: tf.Tensor  # [columns]: only its shape is used, which is static under XLA

    def split_groups(self, part_count: int) -> Groups:
        """Splits each query and each group into `part_count` consecutive ones."""
        indices = self.indices[:, None] * part_count + tf.range(part_count)
        ranks = tf.tile(self.ranks[:, None], [1, part_count])
        return Groups(tf.reshape(indices, [-1]), tf.reshape(ranks, [-1]), self.columns)


def create_groups(indices: tf.Tensor, max_group_size: Size | None = None) -> Groups:
    """Returns the groups of queries whose group `indices` are given; -1 marks padding."""
    order = tf.argsort(indices, stable=True)
    sorted_indices = tf.gather(indices, order)
    sorted_ranks = tf.range(tf.size(indices)) - tf.searchsorted(sorted_indices, sorted_indices)
    ranks = tf.gather(sorted_ranks, tf.math.invert_permutation(order))
    if max_group_size is None:
        max_group_size = tf.reduce_max(tf.where(indices < 0, 0, ranks + 1))
    ranks = tf.where(indices < 0, max_group_size, ranks)
    return Groups(tf.maximum(indices, 0), ranks, tf.range(max_group_size + 1))


def create_singleton_groups(query_count: tf.Tensor) -> Groups:
    return Groups(tf.range(query_count), tf.zeros([query_count], tf.int32), tf.range(1))
