"""Writes the metadata that TensorFlow Datasets (TFDS) requires to read the shards."""

import pathlib
import tempfile

from mql_tf.data import dataset, schema
from mql_tf.data.shard import Shard, ShardFile
from mql_tf.io import files

_INFO_NAME, _FEATURES_NAME = "dataset_info.json", "features.json"
_VERSION = "1.0.0"
# `tfds.builder_from_directory` reads the dataset directory, and `tfds.load` only `<name>/<version>`
# under it. The metadata is written to both directories, each with a relative path to the shards.
_SHARD_PREFIXES = {"": "", f"{dataset.TFDS_NAME}/{_VERSION}/": "../../"}
FILE_NAMES = [path + name for path in _SHARD_PREFIXES for name in (_INFO_NAME, _FEATURES_NAME)]


def write_metadata(
    directory: files.PathLike, dimensions: schema.DataDimensions, splits: dict[str, list[Shard]]
) -> None:
    import tensorflow_datasets as tfds

    video_features, region_features = schema.create_tfds_features(dimensions)
    features_by_file = {ShardFile.RECORDS: video_features}
    if dimensions.regions:
        features_by_file[ShardFile.REGIONS] = region_features
    for file, features in features_by_file.items():
        split_infos = [
            tfds.core.SplitInfo(
                split,
                shard_lengths=[shard.video_count for shard in shards],
                num_bytes=sum(shard.file_sizes[file] for shard in shards),
            )
            for split, shards in splits.items()
        ]
        # TFDS reads only the shard names, and its own file writes are not atomic.
        with tempfile.TemporaryDirectory() as temporary_directory:
            for shard in (shard for shards in splits.values() for shard in shards):
                pathlib.Path(temporary_directory, shard.name).touch()
            tfds.folder_dataset.write_metadata(
                data_dir=temporary_directory,
                features=features,
                split_infos=split_infos,
                version=_VERSION,
                check_data=False,
            )
            _copy_metadata(temporary_directory, file.get_path(directory, ""))


def _copy_metadata(source_directory: str, output_directory: str) -> None:
    features = files.read_bytes(files.join_path(source_directory, _FEATURES_NAME))
    for path, shard_prefix in _SHARD_PREFIXES.items():
        info = files.read_json(files.join_path(source_directory, _INFO_NAME))
        for split in info["splits"]:
            split["filepathTemplate"] = shard_prefix + split["filepathTemplate"]
        files.write_json(files.join_path(output_directory, path + _INFO_NAME), info, indent=1)
        files.write_bytes(files.join_path(output_directory, path + _FEATURES_NAME), features)
