"""Batches as a pure function of the step number.

A video's questions are split into chunks, an epoch is a permutation of all chunks, and a batch is
a slice of that permutation. Records are read by byte offset. The shuffle is therefore uniform and
needs no buffer, a run resumes at any step in constant time, and workers read disjoint data.
The offsets are read from the shards' indexes, so a traced graph has no per-video constants.
"""

import copy
import dataclasses
import math

import tensorflow as tf

from mql_tf.data import question_sets, schema
from mql_tf.data.batch import Batch, Inputs, Targets
from mql_tf.data.chunks import ChunkLocations, ChunkLocator
from mql_tf.data.dataset import Dataset
from mql_tf.data.layout.buckets import BatchLimits, Buckets
from mql_tf.data.records import RecordReader
from mql_tf.data.shard import ShardFile

_BUCKET_SAMPLE_BATCHES = 32


@dataclasses.dataclass(frozen=True)
class BatchingConfig:
    sets_per_batch: int  # On average; a set is one question for single-question models.
    questions_per_video: int  # The maximum per chunk, rounded down to a multiple of the set size.
    batch_scale: int = 1  # Divides the steps per epoch, and so multiplies the batch size.
    set_size: int = 1
    use_regions: bool = False
    use_states: bool = False
    use_trees: bool = False  # Whether the layout includes a `TreeSchedule`.
    seed: int | None = None  # Set for training: shuffles, and makes every set member a target.
    separation: float = 0.0  # See `question_sets.create_training_sets`.
    companion_rule: str = "similar"  # One of `companion_ranking.RULES`.
    single_question: bool = False  # Evaluate without companion questions.
    excluded_videos: frozenset[str] = frozenset()  # By video id.
    vocabulary: tuple[str, ...] = ()  # The model's answer vocabulary; empty if the dataset's.


