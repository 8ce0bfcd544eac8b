"""Answers one request from cached features."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import numpy as np

from mql_tf.config import server as limits
from mql_tf.errors import MqlError
from mql_tf.features.extractor import VideoFeatures
from mql_tf.serving import arguments
from mql_tf.serving.arguments import Query, RankedAnswers
from mql_tf.serving.model_source import AnyAnswerer
from mql_tf.serving.moments import MomentFinder
from mql_tf.text.questions import raise_first_error
from mql_tf.video import previews
from mql_tf.video.clip import Clip, TimeSpan
from mql_tf.web.batcher import Batcher
from mql_tf.web.cache import ResultCache
from mql_tf.web.schemas import AskRequest
from mql_tf.web.uploads import Upload

_THUMBNAIL_SIZE = 192


class SharedResources:
    """Slow work has its own threads, so a question about a cached video never queues behind it."""

    def __init__(self, cache: ResultCache, batcher: Batcher) -> None:
        self.cache, self.batcher, self.moment_finder = (
            cache,
            batcher,
            MomentFinder(limits.MAX_WINDOWS_PER_REQUEST),
        )
        self.feature_executor = ThreadPoolExecutor(1, "features")
        self.choice_executor = ThreadPoolExecutor(1, "choices")
        self.index_executor = ThreadPoolExecutor(1, "index")


class AskHandler:
    """Handles one request with one version of the model."""

    def __init__(
        self, resources: SharedResources, answerer: AnyAnswerer, upload: Upload, request: AskRequest
    ) -> None:
        self._resources, self._answerer = resources, answerer
        self._upload, self._request = upload, request
        self._image_indices: dict[str, int] = {}  # By data URL.

    async def create_response(self) -> dict[str, Any]:
        request = self._request
        span, questions = TimeSpan.parse(request.start, request.end), request.question
        choices = arguments.split_choices(request.choices if any(request.choices) else ())
        if choices:
            await self._embed_choices(arguments.validate_choices(choices, len(questions)))
        if request.locate:
            results = await self._answer_in_moments(span, choices)
        else:
            results = await self._answer_span(
                span, lambda video: Query(video, questions, (), choices)
            )
        response = {
            "results": [{"question": q} | x for q, x in zip(questions, results, strict=True)]
        }
        return response | {"images": list(self._image_indices)} if request.explain else response

    async def _embed_choices(self, rows: list[tuple[str, ...]]) -> None:
        """A text tower takes 0.1 s per new choice, which would otherwise delay a whole batch."""
        texts = set().union(*rows)
        if len(texts) > (limit := limits.MAX_DISTINCT_CHOICES_PER_REQUEST):
            raise MqlError(
                f"The request has {len(texts):,} distinct choices; the limit is {limit}."
            )
        embedder = self._answerer.choice_embedder
        if embedder and (new_texts := embedder.find_uncached_texts(texts)):
            executor = self._resources.choice_executor
            await asyncio.wrap_future(executor.submit(embedder.embed_texts, new_texts))

    async def _answer_in_moments(self, span: TimeSpan, choices: list[list[str]]) -> list[dict]:
        request, finder, questions = (
            self._request,
            self._resources.moment_finder,
            self._request.question,
        )
        if len(questions) > (limit := limits.MAX_LOCATED_QUESTIONS_PER_REQUEST):
            raise MqlError(f"`locate` takes up to {limit} questions.")
        errors = await asyncio.to_thread(self._answerer.find_question_errors, questions)
        raise_first_error(questions, errors)
        index = await self._get_cached_result(
            ("moments", span, request.window),
            lambda stop_event: finder.index_video(
                Clip(self._upload.path, span), request.window, stop_event
            ),
            self._resources.index_executor,
        )
        moments = await asyncio.to_thread(finder.find_moments, index, questions, request.moments)
        results = []
        for windows, query in zip(
            moments, arguments.split_query(questions, (), choices), strict=True
        ):
            answers = [(await self._answer_span(window.span, query))[0] for window in windows]
            entries = [w.to_dict() | x for w, x in zip(windows, answers, strict=True)]
            results.append(answers[0] | {"moments": entries})
        return results

    async def _answer_span(
        self, span: TimeSpan, create_query: Callable[[VideoFeatures], Query]
    ) -> list[dict]:
        answerer, request, path = self._answerer, self._request, self._upload.path
        video = await self._get_cached_result(
            ("features", span, answerer.input_spec),
            lambda _: answerer.watch(path, span),
            self._resources.feature_executor,
        )
        explain = request.explain and answerer.can_explain
        results = await self._resources.batcher.ask(
            answerer, create_query(video), request.top, explain
        )
        if not request.explain or arguments.is_feature_file(path):
            return [answers.to_dict() for answers in results]
        frames = await self._get_frames(Clip(path, span))
        return [x.to_dict() | {"frames": _add_weights(frames, x)} for x in results]

    async def _get_frames(self, clip: Clip) -> list[dict]:
        count, indices = self._answerer.get_frame_selection()
        times, urls = await self._get_cached_result(
            ("frames", clip.span, count),
            lambda _: (
                previews.read_frame_times(clip, count),
                previews.read_thumbnails(clip, count, _THUMBNAIL_SIZE),
            ),
            None,
        )
        return [
            {"image": self._image_indices.setdefault(urls[index], len(self._image_indices))}
            | ({} if times is None else {"time": round(float(times[index]), 3)})
            for index in indices
        ]

    async def _get_cached_result[T](
        self, key: tuple, compute: Callable[[threading.Event], T], executor: Executor | None
    ) -> T:
        def compute_with_http_errors(stop_event: threading.Event) -> T:
            with self._upload.convert_errors():
                return compute(stop_event)

        return await self._resources.cache.get(
            (self._upload.id, *key), compute_with_http_errors, executor
        )


def _add_weights(frames: list[dict], answers: RankedAnswers) -> list[dict]:
    """Adds each frame's share of the attention, summed over the words or nodes that attend."""
    attention = answers.explanation.frames if answers.explanation else None
    if attention is None or not np.any(attention):
        return frames
    weights = (np.sum(attention, 0) / np.sum(attention)).tolist()
    return [frame | {"weight": weight} for frame, weight in zip(frames, weights, strict=True)]
