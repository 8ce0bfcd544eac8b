"""Tests feature directories that were sampled by count, or with non-default settings."""

import json

import numpy as np

from mql_tf.config.features import FeatureConfig
from mql_tf.features import cache
from mql_tf.video import sampling
from tests.color_task import use_fake_backbone
from tests.mql_tf.video.test_timeline import pytestmark, write_stream  # noqa: F401
from tfrecords_builder.records.feature_source import resolve_config


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def test_only_videos_whose_frames_change_are_extracted_again(tmp_path):
    ticks = {"regular": range(40), "variable": [*range(20), *range(20, 200, 9)]}
    videos = {n: str(write_stream(tmp_path / f"{n}.mp4", "mpeg4", x)) for n, x in ticks.items()}
    directory, config = tmp_path / "features", FeatureConfig(frames=4)

    def extract_videos(*names):
        with use_fake_backbone():
            result = cache.extract_features({n: videos[n] for n in names}, directory, config)
        provenance = cache.read_provenance(directory)
        return result.extracted_count, result.reused_count, provenance["sampling"]

    assert extract_videos(*videos) == (2, 0, sampling.SAMPLING)
    expected = np.load(directory / "variable.npy")
    np.save(directory / "variable.npy", -expected)
    for path in directory.glob("sources/*.json"):
        edit_json(path, lambda stamp: stamp.pop("sampling"))
    edit_json(
        directory / "features.json",
        lambda x: x["provenance"].update(sampling=sampling.SAMPLING_BY_COUNT),
    )
    assert extract_videos("regular") == (0, 1, sampling.SAMPLING_BY_COUNT)
    assert extract_videos(*videos) == (1, 1, sampling.SAMPLING)
    np.testing.assert_array_equal(np.load(directory / "variable.npy"), expected)
    assert extract_videos(*videos) == (0, 2, sampling.SAMPLING)


def test_build_defaults_to_the_directory_settings(tmp_path):
    video, config = (
        write_stream(tmp_path / "a.mp4", "mpeg4", range(9)),
        FeatureConfig(3, backbone="siglip"),
    )
    with use_fake_backbone("siglip"):
        cache.extract_features({"a": str(video)}, tmp_path / "features", config)
    assert resolve_config(tmp_path / "features", {}) == config
    assert resolve_config(tmp_path / "features", {"backbone": "vgg16"}) == FeatureConfig()
    assert resolve_config(tmp_path / "new", {}) == FeatureConfig()
