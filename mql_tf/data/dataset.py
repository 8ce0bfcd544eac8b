"""A built dataset on disk. docs/formats.md describes the directory layout."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mql_tf.data import schema
from mql_tf.data.metadata import DatasetMetadata
from mql_tf.data.shard import Shard, ShardFile, migrate_format_2
from mql_tf.data.shard_index import ShardIndex
from mql_tf.data.split_rule import SplitRule, infer_split_rule
from mql_tf.errors import MqlError
from mql_tf.io import files, manifests, staging
from mql_tf.video.clip import get_video_id

MANIFEST_NAME = "dataset.json"
ANSWER_VECTORS_NAME = "answer_vectors.npy"
SUMMARY_NAME = "summary.json"
TFDS_NAME = "mql"
_SEQUENTIAL_BUFFER_BYTES = 2**23  # On an object store, each refill is one request.
# Raised by a read from a missing file, and by a read at or after a file's end.
_FILE_SIZE_ERRORS = tf.errors.NotFoundError, tf.errors.InvalidArgumentError


@dataclasses.dataclass(frozen=True)
class DatasetManifest:
    """The schema of `dataset.json`. An incomplete build sets only `finished`."""

    finished: bool
    build_time: str | None = None
    origin: DatasetMetadata | None = None
    summary: dict[str, Any] | None = None  # Formats 1 and 2 have this instead of `SUMMARY_NAME`.
    split_rule: SplitRule = SplitRule()
    splits: dict[str, list[Shard]] = dataclasses.field(default_factory=dict)


def _migrate_format_2(content: manifests.Content) -> manifests.Content:
    splits = content.get("splits", {})
    video_ids = {
        split: {get_video_id(clip_id) for shard in shards for clip_id in shard["videos"]}
        for split, shards in splits.items()
    }
    return content | {
        "split_rule": dataclasses.asdict(infer_split_rule(video_ids)),
        "splits": {split: list(map(migrate_format_2, shards)) for split, shards in splits.items()},
    }


FORMAT = manifests.ManifestFormat(DatasetManifest, [manifests.use_defaults, _migrate_format_2])


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A finished dataset. It holds O(shards) state, except in formats 1 and 2."""

    directory: str
    origin: DatasetMetadata
    splits: dict[str, list[Shard]]
    inline_summary: dict[str, Any] | None  # See `DatasetManifest.summary`.
    split_rule: SplitRule
    build_id: tuple[int, bytes]  # See `_read_build_id`.

    @classmethod
    def open(cls, directory: files.PathLike) -> Dataset:
        staging.complete_pending_commit(directory)
        path = files.join_path(directory, MANIFEST_NAME)
        if not files.gfile.exists(path):
            raise MqlError(
                f"{directory} is not a dataset (it has no {MANIFEST_NAME}). Run `mql build`."
            )
        build_id, manifest = _read_build_id(path), FORMAT.read_file(path)
        if not (manifest.finished and manifest.origin):
            raise MqlError(f"{directory} is unfinished. Run the same `mql build` again.")
        fields = manifest.origin, manifest.splits, manifest.summary, manifest.split_rule
        return cls(files.to_absolute_path(directory), *fields, build_id)

    @property
    def checksum(self) -> str:
        """Identifies the records and the answer vocabulary that training reads."""
        shards = [*self.splits["train"], *self.splits["val"]]
        contents = "".join([*(shard.sha256 for shard in shards), *self.origin.answers])
        return hashlib.sha256(contents.encode()).hexdigest()[:16]

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The statistics that `mql inspect` prints, and the skipped questions."""
        if self.inline_summary is not None:
            return self.inline_summary
        with self.report_read_errors():
            path = files.join_path(self.directory, SUMMARY_NAME)
            return manifests.read_json(path, dict[str, Any])

    @property
    def training_question_count(self) -> int:
        return sum(shard.question_count for shard in self.splits["train"])

    def get_video_count(self, split: str) -> int:
        """Returns the number of records in `split`. Each clip of a video is one record."""
        self._validate_split(split)
        return sum(shard.video_count for shard in self.splits[split])

    def get_video_ids(self, split: str) -> set[str]:
        """Reads the index of every shard in `split`, so time and memory are O(videos)."""
        return set(map(get_video_id, self.read_clip_ids(split)))

    def read_clip_ids(self, split: str) -> Iterator[str]:
        """Yields the id of each record in `split`, in order."""
        self._validate_split(split)
        for shard in self.splits[split]:
            yield from self.read_index(shard).clip_ids

    def read_index(self, shard: Shard) -> ShardIndex:
        """Returns the index of `shard`. Raises `MqlError` if its file is missing or corrupt."""
        if shard.inline_index:
            return shard.inline_index
        with self.report_read_errors():
            self._validate_size(shard, ShardFile.INDEX)
            content = files.read_bytes(path := ShardFile.INDEX.get_path(self.directory, shard.name))
            if hashlib.sha256(content).hexdigest() != shard.index_sha256:
                raise _create_corruption_error(path, f"its SHA-256 differs from {MANIFEST_NAME}'s")
        return ShardIndex.parse_file(content)

    def validate_unchanged(self) -> None:
        """Raises if the dataset was rebuilt since `open`. Call it before saving results.

        Shards are read by path, so after a rebuild they contain different records.
        """
        path = files.join_path(self.directory, MANIFEST_NAME)
        if (
            staging.has_pending_commit(self.directory)
            or not files.gfile.exists(path)
            or _read_build_id(path) != self.build_id
        ):
            raise MqlError(
                f"The dataset {self.directory} was rebuilt or removed while this command was "
                "reading it. No results from the new records were saved. Run the command again."
            )

    def read_answer_vectors(self) -> np.ndarray:
        """Returns the answer embeddings, `[answers, answer_width]`."""
        return files.read_array(files.join_path(self.directory, ANSWER_VECTORS_NAME))

    def get_shards(self, split: str, regions: bool = False) -> list[Shard]:
        """Returns the shards of `split` after validating their file sizes."""
        self._validate_split(split)
        with self.report_read_errors():
            for shard in self.splits[split]:
                for file in shard.file_sizes:
                    if regions or file is not ShardFile.REGIONS:
                        self._validate_size(shard, file)
        return self.splits[split]

    def read_questions(self, split: str, fields: Sequence[str]) -> Iterator[tuple[str, list[dict]]]:
        """Yields each video's id with the `fields` of its questions, as Python values."""
        for shard in self.get_shards(split):
            records = self._open_records(shard, ShardFile.RECORDS).batch(32)
            clip_ids = iter(self.read_index(shard).clip_ids)
            with self.report_read_errors():
                for batch in records:
                    parsed_fields = schema.parse_questions(batch, fields)
                    for columns in zip(
                        *(parsed_fields[name].to_list() for name in fields), strict=True
                    ):
                        rows = zip(*map(_decode_strings, columns), strict=True)
                        yield next(clip_ids), [dict(zip(fields, row, strict=True)) for row in rows]

    @contextlib.contextmanager
    def report_read_errors(self) -> Iterator[None]:
        """Raises `MqlError` for a read error caused by a rebuild or a missing or corrupt file."""
        try:
            yield
        except Exception as error:  # Records of a rebuilt dataset can raise any exception type.
            self.validate_unchanged()
            if isinstance(error, _FILE_SIZE_ERRORS):
                for shard, file in self._list_shard_files():
                    # A file that the command does not read may be absent.
                    path = file.get_path(self.directory, shard.name)
                    if path in error.message or files.gfile.exists(path):
                        self._validate_size(shard, file)
            if isinstance(error, tf.errors.DataLossError):
                for shard, file in self._list_shard_files():
                    self._validate_records(shard, file)
            raise

    def _list_shard_files(self) -> list[tuple[Shard, ShardFile]]:
        shards = (shard for shards in self.splits.values() for shard in shards)
        return [(shard, file) for shard in shards for file in shard.file_sizes]

    def _open_records(self, shard: Shard, file: ShardFile) -> tf.data.Dataset:
        path = file.get_path(self.directory, shard.name)
        return tf.data.TFRecordDataset(path, buffer_size=_SEQUENTIAL_BUFFER_BYTES)

    def _validate_split(self, split: str) -> None:
        if split not in self.splits:
            raise MqlError(
                f"{self.directory} has no {split!r} split, only {', '.join(self.splits)}."
            )

    def _validate_size(self, shard: Shard, file: ShardFile) -> None:
        path, expected_size = file.get_path(self.directory, shard.name), shard.file_sizes[file]
        try:
            actual_size = files.gfile.stat(path).length
        except tf.errors.NotFoundError:
            raise _create_corruption_error(path, "it is missing") from None
        if actual_size != expected_size:
            reason = f"it has {actual_size:,} bytes, not {expected_size:,}"
            raise _create_corruption_error(path, reason)

    def _validate_records(self, shard: Shard, file: ShardFile) -> None:
        try:
            self._open_records(shard, file).reduce(0, lambda count, _: count)
        except tf.errors.DataLossError:
            path = file.get_path(self.directory, shard.name)
            raise _create_corruption_error(path, "a record fails its checksum") from None


def _read_build_id(manifest_path: str) -> tuple[int, bytes]:
    """Returns the manifest's size and its first bytes, which include the build time."""
    with files.open_binary(manifest_path) as file:
        return files.gfile.stat(manifest_path).length, file.read(4096)


def _create_corruption_error(path: str, reason: str) -> MqlError:
    return MqlError(
        f"The dataset file {path} is corrupt: {reason}. Copy it again, or run "
        "`mql build --overwrite`."
    )


def _decode_strings(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode_strings(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
