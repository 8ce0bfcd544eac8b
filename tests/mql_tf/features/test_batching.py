"""Tests extraction in batches that span videos against extraction of one video at a time."""

import itertools
import os

import numpy as np
import pytest
import tensorflow as tf

from mql_tf.config.features import FeatureConfig
from mql_tf.errors import MqlError
from mql_tf.features import extractor
from mql_tf.features.extractor import FeatureExtractor
from mql_tf.runtime import hardware
from mql_tf.video.clip import Clip
from tests.samples import write_video

IMAGE_COUNTS = (3, 0, 20, 1, 0, 0, 8, 20, 7, 0)  # 0 is a corrupt video.


class FakeBackbone:
    image_size = 64
    patch_encoder = None

    def __init__(self, dtype):
        self._dtype = dtype

    def compute_feature_maps(self, images):
        return tf.cast(images[:, ::16, ::16], self._dtype)

    def pool_features(self, maps):
        return tf.reshape(maps, [len(maps), -1])


@pytest.fixture
def fake_backbone(monkeypatch):
    monkeypatch.setattr(extractor, "get_backbone_class", lambda _: FakeBackbone)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("clips"), np.random.default_rng(0)
    paths = [directory / f"{index}.mp4" for index in range(len(IMAGE_COUNTS))]
    for path, image_count in zip(paths, IMAGE_COUNTS, strict=True):
        path.write_text("not a video")
        if image_count:
            blocks = rng.integers(0, 256, (image_count, 4, 4, 3), np.uint8)
            write_video(path, blocks.repeat(16, 1).repeat(16, 2))
    return [Clip(str(path)) for path in paths]


@pytest.mark.usefixtures("fake_backbone")
@pytest.mark.parametrize(("regions", "method"), [(0, "pool"), (2, "pool"), (2, "crop")])
def test_batches_match_single_videos(clips, regions, method):
    feature_extractor = FeatureExtractor(FeatureConfig(20, regions, method), "float32")
    results = feature_extractor.extract_clips(clips)
    for clip, image_count, result in zip(clips, IMAGE_COUNTS, results, strict=True):
        if not image_count:
            assert isinstance(result, MqlError) and clip.path in str(result)
            continue
        assert len(result.frames) == 20 and len(np.unique(result.frames, axis=0)) == image_count
        np.testing.assert_equal(vars(result), vars(feature_extractor.extract_clip(clip)))


@pytest.mark.usefixtures("fake_backbone")
@pytest.mark.parametrize(("has_gpu", "expected"), [(False, [16, 16, 16, 12]), (True, [64])])
def test_only_the_last_batch_is_padded(clips, monkeypatch, has_gpu, expected):
    def record_batch_size(self, images, boxes):
        batch_sizes.append(len(images))
        return extractor.VideoFeatures(images[:, 0, 0])

    batch_sizes = []
    monkeypatch.setattr(hardware, "has_gpu", lambda: has_gpu)
    monkeypatch.setattr(FeatureExtractor, "_run_network", record_batch_size)
    list(FeatureExtractor(FeatureConfig(frames=20)).extract_clips(clips))
    assert batch_sizes == expected  # For 59 distinct images.


@pytest.mark.usefixtures("fake_backbone")
def test_decoding_ahead_is_bounded(clips, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    counter = itertools.count()
    results = FeatureExtractor(FeatureConfig(frames=8)).extract_clips(clips[2] for _ in counter)
    assert len(list(itertools.islice(results, 10))) == 10
    assert next(counter) <= 10 + 2


@pytest.mark.slow
def test_vgg_features_do_not_depend_on_batch(clips):
    feature_extractor = FeatureExtractor(FeatureConfig(frames=1, regions=2), "float32")
    *_, actual = feature_extractor.extract_clips(clips[:4])
    expected = feature_extractor.extract_clip(clips[3])
    np.testing.assert_allclose(actual.regions, expected.regions, rtol=2e-3, atol=1e-3)
