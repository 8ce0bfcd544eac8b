"""A shard's index, which lists its records, and the file that stores it.

The file is a TFRecord file of two records: a binary table, which graphs read, and the clip ids as
a JSON list, which only Python code reads.
"""

import dataclasses
import json
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from mql_tf.io import files

_HEADER_BYTES, _FOOTER_BYTES = 12, 4  # Of a record: its length and that length's CRC; its CRC.
FRAMING_BYTES = _HEADER_BYTES + _FOOTER_BYTES


class IndexTable(NamedTuple):
    """The columns of an index's table, each int64 `[videos]`."""

    question_counts: tf.Tensor
    offsets: tf.Tensor
    region_offsets: tf.Tensor

    @classmethod
    def decode(cls, record: tf.Tensor) -> IndexTable:
        """Inverts `ShardIndex.encode_table`."""
        columns = tf.reshape(tf.io.decode_raw(record, tf.int64), [len(cls._fields), -1])
        return cls(*tf.unstack(columns))


@dataclasses.dataclass(frozen=True)
class ShardIndex:
    """One entry per record in each list, in the shard's order."""

    clip_ids: list[str]
    question_counts: list[int]
    offsets: list[int]  # In bytes, from the start of the shard.
    region_offsets: list[int]  # Likewise in the shard's regions file; all 0 without regions.

    def encode_table(self) -> bytes:
        """Returns the columns of `IndexTable` as little-endian int64 `[3, videos]`."""
        return np.array([self.question_counts, self.offsets, self.region_offsets], "<i8").tobytes()

    def write_file(self, path: str) -> None:
        with files.replace_atomically(path) as temp_path, tf.io.TFRecordWriter(temp_path) as writer:
            writer.write(self.encode_table())
            writer.write(json.dumps(self.clip_ids).encode())

    @classmethod
    def parse_file(cls, content: bytes) -> ShardIndex:
        """Inverts `write_file`. The caller verifies the checksum of `content`.

        It runs no op, because TensorFlow's runtime must not start before a strategy is created.
        """
        table_size = int.from_bytes(content[:8], "little")
        table = np.frombuffer(content[_HEADER_BYTES : _HEADER_BYTES + table_size], "<i8")
        clip_ids = json.loads(content[table_size + FRAMING_BYTES + _HEADER_BYTES : -_FOOTER_BYTES])
        return cls(clip_ids, *table.reshape(len(IndexTable._fields), -1).tolist())
