"""Frozen BERT layers, shared by the sentence encoder and BLIP's text encoder and decoder."""

from collections.abc import Callable, Sequence

import tensorflow as tf
import tensorflow_text as text

from mql_tf.pretrained.transformer import (
    Checkpoint,
    apply_dense,
    apply_layer_norm,
    compute_self_attention,
)

NUM_HEADS, EPSILON = 12, 1e-12


class WordpieceTokenizer(tf.Module):
    def __init__(self, vocabulary: Sequence[str], max_length: int) -> None:
        super().__init__()
        self.cls_id, self.sep_id = vocabulary.index("[CLS]"), vocabulary.index("[SEP]")
        self._tokenizer = text.FastBertTokenizer(vocabulary, lower_case_nfd_strip_accents=True)
        self._max_length = max_length

    def split_wordpieces(self, sentences: tf.Tensor) -> tf.RaggedTensor:
        return self._tokenizer.tokenize(sentences)

    def __call__(self, sentences: tf.Tensor) -> tf.Tensor:
        """Returns the ids between [CLS] and [SEP], truncated, and right-padded with -1."""
        wordpieces = self.split_wordpieces(sentences)[:, : self._max_length - 2]
        cls_ids, sep_ids = (
            tf.fill([wordpieces.nrows(), 1], tf.constant(token_id, tf.int64))
            for token_id in (self.cls_id, self.sep_id)
        )
        return tf.concat([cls_ids, wordpieces, sep_ids], 1).to_tensor(-1)


class _OutputLayer(tf.Module):
    """LayerNorm(x + h W + b)"""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        super().__init__()
        self._dense = checkpoint.load_linear(f"{name}.output.dense")
        self._norm = checkpoint.load_layer_norm(f"{name}.output.LayerNorm")

    def __call__(self, x: tf.Tensor, hidden_states: tf.Tensor) -> tf.Tensor:
        return apply_layer_norm(x + apply_dense(hidden_states, self._dense), self._norm, EPSILON)


class _Block(tf.Module):
    def __init__(self, checkpoint: Checkpoint, name: str, has_cross_attention: bool) -> None:
        super().__init__()
        names = [f"{name}.attention.self.{projection}" for projection in ("query", "key", "value")]
        self.input_projection = checkpoint.load_linear(*names)
        self.attention_output = _OutputLayer(checkpoint, f"{name}.attention")
        if has_cross_attention:
            query, key, value = (n.replace(".attention.", ".crossattention.") for n in names)
            self.query_projection = checkpoint.load_linear(query)
            self.memory_projection = checkpoint.load_linear(key, value)
            self.cross_attention_output = _OutputLayer(checkpoint, f"{name}.crossattention")
        self.intermediate_dense = checkpoint.load_linear(f"{name}.intermediate.dense")
        self.output = _OutputLayer(checkpoint, name)


class Bert(tf.Module):
    def __init__(
        self,
        checkpoint: Checkpoint,
        layer_count: int,
        has_cross_attention: bool = False,
        has_token_types: bool = False,
    ) -> None:
        super().__init__()
        self._embeddings = checkpoint.load_variable("embeddings.word_embeddings.weight")
        positions = checkpoint.read_array("embeddings.position_embeddings.weight")
        if has_token_types:
            positions += checkpoint.read_array("embeddings.token_type_embeddings.weight")[0]
        self._position_embeddings = checkpoint.create_variable(positions)
        self._norm = checkpoint.load_layer_norm("embeddings.LayerNorm")
        self._blocks = [
            _Block(checkpoint, f"encoder.layer.{index}", has_cross_attention)
            for index in range(layer_count)
        ]

    def project_memory(self, memory: tf.Tensor) -> list[tf.Tensor]:
        """Returns each block's cross-attention keys and values, `[rows, 2 × hidden_size]`."""
        return [apply_dense(memory, block.memory_projection) for block in self._blocks]

    def __call__(
        self,
        ids: tf.Tensor,
        is_causal: bool = False,
        attend_to_memory: Callable[[int, tf.Tensor], tf.Tensor] | None = None,
    ) -> tf.Tensor:
        """Maps `[sequences, length]`, padded with -1, to the states of the other tokens, in order.

        `attend_to_memory` maps a block's index and the tokens' queries to their attended values.
        Only self-attention computes anything for the padding.
        """
        padding_mask = ids >= 0
        indices, mask = tf.where(padding_mask), padding_mask[:, None, None]
        if is_causal:
            positions = tf.range(tf.shape(ids)[1])
            mask &= positions[:, None] >= positions
        x = tf.gather(self._embeddings, tf.gather_nd(ids, indices))
        x += tf.gather(self._position_embeddings, indices[:, 1])
        x = apply_layer_norm(x, self._norm, EPSILON)
        for index, block in enumerate(self._blocks):
            projections = scatter_tokens(apply_dense(x, block.input_projection), padding_mask)
            attended_values = compute_self_attention(projections, NUM_HEADS, mask)
            x = block.attention_output(x, tf.gather_nd(attended_values, indices))
            if attend_to_memory:
                queries = apply_dense(x, block.query_projection)
                x = block.cross_attention_output(x, attend_to_memory(index, queries))
            x = block.output(x, tf.nn.gelu(apply_dense(x, block.intermediate_dense)))
        return x


def scatter_tokens(rows: tf.Tensor, padding_mask: tf.Tensor) -> tf.Tensor:
    """Maps `[tokens, width]` to `[sequences, length, width]`, with zeros at padding."""
    sequence_count, length = tf.unstack(tf.shape(padding_mask, tf.int64), 2)
    return tf.scatter_nd(tf.where(padding_mask), rows, [sequence_count, length, rows.shape[1]])