class InputPipeline:
    """Holds no tensors or resources, so that its graphs run on any cluster task."""

    def __init__(self, dataset: Dataset, split: str, config: BatchingConfig) -> None:
        self._dimensions, self._config = dataset.origin.shape, config
        self._records = RecordReader(dataset, split, config.use_regions)
        targets_per_set = 1 if config.seed is None else config.set_size
        sets_per_video = max(1, config.questions_per_video // targets_per_set)
        self._sets_per_chunk = min(sets_per_video, config.sets_per_batch)
        self._questions_per_chunk = self._sets_per_chunk * targets_per_set
        self._buckets: Buckets | None = None
        self._locator = ChunkLocator(
            dataset, split, self._records, self._questions_per_chunk, config.excluded_videos
        )

        self.question_count = self._locator.count_groups(1)
        chunk_count = self._locator.chunk_count
        set_count = self._locator.count_groups(targets_per_set)
        chunks_per_batch = round(config.sets_per_batch * chunk_count / set_count)
        self.videos_per_batch = min(max(chunks_per_batch, 1), chunk_count)
        self.steps_per_epoch = math.ceil(chunk_count / self.videos_per_batch)
        if config.batch_scale > 1:  # Equal batches: with few steps, a small last one adds noise.
            step_count = math.ceil(self.steps_per_epoch / config.batch_scale)
            self.videos_per_batch = math.ceil(chunk_count / step_count)
            self.steps_per_epoch = math.ceil(chunk_count / self.videos_per_batch)

    def with_buckets(self, shard_count: int) -> InputPipeline:
        """Returns a training pipeline that pads its batches to a few shapes.

        The shapes are fitted to one of `shard_count` shards of a batch, and cover any other size.
        """
        sampler, padded_pipeline = copy.copy(self), copy.copy(self)
        sampler._config = dataclasses.replace(
            self._config, use_regions=False, use_states=False, use_trees=False
        )
        batches = sampler.create_dataset(0, _BUCKET_SAMPLE_BATCHES, range(1), shard_count)
        limits = BatchLimits(
            videos=math.ceil(self.videos_per_batch / shard_count),
            questions_per_video=self._questions_per_chunk,
            sets_per_video=self._questions_per_chunk
            if self._config.separation
            else self._sets_per_chunk,
            choices_per_question=self._dimensions.choices,
        )
        padded_pipeline._buckets = Buckets.from_batches(batches, limits)
        return padded_pipeline

    def load_batch(
        self, step: tf.Tensor, shard_index: int | tf.Tensor = 0, shard_count: int | tf.Tensor = 1
    ) -> Batch:
        """Loads one of `shard_count` disjoint shards of the batch for a global `step`."""
        with tf.device("CPU:0"):
            epoch, epoch_step = step // self.steps_per_epoch, step % self.steps_per_epoch
            chunk_count = tf.constant(self._locator.chunk_count, tf.int64)
            offset = epoch_step * self.videos_per_batch
            batch_indices = tf.range(self.videos_per_batch, dtype=tf.int64) + offset
            batch_indices = tf.boolean_mask(batch_indices, batch_indices < chunk_count)
            start, stride = tf.cast(shard_index, tf.int32), tf.cast(shard_count, tf.int32)
            shard_indices = batch_indices[start::stride]
            # A replica with an empty shard must still run the step, so it gets a zero-weight chunk.
            is_active = tf.size(shard_indices) > 0
            indices = tf.concat([shard_indices, batch_indices[: tf.cast(~is_active, tf.int32)]], 0)
            if self._config.seed is not None and self._locator.chunk_count > 1:
                seed = self._derive_seed(epoch, -1)
                indices = tf.random.experimental.index_shuffle(indices, seed, chunk_count - 1)
            batch = self._load_chunks(epoch, self._locator.locate_chunks(indices), is_active)
            if self._buckets is None:
                return batch[0].with_layout(self._config.use_trees), batch[1]
            return self._buckets.pad_batch(batch, self._config.use_trees)

    def create_dataset(
        self,
        start_step: int = 0,
        stop_step: int | None = None,
        shard_indices: range = range(1),
        shard_count: int = 1,
    ) -> tf.data.Dataset:
        """Returns the `shard_indices` shards of each step; by default, to the end of epoch 0."""
        stop_step = self.steps_per_epoch if stop_step is None else stop_step
        shards_per_step = len(shard_indices)

        @tf.autograph.experimental.do_not_convert
        def load_element(index: tf.Tensor) -> Batch:
            shard_index = shard_indices.start + index % shards_per_step
            return self.load_batch(index // shards_per_step, shard_index, shard_count)

        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        indices = tf.data.Dataset.range(start_step * shards_per_step, stop_step * shards_per_step)
        return indices.map(load_element, num_parallel_calls=2).prefetch(1).with_options(options)

    def _derive_seed(self, epoch: tf.Tensor, stream_id: int | tf.Tensor) -> tf.Tensor:
        seed = tf.stack([tf.constant(self._config.seed, tf.int64), epoch])
        return tf.random.fold_in(seed, tf.cast(stream_id, tf.int64), alg="philox")

    def _select_chunk_sets(
        self, epoch: tf.Tensor, chunk: tf.Tensor, rankings: tf.Tensor
    ) -> question_sets.QuestionSets:
        """Returns the sets of one chunk.

        `chunk` is its video's index in the split and its own index in that video. `rankings` is
        the video's `[questions, ranked]`.
        """
        config, question_count = self._config, tf.shape(rankings)[0]
        start, stop = chunk[1] * self._sets_per_chunk, (chunk[1] + 1) * self._sets_per_chunk
        if config.seed is None:
            rankings = rankings[:, :0] if config.single_question else rankings
            target_indices = tf.range(question_count)[start:stop]
            return question_sets.create_inference_sets(target_indices, rankings, config.set_size)
        seed = self._derive_seed(epoch, chunk[0])  # Independent of the chunk index.
        permutation = _sample_permutation(question_count, seed)
        sets = question_sets.partition_questions(permutation, rankings, config.set_size, stop)
        seed = tf.random.fold_in(seed, tf.cast(chunk[1], tf.int64), alg="philox")
        return question_sets.create_training_sets(sets[start:], config.separation, seed)

    def _select_batch_sets(
        self, epoch: tf.Tensor, chunks: tf.Tensor, rankings: tf.RaggedTensor
    ) -> tuple[question_sets.QuestionSets, tf.Tensor]:
        """Returns the sets of all chunks, and each set's chunk index."""

        def append_chunk(row: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple:
            start, stop = rankings.row_splits[row], rankings.row_splits[row + 1]
            row_splits = rankings.values.row_splits
            ranking = rankings.flat_values[row_splits[start] : row_splits[stop]]
            ranking = tf.reshape(ranking, [stop - start, tf.size(ranking) // (stop - start)])
            selected_sets = self._select_chunk_sets(epoch, chunks[row], tf.cast(ranking, tf.int32))
            tensors = (*selected_sets, tf.fill(tf.shape(selected_sets.weights), row))
            return row + 1, [array.write(row, x) for array, x in zip(arrays, tensors, strict=True)]

        size, shape = tf.shape(chunks)[0], [None, self._config.set_size]
        specs = [(tf.int32, shape), (tf.bool, shape), (tf.float32, [None]), (tf.int32, [None])]
        arrays = [tf.TensorArray(t, size, infer_shape=False, element_shape=s) for t, s in specs]
        _, arrays = tf.while_loop(lambda row, _: row < size, append_chunk, (0, arrays))
        *selected_sets, chunk_indices = (
            tf.ensure_shape(array.concat(), shape)
            for array, (_, shape) in zip(arrays, specs, strict=True)
        )
        return question_sets.QuestionSets(*selected_sets), chunk_indices

    def _load_chunks(
        self, epoch: tf.Tensor, locations: ChunkLocations, is_active: tf.Tensor
    ) -> Batch:
        dimensions, rule = self._dimensions, self._config.companion_rule
        chunks = tf.cast(tf.stack([locations.video_indices, locations.chunk_indices], 1), tf.int32)
        records = self._records.read_records(
            ShardFile.RECORDS, locations.shard_indices, locations.offsets
        )
        field_names = ["vectors", "visual", "parents", "labels", rule]
        if dimensions.choices:
            field_names.append("choice_vectors")
        if self._config.use_states:
            field_names += ["word_states", "answer_state"]
        remap_labels = bool(self._config.vocabulary) and not dimensions.choices
        if remap_labels:
            field_names.append("answers")
        fields = schema.parse_questions(records, field_names, dimensions)
        selected_sets, chunk_indices = self._select_batch_sets(epoch, chunks, fields[rule])

        # Keep only the questions that are members of a set.
        row_starts = fields["labels"].row_starts()
        is_member = selected_sets.sets >= 0
        rows = selected_sets.sets + tf.gather(row_starts, chunk_indices)[:, None]
        unique_rows, member_indices = tf.unique(tf.boolean_mask(rows, is_member))
        sets = tf.tensor_scatter_nd_update(selected_sets.sets, tf.where(is_member), member_indices)
        target_indices = tf.cast(tf.where(selected_sets.target_mask), tf.int32)

        def gather_field(name: str, indices: tf.Tensor, dtype: tf.DType) -> tf.RaggedTensor:
            return tf.cast(tf.gather(fields[name].values, indices), dtype)

        def gather_vectors(name: str, *sizes: int) -> tf.RaggedTensor:
            raw_bytes = gather_field(name, unique_rows, tf.string)
            return raw_bytes.with_values(schema.decode_float16(raw_bytes.values, *sizes))

        frames = fields["frames"]
        regions = frames[:, :, None][:, :, :0]
        if self._config.use_regions:
            region_records = self._records.read_records(
                ShardFile.REGIONS, locations.shard_indices, locations.region_offsets
            )
            regions = schema.parse_regions(region_records, dimensions)
        inputs = Inputs(
            frames=frames,
            regions=regions,
            words=gather_vectors("vectors", dimensions.word_width),
            visual_mask=gather_field("visual", unique_rows, tf.bool),
            parents=gather_field("parents", unique_rows, tf.int32),
            video_indices=tf.gather(fields["labels"].value_rowids(), unique_rows),
            sets=sets,
            target_indices=target_indices,
            choices=gather_vectors("choice_vectors", dimensions.answer_width)
            if dimensions.choices
            else None,
        )
        if self._config.use_states:
            state_shape = 2, dimensions.state_width
            raw_bytes = gather_field("answer_state", unique_rows, tf.string)
            inputs = inputs._replace(
                word_states=gather_vectors("word_states", *state_shape),
                answer_states=schema.decode_float16(raw_bytes, *state_shape),
            )
        offsets = tf.cast(tf.gather(locations.question_offsets, chunk_indices), tf.int32)
        target_rows = tf.gather_nd(rows, target_indices)
        if remap_labels:
            answers = gather_field("answers", target_rows, tf.string)
            labels = _look_up_labels(answers, self._config.vocabulary)
        else:
            labels = gather_field("labels", target_rows, tf.int32)
        weights = tf.where(is_active, tf.gather(selected_sets.weights, target_indices[:, 0]), 0.0)
        question_indices = tf.gather_nd(selected_sets.sets + offsets[:, None], target_indices)
        return inputs, Targets(labels, weights, question_indices)


def _look_up_labels(answers: tf.RaggedTensor, vocabulary: tuple[str, ...]) -> tf.RaggedTensor:
    """Returns the indices of `answers` in `vocabulary`, without a lookup table resource."""
    indices = tf.unique(tf.concat([tf.constant(vocabulary), answers.values], 0)).idx
    labels = answers.with_values(indices[len(vocabulary) :])
    return tf.ragged.boolean_mask(labels, labels < len(vocabulary))


def _sample_permutation(count: int | tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    return tf.argsort(tf.random.stateless_uniform([count], seed, dtype=tf.float64))
