import socket
import struct

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from mql_tf.errors import MqlError
from mql_tf.video.clip import Clip, TimeSpan
from mql_tf.video.decoding import read_frames
from mql_tf.video.discovery import find_videos
from tests.samples import write_video

IMAGE_SIZE = 32
CODECS = {"mp4": "libx264", "MOV": "mpeg4", "avi": "mpeg4", "webm": "libvpx-vp9", "mkv": "libx264"}
CODECS |= {"mpg": "mpeg2video", "ts": "libx264", "h264": "libx264", "wmv": "wmv2", "flv": "flv"}
TRUNCATION_EXTENSIONS = ["mp4", "streamable.mp4", "avi", "webm", "wmv", "flv", "gif", "jpg", "png"]


def read_clip(path, frame_count, start="", end=""):
    return read_frames(Clip(str(path), TimeSpan.parse(start, end)), frame_count, IMAGE_SIZE)


def create_indexed_frames(frame_count):
    """Returns frames that encode their index as eight black or white stripes."""
    bits = np.unpackbits(np.arange(frame_count, dtype=np.uint8)[:, None], 1).repeat(
        IMAGE_SIZE // 8, 1
    )
    return [np.tile(255 * row[:, None], (IMAGE_SIZE, 1, 3)) for row in bits]


def decode_indices(frames):
    return np.packbits(frames.mean((1, 3))[:, 2 :: IMAGE_SIZE // 8] > 127, 1).ravel().tolist()


def create_quadrant_image():
    colors = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (255, 255, 0)]], np.uint8)
    return colors.repeat(IMAGE_SIZE // 2, 0).repeat(IMAGE_SIZE // 2, 1)


def assert_images_close(actual, expected):
    assert np.abs(actual.astype(int) - np.asarray(expected)).mean() < 12


@pytest.mark.parametrize("extension", CODECS)
def test_uniform_sampling(tmp_path, extension):
    options = {"g": "7", "bf": "0" if extension in ("wmv", "flv") else "2"}
    path = write_video(
        tmp_path / f"-a.{extension}", create_indexed_frames(60), CODECS[extension], **options
    )
    assert decode_indices(read_clip(path, 4)) == [7, 22, 37, 52]


def test_short_clip_repeats_frames(tmp_path):
    assert decode_indices(
        read_clip(write_video(tmp_path / "a.mp4", create_indexed_frames(2)), 4)
    ) == [0, 0, 1, 1]


@pytest.mark.parametrize("extension", ["mp4", "avi", "webm", "ts"])
def test_time_span(tmp_path, extension):
    path = write_video(
        tmp_path / f"a.{extension}", create_indexed_frames(60), CODECS[extension], g="7"
    )
    assert decode_indices(read_clip(path, 2, "2", "0:03")) == [22, 27]  # 10 frames per second.
    assert decode_indices(read_clip(path, 2, "5,2", "9")) == [54, 58]
    assert decode_indices(read_clip(path, 2, "1.01", "1.02")) == [10, 10]
    with pytest.raises(MqlError, match="ends at 6 s, before the start at 7 s"):
        read_clip(path, 2, "7")
    with pytest.raises(MqlError, match="long before the end at 6000 s"):
        read_clip(path, 2, "0", "6000")


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [
        ("3", "2", "not after"),
        ("1,500", "", "thousands"),
        ("-1", "", "neither"),
        ("", "nan", "neither"),
    ],
)
def test_invalid_time_is_rejected(start, end, message):
    with pytest.raises(MqlError, match=message):
        TimeSpan.parse(start, end)


def test_time_in_scientific_notation():
    assert TimeSpan.parse("5E-01", "1.200250000000000000e+03") == TimeSpan(0.5, 1200.25)


@pytest.mark.parametrize("header_count", [0, 5, 10**6])
def test_header_frame_count_is_ignored(tmp_path, header_count):
    content = bytearray(write_video(tmp_path / "a.avi", create_indexed_frames(60)).read_bytes())
    struct.pack_into("<I", content, content.index(b"avih") + 24, header_count)
    struct.pack_into("<I", content, content.index(b"strh") + 40, header_count)
    (tmp_path / "a.avi").write_bytes(content)
    assert decode_indices(read_clip(tmp_path / "a.avi", 4)) == [7, 22, 37, 52]


@pytest.mark.parametrize(
    ("matrix", "transform"),
    [
        ((0, 1, -1, 0), lambda x: np.rot90(x, -1)),  # Portrait orientation.
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda x: np.rot90(x, 2)),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_display_matrix(tmp_path, matrix, transform):
    content = bytearray(write_video(tmp_path / "a.mp4", [create_quadrant_image()]).read_bytes())
    a, b, c, d = (entry * 2**16 for entry in matrix)
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a, b, 0, c, d)
    (tmp_path / "a.mp4").write_bytes(content)
    assert_images_close(read_clip(tmp_path / "a.mp4", 1)[0], transform(create_quadrant_image()))


def test_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(create_quadrant_image()).save(tmp_path / "a.JPG", exif=exif, quality=95)
    assert_images_close(read_clip(tmp_path / "a.JPG", 2)[1], np.rot90(create_quadrant_image(), -1))


