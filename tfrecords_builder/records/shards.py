"""Serializes videos and their annotations to TFRecord shards."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

import mql_tf
from mql_tf.config.limits import MAX_QUESTIONS_PER_SET
from mql_tf.data import schema
from mql_tf.data.dataset import TFDS_NAME
from mql_tf.data.metadata import DatasetMetadata
from mql_tf.data.shard import Shard, ShardFile, finalize_shard
from mql_tf.data.shard_index import FRAMING_BYTES, ShardIndex
from mql_tf.features.question_states import QuestionEncoder
from mql_tf.features.store import FeatureStore
from mql_tf.io import files, manifests
from mql_tf.pretrained import sentence_encoder
from mql_tf.text.answers import AnswerEmbedder
from mql_tf.text.companion_ranking import rank_companions_per_video
from mql_tf.text.parsing import parser
from mql_tf.text.word_vectors import WordVectors
from tfrecords_builder.annotations.annotation import Split, flatten_splits
from tfrecords_builder.records.vocabulary import infer_question_type

# One completion marker per shard, deleted when the dataset is committed.
_MARKER_DIRECTORY = ".completion-markers"
_QUESTIONS_PER_SHARD = 8192  # Bounds a shard writer's memory and the size of an index.
# A shard is the unit of resumption, and states take about a minute per 1,000 questions on a CPU.
_QUESTIONS_PER_SHARD_WITH_STATES = 1024
_FEATURE_BYTES_PER_SHARD = 2**28
# Every task holds a list of the shards, so large features make shards larger beyond this count.
_MAX_SHARDS_BY_FEATURE_BYTES = 1024


def plan_shards(
    split_name: str, split: Split, dimensions: schema.DataDimensions
) -> dict[str, Split]:
    """Returns the videos of each shard, keyed by the shard's file name."""
    video_bytes = 2 * dimensions.frames * max(1, dimensions.regions) * dimensions.feature_width
    videos_per_shard = max(
        _FEATURE_BYTES_PER_SHARD / video_bytes, len(split) / _MAX_SHARDS_BY_FEATURE_BYTES
    )
    groups: list[Split] = []
    max_questions = _QUESTIONS_PER_SHARD
    if dimensions.state_width:
        max_questions = _QUESTIONS_PER_SHARD_WITH_STATES
    question_count = max_questions
    for video, annotations in split.items():
        if question_count >= max_questions or len(groups[-1]) >= videos_per_shard:
            groups.append({})
            question_count = 0
        groups[-1][video] = annotations
        question_count += len(annotations)
    return {
        f"{TFDS_NAME}-{split_name}.tfrecord-{index:05}-of-{len(groups):05}": group
        for index, group in enumerate(groups)
    }


@dataclasses.dataclass(frozen=True)
class ShardSpec:
    name: str
    videos: Split
    checksums: list[str]  # One feature checksum per video.


