"""The loop over a `TreeSchedule`'s phrases (HTreeMN, Eq. 3 and 8), and its gradient.

    s = x W_B + b_B        h = s + (W_A1 Attention(s, v) + b_A1 if the phrase attends)

x is a phrase's message rows, to which each child adds its tanh(h). The backward loop propagates
only the states' gradients. Each kernel's gradient is then one matmul over all steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from mql_tf.data.layout.groups import Groups
from mql_tf.data.layout.tree_schedule import TreeSchedule
from mql_tf.layers import attention as attention_ops
from mql_tf.layers.linear import apply_affine
from mql_tf.layers.loops import compute_kernel_gradient, scan_steps
from mql_tf.layers.tensor_ops import flatten_rows


class PhraseAttention(NamedTuple):
    keys: tf.Tensor  # [videos, frames, width]
    frames: tf.Tensor  # [videos, frames, width]
    w_q: tf.Tensor
    w_p: tf.Tensor
    w_a1: tf.Tensor
    b_a1: tf.Tensor


class _Activations(NamedTuple):
    s: tf.Tensor
    hidden_states: tf.Tensor
    p: tf.Tensor
    context: tf.Tensor


def encode_phrases(
    word_sums: tf.Tensor,
    w_b: tf.Tensor,
    b_b: tf.Tensor,
    attention: PhraseAttention | None,
    schedule: TreeSchedule,
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Returns h, `[steps, lanes, width]`, and p, which has no gradient, if there is `attention`.

    `word_sums` is `[message rows, width]`, with the words' contributions. It is float32, as a GPU
    has no bfloat16 kernel to scatter into it.
    """

    @tf.custom_gradient
    def run_loop(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], Callable]:
        word_sums, w_b, b_b, *attention_tensors = tensors
        inputs = PhraseAttention(*attention_tensors) if attention_tensors else None
        loop = _PhraseLoop(w_b, b_b, inputs, schedule)
        return loop.run_forward(word_sums), lambda d_h, *_: loop.run_backward(
            tf.convert_to_tensor(d_h)
        )

    h, *p = tf.nest.flatten(run_loop(word_sums, w_b, b_b, *(attention or ())))
    return h, p[0] if p else None