def test_16_bit_image_is_scaled(tmp_path):
    Image.fromarray(np.full((4, 4), 2**15, np.uint16)).save(tmp_path / "a.png")
    assert_images_close(read_clip(tmp_path / "a.png", 1), 128)
    Image.fromarray(np.ones((4, 4), np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(MqlError, match="a.tif .*32-bit"):
        read_clip(tmp_path / "a.tif", 1)


@pytest.mark.parametrize(
    ("disposal", "transparent", "disposed_color"),
    [(1, True, (255, 0, 0)), (2, True, (255, 255, 255)), (2, False, (0, 0, 255))],
)
def test_gif_disposal_and_transparency(tmp_path, disposal, transparent, disposed_color):
    """Each frame offsets a red bar by 8 rows; `transparent` masks the blue background."""
    frames = []
    for index in range(4):
        indices = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
        indices[8 * index : 8 * index + 8, 4:20] = 1
        frames.append(Image.fromarray(indices))
        frames[-1].putpalette([0, 0, 255, 255, 0, 0])
    options = {"disposal": disposal, "duration": [100, 100, 700, 100], "comment": b"\xa8"}
    options |= {"transparency": 0} if transparent else {"background": 0}
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:], **options)
    (third_frame,) = read_clip(tmp_path / "a.gif", 1, "0.5", "0.8")
    np.testing.assert_array_equal(third_frame, read_clip(tmp_path / "a.gif", 4)[2])
    background = (255, 255, 255) if transparent else (0, 0, 255)
    assert [tuple(third_frame[row, 9]) for row in (12, 20, 28)] == [
        disposed_color,
        (255, 0, 0),
        background,
    ]


def create_noise_frames(frame_count):
    return list(
        np.random.default_rng(0).integers(
            0, 256, (frame_count, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8
        )
    )


@pytest.mark.parametrize("extension", TRUNCATION_EXTENSIONS)
@pytest.mark.parametrize("retained_fraction", [0.3, 0.6, 0.9])
def test_truncated_file_is_rejected(tmp_path, extension, retained_fraction):
    path = tmp_path / f"a.{extension}"
    if extension in ("gif", "jpg", "png"):
        first_image, *other_images = map(Image.fromarray, create_noise_frames(9))
        first_image.save(
            path, **{"save_all": True, "append_images": other_images} if "gif" in extension else {}
        )
    else:
        layout = {"movflags": "faststart"} if "streamable" in extension else {}
        write_video(path, create_noise_frames(30), CODECS[extension.rpartition(".")[2]], layout)
    assert read_clip(path, 2).shape == (2, IMAGE_SIZE, IMAGE_SIZE, 3)
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(MqlError, match=f"(?i){path.name}.* (truncated|cannot be decoded)"):
        read_clip(path, 2)


@pytest.mark.parametrize("extension", ["avi", "webm", "mkv"])
def test_zero_filled_file_is_rejected(tmp_path, extension):
    path = write_video(tmp_path / f"a.{extension}", create_noise_frames(60), CODECS[extension])
    content = path.read_bytes()
    path.write_bytes(content + bytes(999))
    assert len(read_clip(path, 2)) == 2
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(MqlError, match="is truncated"):
        read_clip(path, 2)


def test_truncation_at_packet_boundary(tmp_path):
    path = write_video(
        tmp_path / "a.mp4", create_noise_frames(30), layout={"movflags": "faststart"}
    )
    with av.open(path) as video:
        offset = list(video.demux())[20].pos
    path.write_bytes(path.read_bytes()[:offset])
    with pytest.raises(MqlError, match="is truncated"):
        read_clip(path, 2)


def test_playlist_is_rejected(tmp_path):
    write_video(tmp_path / "secret.ts", create_indexed_frames(9), "mpeg2video")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        for text in (
            f"ffconcat version 1.0\nfile '{tmp_path}/secret.ts'\n",
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
            "",
        ):
            (tmp_path / "a.mp4").write_text(text)
            with pytest.raises(MqlError, match="a.mp4 (cannot be decoded|is empty)"):
                read_clip(tmp_path / "a.mp4", 1)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_frame_directory_numeric_order(tmp_path):
    for index, image in enumerate(create_indexed_frames(12)):
        ImageOps.grayscale(Image.fromarray(image)).save(tmp_path / f"at_{index * 1.25}.png")
    (tmp_path / "._frame_0.png").touch()
    assert decode_indices(read_clip(tmp_path, 4)) == [1, 4, 7, 10]
    with pytest.raises(MqlError, match="no start or end"):
        read_clip(tmp_path, 4, "1")


def test_find_videos(tmp_path):
    names = ["x/y/-a.MP4", "007.gif", "walk/1.jpg", "walk/2.jpg", "pets/cat.png", "pets/dog.png"]
    for name in [*names, "x/z9.jpg", ".hidden/b.mp4", "notes.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list(find_videos(tmp_path)) == ["-a", "007", "cat", "dog", "walk", "z9"]
    assert list(find_videos(tmp_path, stills=True)) == ["-a", "007", "1", "2", "cat", "dog", "z9"]
    (tmp_path / "x/007.avi").touch()
    with pytest.raises(MqlError, match="(?s)Two files have the same id.*007.gif and .*007.avi"):
        find_videos(tmp_path)
