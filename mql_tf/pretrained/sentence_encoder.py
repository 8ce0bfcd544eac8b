"""MiniLM, a small BERT, as graph ops, so that an export can include it."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from mql_tf.pretrained import assets, bert
from mql_tf.pretrained.transformer import Checkpoint

_NUM_LAYERS, _MAX_LENGTH = 6, 256
_BATCH_SIZE = 128


class SentenceEncoder(tf.Module):
    """Encodes tokens as the L2-normalized mean of MiniLM's outputs."""

    def __init__(self) -> None:
        super().__init__()
        directory = assets.fetch_sentence_encoder()
        vocabulary = (directory / "vocab.txt").read_text("utf-8").splitlines()
        self._tokenizer = bert.WordpieceTokenizer(vocabulary, _MAX_LENGTH)
        self._bert = bert.Bert(
            Checkpoint(directory / "model.safetensors", "", "float32"),
            _NUM_LAYERS,
            has_token_types=True,
        )

    def __call__(self, tokens: tf.RaggedTensor) -> tf.Tensor:
        ids = self._tokenizer(tf.strings.reduce_join(tokens, axis=1, separator=" "))
        states = bert.scatter_tokens(self._bert(ids), ids >= 0)
        return tf.math.l2_normalize(tf.reduce_sum(states, 1), -1)


@functools.cache
def _get_traced_encoder() -> tf.types.experimental.PolymorphicFunction:
    tokens = tf.RaggedTensorSpec([None, None], tf.string, 1)
    return tf.function(load_sentence_encoder().__call__, [tokens], autograph=False)


@functools.cache
def load_sentence_encoder() -> SentenceEncoder:
    return SentenceEncoder()


def embed_questions(questions: Sequence[tuple[str, ...]]) -> np.ndarray:
    """Returns `[questions, hidden_size]`. Distinct questions are encoded once, sorted by length."""
    unique_questions = sorted(set(questions), key=lambda tokens: (len(tokens), tokens))
    vectors: dict[tuple[str, ...], np.ndarray] = {}
    for batch in itertools.batched(unique_questions, _BATCH_SIZE, strict=False):
        words = [word for tokens in batch for word in tokens]
        tokens = tf.RaggedTensor.from_row_lengths(words, list(map(len, batch)), validate=False)
        vectors.update(zip(batch, _get_traced_encoder()(tokens).numpy(), strict=True))
    return np.stack([vectors[tokens] for tokens in questions])
