"""Answers questions about a video, from a local export or through TF Serving."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Concatenate

import numpy as np

from mql_tf.errors import MqlError
from mql_tf.export import manifest, versions
from mql_tf.export.manifest import ExportManifest
from mql_tf.export.request_encoding import Arrays
from mql_tf.export.warm_up import WARMUP_QUESTIONS, create_warmup_inputs
from mql_tf.features.extractor import VideoFeatures
from mql_tf.io import files
from mql_tf.serving import client
from mql_tf.serving.arguments import Answer as Answer
from mql_tf.serving.arguments import Explanation as Explanation
from mql_tf.serving.arguments import Query as Query
from mql_tf.serving.arguments import RankedAnswers, validate_top
from mql_tf.serving.backend import Backend, LocalBackend, VersionUnavailableError
from mql_tf.serving.preprocessing import ParsedQuery, Preprocessor
from mql_tf.serving.video_loader import VideoLoader
from mql_tf.text import questions as question_validation
from mql_tf.text.answers import AnswerEmbedder
from mql_tf.video.clip import Clip, TimeSpan
from mql_tf.video.sampling import sample_frame_indices

# Per signature call. A call pads each video to the same number of questions.
_MAX_VIDEOS_PER_CALL, _MAX_PADDED_QUESTIONS_PER_CALL = 16, 512


def _use_newest_version[**P, R](
    method: Callable[Concatenate[Answerer, P], R],
) -> Callable[Concatenate[Answerer, P], R]:
    """Runs `method` on the server's newest version; retries once if that version is unloaded."""

    @functools.wraps(method)
    def wrapper(self: Answerer, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with contextlib.suppress(VersionUnavailableError):
            self._update_version()
            return method(self, *args, **kwargs)
        self._update_version()
        return method(self, *args, **kwargs)

    return wrapper


class Answerer:
    """Runs inference on an export, which is loaded once.

    >>> answerer = Answerer("export")
    >>> video = answerer.watch("clip.mp4")
    >>> answerer.ask(video, ["who is singing?"])[0][0].answer

    Args:
        model: The export directory.
        server: TF Serving's address, for remote inference: `http://HOST:8501/v1/models/NAME` or
            `grpc://HOST:8500/NAME`. The newest version is used, unless the address ends in
            `/versions/N`. `model` is then needed only for an export of format 1.
        timeout: The server request timeout in seconds.
        lazy: Load a local export on first use or in `load_model`, rather than now.
    """

    def __init__(
        self,
        model: files.PathLike | None = None,
        *,
        server: str = "",
        timeout: float = 30.0,
        lazy: bool = False,
    ) -> None:
        if model is None and not server:
            raise MqlError("Pass --model with an export, or --server with TF Serving's address.")
        version_directory = "" if model is None else versions.find_newest_version(model)
        self._backend: Backend = (
            client.create_client(server, timeout)
            if server
            else LocalBackend(version_directory, lazy)
        )
        self._server, self._version = server, self._backend.update_version()
        local_manifest = ExportManifest.read(version_directory) if version_directory else None
        if local_manifest is None or (server and local_manifest.format_version > 1):
            self._set_manifest(self._fetch_manifest())
        else:
            self._set_manifest(local_manifest)

    def load_model(self, warm_up: bool = True) -> None:
        """Loads a local export, the parser and the question encoder. May overlap with `watch`.

        With `warm_up`, it also calls `serving_default`, whose first call is the slowest.
        """
        self._preprocessor.parse_queries([Query(VideoFeatures(np.zeros(0)), WARMUP_QUESTIONS)])
        self._preprocessor.load_question_encoder()
        if isinstance(self._backend, LocalBackend):
            self._backend.load_saved_model()
            if warm_up:
                inputs = create_warmup_inputs(self.manifest.get_input_specs(), question_count=1)
                self._backend.call_signature(manifest.ANSWER_SIGNATURE, inputs)

    def load_networks(self) -> None:
        """Loads everything that `watch` and `ask` need, including the backbone."""
        self.load_model()
        self.video_loader.load_networks()
        if isinstance(self._backend, LocalBackend) and self.can_explain:
            specs, choice_specs = self.manifest.get_input_specs(), self.manifest.get_choice_specs()
            self._backend.call_signature(manifest.EXPLAIN_SIGNATURE, create_warmup_inputs(specs, 1))
            if choice_specs:
                inputs = create_warmup_inputs(specs | choice_specs, 1)
                self._backend.call_signature(manifest.CHOOSE_SIGNATURE, inputs)

    def _fetch_manifest(self) -> ExportManifest:
        request = {"request": np.array([""], object)}
        outputs = self._backend.call_signature(manifest.DESCRIBE_SIGNATURE, request)
        return manifest.FORMAT.parse_content(json.loads(outputs["manifest"][0]), self._server)

    def _set_manifest(self, export_manifest: ExportManifest) -> None:
        self.manifest, self.origin = export_manifest, export_manifest.origin
        self.set_size: int = export_manifest.model_config.get("set_size", 1)
        self.blind: bool = export_manifest.model_config["blind"]
        self._preprocessor = Preprocessor(export_manifest)
        self.video_loader: VideoLoader = self._preprocessor.video_loader
        self.name, self.input_spec = export_manifest.model, self.video_loader.input_spec

    def _update_version(self) -> None:
        if (version := self._backend.update_version()) != self._version:
            self._set_manifest(self._fetch_manifest())
            self._version = version

    @_use_newest_version
    def watch(self, path: files.PathLike, span: TimeSpan = TimeSpan()) -> VideoFeatures:
        """Extracts a video's features as in training. A `.npy` file is loaded as features."""
        return self.video_loader.load_features(path, span)

    def extract_clips(self, clips: Iterable[Clip]) -> Iterator[VideoFeatures | MqlError]:
        """Yields each clip's features or error. It is faster than calling `watch` for each."""
        return self.video_loader.extract_clips(clips)

    def ask(
        self,
        video: VideoFeatures,
        questions: Sequence[str],
        top: int = 5,
        trees: Sequence[str] = (),
        choices: Sequence[Sequence[str]] = (),
    ) -> list[RankedAnswers]:
        """Returns each question's top answers. A multi-question model answers them jointly.

        Args:
            video: The result of `watch`.
            questions: Questions in English.
            top: The maximum number of answers per question.
            trees: For a tree model, one bracketed tree per question, overriding the parser.
            choices: Candidate answers, which may be any text: one list shared by all
                questions, or one list per question.
        """
        return self.ask_batch([Query(video, questions, trees, choices)], top)[0]

    @_use_newest_version
    def ask_batch(
        self, queries: Sequence[Query], top: int = 5, explain: bool = False
    ) -> list[list[RankedAnswers]]:
        """Returns the result of `ask` for each query. Queries do not affect each other's answers.

        With `explain`, each result has an `explanation`.
        """
        validate_top(top)
        if explain:
            self._validate_format_supports("explain its answers")
        parsed_queries = self._parse_queries(queries)
        results: dict[int, list[RankedAnswers]] = {}
        for indices in _group_queries(queries):
            batch = [parsed_queries[index] for index in indices]
            results |= dict(zip(indices, self._answer_batch(batch, top, explain), strict=True))
        return [results[index] for index in range(len(queries))]

    def find_question_errors(self, questions: Sequence[str]) -> list[str]:
        """Returns the reason that `ask` would reject each question, or an empty string."""
        results = question_validation.try_tokenize_questions(questions)
        errors = iter(self._find_vocabulary_errors([x for x in results if not isinstance(x, str)]))
        return [result if isinstance(result, str) else next(errors) for result in results]

    @_use_newest_version
    def request(
        self,
        video: VideoFeatures,
        questions: Sequence[str],
        trees: Sequence[str] = (),
        choices: Sequence[Sequence[str]] = (),
    ) -> Arrays:
        """Returns one video's inputs to `serving_default`, or to `choose` if `choices` is set."""
        queries = [Query(video, questions, trees, choices)]
        inputs = self._preprocessor.create_inputs(self._parse_queries(queries))
        return inputs | self._preprocessor.create_choice_inputs(queries) if choices else inputs

    def explain(
        self, video: VideoFeatures, questions: Sequence[str], trees: Sequence[str] = ()
    ) -> list[Explanation]:
        """Returns the attention weights of each answer, over the frames in `frame_indices`."""
        [results] = self.ask_batch([Query(video, questions, trees)], explain=True)
        return [result.explanation for result in results if result.explanation]

    @property
    def choice_embedder(self) -> AnswerEmbedder | None:
        """The cache of the choices' embeddings, if the model takes any."""
        is_used = "choice_embeddings" in self.manifest.get_choice_specs()
        return self._preprocessor.answer_embedder if is_used else None

    @property
    def can_explain(self) -> bool:
        return self.manifest.format_version > 1

    @property
    def frame_indices(self) -> np.ndarray:
        """The indices of the frames from `watch` that the model takes as input."""
        frame_count, input_count = self.origin.shape.frames, self.manifest.model_config["frames"]
        return sample_frame_indices(frame_count, input_count or frame_count)

    def get_frame_selection(self) -> tuple[int, np.ndarray]:
        """Returns how many frames are sampled from a video, and the indices of the model's."""
        sample_count, indices = self.video_loader.get_frame_selection()
        return sample_count, indices[self.frame_indices]

    def _parse_queries(self, queries: Sequence[Query]) -> list[ParsedQuery]:
        if any(query.choices for query in queries):
            self._validate_format_supports("score choices")
        parsed_queries = self._preprocessor.parse_queries(queries)
        errors = self._find_vocabulary_errors([row for x in parsed_queries for row in x.tokens])
        questions = [question for query in queries for question in query.questions]
        question_validation.raise_first_error(questions, errors)
        return parsed_queries

    def _find_vocabulary_errors(self, tokens: Sequence[Sequence[str]]) -> list[str]:
        known_tokens = set().union(*tokens)
        if known_tokens and (not self._server or self.manifest.format_version >= 3):
            words = np.array(sorted(known_tokens), object)
            outputs = self._backend.call_signature(manifest.LOOKUP_SIGNATURE, {"tokens": words})
            known_tokens = set(words[outputs["rows"] > 0])
        return [question_validation.find_vocabulary_error(row, known_tokens) for row in tokens]

    def _answer_batch(
        self, batch: Sequence[ParsedQuery], top: int, explain: bool
    ) -> Iterator[list[RankedAnswers]]:
        """Runs queries that all have choices, or that all have none."""
        inputs, outputs = self._preprocessor.create_inputs(batch), {}
        has_choices = bool(batch[0].query.choices)
        if explain or not has_choices:
            signature = manifest.EXPLAIN_SIGNATURE if explain else manifest.ANSWER_SIGNATURE
            outputs = self._backend.call_signature(signature, inputs)
        if has_choices:  # The `explain` signature cannot rank choices.
            inputs |= self._preprocessor.create_choice_inputs([x.query for x in batch])
            outputs |= self._backend.call_signature(manifest.CHOOSE_SIGNATURE, inputs)
        for video_index, query in enumerate(batch):
            threshold, results = self.manifest.get_threshold(len(query.tokens), has_choices), []
            for index in range(len(query.tokens)):
                row = {name: rows[video_index, index] for name, rows in outputs.items()}
                pairs = zip(row["answers"][:top], row["probabilities"][:top].tolist(), strict=True)
                answers = [Answer(str(text), probability) for text, probability in pairs if text]
                explanation = _create_explanation(query, index, row) if explain else None
                abstained = answers[0].probability < threshold
                results.append(RankedAnswers(answers, abstained, explanation))
            yield results

    def _validate_format_supports(self, operation: str) -> None:
        if self.manifest.format_version == 1:
            raise MqlError(f"Export format 1 is too old to {operation}. Run `mql export` again.")


def _group_queries(queries: Sequence[Query]) -> list[list[int]]:
    """Returns the query indices of each signature call. Sorting by size minimizes padding."""
    keys = [(bool(query.choices), len(query.questions)) for query in queries]
    groups: list[list[int]] = []
    for index in sorted(range(len(queries)), key=keys.__getitem__):
        has_choices, question_count = keys[index]
        max_size = min(_MAX_VIDEOS_PER_CALL, _MAX_PADDED_QUESTIONS_PER_CALL // question_count)
        if not groups or len(groups[-1]) >= max_size or keys[groups[-1][0]][0] != has_choices:
            groups.append([])
        groups[-1].append(index)
    return groups


def _create_explanation(query: ParsedQuery, index: int, outputs: Arrays) -> Explanation:
    """Converts the `explain` outputs of the question at `index`."""
    questions, parse = query.query.questions, query.parses[index] if query.parses else None
    companion_indices = outputs.get("companions", np.zeros(0))
    weights = outputs.get("companions_attention", np.full(len(companion_indices), None)).tolist()
    pairs = zip(companion_indices[1:], weights[1:], strict=False)
    companions = [(questions[i], weight) for i, weight in pairs if i >= 0]
    attention = outputs.get("frames_attention"), outputs.get("regions_attention")
    return Explanation(questions[index], query.tokens[index], parse, *attention, companions)