@dataclasses.dataclass(frozen=True)
class ShardWriter:
    output_directory: str
    metadata: DatasetMetadata
    store: FeatureStore
    vectors: WordVectors  # Covers every word in the questions, answers and choices.
    answer_embedder: AnswerEmbedder
    question_encoder: QuestionEncoder

    def compute_answer_vectors(self, texts: Sequence[str]) -> np.ndarray:
        """Embeds answers or choices as float16 `[texts, answer_width]`."""
        phrase_vectors = self.vectors.embed_phrases(texts)
        return np.hstack([phrase_vectors, self.answer_embedder.embed_texts(texts)])

    def write_shards(self, specs: Sequence[ShardSpec]) -> Iterator[dict[str, Any]]:
        """Yields each `Shard` as a dict. Reuses an interrupted build's shard with equal inputs."""
        for spec in specs:
            path = files.join_path(self.output_directory, _MARKER_DIRECTORY, f"{spec.name}.json")
            inputs = [repr(self.metadata), repr(spec), self.question_encoder.precision]
            input_hash = files.hash_json([mql_tf.__version__, *inputs])
            marker = files.read_json(path) if files.gfile.exists(path) else {}
            if marker.get("input_hash") != input_hash or not self._is_complete(
                manifests.parse_json(marker["shard"], Shard, path)
            ):
                files.remove_path(path)
                shard = self._write_shard(spec)
                marker = {"input_hash": input_hash, "shard": dataclasses.asdict(shard)}
                files.write_json(path, marker, indent=None)
            yield marker["shard"]

    def _get_paths(self, name: str) -> dict[ShardFile, str]:
        return {file: file.get_path(self.output_directory, name) for file in ShardFile}

    def _is_complete(self, shard: Shard) -> bool:
        paths = self._get_paths(shard.name)
        return (
            all(files.gfile.exists(paths[file]) for file in shard.file_sizes)
            and files.hash_file(paths[ShardFile.RECORDS]) == shard.sha256
            and files.hash_file(paths[ShardFile.INDEX]) == shard.index_sha256
        )

    def _write_shard(self, spec: ShardSpec) -> Shard:
        videos, shape, paths = spec.videos, self.metadata.shape, self._get_paths(spec.name)
        # Each record's start, then the file size.
        offsets, region_offsets = [0], [0] if shape.regions else [0] * (len(videos) + 1)
        with contextlib.ExitStack() as stack:
            write_record = stack.enter_context(_open_writer(paths[ShardFile.RECORDS], offsets))
            if shape.regions:
                regions_path = paths[ShardFile.REGIONS]
                write_regions = stack.enter_context(_open_writer(regions_path, region_offsets))
            rows = zip(videos, spec.checksums, self._create_question_records(videos), strict=True)
            for video, checksum, questions in rows:
                features = self.store.read_features(video, shape.frames, shape.regions, checksum)
                if features.patches is not None:
                    questions = self._add_states(questions, features.patches)
                write_record(schema.encode_video(video, features.frames, questions))
                if features.regions is not None and features.boxes is not None:
                    write_regions(schema.encode_regions(video, features.regions, features.boxes))
        question_counts = [len(annotations) for annotations in videos.values()]
        index = ShardIndex(list(videos), question_counts, offsets[:-1], region_offsets[:-1])
        return finalize_shard(
            self.output_directory, spec.name, index, offsets[-1], region_offsets[-1]
        )

    def _add_states(
        self, questions: list[schema.QuestionRecord], patches: np.ndarray
    ) -> list[schema.QuestionRecord]:
        encoder, tokens = self.question_encoder, [question.tokens for question in questions]
        variants = (
            encoder.encode_questions(encoder.encode_video(x), tokens) for x in (patches, None)
        )
        return [
            dataclasses.replace(
                question,
                word_states=[x.tobytes() for x in np.stack([states.words, blind_states.words], 1)],
                answer_state=np.stack([states.answer, blind_states.answer]).tobytes(),
            )
            for question, states, blind_states in zip(questions, *variants, strict=True)
        ]

    def _create_question_records(self, videos: Split) -> Iterator[list[schema.QuestionRecord]]:
        tokens = [row.tokens for row in flatten_splits(videos)]
        # Ranking requires at least two companion questions.
        rankable_tokens = [row.tokens for rows in videos.values() if len(rows) > 2 for row in rows]
        with ThreadPoolExecutor(1) as pool:  # The parser uses only one core.
            future = (
                pool.submit(sentence_encoder.embed_questions, rankable_tokens)
                if rankable_tokens
                else None
            )
            parse_list = parser.parse_questions(tokens, self.metadata.concreteness)
            parses = dict(zip(tokens, parse_list, strict=True))
        embeddings = dict(zip(rankable_tokens, future.result(), strict=True)) if future else {}
        texts = sorted({text for row in flatten_splits(videos) for text in row.choices})
        choices = dict(zip(texts, self.compute_answer_vectors(texts), strict=True)) if texts else {}
        labels = {answer: label for label, answer in enumerate(self.metadata.answers)}
        embeddings_per_video = [
            np.stack([embeddings[row.tokens] if len(rows) > 2 else np.ones(1) for row in rows])
            for rows in videos.values()
        ]
        rankings = rank_companions_per_video(embeddings_per_video, MAX_QUESTIONS_PER_SET - 1)
        for rows, rule_rankings in zip(videos.values(), rankings, strict=True):
            yield [
                schema.QuestionRecord(
                    id=row.id,
                    text=row.question,
                    type=row.type or infer_question_type(row.tokens),
                    tree=(row.tree or parses[row.tokens].tree).to_bracketed(),
                    tokens=row.tokens,
                    vectors=[vector.tobytes() for vector in self.vectors.embed_tokens(row.tokens)],
                    visual=parses[row.tokens].visual_mask,
                    parents=(row.tree or parses[row.tokens].tree).get_parent_indices(),
                    answers=row.answers,
                    labels=[row.choices.index(answer) for answer in row.answers]
                    if row.choices
                    else [labels[answer] for answer in row.answers if answer in labels],
                    similar=similar_ranking,
                    varied=varied_ranking,
                    choices=row.choices,
                    choice_vectors=[choices[text].tobytes() for text in row.choices],
                )
                for row, similar_ranking, varied_ranking in zip(rows, *rule_rankings, strict=True)
            ]


@contextlib.contextmanager
def _open_writer(path: str, offsets: list[int]) -> Iterator[Callable[[bytes], None]]:
    """Yields a function that writes a record and appends its end offset to `offsets`."""
    with files.replace_atomically(path) as temp_path, tf.io.TFRecordWriter(temp_path) as writer:

        def write_record(record: bytes) -> None:
            writer.write(record)
            offsets.append(offsets[-1] + len(record) + FRAMING_BYTES)

        yield write_record
