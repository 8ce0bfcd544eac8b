import av
import numpy as np
import pytest

from mql_tf.errors import MqlError
from mql_tf.video import pixels
from mql_tf.video.clip import Clip
from mql_tf.video.decoding import read_frames

COLORS = np.array([[200, 60, 70], [40, 160, 90], [110, 110, 110], [70, 90, 200]], np.uint8)
BT709_TO_BT2020 = np.array([[6274, 3293, 433], [691, 9195, 114], [164, 880, 8956]]) / 1e4


def encode_pq(nits):
    power = (nits / 1e4) ** (1305 / 8192)
    return ((107 / 128 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def encode_hlg(nits):
    """ITU-R BT.2100's inverse EOTF, for a display of 1,000 nits."""
    luminance = nits @ [0.2627, 0.678, 0.0593] / 1000
    light = nits / 1000 * luminance[..., None] ** (-1 / 6)
    logarithm = 0.17883277 * np.log(np.maximum(12 * light - 0.28466892, 1e-9)) + 0.55991073
    return np.where(light <= 1 / 12, np.sqrt(3 * light), logarithm)


@pytest.mark.slow
@pytest.mark.parametrize(("transfer", "encode"), [(16, encode_pq), (18, encode_hlg)])
def test_hdr_is_mapped_to_its_sdr_source(transfer, encode):
    image = COLORS.reshape(2, 2, 3).repeat(8, 0).repeat(8, 1)
    signal = encode(203 * (image / 255) ** 2.4 @ BT709_TO_BT2020.T)
    frame = av.VideoFrame.from_ndarray(np.round(65535 * signal).astype(np.uint16), "rgb48le")
    frame.color_trc, frame.color_primaries = transfer, 9
    assert np.abs(255 * signal - image).max() > 40
    np.testing.assert_allclose(pixels.convert_frame(frame, 16), image, atol=15)


def test_unsupported_color_matrix_is_named(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        options = {"x264-params": "colormatrix=YCgCo"}
        stream = container.add_stream("libx264", 10, options, width=16, height=16)
        container.mux(stream.encode(av.VideoFrame(16, 16, "yuv420p")) + stream.encode())
    with pytest.raises(MqlError, match="a.mp4 uses the YCgCo color matrix"):
        read_frames(Clip(str(tmp_path / "a.mp4")), 1, 8)


def test_aspect_ratio_is_kept():
    assert pixels.convert_frame(av.VideoFrame(64, 16, "rgb24"), 32, True).shape == (8, 32, 3)
