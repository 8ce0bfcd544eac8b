"""A bounded, deterministic sample of the training split, for adapting non-trainable weights."""

import collections
import dataclasses
import math

import numpy as np
import tensorflow as tf

from mql_tf.config.limits import MAX_QUESTIONS_PER_VIDEO
from mql_tf.data import schema
from mql_tf.data.chunks import ChunkLocator
from mql_tf.data.dataset import Dataset
from mql_tf.data.records import RecordReader
from mql_tf.data.shard import ShardFile

_MAX_VIDEOS, _MAX_FRAMES, _VIDEOS_PER_BATCH = 1024, 3072, 32
_MAX_STATES = 8192


@dataclasses.dataclass(frozen=True)
class TrainingSample:
    frames: np.ndarray  # float16 [frames, feature_width]
    visual_word_counts: collections.Counter[bytes]  # Keyed by float16 word vector.
    word_width: int
    answer_vectors: np.ndarray  # [answers, answer_width]
    word_states: np.ndarray  # float16 [tokens, 2, state_width]

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> TrainingSample:
        dimensions, reader = dataset.origin.shape, RecordReader(dataset, "train")
        locator = ChunkLocator(dataset, "train", reader, MAX_QUESTIONS_PER_VIDEO)  # One per video.
        rng = np.random.default_rng(0)
        video_indices = np.sort(rng.permutation(locator.chunk_count)[:_MAX_VIDEOS])
        frames_per_video = min(dimensions.frames, _MAX_FRAMES // len(video_indices))
        states_per_batch = _MAX_STATES // math.ceil(len(video_indices) / _VIDEOS_PER_BATCH)
        state_fields = ["word_states"] if dimensions.state_width else []

        @tf.autograph.experimental.do_not_convert
        def load_batch(video_indices: tf.Tensor) -> tuple[tf.Tensor, ...]:
            locations = locator.locate_chunks(video_indices)
            serialized_records = reader.read_records(
                ShardFile.RECORDS, locations.shard_indices, locations.offsets
            )
            names = ["vectors", "visual", *state_fields]
            fields = schema.parse_questions(serialized_records, names, dimensions)
            vectors, visual_mask = fields["vectors"].flat_values, fields["visual"].flat_values
            states = (fields[name].flat_values for name in state_fields)
            return fields["frames"], tf.boolean_mask(vectors, visual_mask > 0), *states

        frames, word_counts = [], collections.Counter[bytes]()
        states: list[bytes] = []
        batches = tf.data.Dataset.from_tensor_slices(video_indices).batch(_VIDEOS_PER_BATCH)
        with dataset.report_read_errors():
            for batch_frames, vectors, *batch_states in batches.map(load_batch).as_numpy_iterator():
                for video_frames in batch_frames:
                    frames.append(rng.choice(video_frames, frames_per_video, replace=False))
                word_counts.update(vectors)
                for rows in batch_states:
                    states.extend(rng.permutation(rows)[:states_per_batch])
        answer_vectors = dataset.read_answer_vectors()
        state_shape = len(states), 2, dimensions.state_width
        word_states = np.frombuffer(b"".join(states), "<f2").reshape(state_shape)
        return cls(
            np.concatenate(frames), word_counts, dimensions.word_width, answer_vectors, word_states
        )

    def get_frequent_visual_words(self, count: int) -> np.ndarray:
        """Returns the vectors of up to `count` in-vocabulary words, `[words, word_width]`."""
        ranked_counts = self.visual_word_counts.most_common()
        known_vectors = [vector for vector, _ in ranked_counts if any(vector)]
        return np.frombuffer(b"".join(known_vectors[:count]), "<f2").reshape(-1, self.word_width)
