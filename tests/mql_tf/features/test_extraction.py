import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import load_file

from mql_tf.config.features import FeatureConfig
from mql_tf.errors import MqlError
from mql_tf.features import region_proposals
from mql_tf.features.cache import extract_features
from mql_tf.features.extractor import FeatureExtractor, VideoFeatures
from mql_tf.features.store import FeatureStore
from mql_tf.pretrained import assets
from mql_tf.runtime import hardware
from mql_tf.video.clip import Clip
from mql_tf.video.decoding import read_frames
from tests.samples import write_video

pytestmark = pytest.mark.slow


def create_image(red=200):
    image = np.full((224, 224, 3), 30, np.uint8)
    image[40:120, 120:200] = (red, 60, 60)
    return image


def compute_reference_fc6(image):
    """Computes fc6 by im2col in NumPy, in the checkpoint's channels-first layout."""
    weights = load_file(assets.fetch_vgg16())
    x = ((image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)
    x = x.transpose(2, 0, 1)
    for index in range(31):
        if (kernel := weights.get(f"features.{index}.weight")) is not None:
            padded_x = np.pad(x, [(0, 0), (1, 1), (1, 1)])
            windows = np.lib.stride_tricks.sliding_window_view(padded_x, (3, 3), (1, 2))
            x = np.tensordot(kernel, windows, ([1, 2, 3], [0, 3, 4]))
            x = np.maximum(x + weights[f"features.{index}.bias"][:, None, None], 0)
        elif index in (4, 9, 16, 23, 30):
            x = x.reshape(len(x), x.shape[1] // 2, 2, -1, 2).max((2, 4))
    pre_activations = weights["pre_logits.fc1.weight"].reshape(4096, -1) @ x.ravel()
    return np.maximum(pre_activations + weights["pre_logits.fc1.bias"], 0)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected.astype(float))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return Clip(str(write_video(tmp_path_factory.mktemp("clip") / "a.mp4", [create_image()])))


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.03)])
def test_vgg_matches_numpy(clip, precision, tolerance):
    if precision == "bfloat16" and not hardware.has_bfloat16():
        pytest.skip("emulated bfloat16 convolution takes minutes")
    expected = compute_reference_fc6(read_frames(clip, 1, 224)[0])
    actual = FeatureExtractor(FeatureConfig(frames=2), precision).extract_clip(clip).frames
    assert actual.shape == (2, 4096) and compute_relative_error(actual[1], expected) < tolerance


def test_region_proposals():
    full_box, top_box, _ = region_proposals.propose_regions(create_image(), 3) * 224
    assert full_box.tolist() == [0, 0, 224, 224]
    np.testing.assert_allclose(top_box, [40, 120, 120, 200], atol=8)
    assert (
        region_proposals.propose_regions(np.zeros_like(create_image()), 3) == [0, 0, 1, 1]
    ).all()


def test_cropped_and_pooled_regions(clip):
    pooled_features, cropped_features = (
        FeatureExtractor(FeatureConfig(1, 2, method), "float32").extract_clip(clip)
        for method in ("pool", "crop")
    )
    assert compute_relative_error(pooled_features.frames, cropped_features.frames) < 1e-3
    image = read_frames(clip, 1, 224)
    crop = tf.image.crop_and_resize(image, cropped_features.boxes[0, 1:], [0], [224, 224])[
        0
    ].numpy()
    assert (
        compute_relative_error(cropped_features.regions[0, 1], compute_reference_fc6(crop.round()))
        < 5e-3
    )
    frame_feature, region_feature = (
        x / np.linalg.norm(x) for x in cropped_features.regions[0].astype(float)
    )
    assert (
        pooled_features.regions[0, 1] @ region_feature
        > pooled_features.regions[0, 1] @ frame_feature
    )


def test_cache_invalidation(tmp_path, monkeypatch):
    def compute_mean_colors(self, images, boxes):
        return VideoFeatures(np.tile(images.mean((1, 2)), 100).astype(np.float16))

    monkeypatch.setattr(FeatureExtractor, "_run_network", compute_mean_colors)
    videos = {name: str(write_video(tmp_path / f"{name}.mp4", [create_image()])) for name in "ab"}
    videos["broken"] = str(tmp_path / "broken.mp4")
    (tmp_path / "broken.mp4").write_text("not a video")
    output_directory, settings = tmp_path / "features", FeatureConfig(frames=1)

    def run_extraction(settings=settings, **options):
        result = extract_features(
            videos, output_directory, settings, skip_unreadable=True, **options
        )
        return result.extracted_count, result.reused_count, list(result.errors)

    with pytest.raises(MqlError, match="(?s)1 of 3 videos cannot be read.*broken.mp4"):
        extract_features(videos, output_directory, settings, precision="bfloat16")
    with pytest.raises(MqlError, match="is unfinished"):
        FeatureStore(output_directory)
    assert run_extraction() == (0, 2, ["broken"])
    write_video(tmp_path / "b.mp4", [create_image(red=90)])
    assert run_extraction(precision="bfloat16") == (1, 1, ["broken"])
    assert (
        compute_relative_error(
            np.load(output_directory / "a.npy"), np.load(output_directory / "b.npy")
        )
        > 0.1
    )
    assert run_extraction(precision="float32") == (2, 0, ["broken"])
    (output_directory / "a.npy").write_bytes((output_directory / "a.npy").read_bytes()[:99])
    (output_directory / "sources/b.json").write_text("")
    assert run_extraction() == (2, 0, ["broken"])
    (tmp_path / "a.mp4").rename(tmp_path / "moved")  # Simulates a storage outage.
    assert run_extraction() == (0, 1, ["a", "broken"])
    (tmp_path / "moved").rename(tmp_path / "a.mp4")
    assert run_extraction() == (0, 2, ["broken"])
    with pytest.raises(MqlError, match="frames: 1, not 2"):
        run_extraction(FeatureConfig(frames=2))
    assert sorted(FeatureStore(output_directory).paths) == ["a", "b"]
