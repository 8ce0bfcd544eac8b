"""Datasets that have a real manifest and real indexes, but no records.

`python benchmarks/synthetic_index.py DIR` writes one of 10 million questions, for `mql plan`.
"""

import sys

from mql_tf.data import dataset
from mql_tf.data.metadata import DatasetMetadata
from mql_tf.data.schema import DataDimensions
from mql_tf.data.shard import Shard, ShardFile, create_histogram
from mql_tf.data.shard_index import ShardIndex
from mql_tf.io import files
from tfrecords_builder.records import output_directory, shards

RECORD_BYTES = 1000


def write_index_only_dataset(directory, question_counts, dimensions):
    """Shards a `train` split as `mql build` does. The shards are sparse files of zeros."""
    split = {f"video{index:08}": range(count) for index, count in enumerate(question_counts)}
    plan = shards.plan_shards("train", split, dimensions)
    answers = [f"answer {index}" for index in range(dimensions.answers)]
    entries = [write_shard(directory, *item, dimensions) for item in plan.items()]
    manifest = dataset.DatasetManifest(
        finished=True,
        origin=DatasetMetadata(dimensions, {}, {}, None, answers, {}),
        splits={"train": entries, "val": entries[:1]},
    )
    output_directory.write_manifest(directory, manifest)


def write_shard(directory, name, videos, dimensions):
    question_counts, size = list(map(len, videos.values())), len(videos) * RECORD_BYTES
    offsets = list(range(0, size, RECORD_BYTES))
    index_path = ShardFile.INDEX.get_path(directory, name)
    ShardIndex(list(videos), question_counts, offsets, offsets).write_file(index_path)
    for file in (ShardFile.RECORDS, ShardFile.REGIONS):
        files.gfile.makedirs(file.get_path(directory, ""))
        with open(file.get_path(directory, name), "wb") as sparse_file:
            sparse_file.truncate(size)
    return Shard(
        name=name,
        sha256=files.hash_json(name),
        size=size,
        region_size=size if dimensions.regions else 0,
        question_histogram=create_histogram(question_counts),
        index_sha256=files.hash_file(index_path),
        index_size=files.gfile.stat(index_path).length,
    )


if __name__ == "__main__":
    paper_dimensions = DataDimensions(16, 4096, 20, word_width=300, answers=1000)
    write_index_only_dataset(sys.argv[1], [25] * 400_000, paper_dimensions)
