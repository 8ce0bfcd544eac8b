"""Ranks companion questions by sentence embedding similarity (MQL, Problem Formulation).

The ranking uses only graph ops, so that an exported model selects the builder's companions.
"""

import collections
import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

RULES = ("similar", "varied")
_QUANTIZATION_SCALE = 1024.0
_PAIRS_PER_BATCH = 2**17


def rank_companions_per_video(
    videos: Sequence[np.ndarray], max_count: int
) -> list[list[list[list[int]]]]:
    """Returns up to `max_count` companion indices, indexed by video, rule and question.

    Each video is `[questions, embedding_dim]`. Batching by size amortizes the call overhead.
    """
    buckets = collections.defaultdict(list)
    for index, vectors in enumerate(videos):
        buckets[math.ceil(len(vectors) / 8) * 8, vectors.shape[1]].append(index)
    rankings: list[list[list[list[int]]]] = [[] for _ in videos]
    for (length, _), indices in buckets.items():
        batch_size = max(1, _PAIRS_PER_BATCH // length**2)
        for batch in itertools.batched(indices, batch_size, strict=False):
            question_counts = np.array([len(videos[index]) for index in batch])
            padded_videos = [
                np.pad(videos[i], [(0, length - len(videos[i])), (0, 0)]) for i in batch
            ]
            embeddings = tf.constant(np.stack(padded_videos), tf.float32)
            padding_mask = tf.constant(np.arange(length) < question_counts[:, None])
            companion_count = tf.constant(min(length - 1, max_count))
            for rule in RULES:
                ranking = rank_companions(embeddings, padding_mask, companion_count, rule).numpy()
                for index, rows, row_count in zip(batch, ranking, question_counts, strict=True):
                    rankings[index].append(rows[:row_count, : row_count - 1].tolist())
    return rankings


@tf.function(reduce_retracing=True, autograph=False)
def rank_companions(
    vectors: tf.Tensor, padding_mask: tf.Tensor, companion_count: int | tf.Tensor, rule: str
) -> tf.Tensor:
    """Returns, per question, the indices of its video's other questions, most related first.

    `similar` is the paper's rule. `varied` is maximal marginal relevance: the next companion
    maximizes its similarity to the question minus its maximum similarity to any companion
    already selected, so that a set does not consist of paraphrases.

    Args:
        vectors: `[videos, questions, embedding_dim]`, L2-normalized.
        padding_mask: `[videos, questions]`, false for padding.
        companion_count: The number of companions per question.
        rule: `similar` or `varied`.

    Returns:
        `[videos, questions, companion_count]`, padded with -1.
    """
    similarity, length = tf.matmul(vectors, vectors, transpose_b=True), tf.shape(padding_mask)[1]
    # Quantized, so that ties are broken by the lower index and not by rounding error.
    similarity = tf.round(similarity * _QUANTIZATION_SCALE)

    def select_companion(
        ranking: tf.Tensor, is_available: tf.Tensor, redundancy: tf.Tensor
    ) -> tuple:
        scores = tf.where(is_available, similarity - redundancy, -np.inf)
        best_index = tf.argmax(scores, -1, tf.int32)
        if rule == "varied":
            redundancy = tf.maximum(redundancy, tf.gather(similarity, best_index, batch_dims=1))
        next_index = tf.where(tf.reduce_any(is_available, -1), best_index, -1)[..., None]
        ranking = tf.concat([ranking, next_index], -1)
        return ranking, is_available & (tf.range(length) != next_index), redundancy

    is_available = padding_mask[:, None, :] & ~tf.eye(length, dtype=tf.bool)
    ranking = tf.zeros_like(is_available, tf.int32)[..., :0]
    return tf.while_loop(
        lambda ranking, *_: tf.shape(ranking)[2] < companion_count,
        select_companion,
        (ranking, is_available, tf.zeros_like(similarity)),
        shape_invariants=(tf.TensorShape([None] * 3),) * 3,
    )[0]
