"""The state of `mql ask`: a model and a video, loaded once for any number of questions."""

import dataclasses
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mql_tf.export import manifest, request_encoding
from mql_tf.features.extractor import VideoFeatures
from mql_tf.io import files
from mql_tf.runtime.garbage_collection import pause_garbage_collection
from mql_tf.runtime.progress import log_status
from mql_tf.serving import arguments, moments, zero_shot
from mql_tf.serving.arguments import Query, RankedAnswers
from mql_tf.serving.ask import Answerer
from mql_tf.serving.model_source import ZERO_SHOT_NOTICE, ModelSource
from mql_tf.text.questions import raise_first_error
from mql_tf.video.clip import Clip

_MAX_CACHED_SPANS = 64


@dataclasses.dataclass(frozen=True)
class AskOptions:
    top: int
    trees: Sequence[str]
    choices: Sequence[Sequence[str]]
    explain: bool
    locate: bool
    window: float
    moment_count: int


class AskSession:
    @pause_garbage_collection()
    def __init__(
        self, source: ModelSource, clip: Clip, options: AskOptions, questions: Sequence[str]
    ) -> None:
        """Loads the export and the parser while the backbone runs, which releases the GIL."""
        self._clip, self._options = clip, options
        moments.validate_moment_count(options.moment_count)
        if source.is_zero_shot:  # Validated before a download.
            zero_shot.validate_arguments(questions or ["placeholder"], options.top, options.choices)
            log_status(ZERO_SHOT_NOTICE)
        self._answerer = answerer = source.create_answerer(lazy=True)
        self._get_features = functools.lru_cache(_MAX_CACHED_SPANS)(
            functools.partial(answerer.watch, clip.path)
        )
        self._explained: list[tuple[Clip, VideoFeatures, RankedAnswers]] = []
        self._explained_manifest: manifest.ExportManifest | None = None
        if not isinstance(answerer, Answerer):
            self._load_video()
            return
        arguments.validate_video_path(clip.path)  # Leaving the pool waits for any downloads.
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(answerer.load_model, not (options.explain or options.choices))
            self._load_video()
            future.result()
        if answerer.blind:
            print("This model is a question-only baseline: it ignores the video.")

    def _load_video(self) -> None:
        if self._options.locate:
            self._finder = moments.MomentFinder()
            self._index = self._finder.index_video(self._clip, self._options.window)
        else:
            self._get_features(self._clip.span)

    def ask(self, questions: Sequence[str]) -> list[dict[str, Any]]:
        """Returns each question's entry of `--json`."""
        options, path = self._options, self._clip.path
        if not options.locate:
            video = self._get_features(self._clip.span)
            [results] = self._ask_batch([Query(video, questions, options.trees, options.choices)])
            self._explained += [(self._clip, video, x) for x in results if options.explain]
            return [{"question": q} | x.to_dict() for q, x in zip(questions, results, strict=True)]
        raise_first_error(questions, self._answerer.find_question_errors(questions))
        rows, queries = [], arguments.split_query(questions, options.trees, options.choices)
        found_moments = self._finder.find_moments(self._index, questions, options.moment_count)
        for question, create_query, windows in zip(questions, queries, found_moments, strict=True):
            videos = [self._get_features(window.span) for window in windows]
            answers = [x for [x] in self._ask_batch(list(map(create_query, videos)))]
            if options.explain:
                self._explained.append((Clip(path, windows[0].span), videos[0], answers[0]))
            entries = [w.to_dict() | x.to_dict() for w, x in zip(windows, answers, strict=True)]
            rows.append({"question": question, **answers[0].to_dict(), "moments": entries})
        return rows

    def _ask_batch(self, queries: Sequence[Query]) -> list[list[RankedAnswers]]:
        answerer = self._answerer
        results = answerer.ask_batch(queries, self._options.top, self._options.explain)
        if isinstance(answerer, Answerer) and answerer.manifest != self._explained_manifest:
            self._explained_manifest = answerer.manifest  # One model version per HTML page.
            self._explained.clear()
        return results

    def write_explanation(self, path: str) -> None:
        from trainers.reports import explanation

        assert isinstance(self._answerer, Answerer)
        results = [explanation.ExplainedAnswers(*fields) for fields in self._explained]
        explanation.write_explanation(path, self._answerer, self._clip.path, results)

    def write_request(self, path: str, questions: Sequence[str]) -> None:
        assert isinstance(self._answerer, Answerer)
        video, options = self._get_features(self._clip.span), self._options
        inputs = self._answerer.request(video, questions, options.trees, options.choices)
        signature = manifest.CHOOSE_SIGNATURE if options.choices else manifest.ANSWER_SIGNATURE
        files.write_text(path, request_encoding.encode_rest_request(signature, inputs))
