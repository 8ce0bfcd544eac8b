import pytest
import tensorflow as tf

from mql_tf.data.dataset import Dataset
from mql_tf.data.pipeline import BatchingConfig, InputPipeline
from mql_tf.data.shard_index import ShardIndex
from mql_tf.errors import MqlError
from tests.mql_tf.data.synthetic_datasets import write_dataset

INDEX_NAME = "index/mql-train.tfrecord-00001"


@pytest.fixture
def dataset(tmp_path):
    return write_dataset(tmp_path, [[1, 2], [3, 1, 1]])


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[20] ^= 1
    path.write_bytes(content)


def test_index_round_trip(tmp_path):
    index = ShardIndex(['a\n"é', "b@0-1"], [1, 2000], [0, 2**40], [0, 0])
    index.write_file(str(tmp_path / "index"))
    assert ShardIndex.parse_file((tmp_path / "index").read_bytes()) == index


def test_counts_need_no_index(dataset, tmp_path):
    assert list(dataset.read_clip_ids("train")) == ["v0", "v1", "v2", "v3", "v4"]
    (tmp_path / INDEX_NAME).unlink()
    dataset = Dataset.open(tmp_path)
    assert (dataset.get_video_count("train"), dataset.training_question_count) == (5, 8)
    with pytest.raises(MqlError, match="has no 'val' split, only train"):
        dataset.get_video_count("val")


@pytest.mark.parametrize(
    ("corrupt_file", "reason"),
    [
        (lambda path: path.unlink(), "it is missing"),
        (lambda path: path.write_bytes(b"abc"), "it has 3 bytes"),
    ],
)
def test_wrong_index_size_is_rejected_before_loading(dataset, tmp_path, corrupt_file, reason):
    corrupt_file(tmp_path / INDEX_NAME)
    with pytest.raises(MqlError, match=f"{INDEX_NAME} is corrupt: {reason}"):
        InputPipeline(dataset, "train", BatchingConfig(8, 8))


@pytest.mark.parametrize(
    "corrupt_file",
    [flip_bit, lambda path: path.unlink(), lambda path: path.write_bytes(b"")],
    ids=["bit_flip", "deletion", "truncation"],
)
def test_index_corrupted_during_loading_is_named(dataset, tmp_path, corrupt_file):
    pipeline = InputPipeline(dataset, "train", BatchingConfig(8, 8))
    corrupt_file(tmp_path / INDEX_NAME)
    with pytest.raises(MqlError, match=f"{INDEX_NAME} is corrupt"), dataset.report_read_errors():
        pipeline.load_batch(tf.constant(0, tf.int64))
    with pytest.raises(MqlError, match=f"{INDEX_NAME} is corrupt"):
        dataset.get_video_ids("train")
