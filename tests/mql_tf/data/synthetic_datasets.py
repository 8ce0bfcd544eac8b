"""Datasets with arbitrary shard boundaries, written without the builder's text models."""

import numpy as np

from mql_tf.data import dataset, schema
from mql_tf.data.metadata import DatasetMetadata
from mql_tf.data.shard import ShardFile, finalize_shard
from mql_tf.data.shard_index import ShardIndex
from tfrecords_builder.records import output_directory, shards

DIMENSIONS = schema.DataDimensions(frames=1, feature_width=1, regions=1, word_width=1, answers=1)
QUESTION = schema.QuestionRecord(
    *("id", "who?", "object", "(W who)", ["who"], [bytes(2)], [False], [-1], ["man"], [0], [], [])
)


def write_dataset(directory, counts_per_shard, has_records=True):
    """Writes a `train` split whose video i has the id `v<i>`, frames i and regions -i.

    Args:
        directory: The output directory.
        counts_per_shard: For each shard, the question count of each of its videos.
        has_records: If false, each record is empty.
    """
    written_shards, first_video = [], 0
    for shard_index, question_counts in enumerate(counts_per_shard):
        counts_by_video = dict(enumerate(map(int, question_counts), start=first_video))
        name = f"mql-train.tfrecord-{shard_index:05}"
        written_shards.append(_write_shard(directory, name, counts_by_video, has_records))
        first_video += len(question_counts)
    manifest = dataset.DatasetManifest(
        finished=True,
        origin=DatasetMetadata(DIMENSIONS, {}, {}, None, ["man"], {}),
        splits={"train": written_shards},
    )
    output_directory.write_manifest(directory, manifest)
    return dataset.Dataset.open(directory)


def _write_shard(directory, name, counts_by_video, has_records):
    paths = {file: file.get_path(directory, name) for file in ShardFile}
    offsets, region_offsets = [0], [0]
    with (
        shards._open_writer(paths[ShardFile.RECORDS], offsets) as write_record,
        shards._open_writer(paths[ShardFile.REGIONS], region_offsets) as write_regions,
    ):
        for video, count in counts_by_video.items():
            value, questions = np.array(video), [QUESTION] * count
            write_record(schema.encode_video("", value, questions) if has_records else b"")
            write_regions(schema.encode_regions("", -value, np.zeros(4)) if has_records else b"")
    clip_ids, counts = [f"v{video}" for video in counts_by_video], list(counts_by_video.values())
    index = ShardIndex(clip_ids, counts, offsets[:-1], region_offsets[:-1])
    return finalize_shard(directory, name, index, offsets[-1], region_offsets[-1])
