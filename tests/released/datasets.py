"""Assertions on a released format's dataset."""

import pathlib

from mql_tf.data.dataset import Dataset
from mql_tf.data.pipeline import BatchingConfig, InputPipeline
from tfrecords_builder.records.output_directory import list_dataset_files


def get_modification_times(directory):
    """Includes directories, whose times also change if a file is created and then deleted."""
    root = pathlib.Path(directory)
    return {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))}


def assert_readable_without_writes(directory):
    modification_times = get_modification_times(directory)
    dataset = Dataset.open(directory)
    for split, statistics in dataset.summary["splits"].items():
        assert dataset.get_video_count(split) == statistics["videos"]
        assert len(list(dataset.read_clip_ids(split))) == statistics["videos"]
    config = BatchingConfig(8, 2, use_regions=bool(dataset.origin.shape.regions), seed=0)
    batches = InputPipeline(dataset, "train", config).create_dataset()
    indices = [index for _, targets in batches for index in targets.question_indices.numpy()]
    assert sorted(indices) == list(range(dataset.summary["splits"]["train"]["questions"]))
    # `--overwrite` deletes these files, so a user's files with format 3's names must be omitted.
    assert not [n for n in list_dataset_files(directory) if n.startswith(("index", "summary"))]
    assert get_modification_times(directory) == modification_times
