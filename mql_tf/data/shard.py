"""A shard's entry in `dataset.json`, and the paths of its files."""

import collections
import dataclasses
import enum
from typing import Any

from mql_tf.data.shard_index import ShardIndex
from mql_tf.io import files


class ShardFile(enum.Enum):
    """The files of a shard, which have one name. Each value is the prefix of its relative path."""

    RECORDS = ""
    REGIONS = "regions/"
    INDEX = "index/"

    def get_path(self, directory: files.PathLike, name: str) -> str:
        return files.join_path(directory, self.value + name)


@dataclasses.dataclass(frozen=True)
class Shard:
    """Describes a TFRecord file without listing its videos. Sizes are in bytes."""

    name: str
    sha256: str
    size: int
    region_size: int  # 0 without regions.
    question_histogram: dict[int, int]  # The number of videos, by questions per video.
    index_sha256: str = ""
    index_size: int = 0
    inline_index: ShardIndex | None = None  # Formats 1 and 2 have this instead of an index file.

    @property
    def video_count(self) -> int:
        return sum(self.question_histogram.values())

    @property
    def question_count(self) -> int:
        return sum(count * videos for count, videos in self.question_histogram.items())

    @property
    def file_sizes(self) -> dict[ShardFile, int]:
        """The size of each file that the shard has."""
        sizes = {
            ShardFile.RECORDS: self.size,
            ShardFile.REGIONS: self.region_size,
            ShardFile.INDEX: self.index_size,
        }
        return {file: size for file, size in sizes.items() if size}


def finalize_shard(
    directory: files.PathLike, name: str, index: ShardIndex, size: int, region_size: int
) -> Shard:
    """Writes the index of a shard whose records are written, and returns its manifest entry."""
    index.write_file(index_path := ShardFile.INDEX.get_path(directory, name))
    return Shard(
        name=name,
        sha256=files.hash_file(ShardFile.RECORDS.get_path(directory, name)),
        size=size,
        region_size=region_size,
        question_histogram=create_histogram(index.question_counts),
        index_sha256=files.hash_file(index_path),
        index_size=files.gfile.stat(index_path).length,
    )


def create_histogram(question_counts: list[int]) -> dict[int, int]:
    return dict(sorted(collections.Counter(question_counts).items()))


def migrate_format_2(entry: dict[str, Any]) -> dict[str, Any]:
    """Converts a shard's entry in format 2, where each list of offsets ends with the file size."""
    region_offsets = entry["region_offsets"] or [0] * len(entry["offsets"])
    return {
        "name": entry["name"],
        "sha256": entry["sha256"],
        "size": entry["offsets"][-1],
        "region_size": region_offsets[-1],
        "question_histogram": create_histogram(entry["questions"]),
        "inline_index": {
            "clip_ids": entry["videos"],
            "question_counts": entry["questions"],
            "offsets": entry["offsets"][:-1],
            "region_offsets": region_offsets[:-1],
        },
    }
