"""Attention over a video's frames (HTreeMN, Eq. 1), its regions or concepts.

p = softmax_j(W_P tanh(W_Q h + W_V v_j + b_V))        Attention(h, v) = Σ_j p_j v_j
"""

from collections.abc import Callable

import keras
import tensorflow as tf

from mql_tf.data.layout.groups import Groups, create_groups
from mql_tf.layers.linear import Linear
from mql_tf.layers.tensor_ops import flatten_rows


class Attention(keras.layers.Layer):
    def __init__(self, units: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.build(None)

    def build(self, _: object) -> None:
        units, dtype = self.units, self.dtype_policy
        self.w_q = Linear(units, units, use_bias=False, dtype=dtype, name="w_q")
        self.w_v = Linear(units, units, dtype=dtype, name="w_v")
        self.w_p = self.add_weight((units, 1), "glorot_uniform", name="w_p")

    def project_keys(self, items: tf.Tensor) -> tf.Tensor:
        """Returns W_V v + b_V, which all queries on a group of items share."""
        return self.w_v(items)

    def call(
        self,
        states: tf.Tensor,
        groups: Groups | tf.Tensor,
        items: tf.Tensor,
        keys: tf.Tensor | None = None,
        prior: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the context vectors, `[queries, width]`, and p, `[queries, items]`.

        Args:
            states: The queries, `[queries, width]`.
            groups: The row of `items` that each query attends over, or a batch layout's `Groups`.
            items: `[groups, items, width]`.
            keys: `self.project_keys(items)`, if precomputed.
            prior: Log-weights to add to the scores, `[queries, items]`.
        """
        groups = groups if isinstance(groups, Groups) else create_groups(groups)
        group_indices = groups.indices
        if items.shape[1] == 1:
            return tf.gather(items[:, 0], group_indices), tf.ones_like(states[:, :1])
        keys = self.project_keys(items) if keys is None else keys
        queries, w_p = self.w_q(states), tf.cast(self.w_p, keys.dtype)

        # `hidden_states` is the model's largest tensor. The custom gradient allocates one tensor
        # of that size; automatic differentiation allocates three.
        @tf.custom_gradient
        def apply_scorer(
            queries: tf.Tensor, keys: tf.Tensor, w_p: tf.Tensor
        ) -> tuple[tf.Tensor, Callable]:
            scores, hidden_states = compute_scores(queries, keys, w_p, group_indices)

            def compute_gradients(d_scores: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
                d_queries, d_rows, d_w_p = backpropagate_scores(d_scores, hidden_states, w_p)
                d_keys = sum_by_group(d_rows, group_indices, tf.shape(keys)[0])
                return d_queries, tf.cast(d_keys, w_p.dtype) * w_p[:, 0], d_w_p

            return scores, compute_gradients

        scores = apply_scorer(queries, keys, w_p)
        scores += 0.0 if prior is None else tf.cast(prior, tf.float32)
        weights = tf.cast(tf.nn.softmax(scores), items.dtype)
        return multiply_by_group(weights, items, groups), weights

    def attend_per_frame(
        self,
        states: tf.Tensor,
        groups: Groups,
        regions: tf.Tensor,
        keys: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Attends from `[questions, frames, width]` to `[videos, frames, regions, width]`."""
        _, frame_count, region_count, width = regions.shape
        attended_values, weights = self(
            tf.reshape(states, [-1, width]),
            groups.split_groups(frame_count),
            tf.reshape(regions, [-1, region_count, width]),
            None if keys is None else tf.reshape(keys, [-1, region_count, width]),
        )
        attended_values = tf.reshape(attended_values, [-1, frame_count, width])
        return attended_values, tf.reshape(weights, [-1, frame_count, region_count])


def compute_scores(
    queries: tf.Tensor, keys: tf.Tensor, w_p: tf.Tensor, group_indices: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns float32 W_P tanh(query + key), `[queries, items]`, and the tanh's outputs."""
    hidden_states = tf.tanh(tf.gather(keys, group_indices) + queries[:, None])
    scores = tf.reshape(tf.matmul(flatten_rows(hidden_states), w_p), [-1, keys.shape[1]])
    return tf.cast(scores, tf.float32), hidden_states


def backpropagate_scores(
    d_scores: tf.Tensor, hidden_states: tf.Tensor, w_p: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the gradients of `compute_scores` for the queries, their gathered keys, and `w_p`.

    That of the keys lacks the factor W_P, which is cheaper after summing by group.
    """
    d_scores = tf.cast(d_scores, w_p.dtype)
    d_w_p = tf.matmul(tf.reshape(d_scores, [1, -1]), flatten_rows(hidden_states))
    d_broadcast = tf.broadcast_to(d_scores[:, :, None], tf.shape(hidden_states))
    d_sum = tf.raw_ops.TanhGrad(y=hidden_states, dy=d_broadcast)
    d_queries = tf.reduce_sum(d_sum, 1) * w_p[:, 0]
    return d_queries, d_sum, tf.reshape(d_w_p, w_p.shape)


def multiply_by_group(
    rows: tf.Tensor, matrices: tf.Tensor, groups: Groups, transpose: bool = False
) -> tf.Tensor:
    """Multiplies each query's row by its group's matrix, in one batched matmul."""
    grid = scatter_to_grid(rows, groups, tf.shape(matrices)[0])
    products = tf.matmul(grid, matrices, transpose_b=transpose)
    return tf.gather_nd(products, tf.stack([groups.indices, groups.ranks], 1))


def scatter_to_grid(rows: tf.Tensor, groups: Groups, group_count: tf.Tensor) -> tf.Tensor:
    """Maps `[queries, width]` to `[groups, columns, width]`."""
    shape = [group_count, tf.size(groups.columns), rows.shape[1]]
    return tf.scatter_nd(tf.stack([groups.indices, groups.ranks], 1), rows, shape)


def sum_by_group(rows: tf.Tensor, indices: tf.Tensor, group_count: tf.Tensor) -> tf.Tensor:
    """Returns the segment sums of `rows`, accumulated in float32."""
    if tf.__internal__.get_enclosing_xla_context():
        return tf.math.unsorted_segment_sum(tf.cast(rows, tf.float32), indices, group_count)
    order = tf.argsort(indices)  # XLA lacks the sparse kernel, which is 3× as fast on a CPU.
    sums = tf.sparse.segment_sum(rows, order, tf.gather(indices, order), num_segments=group_count)
    return tf.cast(sums, tf.float32)
