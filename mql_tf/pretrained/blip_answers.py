"""Embeds answers as rows of BLIP-VQA's output kernel, which score them from a decoder state.

Datasets often store a verb's stem ("talk") where BLIP-VQA answers with its participle ("talking"),
so an answer has one vector for each of the two forms. The output bias is negligible, and omitted.
"""

import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from mql_tf.pretrained import bert, blip

_ARTICLES = frozenset(("a", "an", "the"))


class BlipAnswerEmbedder:
    def __init__(self) -> None:
        vocabulary = blip.read_vocabulary()
        self._kernel = blip.load_output_weights("float32")[0].numpy()
        self._tokenizer = bert.WordpieceTokenizer(vocabulary, blip.MAX_LENGTH)
        self._ids = {wordpiece: index for index, wordpiece in enumerate(vocabulary)}

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Returns `[texts, 2 × 768]`: for each form, the mean over the words of one kernel row."""
        return np.stack([self._embed_text(text) for text in texts])

    def _embed_text(self, text: str) -> np.ndarray:
        words = [word for word in re.findall(r"\w+", text) if word not in _ARTICLES] or [text]
        first_ids = self._tokenizer(tf.constant(words)).numpy()[:, 1]
        participle_ids = [
            next((self._ids[x] for x in list_participles(word) if x in self._ids), first_id)
            for word, first_id in zip(words, first_ids, strict=True)
        ]
        return np.hstack([self._kernel[ids].mean(0) for ids in (first_ids, participle_ids)])


def list_participles(word: str) -> list[str]:
    """Returns the possible spellings of a verb's present participle, the most specific first."""
    if word.endswith("ie"):
        return [f"{word[:-2]}ying"]
    return [f"{word}{word[-1]}ing", f"{word}ing", f"{word.removesuffix('e')}ing"]
