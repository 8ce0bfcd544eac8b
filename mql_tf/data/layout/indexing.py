"""Operations on index tensors."""

import tensorflow as tf

type Size = int | tf.Tensor

_SIGNIFICANT_BITS = 5


def ceil_div(numerator: Size, denominator: Size) -> tf.Tensor:
    return (numerator + denominator - 1) // denominator


def round_up_size(size: tf.Tensor) -> tf.Tensor:
    """Returns a positive size at most 1/16 above `size`, from a small set of values.

    oneDNN takes about 1 ms to create a kernel for a new shape, longer than a small matmul runs.
    """
    size = tf.maximum(size, 1)
    powers = 2 ** tf.range(31 - _SIGNIFICANT_BITS)
    multiple = tf.reduce_max(tf.where(powers * 2 ** (_SIGNIFICANT_BITS - 1) <= size, powers, 1))
    return ceil_div(size, multiple) * multiple


def pad_rows(x: tf.Tensor, row_count: Size, value: int = 0) -> tf.Tensor:
    paddings = [[0, row_count - tf.shape(x)[0]], *[[0, 0]] * (x.shape.rank - 1)]
    padded_x = tf.pad(x, paddings, constant_values=tf.cast(value, x.dtype))
    return tf.ensure_shape(padded_x, [None, *x.shape[1:]])


def get_row_splits(rows: tf.RaggedTensor) -> tf.Tensor:
    return tf.cast(rows.row_splits, tf.int32)


def create_index_grid(rows: tf.RaggedTensor, column_count: Size | None = None) -> tf.Tensor:
    """Returns `[rows, column_count]` indices into `rows.values`, right-padded with -1."""
    row_splits = get_row_splits(rows)
    if column_count is None:
        column_count = tf.reduce_max(row_splits[1:] - row_splits[:-1])
    indices = row_splits[:-1, None] + tf.range(column_count)
    return tf.where(indices < row_splits[1:, None], indices, -1)


def mark_reachable(is_marked: tf.Tensor, successors: tf.Tensor) -> tf.Tensor:
    """Marks every node on a path from a marked node, by pointer jumping.

    Args:
        is_marked: bool `[nodes]`.
        successors: `[nodes]`, each node's successor in an acyclic graph; -1 if it has none.
    """

    def double_paths(marks: tf.Tensor, successors: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        marks = tf.maximum(marks, tf.math.unsorted_segment_max(marks, successors, tf.size(marks)))
        return marks, tf.where(successors < 0, -1, tf.gather(successors, tf.maximum(successors, 0)))

    marks, _ = tf.while_loop(
        lambda _, successors: tf.reduce_any(successors >= 0),
        double_paths,
        (tf.cast(is_marked, tf.int32), successors),
        shape_invariants=(tf.TensorShape([None]),) * 2,
    )
    return marks > 0
