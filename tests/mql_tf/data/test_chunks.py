import numpy as np
import pytest
import tensorflow as tf

from mql_tf.data.chunks import ChunkLocator
from mql_tf.data.dataset import MANIFEST_NAME
from mql_tf.data.pipeline import BatchingConfig, InputPipeline
from mql_tf.data.records import RecordReader
from tests.mql_tf.data.synthetic_datasets import write_dataset


def list_reference_chunks(question_counts, questions_per_chunk, excluded_indices=()):
    """Returns `[chunks, 2]`: each chunk's video index, and its index in that video."""
    return np.array(
        [
            (video, chunk)
            for video, count in enumerate(question_counts)
            for chunk, _ in enumerate(range(0, count, questions_per_chunk))
            if video not in excluded_indices
        ]
    )


def sample_question_counts(rng, shard_count):
    return [rng.integers(1, 12, rng.integers(1, 20)) for _ in range(shard_count)]


@pytest.mark.parametrize("seed", range(8))
def test_locations_match_reference(tmp_path, seed):
    rng = np.random.default_rng(seed)
    counts_per_shard = sample_question_counts(rng, shard_count=2 + seed)
    dataset, counts = write_dataset(tmp_path, counts_per_shard), np.concatenate(counts_per_shard)
    shard_indices = np.repeat(range(len(counts_per_shard)), list(map(len, counts_per_shard)))
    excluded_indices = set()
    if seed % 2:  # One whole shard, and about a third of the other videos.
        is_excluded = (shard_indices == seed // 3) | (rng.random(len(counts)) < 0.3)
        excluded_indices = set(np.flatnonzero(is_excluded))
    questions_per_chunk = int(rng.integers(1, 13))
    excluded_videos = {f"v{index}" for index in excluded_indices}
    reader = RecordReader(dataset, "train")
    locator = ChunkLocator(dataset, "train", reader, questions_per_chunk, excluded_videos)
    chunks = list_reference_chunks(counts, questions_per_chunk, excluded_indices)
    assert locator.chunk_count == len(chunks)
    assert locator.count_groups(3) == len(list_reference_chunks(counts, 3, excluded_indices))

    indices = np.tile(rng.permutation(len(chunks)), 2)
    videos, chunk_indices = chunks[indices].T
    indexes = list(map(dataset.read_index, dataset.splits["train"]))
    expected = [
        videos,
        chunk_indices,
        (np.cumsum(counts) - counts)[videos],
        shard_indices[videos],
        np.concatenate([index.offsets for index in indexes])[videos],
        np.concatenate([index.region_offsets for index in indexes])[videos],
    ]
    np.testing.assert_array_equal(locator.locate_chunks(tf.constant(indices)), expected)


def test_batches_are_slices_of_the_chunk_permutation(tmp_path):
    counts_per_shard = sample_question_counts(np.random.default_rng(0), shard_count=4)
    dataset, counts = write_dataset(tmp_path, counts_per_shard), np.concatenate(counts_per_shard)
    pipeline = InputPipeline(dataset, "train", BatchingConfig(32, 4, use_regions=True, seed=7))
    chunks, size = list_reference_chunks(counts, 4), pipeline.videos_per_batch
    assert size == round(32 * len(chunks) / counts.sum())
    video_by_question = np.repeat(range(len(counts)), counts)
    load_batch = tf.function(pipeline.load_batch, autograph=False)
    for step in range(2 * pipeline.steps_per_epoch):
        epoch, epoch_step = divmod(step, pipeline.steps_per_epoch)
        seed = tf.random.fold_in(np.array([7, epoch]), np.int64(-1), alg="philox")
        order = tf.random.experimental.index_shuffle(np.arange(len(chunks)), seed, len(chunks) - 1)
        expected_videos = chunks[order.numpy()[epoch_step * size :][:size][1::2], 0]
        inputs, targets = load_batch(*tf.unstack(tf.constant([step, 1, 2], tf.int64)))
        np.testing.assert_array_equal(inputs.frames[:, 0, 0], expected_videos)
        np.testing.assert_array_equal(inputs.regions[:, 0, 0, 0], -expected_videos)
        np.testing.assert_array_equal(
            video_by_question[targets.question_indices], expected_videos[inputs.video_indices]
        )


def test_graph_and_manifest_sizes_are_independent_of_video_count(tmp_path):
    sizes = []
    for video_count in (80, 8000):
        directory = tmp_path / f"{video_count:04}"
        dataset = write_dataset(directory, [1 + np.arange(video_count) % 5] * 2, has_records=False)
        assert dataset.get_video_count("train") == 2 * video_count
        assert dataset.training_question_count == 6 * video_count
        pipeline = InputPipeline(dataset, "train", BatchingConfig(16, 4, use_regions=True, seed=0))
        function = tf.function(
            pipeline.load_batch, [tf.TensorSpec([], tf.int64)] * 3, autograph=False
        )
        graph = function.get_concrete_function().graph.as_graph_def()
        sizes.append([graph.ByteSize(), (directory / MANIFEST_NAME).stat().st_size])
    # One bit per video would add 1,980 bytes. Generated op names vary in length.
    np.testing.assert_allclose(*sizes, atol=500)
