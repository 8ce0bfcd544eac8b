"""URL schemes and Cloud Storage settings. No test opens a connection."""

import os
import subprocess
import sys

import pytest

from mql_tf.data.dataset import Dataset
from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.runs.run import Run
from tfrecords_builder.build import build_dataset

URL = "unregistered://bucket/path"


@pytest.mark.parametrize(
    "function",
    [
        Dataset.open,
        Run.open,
        files.read_bytes,
        files.list_directory,
        files.split_fragment,
        lambda path: files.write_bytes(path, b""),
    ],
)
def test_unregistered_scheme_is_rejected(function):
    with pytest.raises(MqlError, match=f"{URL}: TensorFlow has no file system for unregistered://"):
        function(URL)


@pytest.mark.parametrize(
    "name", ["out", "train", "features", "videos", "id_map", "word_vectors", "concreteness"]
)
def test_build_rejects_unregistered_scheme(toy_sources, tmp_path, name):
    arguments = {
        "out": tmp_path / "data",
        "train": toy_sources / "questions.csv",
        "features": toy_sources / "features",
    }
    with pytest.raises(MqlError, match="has no file system for unregistered://"):
        build_dataset(**arguments | {name: URL})
    assert not (tmp_path / "data").exists()


def test_registered_schemes():
    for path in ("gs://bucket/path", "ram://path", "/directory/s3://path"):
        assert files.to_absolute_path(path) == path
    with pytest.raises(MqlError, match="no file system for s3://, only for .*gs://"):
        files.validate_scheme("s3://bucket/path")


@pytest.mark.parametrize(("value", "expected"), [(None, "1"), ("16", "16")])
def test_gcs_block_size_default(value, expected):
    name = "GCS_READ_CACHE_BLOCK_SIZE_MB"
    environment = {key: text for key, text in (os.environ | {name: value}).items() if text}
    command = [sys.executable, "-c", f"import mql_tf, os; print(os.environ['{name}'])"]
    assert subprocess.check_output(command, env=environment, text=True).strip() == expected
