"""Tests that sampled frames are those that a player shows at the sampled times."""

import bisect
from fractions import Fraction
from unittest import mock

import av
import numpy as np
import pytest
from PIL import Image

from mql_tf.errors import MqlError
from mql_tf.video import containers, decoding, previews
from mql_tf.video.clip import Clip, TimeSpan, format_time, get_time_span
from tests.mql_tf.video.test_decoding import (
    IMAGE_SIZE,
    create_indexed_frames,
    decode_indices,
    read_clip,
)

CODECS_BY_EXTENSION = {
    "mp4": ["libx264", "libx265", "mpeg4", "libvpx-vp9"],
    "mkv": ["libx264", "mpeg4", "libvpx-vp9", "ffv1"],
    "ts": ["libx264", "libx265", "mpeg2video"],
    "avi": ["libx264", "mpeg4", "mpeg2video"],
    "flv": ["libx264"],
    "mpg": ["mpeg2video"],
}
pytestmark = pytest.mark.filterwarnings("ignore:The .* encoder did not use these options")
FRAME_RATES = [Fraction(24), Fraction(25), Fraction(30000, 1001)]


def write_stream(path, codec, ticks, rate=25, first_label=0, gop=12, b_frames=2, **options):
    """Encodes indexed frames at `ticks / rate` seconds. `options` select edge cases."""
    codec_options = {"g": str(gop), "bf": str(b_frames), "threads": "1", "sc_threshold": "1000000"}
    if codec.startswith("libx26"):
        parameters = f"scenecut=0:b-adapt=0:open-gop={options.get('open_gop', 0)}"
        codec_options["x264-params"] = parameters
        codec_options["x265-params"] = f"{parameters}:log-level=none:pools=none:frame-threads=1"
    labels = (first_label + np.arange(len(ticks))) % 256
    images = create_indexed_frames(256)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            codec, rate, codec_options, width=IMAGE_SIZE, height=IMAGE_SIZE
        )
        if seconds := options.get("audio_seconds"):  # It starts at 0.
            audio = container.add_stream("mp2", 48000, layout="mono")
            samples = av.AudioFrame.from_ndarray(
                np.zeros((1, 48000 * seconds), np.int16), layout="mono"
            )
            samples.sample_rate, samples.pts = 48000, 0
            container.mux(audio.encode(samples) + audio.encode())
        packets = []
        for tick, label in zip(ticks, labels, strict=True):
            frame = av.VideoFrame.from_ndarray(images[label], "rgb24")
            frame.pts, frame.time_base = int(tick), 1 / Fraction(rate)
            packets += stream.encode(frame)
        container.mux((packets + stream.encode())[options.get("first_packet", 0) :])
    return path


def decode_all(path):
    with av.open(str(path)) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


