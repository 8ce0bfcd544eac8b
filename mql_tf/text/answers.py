"""Normalization of answers and choices, and their embedding by a backbone's text tower."""

import functools
import itertools
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from mql_tf.config import limits
from mql_tf.config.features import BACKBONES
from mql_tf.errors import MqlError
from mql_tf.normalization import l2_normalize
from mql_tf.pretrained import blip
from mql_tf.pretrained.backbone import TextTower, get_backbone_class
from mql_tf.pretrained.blip_answers import BlipAnswerEmbedder
from mql_tf.runtime import hardware
from mql_tf.runtime.progress import Progress
from mql_tf.text.questions import is_unicode

PROMPT = "a photo of {}."
_BATCH_SIZE = 64


def normalize_answer(text: str) -> str:
    """Applies NFC, lowercases, and collapses whitespace."""
    return " ".join(unicodedata.normalize("NFC", text).lower().split())


def validate_choices(choices: Iterable[str]) -> tuple[str, ...]:
    """Returns the distinct normalized choices."""
    unique_choices = tuple(dict.fromkeys(filter(None, map(normalize_answer, choices))))
    if not 2 <= len(unique_choices) <= limits.MAX_CHOICES_PER_QUESTION:
        raise MqlError(
            f"a question needs from 2 to {limits.MAX_CHOICES_PER_QUESTION} different choices, "
            f"with | between them, not {len(unique_choices):,}"
        )
    if (length := max(map(len, unique_choices))) > (limit := limits.MAX_CHARACTERS_PER_QUESTION):
        raise MqlError(f"a choice has {length:,} characters; the limit is {limit:,}")
    if not all(map(is_unicode, unique_choices)):
        raise MqlError("a choice is not valid Unicode text")
    return unique_choices


def get_text_embedding_dim(backbone: str) -> int:
    """Returns the text embedding dimension, or 0 if `backbone` has no text tower or is external."""
    backbone_class = get_backbone_class(backbone) if backbone in BACKBONES else None
    return backbone_class.width if backbone_class and backbone_class.text_tower else 0


def get_state_dim(backbone: str) -> int:
    """Returns the dimension of the question states, or 0 if `backbone` has none or is external."""
    has_states = backbone in BACKBONES and get_backbone_class(backbone).patch_encoder
    return blip.HIDDEN_SIZE if has_states else 0


class AnswerEmbedder:
    """Computes and caches answer embeddings: the text tower's unit vector, then BLIP-VQA's."""

    def __init__(
        self, backbone: str, precision: str = "auto", cache_size: int | None = None
    ) -> None:
        self._backbone, self._precision, self._cache_size = backbone, precision, cache_size
        self._cache: dict[str, np.ndarray] = {}

    def find_uncached_texts(self, texts: Iterable[str]) -> list[str]:
        return [text for text in texts if text not in self._cache]

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Returns float16 `[texts, embedding_width]`."""
        if not get_text_embedding_dim(self._backbone):
            return np.zeros((len(texts), 0), np.float16)
        cache = self._cache  # Another thread may replace the attribute.
        uncached_texts = sorted(text for text in set(texts) if text not in cache)
        with Progress("embedding answers", len(uncached_texts), "texts") as progress:
            for batch in itertools.batched(uncached_texts, _BATCH_SIZE, strict=False):
                prompts = [PROMPT.format(text) for text in batch]
                vectors = l2_normalize(self._tower.compute_text_embeddings(prompts))
                if get_state_dim(self._backbone):
                    vectors = np.hstack([vectors, self._decoder_embedder.embed_texts(batch)])
                cache.update(zip(batch, vectors.astype(np.float16), strict=True))
                progress.advance(len(batch))
        embeddings = np.stack([cache[text] for text in texts])
        if self._cache_size is not None and len(cache) > self._cache_size:
            self._cache = {text: cache[text] for text in texts}
        return embeddings

    @functools.cached_property
    def _decoder_embedder(self) -> BlipAnswerEmbedder:
        return BlipAnswerEmbedder()

    @functools.cached_property
    def _tower(self) -> TextTower:
        tower_class = get_backbone_class(self._backbone).text_tower
        assert tower_class is not None
        return tower_class(hardware.resolve_compute_dtype(self._precision))