class _PhraseLoop:
    def __init__(
        self,
        w_b: tf.Tensor,
        b_b: tf.Tensor,
        attention: PhraseAttention | None,
        schedule: TreeSchedule,
    ) -> None:
        self._w_b, self._b_b, self._attention, self._schedule = w_b, b_b, attention, schedule
        self._step_count, lane_count = tf.unstack(tf.shape(schedule.phrase_message_rows))
        self._input_dim, self._width = w_b.shape
        self._rows_per_step = lane_count * (self._input_dim // self._width)
        self._visual_mask = tf.cast(schedule.is_visual_phrase[..., None], w_b.dtype)

    def run_forward(self, word_sums: tf.Tensor) -> list[tf.Tensor]:
        dtypes = [self._w_b.dtype] * (1 + len(_Activations._fields) if self._attention else 1)
        self._sums, (h, *arrays) = scan_steps(self._run_step, word_sums, self._step_count, dtypes)
        self._h, self._arrays = h.stack(), arrays
        if not self._attention:
            return [self._h]
        return [self._h, _Activations(*arrays).p.stack() * self._visual_mask]

    def _run_step(self, step: tf.Tensor, sums: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        x = tf.slice(sums, [step * self._rows_per_step, 0], [self._rows_per_step, self._width])
        h = s = apply_affine(self._join_rows(x), self._w_b, self._b_b)
        activations: tuple[tf.Tensor, ...] = ()
        if self._attention:
            keys, frames, w_q, w_p, w_a1, b_a1 = self._attention
            groups = self._get_groups(step)
            scores, hidden_states = attention_ops.compute_scores(s @ w_q, keys, w_p, groups.indices)
            p = tf.cast(tf.nn.softmax(scores), s.dtype)
            context = attention_ops.multiply_by_group(p, frames, groups)
            h = s + self._visual_mask[step] * apply_affine(context, w_a1, b_a1)
            activations = _Activations(s, hidden_states, p, context)
        rows, messages = self._schedule.phrase_message_rows[step], tf.cast(tf.tanh(h), sums.dtype)
        return tf.tensor_scatter_nd_add(sums, rows[:, None], messages), [h, *activations]

    def _join_rows(self, sums: tf.Tensor) -> tf.Tensor:
        """Returns x, with one row per phrase."""
        return tf.cast(tf.reshape(sums, [-1, self._input_dim]), self._w_b.dtype)

    def _get_groups(self, step: tf.Tensor) -> Groups:
        indices, ranks, columns = self._schedule.phrase_groups
        return Groups(indices[step], ranks[step], columns)

    def run_backward(self, d_outputs: tf.Tensor) -> list[tf.Tensor]:
        """Returns the gradients of `word_sums`, `w_b`, `b_b` and the attention's fields."""
        attention, dtype = self._attention, d_outputs.dtype
        tanh_h = tf.tanh(self._h)

        def backpropagate_step(step: tf.Tensor, state: list[tf.Tensor]) -> tuple[list, list]:
            d_sums, *totals = state
            d_message = tf.gather(d_sums, self._schedule.phrase_message_rows[step])
            d_s = d_outputs[step] + tf.raw_ops.TanhGrad(
                y=tanh_h[step], dy=tf.cast(d_message, dtype)
            )
            outputs = []
            if attention:
                d_residual = self._visual_mask[step] * d_s
                d_queries, totals = self._backpropagate_attention(
                    attention, step, d_residual, totals
                )
                d_s += tf.matmul(d_queries, attention.w_q, transpose_b=True)
                outputs = [d_queries, d_residual]
            d_x = tf.reshape(tf.matmul(d_s, self._w_b, transpose_b=True), [-1, self._width])
            rows = step * self._rows_per_step + tf.range(self._rows_per_step)
            d_sums = tf.tensor_scatter_nd_update(d_sums, rows[:, None], tf.cast(d_x, d_sums.dtype))
            return [d_sums, *totals], [d_s, *outputs]

        state = [tf.zeros_like(self._sums)]
        if attention:
            tensors = attention.keys, attention.frames, attention.w_p
            state += [tf.zeros_like(tensor, tf.float32) for tensor in tensors]
        dtypes = [dtype] * (3 if attention else 1)
        (d_sums, *totals), arrays = scan_steps(
            backpropagate_step, state, self._step_count, dtypes, reverse=True
        )
        d_s, *outputs = (flatten_rows(array.stack()) for array in arrays)
        x = self._join_rows(self._sums[:-1])
        gradients = [d_sums, compute_kernel_gradient(x, d_s), tf.reduce_sum(d_s, 0)]
        if not attention:
            return gradients
        (d_queries, d_residual), activations = outputs, _Activations(*self._arrays)
        d_keys, d_frames, d_w_p = (tf.cast(total, dtype) for total in totals)
        return gradients + list(
            PhraseAttention(
                keys=d_keys * attention.w_p[:, 0],
                frames=d_frames,
                w_q=compute_kernel_gradient(activations.s.stack(), d_queries),
                w_p=d_w_p,
                w_a1=compute_kernel_gradient(activations.context.stack(), d_residual),
                b_a1=tf.reduce_sum(d_residual, 0),
            )
        )

    def _backpropagate_attention(
        self,
        attention: PhraseAttention,
        step: tf.Tensor,
        d_residual: tf.Tensor,
        totals: list[tf.Tensor],
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the queries' gradient, and adds to the totals of the keys, frames and W_P."""
        activations, groups = _Activations(*self._arrays), self._get_groups(step)
        p, video_count = activations.p.read(step), tf.shape(attention.frames)[0]
        d_context = tf.matmul(d_residual, attention.w_a1, transpose_b=True)
        d_p = attention_ops.multiply_by_group(d_context, attention.frames, groups, transpose=True)
        grids = (attention_ops.scatter_to_grid(x, groups, video_count) for x in (p, d_context))
        d_frames = tf.matmul(*grids, transpose_a=True)
        p, d_p = tf.cast(p, tf.float32), tf.cast(d_p, tf.float32)
        d_scores = p * (d_p - tf.reduce_sum(p * d_p, 1, keepdims=True))
        d_queries, d_key_rows, d_w_p = attention_ops.backpropagate_scores(
            d_scores, activations.hidden_states.read(step), attention.w_p
        )
        d_keys = attention_ops.sum_by_group(d_key_rows, groups.indices, video_count)
        pairs = zip(totals, (d_keys, d_frames, d_w_p), strict=True)
        return d_queries, [total + tf.cast(gradient, tf.float32) for total, gradient in pairs]