@pytest.mark.parametrize("seed", range(60))
def test_sampling_matches_sequential_decode(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(decoding, "_MIN_SEEK_PACKETS", 8)
    rng, extension = np.random.default_rng(seed), list(CODECS_BY_EXTENSION)[seed % 6]
    codec, rate = str(rng.choice(CODECS_BY_EXTENSION[extension])), rng.choice(FRAME_RATES)
    frame_count, durations = rng.integers(30, 120), [1]
    if extension in ("mp4", "mkv", "ts", "flv") and rng.random() < 0.5:
        durations = [1, 1, 1, 2, 9]
    offset = 0 if extension == "avi" else rng.choice([0, 0, 7, 250])
    ticks = np.cumsum([0, *rng.choice(durations, frame_count - 1)])
    options = {"gop": rng.integers(4, 40), "b_frames": rng.integers(4), "open_gop": seed // 6 % 2}
    path = write_stream(tmp_path / f"a.{extension}", codec, offset + ticks, rate, **options)
    all_frames = decode_all(path)
    assert decode_indices(np.stack(all_frames)) == list(range(frame_count))

    for _ in range(3):
        # Each sampled time is in the middle of a tick, where rounded timestamps have no effect.
        count = int(rng.integers(1, 6))
        step = int(rng.integers(ticks[-1] // count // 2)) * 2 + 1
        start = int(rng.integers(ticks[-1] - count * step + 1))
        span = TimeSpan(float(start / rate), float((start + count * step) / rate))
        sample_ticks = start + step * (np.arange(count) + 0.5)
        expected = [all_frames[bisect.bisect(ticks, tick) - 1] for tick in sample_ticks]
        actual = decoding.read_frames(Clip(str(path), span), count, IMAGE_SIZE)
        np.testing.assert_array_equal(actual, expected)
    if durations == [1]:
        indices = [(2 * index + 1) * frame_count // 10 for index in range(5)]
        np.testing.assert_array_equal(read_clip(path, 5), [all_frames[i] for i in indices])


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
@pytest.mark.parametrize("starts", [(25, 75), (500, 25), (25, 25), (25, 5000)])
def test_joined_transport_streams_play_in_file_order(tmp_path, codec, starts):
    segments = [
        write_stream(tmp_path / "segment.ts", codec, start + np.arange(50), 25, label).read_bytes()
        for start, label in zip(starts, (0, 50), strict=True)
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(segments))
    assert decode_indices(read_clip(tmp_path / "a.ts", 4)) == [12, 37, 62, 87]
    assert decode_indices(read_clip(tmp_path / "a.ts", 2, "1.96", "2.04")) == [49, 50]


def test_transport_stream_with_lost_packets_is_rejected(tmp_path):
    content = write_stream(tmp_path / "a.ts", "libx264", range(90), gop=90).read_bytes()
    offset = len(content) // 376 * 188
    (tmp_path / "a.ts").write_bytes(content[:offset] + content[offset + 5 * 188 :])
    with pytest.raises(MqlError, match="corrupt at frame"):
        read_clip(tmp_path / "a.ts", 4)


def test_long_frames_in_a_transport_stream_are_not_resets(tmp_path):
    time_lapse = write_stream(tmp_path / "a.ts", "libx264", range(0, 3000, 300), b_frames=0)
    assert decode_indices(read_clip(time_lapse, 2, "0", "30")) == [0, 1]
    ticks = [*range(50), *range(550, 600)]
    path = write_stream(tmp_path / "b.ts", "libx264", ticks, b_frames=0, audio_seconds=24)
    assert decode_indices(read_clip(path, 2, "10", "12")) == [49, 49]


def test_corrupt_matroska_size_does_not_hang(tmp_path):
    content = bytearray(write_stream(tmp_path / "a.mkv", "mpeg4", range(30)).read_bytes())
    content[content.index(bytes.fromhex("1F43B675")) + 4] = 0
    (tmp_path / "a.mkv").write_bytes(content)
    with pytest.raises(MqlError, match="has no frames"):
        read_clip(tmp_path / "a.mkv", 1)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.ts", "libx264"), ("a.ts", "mpeg2video"), ("a.avi", "mpeg4")]
)
def test_start_between_key_frames(tmp_path, name, codec):
    """The file starts at frame 25, and its first key frame is frame 50."""
    options = {"gop": 50, "b_frames": 0, "first_packet": 25}
    path = write_stream(
        tmp_path / name, codec, range(-25 * name.endswith("avi"), 150)[:150], **options
    )
    assert decode_indices(read_clip(path, 4)) == [62, 87, 112, 137]
    assert decode_indices(read_clip(path, 1, "2", "3")) == [87]
    assert decode_indices(read_clip(path, 1, "0", "0.5")) == [50]


@pytest.mark.parametrize("extension", ["mp4", "mkv", "ts"])
def test_video_that_starts_after_the_audio(tmp_path, extension):
    path = write_stream(tmp_path / f"a.{extension}", "libx264", range(50, 150), audio_seconds=1)
    assert decode_indices(read_clip(path, 2, "3", "5")) == [37, 62]
    assert decode_indices(read_clip(path, 2)) in ([25, 75], [24, 74])
    times = previews.read_frame_times(Clip(str(path)), 2)
    np.testing.assert_allclose(times, [3, 5], atol=0.02)


def test_gif_is_sampled_by_its_delays(tmp_path):
    first_image, *images = map(Image.fromarray, create_indexed_frames(4))
    durations = [0, 10, 1000, 400]  # Browsers show the first two for 100 ms.
    first_image.save(tmp_path / "a.gif", save_all=True, append_images=images, duration=durations)
    assert decode_indices(read_clip(tmp_path / "a.gif", 16)) == [0, 1, *[2] * 10, *[3] * 4]


def test_clips_share_one_scan_and_read_few_packets(tmp_path, monkeypatch):
    path, packet_count = write_stream(tmp_path / "a.mp4", "mpeg4", range(5000)), 0
    demux_packets = containers.demux_packets

    def count_packets(*arguments):
        nonlocal packet_count
        for packet in demux_packets(*arguments):
            packet_count += 1
            yield packet

    monkeypatch.setattr(containers, "demux_packets", count_packets)
    monkeypatch.setattr(decoding, "scan_timeline", scan := mock.Mock(wraps=decoding.scan_timeline))
    for start in range(100, 200, 10):
        expected = (25 * start + 12) % 256
        assert decode_indices(read_clip(path, 1, str(start), str(start + 1))) == [expected]
    assert scan.call_count == 1 and packet_count < 5000 + 10 * 60

    write_stream(path, "mpeg4", range(10))
    assert decode_indices(read_clip(path, 1)) == [5]


def test_sampling_by_count_matches_only_regular_videos(tmp_path):
    def is_unchanged(name, *arguments, span=TimeSpan(), **options):
        path = write_stream(tmp_path / name, "libx264", *arguments, **options)
        return decoding.matches_sampling_by_count(Clip(str(path), span), 4)

    assert is_unchanged("regular.mkv", range(40), Fraction(30000, 1001))
    assert is_unchanged("span.mp4", range(50), span=TimeSpan(0.2, 1))
    assert not is_unchanged("variable.mp4", [*range(20), *range(20, 200, 9)])
    assert not is_unchanged("reordered.avi", range(40))
    assert not is_unchanged("delayed.mp4", range(10, 60), span=TimeSpan(1, 2), audio_seconds=1)


def test_time_formats_round_trip():
    assert list(map(format_time, (0, 59.96, 75.25, 3725))) == [
        *("0:00.0", "1:00.0", "1:15.2", "1:02:05.0")
    ]
    for span in (TimeSpan(), TimeSpan(1.5), TimeSpan(0, 0.25)):
        assert get_time_span(f"a@b{span.suffix}") == span
