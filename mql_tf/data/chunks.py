"""Maps a chunk's index in a split to its video's record, with O(shards) graph constants.

A video with q questions has ceil(q / questions_per_chunk) chunks, numbered in the order of the
records. Each shard's histogram of q gives its chunk count for any chunk size, and so the shard that
contains a chunk. The task that loads the chunk then finds the video in that shard's index.
"""

from collections.abc import Set
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from mql_tf.data.dataset import Dataset
from mql_tf.data.layout.indexing import ceil_div
from mql_tf.data.records import RecordReader
from mql_tf.data.shard import create_histogram
from mql_tf.video.clip import get_video_id


class ChunkLocations(NamedTuple):
    """Each field is int64 `[chunks]`."""

    video_indices: tf.Tensor  # In the split.
    chunk_indices: tf.Tensor  # In the video.
    question_offsets: tf.Tensor  # The index in the split of the video's first question.
    shard_indices: tf.Tensor
    offsets: tf.Tensor  # The byte offset of the video's record in the shard.
    region_offsets: tf.Tensor


class ChunkLocator:
    """Videos in `excluded_videos` have no chunks, but keep their video and question indices."""

    def __init__(
        self,
        dataset: Dataset,
        split: str,
        reader: RecordReader,
        questions_per_chunk: int,
        excluded_videos: Set[str] = frozenset(),
    ) -> None:
        shards = dataset.splits[split]
        self._reader, self._questions_per_chunk = reader, questions_per_chunk
        self._histograms = [shard.question_histogram for shard in shards]
        self._exclusion_masks: list[bytes] = []  # Per shard, one bit per video.
        if excluded_videos:
            for shard_index, shard in enumerate(shards):
                index = dataset.read_index(shard)
                mask = np.array([get_video_id(clip) in excluded_videos for clip in index.clip_ids])
                question_counts = np.array(index.question_counts)[~mask]
                self._histograms[shard_index] = create_histogram(question_counts.tolist())
                self._exclusion_masks.append(np.packbits(mask, bitorder="little").tobytes())
        # The split-level index of each shard's first video, question and chunk, then the total.
        self._video_starts = np.cumsum([0, *(shard.video_count for shard in shards)])
        self._question_starts = np.cumsum([0, *(shard.question_count for shard in shards)])
        self._chunk_starts = np.cumsum([0, *self._count_groups_per_shard(questions_per_chunk)])
        self.chunk_count = int(self._chunk_starts[-1])

    def count_groups(self, group_size: int) -> int:
        """Returns the sum of ceil(questions / `group_size`) over the included videos."""
        return sum(self._count_groups_per_shard(group_size))

    def locate_chunks(self, indices: tf.Tensor) -> ChunkLocations:
        """Locates int64 `[chunks]` indices below `chunk_count`. Reads each shard's index once."""
        chunk_starts = tf.constant(self._chunk_starts, tf.int64)
        shard_indices = tf.searchsorted(chunk_starts[1:], indices, "right", tf.int64)
        local_indices = indices - tf.gather(chunk_starts, shard_indices)
        unique_shards = tf.unique(shard_indices).y

        def fill_shard_rows(iteration: tf.Tensor, locations: tf.Tensor) -> tuple:
            shard_index = unique_shards[iteration]
            rows = tf.where(tf.equal(shard_indices, shard_index))
            columns = self._locate_in_shard(shard_index, tf.gather_nd(local_indices, rows))
            return iteration + 1, tf.tensor_scatter_nd_update(locations, rows, tf.stack(columns, 1))

        _, locations = tf.while_loop(
            lambda iteration, _: iteration < tf.size(unique_shards),
            fill_shard_rows,
            (0, tf.zeros([tf.size(indices), len(ChunkLocations._fields)], tf.int64)),
            parallel_iterations=16,
        )
        return ChunkLocations(*tf.unstack(locations, axis=1))

    def _count_groups_per_shard(self, group_size: int) -> list[int]:
        return [
            sum(videos * ceil_div(count, group_size) for count, videos in histogram.items())
            for histogram in self._histograms
        ]

    def _locate_in_shard(self, shard_index: tf.Tensor, indices: tf.Tensor) -> ChunkLocations:
        """Locates chunks by their `indices` within one shard."""
        table = self._reader.read_index_table(shard_index)
        chunk_counts = ceil_div(table.question_counts, self._questions_per_chunk)
        if self._exclusion_masks:
            is_excluded = _unpack_bits(tf.gather(self._exclusion_masks, shard_index))
            is_excluded = is_excluded[: tf.size(chunk_counts)]
            chunk_counts = tf.where(is_excluded, tf.zeros_like(chunk_counts), chunk_counts)
        chunk_ends = tf.cumsum(chunk_counts)
        rows = tf.searchsorted(chunk_ends, indices, "right", tf.int64)
        question_offsets = tf.gather(tf.cumsum(table.question_counts, exclusive=True), rows)
        return ChunkLocations(
            video_indices=tf.gather(self._video_starts, shard_index) + rows,
            chunk_indices=indices - tf.gather(chunk_ends, rows) + tf.gather(chunk_counts, rows),
            question_offsets=tf.gather(self._question_starts, shard_index) + question_offsets,
            shard_indices=tf.fill(tf.shape(rows), shard_index),
            offsets=tf.gather(table.offsets, rows),
            region_offsets=tf.gather(table.region_offsets, rows),
        )


def _unpack_bits(packed_bits: tf.Tensor) -> tf.Tensor:
    """Inverts `np.packbits(bitorder="little")`: returns bool `[8 * bytes]` for a string."""
    bit_masks = tf.constant([1 << bit for bit in range(8)], tf.uint8)
    bits = tf.bitwise.bitwise_and(tf.io.decode_raw(packed_bits, tf.uint8)[:, None], bit_masks)
    return tf.reshape(tf.cast(bits, tf.bool), [-1])
