from types import SimpleNamespace

from mql_tf.data.shard import Shard
from tests.batches import DIMENSIONS
from trainers.job.memory import estimate_record_bytes


def test_record_size_is_weighted_by_question_count():
    # Ten videos with 1 question and one with 90, at 1,000 bytes per question and 30 of frames.
    shard = Shard("name", "", 100 * 1000 + 11 * 30, 0, question_histogram={1: 10, 90: 1})
    dataset = SimpleNamespace(
        splits={"train": [shard]},
        origin=SimpleNamespace(shape=DIMENSIONS),
        training_question_count=100,
    )
    assert estimate_record_bytes(dataset) == 0.1 * 1000 + 0.9 * 90_000
