"""Multi-head self-attention, then a feed-forward network (Vaswani et al. 2017; MQL, Fig. 2–3).

x ← LayerNorm(x + MultiHead(x))        x ← LayerNorm(x + W_2 ReLU(W_1 x))
"""

import keras
import tensorflow as tf

from mql_tf.layers.dropout import apply_dropout
from mql_tf.layers.linear import Linear

MASKED_LOGIT = -1e9


class TransformerBlock(keras.layers.Layer):
    """`dropout_rates` apply to each sublayer's output and to its inner activations."""

    def __init__(
        self,
        hidden_dim: int,
        num_heads: int,
        intermediate_dim: int,
        dropout_rates: tuple[float, float],
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        self.hidden_dim, self.num_heads = hidden_dim, num_heads
        self.intermediate_dim = intermediate_dim
        self.dropout_rates = dropout_rates
        self.build(None)

    def build(self, _: object) -> None:
        hidden_dim, dtype = self.hidden_dim, self.dtype_policy
        self.qkv_dense = Linear(hidden_dim, 3 * hidden_dim, dtype=dtype, name="query_key_value")
        self.merge_dense = Linear(hidden_dim, hidden_dim, dtype=dtype, name="merge")
        self.intermediate_dense = Linear(
            hidden_dim, self.intermediate_dim, dtype=dtype, name="expand"
        )
        self.output_dense = Linear(self.intermediate_dim, hidden_dim, dtype=dtype, name="contract")
        self.norms = [
            keras.layers.LayerNormalization(epsilon=1e-5, dtype=dtype, name=name)
            for name in ("attention_norm", "output_norm")
        ]
        for norm in self.norms:
            norm.build((None, None, hidden_dim))

    def call(
        self, x: tf.Tensor, padding_mask: tf.Tensor, seed: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns `[sets, tokens, width]` and head-averaged weights, `[sets, tokens, tokens]`.

        No token attends to positions where `padding_mask` is false.
        """
        dropout_rate, inner_dropout_rate = self.dropout_rates
        token_count, head_dim = x.shape[1], self.hidden_dim // self.num_heads
        qkv = tf.reshape(self.qkv_dense(x), [-1, token_count, 3, self.num_heads, head_dim])
        query, key, value = tf.unstack(tf.transpose(qkv, [2, 0, 3, 1, 4]))
        # [sets, heads, tokens, tokens]
        scores = tf.matmul(query * head_dim**-0.5, key, transpose_b=True)
        scores += tf.cast(tf.where(padding_mask, 0.0, MASKED_LOGIT), scores.dtype)[:, None, None]
        weights = tf.nn.softmax(scores)
        masked_weights = apply_dropout(weights, inner_dropout_rate, seed, f"{self.name}/weights")
        attended_values = tf.transpose(tf.matmul(masked_weights, value), [0, 2, 1, 3])
        residual = self.merge_dense(tf.reshape(attended_values, [-1, token_count, self.hidden_dim]))
        x = self.norms[0](x + apply_dropout(residual, dropout_rate, seed, f"{self.name}/attention"))
        hidden_states = tf.nn.relu(self.intermediate_dense(x))
        hidden_states = apply_dropout(hidden_states, inner_dropout_rate, seed, f"{self.name}/units")
        residual = self.output_dense(hidden_states)
        x = self.norms[1](x + apply_dropout(residual, dropout_rate, seed, f"{self.name}/output"))
        return x, tf.reduce_mean(weights, 1)
