"""The record schema (one video and its questions): serialization, parsing and TFDS features.

The keys are those that tensorflow-datasets uses for nested sequences, so it can read the shards.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mql_tf.config.features import ANSWER_FORM_COUNT


@dataclasses.dataclass(frozen=True)
class DataDimensions:
    """The dimensions of a dataset, which a model is built for."""

    frames: int
    feature_width: int
    regions: int
    word_width: int
    answers: int
    tower_width: int = 0  # The output dimension of the backbone's text tower; 0 without one.
    choices: int = 0  # The maximum per question; 0 if the questions are open-ended.
    state_width: int = 0  # The dimension of the question states; 0 without them.

    @property
    def answer_width(self) -> int:
        """The size of an answer or choice vector: its mean word vector, then its embedding."""
        return self.word_width + self.embedding_width

    @property
    def decoder_columns(self) -> slice:
        """The part of an answer or choice vector that BLIP-VQA's decoder state scores."""
        return slice(self.word_width + self.tower_width, None)

    @property
    def embedding_width(self) -> int:
        """The size of the text tower's embedding, and of `blip_answers`'s."""
        return self.tower_width + ANSWER_FORM_COUNT * self.state_width


@dataclasses.dataclass(frozen=True)
class QuestionRecord:
    id: str
    text: str
    type: str
    tree: str  # In bracketed notation, for display.
    tokens: Sequence[str]
    vectors: Sequence[bytes]  # One per token: float16 [word_width].
    visual: Sequence[bool]  # One per token.
    parents: Sequence[int]  # One per node; see `Tree.get_parent_indices`.
    answers: Sequence[str]  # All correct answers; empty if unlabeled.
    labels: Sequence[int]  # The answers' indices in the choices, or else in the vocabulary.
    similar: Sequence[int]  # The video's other questions, ranked by `companion_ranking.RULES`.
    varied: Sequence[int]
    choices: Sequence[str] = ()
    choice_vectors: Sequence[bytes] = ()  # One per choice: float16 [answer_width].
    # Each state is float16 [2, state_width]: with the video, then without it.
    word_states: Sequence[bytes] = ()  # One per token.
    answer_state: bytes = b""


_BYTES = tf.io.FixedLenFeature([], tf.string)
_TEXT_FIELDS = ("id", "text", "type", "tree")
_LIST_FIELDS = {
    "tokens": tf.string,
    "vectors": tf.string,
    "visual": tf.int64,
    "parents": tf.int64,
    "answers": tf.string,
    "labels": tf.int64,
    "similar": tf.int64,
    "varied": tf.int64,
}
_CHOICE_FIELDS = {"choices": tf.string, "choice_vectors": tf.string}
_STATE_FIELDS = {"word_states": tf.string}


def _get_list_fields(has_choices: bool, has_states: bool) -> dict[str, tf.DType]:
    choice_fields = _CHOICE_FIELDS if has_choices else {}
    return _LIST_FIELDS | choice_fields | (_STATE_FIELDS if has_states else {})


def _get_ragged_keys(name: str) -> tuple[str, str]:
    return f"questions/{name}/ragged_flat_values", f"questions/{name}/ragged_row_lengths_0"


def encode_video(video_id: str, frames: np.ndarray, questions: Sequence[QuestionRecord]) -> bytes:
    example = tf.train.Example()
    _add_feature(example, "video", tf.string, [video_id])
    _add_feature(example, "frames", tf.string, [frames.astype("<f2").tobytes()])
    has_choices, has_states = bool(questions[0].choices), bool(questions[0].answer_state)
    for name in (*_TEXT_FIELDS, "answer_state") if has_states else _TEXT_FIELDS:
        texts = (getattr(question, name) for question in questions)
        _add_feature(example, f"questions/{name}", tf.string, texts)
    for name, dtype in _get_list_fields(has_choices, has_states).items():
        rows = [getattr(question, name) for question in questions]
        values_key, lengths_key = _get_ragged_keys(name)
        _add_feature(example, values_key, dtype, (value for row in rows for value in row))
        _add_feature(example, lengths_key, tf.int64, map(len, rows))
    return bytes(example.SerializeToString(deterministic=True))


