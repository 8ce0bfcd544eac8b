"""Answers questions with BLIP-VQA, which needs no training."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from mql_tf.config.features import DEFAULT_BLIP_FRAME_COUNT
from mql_tf.config.limits import MAX_BLIP_FRAMES_PER_VIDEO
from mql_tf.errors import MqlError
from mql_tf.features import extractor
from mql_tf.features.extractor import VideoFeatures
from mql_tf.features.question_states import QuestionEncoder
from mql_tf.io import files
from mql_tf.pretrained import blip
from mql_tf.runtime import hardware
from mql_tf.serving import arguments
from mql_tf.serving.arguments import Answer, Query, RankedAnswers
from mql_tf.text.questions import find_vocabulary_error, raise_first_error, try_tokenize_questions
from mql_tf.video import decoding
from mql_tf.video.clip import Clip, TimeSpan

MAX_TOP = 100
MAX_QUESTION_TOKENS, MAX_CHOICE_TOKENS, _MAX_ANSWER_TOKENS = 256, 64, 20
_TOKENS_PER_BATCH, _ANSWERS_PER_BATCH = 1024, 128


class ZeroShotAnswerer:
    """Answers like `Answerer`, with a pretrained model in place of an export.

    Args:
        frames: The number of evenly spaced frames that represent a video.
        precision: `auto`, `float32` or `bfloat16`.
    """

    name, can_explain, choice_embedder = "BLIP-VQA, zero-shot", False, None

    def __init__(self, frames: int = DEFAULT_BLIP_FRAME_COUNT, precision: str = "auto") -> None:
        if not 1 <= frames <= MAX_BLIP_FRAMES_PER_VIDEO:
            raise MqlError(f"frames must be from 1 to {MAX_BLIP_FRAMES_PER_VIDEO}. Got {frames}.")
        self._frame_count, self._dtype = frames, hardware.resolve_compute_dtype(precision)
        self._question_encoder = QuestionEncoder(precision)
        self.input_spec = f"{self.name}, {frames} frames"

    @property
    def _network(self) -> blip.BlipText:
        return self._question_encoder.network

    @functools.cached_property
    def _compute_patches(self) -> Callable[[tf.Tensor], tf.Tensor]:
        function = blip.BlipVision(self._dtype).compute_patches
        return extractor.trace_image_function(function, blip.IMAGE_SIZE)

    def load_networks(self) -> None:
        _ = self._network, self._compute_patches

    def get_frame_selection(self) -> tuple[int, np.ndarray]:
        return self._frame_count, np.arange(self._frame_count)

    def watch(self, path: files.PathLike, span: TimeSpan = TimeSpan()) -> VideoFeatures:
        """Encodes a video, an image or a frame directory once, for any number of questions."""
        if arguments.is_feature_file(path):
            raise MqlError(f"{path} has features, which need --model. Pass the video file.")
        arguments.validate_video_path(path)
        images = decoding.read_frames(Clip(str(path), span), self._frame_count, blip.IMAGE_SIZE)
        return self.encode_images(images)

    def extract_clips(self, clips: Iterable[Clip]) -> Iterator[VideoFeatures | MqlError]:
        for clip in clips:
            try:
                yield self.watch(clip.path, clip.span)
            except MqlError as error:
                yield MqlError(str(error))

    def encode_images(self, images: np.ndarray) -> VideoFeatures:
        """Encodes uint8 RGB `[frames, 384, 384, 3]`. The result has only `patches`."""
        if (images == images[0]).all():  # Repeated keys leave attention unchanged.
            images = images[:1]
        patches = self._compute_patches(images).numpy()
        return VideoFeatures(np.zeros((len(images), 0), np.float16), patches=patches)

    def ask(
        self,
        video: VideoFeatures,
        questions: Sequence[str],
        top: int = 5,
        *,
        choices: Sequence[Sequence[str]] = (),
    ) -> list[RankedAnswers]:
        """Returns up to `top` answers per question, with their uncalibrated probabilities.

        Without `choices`, the first answer is the greedy one, and the others start with the next
        most probable tokens. With `choices`, they are ranked by likelihood.
        """
        choice_lists = validate_arguments(questions, top, choices)
        raise_first_error(questions, self.find_question_errors(questions))
        ids = self._tokenize_texts(questions, "question", MAX_QUESTION_TOKENS)
        video_memory = self._question_encoder.get_video_memory(video.patches)
        answer_count = max(map(len, choice_lists), default=min(top, MAX_TOP))
        batch_size = min(_TOKENS_PER_BATCH // ids.shape[1], _ANSWERS_PER_BATCH // answer_count)
        results = []
        for start in range(0, len(questions), batch_size):
            batch = slice(start, start + batch_size)
            memory = self._network.encode_questions(video_memory, ids[batch])
            if choice_lists:
                results += self._rank_choices(memory, choice_lists[batch])
            else:
                results += self._generate_answers(memory, answer_count)
        return [RankedAnswers(answers[:top]) for answers in results]

    def ask_batch(
        self, queries: Sequence[Query], top: int = 5, explain: bool = False
    ) -> list[list[RankedAnswers]]:
        """Returns the result of `ask` for each query. The results have no explanations."""
        return [self.ask(x.video, x.questions, top, choices=x.choices) for x in queries]

    def find_question_errors(self, questions: Sequence[str]) -> list[str]:
        """Returns the reason that `ask` would reject each question, or an empty string."""
        errors = _find_text_errors(questions)
        texts = ["" if error else text for text, error in zip(questions, errors, strict=True)]
        unknown_id = self._network.vocabulary.index("[UNK]")
        for index, ids in enumerate(self._network.tokenizer(tf.constant(texts)).numpy()):
            if (length := (ids >= 0).sum() - 2) > MAX_QUESTION_TOKENS:
                errors[index] = f"it has more than {MAX_QUESTION_TOKENS} wordpieces"
            elif 2 * (ids == unknown_id).sum() > length:
                errors[index] = "most of its words are unknown"
        return errors

    def _tokenize_texts(self, texts: Sequence[str], noun: str, max_length: int) -> np.ndarray:
        ids: np.ndarray = self._network.tokenizer(tf.constant(list(texts))).numpy()
        if ids.shape[1] - 2 > max_length:
            raise MqlError(f"A {noun} has more than {max_length} wordpieces, which is the limit.")
        return ids

    @functools.cached_property
    def _first_token_penalties(self) -> np.ndarray:
        """Excludes continuations, such as `##ing`, and special tokens from an answer's start."""
        tokens = self._network.vocabulary
        return np.array([-np.inf if t.startswith(("##", "[")) else 0 for t in tokens], np.float32)

    def _generate_answers(self, questions: blip.Memory, answer_count: int) -> list[list[Answer]]:
        predict_tokens, end_id = self._network.predict_tokens, self._network.tokenizer.sep_id
        ids = np.full((len(questions.padding_mask), 1), blip.BOS_ID)
        log_p = predict_tokens(questions, ids, ids >= 0) + self._first_token_penalties
        first_tokens = tf.math.top_k(log_p, answer_count)
        log_likelihoods = first_tokens.values.numpy().ravel()
        ids = np.hstack([ids.repeat(answer_count, 0), first_tokens.indices.numpy().reshape(-1, 1)])
        for _ in range(_MAX_ANSWER_TOKENS - 1):
            is_active = ids[:, -1] != end_id
            if not is_active.any():
                break
            is_last = is_active[:, None] & (np.arange(ids.shape[1]) == ids.shape[1] - 1)
            log_p = predict_tokens(
                questions, np.where(is_active[:, None], ids, -1), is_last
            ).numpy()
            ids = np.pad(ids, [(0, 0), (0, 1)], constant_values=end_id)
            ids[is_active, -1] = log_p.argmax(1)
            log_likelihoods[is_active] += log_p.max(1)
        vocabulary = self._network.vocabulary
        texts = (join_wordpieces([vocabulary[i] for i in row[1:] if i != end_id]) for row in ids)
        answers = map(Answer, texts, np.exp(log_likelihoods).tolist(), strict=True)
        return [
            [greedy_answer, *_sort_answers(others)]
            for greedy_answer, *others in itertools.batched(answers, answer_count, strict=True)
        ]

    def _rank_choices(
        self, questions: blip.Memory, choice_lists: Sequence[Sequence[str]]
    ) -> list[list[Answer]]:
        choice_count = max(map(len, choice_lists))
        texts = [text for row in choice_lists for text in (*row, *[""] * (choice_count - len(row)))]
        ids = self._tokenize_texts(texts, "choice", MAX_CHOICE_TOKENS)
        ids[:, 0] = blip.BOS_ID
        has_target = ids[:, 1:] >= 0
        log_p = self._network.predict_tokens(
            questions, np.where(has_target, ids[:, :-1], -1), has_target
        )
        token_scores = np.zeros(has_target.shape)
        token_scores[has_target] = tf.gather(log_p, ids[:, 1:][has_target], batch_dims=1)
        results = []
        for row, scores in zip(
            choice_lists, token_scores.sum(1).reshape(len(choice_lists), -1), strict=True
        ):
            probabilities = tf.nn.softmax(scores[: len(row)]).numpy().tolist()
            results.append(_sort_answers(list(map(Answer, row, probabilities, strict=True))))
        return results


def validate_arguments(
    questions: Sequence[str], top: int, choices: Sequence[Sequence[str]]
) -> list[tuple[str, ...]]:
    """Validates what needs no model, and returns each question's choices, if there are any."""
    arguments.validate_top(top)
    arguments.validate_question_count(questions)
    raise_first_error(questions, _find_text_errors(questions))
    return arguments.validate_choices(choices, len(questions)) if choices else []


def _find_text_errors(questions: Sequence[str]) -> list[str]:
    results = try_tokenize_questions(questions)
    return [x if isinstance(x, str) else find_vocabulary_error(x, known_tokens=x) for x in results]


def join_wordpieces(wordpieces: Sequence[str]) -> str:
    return re.sub(r" ##| (?=[.,?!])|(?<=') (?=\w)| (?=' \w)", "", " ".join(wordpieces))


def _sort_answers(answers: list[Answer]) -> list[Answer]:
    return sorted(answers, key=lambda answer: answer.probability, reverse=True)
