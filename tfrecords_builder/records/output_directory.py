"""The files that a dataset owns, and whether a build may write to a directory."""

import re

from mql_tf.data import dataset
from mql_tf.data.dataset import Dataset, DatasetManifest
from mql_tf.data.shard import ShardFile
from mql_tf.data.split_rule import SplitRule
from mql_tf.errors import MqlError
from mql_tf.io import directories, files
from tfrecords_builder.records import tfds_metadata

_SHARD_NAME = re.compile(rf"{dataset.TFDS_NAME}-(train|val|test)\.tfrecord-\d{{5,}}-of-\d{{5,}}")


def validate_output(directory: files.PathLike, overwrite: bool) -> SplitRule:
    """Raises unless a build may write to `directory`. Returns the existing split rule."""
    directories.validate_output_directory(directory, dataset.MANIFEST_NAME, "a dataset")
    if not _is_finished(directory):
        return SplitRule()
    previous_dataset = Dataset.open(directory)
    if not overwrite:
        raise MqlError(
            f"{directory} is a finished dataset. Choose another --out, or pass --overwrite."
        )
    return previous_dataset.split_rule


def initialize_output(directory: files.PathLike) -> None:
    """Marks a new directory as an unfinished dataset."""
    if not files.gfile.exists(files.join_path(directory, dataset.MANIFEST_NAME)):
        write_manifest(directory, DatasetManifest(finished=False))


def write_manifest(directory: files.PathLike, manifest: DatasetManifest) -> None:
    dataset.FORMAT.write_file(files.join_path(directory, dataset.MANIFEST_NAME), manifest, indent=1)


def list_dataset_files(directory: files.PathLike) -> list[str]:
    """Returns relative paths, with the manifest last."""
    if _is_finished(directory):
        finished_dataset = Dataset.open(directory)
        shards = [shard for shards in finished_dataset.splits.values() for shard in shards]
        names = [shard.name for shard in shards] + tfds_metadata.FILE_NAMES
        if finished_dataset.origin.shape.regions:
            names += [ShardFile.REGIONS.value + name for name in names]
        names += [ShardFile.INDEX.value + shard.name for shard in shards if not shard.inline_index]
        if finished_dataset.inline_summary is None:
            names.append(dataset.SUMMARY_NAME)
    else:  # Formats 1 and 2 wrote shards to `directory` before a manifest listed them.
        names = list(filter(_SHARD_NAME.fullmatch, files.list_directory(directory)))
        names += tfds_metadata.FILE_NAMES
        names += [ShardFile.REGIONS.value + name for name in names]
    return [*names, dataset.ANSWER_VECTORS_NAME, dataset.MANIFEST_NAME]


def _is_finished(directory: files.PathLike) -> bool:
    path = files.join_path(directory, dataset.MANIFEST_NAME)
    return bool(files.gfile.exists(path)) and dataset.FORMAT.read_file(path).finished