def encode_regions(video_id: str, regions: np.ndarray, boxes: np.ndarray) -> bytes:
    """Serializes regions as a separate record, so that models without regions skip them."""
    example = tf.train.Example()
    _add_feature(example, "video", tf.string, [video_id])
    _add_feature(example, "regions", tf.string, [regions.astype("<f2").tobytes()])
    _add_feature(example, "boxes", tf.string, [boxes.astype("<f4").tobytes()])
    return bytes(example.SerializeToString(deterministic=True))


def _add_feature(
    example: tf.train.Example, key: str, dtype: tf.DType, values: Iterable[Any]
) -> None:
    feature = example.features.feature[key]
    if dtype == tf.string:
        feature.bytes_list.value.extend([v.encode() if isinstance(v, str) else v for v in values])
    else:
        feature.int64_list.value.extend(list(map(int, values)))


def parse_questions(
    records: tf.Tensor, field_names: Iterable[str], dimensions: DataDimensions | None = None
) -> dict[str, Any]:
    """Parses `QuestionRecord` fields from `[videos]` records to `[videos, (questions), ...]`.

    With `dimensions`, also returns `frames`: float16 `[videos, frames, feature_width]`.
    """
    features: dict[str, Any] = {"frames": _BYTES} if dimensions else {}
    list_fields = _get_list_fields(has_choices=True, has_states=True)
    for name in field_names:
        if name not in list_fields:
            features[name] = tf.io.RaggedFeature(tf.string, f"questions/{name}")
        else:
            values_key, lengths_key = _get_ragged_keys(name)
            rows = [tf.io.RaggedFeature.RowLengths(lengths_key)]
            features[name] = tf.io.RaggedFeature(list_fields[name], values_key, rows)
    parsed_fields = dict(tf.io.parse_example(records, features))
    if dimensions:
        frames_shape = dimensions.frames, dimensions.feature_width
        parsed_fields["frames"] = decode_float16(parsed_fields["frames"], *frames_shape)
    return parsed_fields


def parse_regions(records: tf.Tensor, dimensions: DataDimensions) -> tf.Tensor:
    """Parses `[videos]` records to float16 `[videos, frames, regions, feature_width]`."""
    raw_bytes = tf.io.parse_example(records, {"regions": _BYTES})["regions"]
    return decode_float16(
        raw_bytes, dimensions.frames, dimensions.regions, dimensions.feature_width
    )


def decode_float16(raw_bytes: tf.Tensor, *sizes: int) -> tf.Tensor:
    return tf.reshape(tf.io.decode_raw(raw_bytes, tf.float16), [-1, *sizes])


def create_tfds_features(dimensions: DataDimensions) -> tuple[Any, Any]:
    """Returns the TFDS feature specifications of video records and region records."""
    import tensorflow_datasets as tfds  # Imported lazily: only `mql build` uses TFDS.

    def create_tensor_feature(*sizes: int, dtype: type = np.float16) -> Any:
        return tfds.features.Tensor(shape=sizes, dtype=dtype, encoding="bytes")

    overrides = {"vectors": create_tensor_feature(dimensions.word_width), "visual": np.bool_}
    overrides["choice_vectors"] = create_tensor_feature(dimensions.answer_width)
    overrides["word_states"] = create_tensor_feature(2, dimensions.state_width)
    list_fields = _get_list_fields(bool(dimensions.choices), bool(dimensions.state_width))
    list_features = {
        name: tfds.features.Sequence(
            overrides.get(name, tfds.features.Text() if dtype == tf.string else np.int64)
        )
        for name, dtype in list_fields.items()
    }
    text_features = {name: tfds.features.Text() for name in _TEXT_FIELDS}
    if dimensions.state_width:
        text_features["answer_state"] = create_tensor_feature(2, dimensions.state_width)
    video_features = {
        "video": tfds.features.Text(),
        "frames": create_tensor_feature(dimensions.frames, dimensions.feature_width),
        "questions": tfds.features.Sequence(text_features | list_features),
    }
    grid_shape = dimensions.frames, dimensions.regions
    region_features = {
        "video": tfds.features.Text(),
        "regions": create_tensor_feature(*grid_shape, dimensions.feature_width),
        "boxes": create_tensor_feature(*grid_shape, 4, dtype=np.float32),
    }
    return tfds.features.FeaturesDict(video_features), tfds.features.FeaturesDict(region_features)
