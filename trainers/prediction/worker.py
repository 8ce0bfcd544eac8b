"""Answers the questions about a group of clips, and saves the results for resumption."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from mql_tf.config import limits
from mql_tf.errors import MqlError
from mql_tf.features import cache
from mql_tf.features.extractor import VideoFeatures
from mql_tf.features.store import FeatureStore, compute_checksum
from mql_tf.io import files
from mql_tf.serving.arguments import Query
from mql_tf.serving.ask import Answerer
from mql_tf.serving.model_source import AnyAnswerer, ModelSource
from mql_tf.video.clip import Clip
from tfrecords_builder.annotations.annotation import Annotation

_MAX_CLIPS_PER_PART, _MAX_QUESTIONS_PER_PART = 32, 2048

# One question's `RankedAnswers.to_dict`, or else `{"error": message}`.
type Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ClipQuestions:
    clip_id: str
    clip: Clip | None  # None if its features are stored.
    rows: list[Annotation]


type Part = list[ClipQuestions]


def split_into_parts(clips: Sequence[ClipQuestions]) -> list[Part]:
    """Groups consecutive clips. A part is the unit of resumption, and bounds a worker's memory."""
    parts: list[Part] = []
    question_count = 0
    for clip in clips:
        is_full = question_count + len(clip.rows) > _MAX_QUESTIONS_PER_PART
        if not parts or is_full or len(parts[-1]) == _MAX_CLIPS_PER_PART:
            parts.append([])
            question_count = 0
        parts[-1].append(clip)
        question_count += len(clip.rows)
    return parts


@functools.lru_cache(maxsize=1)
def load_answerer(source: ModelSource) -> AnyAnswerer:
    """Returns the process's instance. A Beam worker deserializes its task many times."""
    return source.create_answerer(lazy=True)


@dataclasses.dataclass(frozen=True)
class PartPredictor:
    """An executor task. Each part's results go to a file named by a hash of all their inputs."""

    source: ModelSource  # Pinned to a version.
    store: FeatureStore | None
    top: int
    directory: str

    def predict_parts(self, parts: Sequence[Part]) -> Iterator[str]:
        """Yields the path of each part's results, which are in the order of its rows."""
        answerer, hash_clip = load_answerer(self.source), cache.create_clip_hasher()
        model = answerer.manifest.to_json() if isinstance(answerer, Answerer) else answerer.name
        for part in parts:
            videos = [self._read_features(answerer, x.clip_id) for x in part] if self.store else []
            digests = [hash_clip(x.clip) for x in part if x.clip] + list(map(_hash_video, videos))
            questions = [[(r.question, r.choices, r.bracketed_tree) for r in x.rows] for x in part]
            key = files.hash_json([repr(self.source.version), model, self.top, digests, questions])
            if not files.gfile.exists(path := files.join_path(self.directory, f"{key}.json")):
                videos = videos or list(answerer.extract_clips(x.clip for x in part if x.clip))
                files.write_json(path, self._answer_questions(answerer, part, videos), indent=None)
            yield path

    def _read_features(self, answerer: AnyAnswerer, clip_id: str) -> VideoFeatures | MqlError:
        assert self.store and isinstance(answerer, Answerer)
        try:
            return answerer.video_loader.read_stored_features(self.store, clip_id)
        except MqlError as error:
            return MqlError(str(error))

    def _answer_questions(
        self, answerer: AnyAnswerer, part: Part, videos: Sequence[VideoFeatures | MqlError]
    ) -> list[Result]:
        rows = [row for clip in part for row in clip.rows]
        errors = answerer.find_question_errors([row.question for row in rows])
        results: list[Result] = [{"error": error} for error in errors]
        queries, answered_indices, next_indices = [], [], iter(range(len(rows)))
        for clip, video in zip(part, videos, strict=True):
            indices = list(itertools.islice(next_indices, len(clip.rows)))
            if isinstance(video, MqlError):
                for index in indices:
                    results[index] = {"error": str(video).rstrip(".")}
                continue
            valid_indices = [index for index in indices if not errors[index]]
            answered_indices += valid_indices
            for group in itertools.batched(
                valid_indices, limits.MAX_QUESTIONS_PER_VIDEO, strict=False
            ):
                queries.append(_create_query(video, [rows[index] for index in group]))
        answers = itertools.chain(*answerer.ask_batch(queries, self.top)) if queries else ()
        for index, ranked_answers in zip(answered_indices, answers, strict=True):
            results[index] = ranked_answers.to_dict()
        return results


def _create_query(video: VideoFeatures, rows: Sequence[Annotation]) -> Query:
    questions, trees = [row.question for row in rows], [row.bracketed_tree for row in rows]
    return Query(video, questions, trees, [row.choices for row in rows if row.choices])


def _hash_video(video: VideoFeatures | MqlError) -> str:
    return str(video) if isinstance(video, MqlError) else compute_checksum(video.frames)
