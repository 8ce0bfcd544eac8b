"""Random access to a split's files from inside a graph."""

import tensorflow as tf

from mql_tf.data.dataset import Dataset
from mql_tf.data.shard import ShardFile
from mql_tf.data.shard_index import IndexTable


class RecordReader:
    """Creates no resources, so that a graph that calls it runs on any cluster task."""

    def __init__(self, dataset: Dataset, split: str, regions: bool = False) -> None:
        shards = dataset.get_shards(split, regions)
        self._names = [shard.name for shard in shards]
        self._prefixes = {file: file.get_path(dataset.directory, "") for file in ShardFile}
        self._inline_tables = [s.inline_index.encode_table() for s in shards if s.inline_index]

    def read_index_table(self, shard_index: tf.Tensor) -> IndexTable:
        if self._inline_tables:
            return IndexTable.decode(tf.gather(self._inline_tables, shard_index))
        path = self._get_paths(ShardFile.INDEX, shard_index)
        return IndexTable.decode(_read_record(path, tf.constant(0, tf.int64)))

    def read_records(
        self, file: ShardFile, shard_indices: tf.Tensor, offsets: tf.Tensor
    ) -> tf.Tensor:
        """Returns the serialized record at each byte offset in that shard's `file`."""
        return tf.map_fn(
            lambda location: _read_record(*location),
            (self._get_paths(file, shard_indices), offsets),
            fn_output_signature=tf.string,
            parallel_iterations=16,
        )

    def _get_paths(self, file: ShardFile, shard_indices: tf.Tensor) -> tf.Tensor:
        return tf.strings.join([self._prefixes[file], tf.gather(self._names, shard_indices)])


def _read_record(path: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    variant = tf.raw_ops.TFRecordDatasetV2(
        filenames=path[None], compression_type="", buffer_size=0, byte_offsets=offset[None]
    )
    records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
    return records.take(1).get_single_element()
