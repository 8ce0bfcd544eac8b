import pytest

from mql_tf.data.schema import DataDimensions
from tfrecords_builder.records.shards import plan_shards


@pytest.mark.parametrize(
    ("video_count", "questions_per_video", "region_count", "expected_sizes"),
    [
        (700, 27, 0, [304, 304, 92]),  # 8,192 questions.
        (250, 1, 20, [103, 103, 44]),  # 256 MiB of features.
        (204_800, 1, 20, [200] * 1024),  # The limit on the shard count.
    ],
)
def test_shard_sizes(video_count, questions_per_video, region_count, expected_sizes):
    split = dict.fromkeys(map(str, range(video_count)), [None] * questions_per_video)
    plan = plan_shards("train", split, DataDimensions(16, 4096, region_count, 300, 1000))
    assert list(map(len, plan.values())) == expected_sizes
