"""Finds the parts of a long video that a question is about.

Sliding windows are ranked by SigLIP's similarity between their frames and the question, whatever
the answering model is. A model's own confidence does not indicate relevance: where the video does
not show the subject, it answers from the question alone.
"""

import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError

import numpy as np

from mql_tf.config import limits
from mql_tf.config.features import FeatureConfig
from mql_tf.errors import MqlError
from mql_tf.features.extractor import FeatureExtractor
from mql_tf.normalization import l2_normalize
from mql_tf.pretrained.siglip import SiglipText
from mql_tf.runtime import hardware
from mql_tf.runtime.progress import Progress
from mql_tf.serving import arguments
from mql_tf.video import decoding, sampling
from mql_tf.video.clip import Clip, TimeSpan

FRAMES_PER_WINDOW = 4  # A window slides by one frame.


@dataclasses.dataclass(frozen=True)
class FrameIndex:
    """The embeddings of frames that are sampled at the midpoints of equal durations."""

    boundaries: np.ndarray  # [frames + 1], in seconds.
    embeddings: np.ndarray  # [frames, embedding_dim], L2-normalized.


@dataclasses.dataclass(frozen=True)
class Moment:
    span: TimeSpan
    score: float  # A cosine similarity, which is comparable only for one question.

    def to_dict(self) -> dict:
        return {"start": self.span.start, "end": self.span.end, "score": self.score}


class MomentFinder:
    """Ranks a video's windows for questions, with networks that are loaded on first use."""

    def __init__(self, max_window_count: int = limits.MAX_WINDOWS_PER_VIDEO) -> None:
        self._max_window_count = max_window_count
        self._extractor = FeatureExtractor(FeatureConfig(FRAMES_PER_WINDOW, backbone="siglip"))
        self._text_lock = threading.Lock()

    def index_video(
        self,
        clip: Clip,
        window: float = limits.DEFAULT_WINDOW_SECONDS,
        stop_event: threading.Event | None = None,
    ) -> FrameIndex:
        """Embeds the frames once, for any number of questions. `window` is a maximum in seconds."""
        if not limits.MIN_WINDOW_SECONDS <= window < math.inf:
            raise MqlError(f"--window must be at least {limits.MIN_WINDOW_SECONDS}, not {window}.")
        arguments.validate_video_path(clip.path)
        is_features = arguments.is_feature_file(clip.path)
        if is_features or (timestamps := decoding.read_timestamps(clip.path)) is None:
            raise MqlError(f"{clip.path} has no timestamps, so it has no moments to locate.")
        start, end = sampling.resolve_span(clip, timestamps)
        window_count = max(1, math.ceil(round((end - start) / window, 2)))
        if window_count > self._max_window_count:
            raise MqlError(
                f"{clip.path} has {window_count:,} windows of {window:g} s; the limit is "
                f"{self._max_window_count:,}. Select a part of it, or a longer window."
            )
        boundaries = np.linspace(start, end, window_count * FRAMES_PER_WINDOW + 1).round(3)
        spans = itertools.pairwise(boundaries[::FRAMES_PER_WINDOW].tolist())
        clips, embeddings = (Clip(clip.path, TimeSpan(*span)) for span in spans), []
        with Progress("searching", window_count, "windows") as progress:
            for features in self._extractor.extract_clips(clips):
                if isinstance(features, MqlError):
                    raise features
                if stop_event and stop_event.is_set():
                    raise CancelledError
                embeddings.append(l2_normalize(features.frames.astype(np.float32)))
                progress.advance()
        return FrameIndex(boundaries, np.concatenate(embeddings))

    def find_moments(
        self, index: FrameIndex, questions: Sequence[str], count: int = limits.DEFAULT_MOMENT_COUNT
    ) -> list[list[Moment]]:
        """Returns up to `count` windows per question that do not overlap, the best first."""
        validate_moment_count(count)
        with self._text_lock:
            embeddings = l2_normalize(self._text_tower.compute_text_embeddings(questions))
        rows = embeddings @ index.embeddings.T
        return [select_moments(row, index.boundaries, count) for row in rows]

    @functools.cached_property
    def _text_tower(self) -> SiglipText:
        return SiglipText(hardware.resolve_compute_dtype("auto"))


def validate_moment_count(count: int) -> None:
    if not 1 <= count <= limits.MAX_MOMENTS_PER_QUESTION:
        raise MqlError(
            f"--moments must be from 1 to {limits.MAX_MOMENTS_PER_QUESTION}, not {count}."
        )


def select_moments(frame_scores: np.ndarray, boundaries: np.ndarray, count: int) -> list[Moment]:
    """Scores each window by the mean of its frames, and applies non-maximum suppression."""
    scores = np.lib.stride_tricks.sliding_window_view(frame_scores, FRAMES_PER_WINDOW).mean(1)
    moments: list[Moment] = []
    while len(moments) < count and scores.max() > -np.inf:
        first = int(scores.argmax())
        span = TimeSpan(*boundaries[[first, first + FRAMES_PER_WINDOW]].tolist())
        moments.append(Moment(span, float(scores[first])))
        scores[max(0, first - FRAMES_PER_WINDOW + 1) : first + FRAMES_PER_WINDOW] = -np.inf
    return moments
