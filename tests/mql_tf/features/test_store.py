"""Tests for external features and word vectors."""

import zipfile

import h5py
import numpy as np
import pytest

from mql_tf.errors import MqlError
from mql_tf.features.store import FeatureStore
from mql_tf.text import word_vectors

FEATURES_A, FEATURES_B = np.arange(12.0).reshape(3, 4), -np.arange(12.0).reshape(3, 4)
STACKED_FEATURES = np.stack([FEATURES_A, FEATURES_B])


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


@pytest.mark.parametrize(
    ("arrays", "fragment"),
    [
        ({"7": FEATURES_A, "8": FEATURES_B}, ""),
        ({"train/7": FEATURES_A[:, :, None, None], "val/8": FEATURES_B[:, :, None, None]}, ""),
        (
            {"7/vgg": FEATURES_A, "8/vgg": FEATURES_B, "7/c3d": FEATURES_B, "8/c3d": FEATURES_A},
            "#vgg",
        ),
        ({"ids": [7, 8], "feat": STACKED_FEATURES}, ""),
        (
            {
                "vgg/ids": [7, 8],
                "vgg/feat": STACKED_FEATURES,
                "c3d/ids": [8, 7],
                "c3d/feat": STACKED_FEATURES,
            },
            "#vgg",
        ),
        ({"ids": [b"7", b"8"], "vgg": STACKED_FEATURES, "c3d": -STACKED_FEATURES}, "#vgg"),
    ],
)
def test_hdf5_layouts(tmp_path, arrays, fragment):
    store = FeatureStore(f"{write_hdf5(tmp_path / 'f.h5', arrays)}{fragment}")
    assert sorted(store.paths) == ["7", "8"]
    np.testing.assert_array_equal(store.read_features("8", 2, 0).frames, FEATURES_B[[0, 2]])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"vgg": STACKED_FEATURES}, "no list named ids"),
        ({"ids": [7, 8], "vgg": STACKED_FEATURES, "c3d": STACKED_FEATURES}, "Name the one to use"),
        (
            {"7/vgg": FEATURES_A, "7/c3d": FEATURES_A, "8/vgg": FEATURES_A, "8/c3d": FEATURES_A},
            "two entries for video 7",
        ),
        (
            {"vgg/7": FEATURES_A, "c3d/7": FEATURES_A, "vgg/8": FEATURES_A, "c3d/8": FEATURES_A},
            "two entries for video",
        ),
        ({"7": h5py.ExternalLink("other.h5", "7")}, "has no array"),
    ],
)
def test_ambiguous_hdf5_is_rejected(tmp_path, arrays, message):
    with pytest.raises(MqlError, match=message):
        FeatureStore(write_hdf5(tmp_path / "f.h5", arrays))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (FEATURES_A + np.nan, "NaN or infinite"),
        (FEATURES_A * 1e5, "beyond float16"),
        (FEATURES_A * 1e-9, "too small for float16"),
        (0 * FEATURES_A, "only zeros"),
        (np.ones((2, 2, 2, 2, 4)), r"shape \[2, 2, 2, 2, 4\]"),
        (np.ones((32, 7, 7)), "Transpose it"),
        (np.array([{"a": 1}]), "not a readable .npy"),
    ],
)
def test_invalid_features_are_rejected(tmp_path, array, message):
    np.save(tmp_path / "clip.npy", array)
    (tmp_path / "features.json").write_text('{"made by": "someone else"}')
    with pytest.raises(MqlError, match=f"clip.npy.*{message}"):
        FeatureStore(tmp_path).read_frames("clip")


def test_archives_and_inner_axes(tmp_path):
    np.savez(tmp_path / "unnamed.npz", FEATURES_A)
    np.savez_compressed(tmp_path / "timed.npz", rgb=FEATURES_A, fps=25, times=np.arange(3))
    np.savez(tmp_path / "named.npz", features=FEATURES_A, boxes=FEATURES_B)
    np.savez(tmp_path / "pooled.npz", features=FEATURES_A[:, None, None], times=np.ones((8, 2)))
    np.savez(tmp_path / "crops.npz", np.stack([FEATURES_A - 1, FEATURES_A + 1], 1))
    store = FeatureStore(tmp_path)
    assert len(store.paths) == 5
    for video in store.paths:
        np.testing.assert_array_equal(store.read_frames(video), FEATURES_A)
    np.savez(tmp_path / "named.npz", rgb=FEATURES_A, flow=FEATURES_B)
    with pytest.raises(MqlError, match="has the arrays rgb, flow; expected one matrix"):
        store.read_frames("named")
    np.savez(tmp_path / "named.npz", np.array([{}]))
    with pytest.raises(MqlError, match="not a readable .npz"):
        store.read_frames("named")


def test_default_vectors_are_glove_840b():
    the_vector, comma_vector, unknown_vector = word_vectors.load_word_vectors().embed_tokens(
        ["the", ",", "xyzzyq"]
    )
    np.testing.assert_allclose(the_vector[:3], [0.27204, -0.06203, -0.1884], atol=1e-3)
    np.testing.assert_allclose(comma_vector[:3], [-0.082752, 0.67204, -0.14987], atol=1e-3)
    assert not unknown_vector.any()


def test_glove_as_text_and_as_zip(tmp_path):
    text = "\ufeffdog 2 2\nDog 1 1\n\ufeffdog 9 9\n"
    text += ". . . 3 3\r\nat name@x.com 4 4\nParis 5 5\nPARIS 6 6\n\n"
    (tmp_path / "glove.txt").write_bytes(text.encode())
    with zipfile.ZipFile(tmp_path / "glove.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.txt", text)
    unzipped_vectors, zipped_vectors = (
        word_vectors.load_word_vectors(tmp_path / f"glove.{extension}")
        for extension in ("txt", "zip")
    )
    assert unzipped_vectors.identity == zipped_vectors.identity
    words = ["dog", ". . .", "at name@x.com", "paris", "at"]
    for vectors in (unzipped_vectors, zipped_vectors, zipped_vectors.select_words(words)):
        assert vectors.embed_tokens(words)[:, 0].tolist() == [2, 3, 4, 5, 0]
    with zipfile.ZipFile(tmp_path / "glove.zip", "a") as archive:
        archive.writestr("b.txt", "dog 7 7 7\n")
    with pytest.raises(MqlError, match="Name the one to use: .*glove.zip#b.txt"):
        word_vectors.load_word_vectors(tmp_path / "glove.zip")
    assert word_vectors.load_word_vectors(f"{tmp_path}/glove.zip#b.txt").embed_tokens(
        ["dog"]
    ).tolist() == [[7] * 3]


@pytest.mark.parametrize("line", ["cat 1", "cat 1 2 3", "cat 1 nan", "cat 1 x"])
def test_invalid_vector_line_is_rejected(tmp_path, line):
    (tmp_path / "glove.txt").write_text(f"dog 1 2\n{line}\n")
    with pytest.raises(MqlError, match="glove.txt, line 2"):
        word_vectors.load_word_vectors(tmp_path / "glove.txt")
