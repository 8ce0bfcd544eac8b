"""BLIP-VQA's states of questions about a video, for both the builder and `ask`."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from mql_tf.pretrained import blip
from mql_tf.runtime import hardware

PROVENANCE = "BLIP-VQA's encoder, averaged per token, and its decoder at the first position"
_WORDPIECES_PER_BATCH = 1024
_MAX_CACHED_VIDEOS = 4  # Each takes 43 MB per frame.
_SPECIAL_TOKEN_COUNT = 3  # [CLS], the question mark and [SEP].


class QuestionStates(NamedTuple):
    words: np.ndarray  # float16 [tokens, 768]: the mean over each token's wordpieces.
    answer: np.ndarray  # float16 [768]: the input of the decoder's output layer.


class QuestionEncoder:
    """Computes states with a network that is loaded on first use."""

    def __init__(self, precision: str = "auto") -> None:
        self.precision = precision
        self._memories: collections.deque[tuple[np.ndarray | None, blip.Memory]]
        self._memories = collections.deque(maxlen=_MAX_CACHED_VIDEOS)

    @functools.cached_property
    def network(self) -> blip.BlipText:
        return blip.load_text_network(hardware.resolve_compute_dtype(self.precision))

    def encode_video(self, patches: np.ndarray | None) -> blip.Memory:
        """Projects `VideoFeatures.patches`, or for the question-only states one patch of zeros."""
        if patches is None:
            patches = np.zeros((1, 1, blip.HIDDEN_SIZE), np.float16)
        elif (patches == patches[0]).all():  # Repeated keys leave attention unchanged.
            patches = patches[:1]
        memory: blip.Memory = self.network.encode_video(patches)
        return memory

    def get_video_memory(self, patches: np.ndarray | None) -> blip.Memory:
        """Returns `encode_video(patches)`, cached for the most recent array objects."""
        for cached_patches, memory in list(self._memories):
            if cached_patches is patches:
                return memory
        self._memories.append((patches, memory := self.encode_video(patches)))
        return memory

    def encode_questions(
        self, video: blip.Memory, questions: Sequence[Sequence[str]]
    ) -> list[QuestionStates]:
        """Encodes each question independently, from its `tokenizer.tokenize` tokens."""
        wordpieces = self._split_tokens(questions)
        max_length = max(sum(map(len, row)) for row in wordpieces) + _SPECIAL_TOKEN_COUNT
        batches = itertools.batched(wordpieces, _WORDPIECES_PER_BATCH // max_length, strict=False)
        return [states for batch in batches for states in self._encode_batch(video, batch)]

    def _split_tokens(self, questions: Sequence[Sequence[str]]) -> list[list[list[int]]]:
        """Returns each token's wordpiece ids. Truncates each token if a question is too long."""
        tokens = sorted({token for question in questions for token in question})
        ids = self.network.tokenizer.split_wordpieces(tf.constant(tokens)).to_list()
        ids_by_token = dict(zip(tokens, ids, strict=True))
        rows = [[ids_by_token[token] for token in question] for question in questions]
        limit = blip.MAX_LENGTH - _SPECIAL_TOKEN_COUNT
        return [
            row if sum(map(len, row)) <= limit else [ids[: limit // len(row)] for ids in row]
            for row in rows
        ]

    def _encode_batch(
        self, video: blip.Memory, wordpieces: Sequence[list[list[int]]]
    ) -> list[QuestionStates]:
        tokenizer = self.network.tokenizer
        # `tokenize` drops the question mark, which BLIP-VQA's training questions have.
        suffix = [self._question_mark_id, tokenizer.sep_id]
        rows = [[tokenizer.cls_id, *itertools.chain(*row), *suffix] for row in wordpieces]
        ids = np.full((len(rows), max(map(len, rows))), -1)
        for index, row in enumerate(rows):
            ids[index, : len(row)] = row
        states, answer_states = (x.numpy() for x in self.network.compute_states(video, ids))
        states_by_question = np.split(states, np.cumsum(list(map(len, rows)))[:-1])
        return [
            QuestionStates(_average_wordpieces(wordpiece_states[1:], row), answer_state)
            for row, wordpiece_states, answer_state in zip(
                wordpieces, states_by_question, answer_states.astype(np.float16), strict=True
            )
        ]

    @functools.cached_property
    def _question_mark_id(self) -> int:
        return self.network.vocabulary.index("?")


def _average_wordpieces(states: np.ndarray, ids_by_token: Sequence[Sequence[int]]) -> np.ndarray:
    """Returns zeros for a token without wordpieces, such as a lone combining accent."""
    groups = np.split(states, np.cumsum(list(map(len, ids_by_token))))[:-1]
    return np.array([group.sum(0) / max(len(group), 1) for group in groups], np.float16)
