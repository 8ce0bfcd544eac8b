"""Frames at evenly spaced times of a clip, in bounded memory.

A file is scanned once for its timeline. Each clip is then decoded only from the key frame before
each sampled frame.
"""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence

import av
import numpy as np

from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.video import containers, images, pixels, sampling
from mql_tf.video.clip import Clip
from mql_tf.video.timeline import Timeline, scan_timeline

_MAX_CACHED_TIMELINES = 32  # More than the decoder threads, which process a file's clips in order.
_MIN_SEEK_PACKETS = 256  # A shorter distance is faster to read than to seek.
_CACHE_LOCK = threading.Lock()


def read_frames(clip: Clip, sample_count: int, image_size: int) -> np.ndarray:
    """Returns upright RGB frames: uint8 `[sample_count, image_size, image_size, 3]`."""
    convert = functools.partial(pixels.convert_frame, size=image_size)
    return np.stack(decode_frames(clip, sample_count, convert))


def decode_frames[T](
    clip: Clip, sample_count: int, convert: Callable[[av.VideoFrame], T]
) -> list[T]:
    """Returns the result of `convert` for each sampled frame."""
    try:
        if frames := images.decode_frames(clip, sample_count, convert):
            return frames
        # A timeline from the packets alone is wrong if the decoder omits a frame.
        for should_decode in (None, True):
            timeline = _get_timeline(clip.path, should_decode)
            indices = sampling.select_frames(clip, timeline.timestamps, sample_count)
            if timeline.can_decode_sparsely and (
                frames := _decode_sparsely(clip.path, timeline, indices, convert)
            ):
                return frames
        all_frames = enumerate(
            containers.decode_sequentially(clip.path, timeline.first_packet_index)
        )
        frame_by_index = {index: convert(frame) for index, frame in all_frames if index in indices}
        return [frame_by_index[index] for index in indices]
    except pixels.UnsupportedFormatError as error:
        raise MqlError(f"{clip.path} {error}") from None


def read_timestamps(path: str) -> np.ndarray | None:
    """Returns each frame's time and the end time; None for a still image or a directory."""
    if images.is_image(path):
        return images.read_timestamps(path)
    return _get_timeline(path).timestamps


def read_duration(path: str) -> float | None:
    """Returns the last of `read_timestamps`, without decoding a video file."""
    if not images.is_image(path):
        return float(scan_timeline(path, should_decode=False).timestamps[-1])
    timestamps = images.read_timestamps(path)
    return None if timestamps is None else float(timestamps[-1])


def matches_sampling_by_count(clip: Clip, sample_count: int) -> bool:
    """Returns whether `sampling.SAMPLING_BY_COUNT` gave the pixels that `read_frames` gives."""
    timestamps = read_timestamps(clip.path)
    if timestamps is None:
        return True
    if not images.is_image(clip.path):
        timeline = _get_timeline(clip.path)
        frames = containers.decode_sequentially(clip.path, timeline.first_packet_index)
        with contextlib.closing(frames):
            if not timeline.follows_pts or pixels.is_hdr(next(frames)):
                return False
    arguments = clip, timestamps, sample_count
    return sampling.select_frames(*arguments) == sampling.select_frames_by_count(*arguments)


def _get_timeline(path: str, should_decode: bool | None = None) -> Timeline:
    """Returns the cached timeline, unless the file has changed. Concurrent calls share one scan."""
    if files.is_remote(path):
        file_status = files.gfile.stat(path)
        identity = file_status.length, file_status.mtime_nsec
    else:  # `gfile` truncates a local file's time to seconds.
        identity = os.path.getsize(path), os.stat(path).st_ctime_ns
    with _CACHE_LOCK:
        lock, scan = _create_scanner(files.to_absolute_path(path), path, identity)
    with lock:
        return scan(should_decode)


@functools.lru_cache(_MAX_CACHED_TIMELINES)
def _create_scanner(
    absolute_path: str, path: str, identity: tuple[int, int]
) -> tuple[threading.Lock, Callable[[bool | None], Timeline]]:
    """All arguments are the cache's key."""
    return threading.Lock(), functools.cache(functools.partial(scan_timeline, path))


def _decode_sparsely[T](
    path: str, timeline: Timeline, indices: Sequence[int], convert: Callable[[av.VideoFrame], T]
) -> list[T]:
    """Decodes only the frames' dependencies. Returns [] if the decoder omits one of the frames."""
    packet_indices = timeline.packet_indices
    key_indices = np.flatnonzero(timeline.packets["is_key"][packet_indices])
    key_packets = np.append(timeline.first_packet_index, packet_indices[key_indices])
    targets = packet_indices[list(indices)].tolist()
    is_required = np.zeros(len(timeline.packets) + 1, bool)
    for start, target in zip(
        key_packets[key_indices.searchsorted(indices, "right")], targets, strict=True
    ):
        is_required[start : target + 1] = True
    frame_by_packet: dict[int | None, T] = {}
    target_set = set(targets)
    for may_seek in (True, False):  # An inexact seek may skip a required packet.
        with containers.open_video(path) as (video, stream):
            for index, packet in _read_packets(video, stream, timeline, is_required, may_seek):
                frames = containers.decode_packet(stream, packet, index)
                if not is_required[index + 1]:
                    frames += stream.codec_context.decode(None)
                    stream.codec_context.flush_buffers()
                frame_by_packet |= {f.pts: convert(f) for f in frames if f.pts in target_set}
        if len(frame_by_packet) == len(target_set):
            return [frame_by_packet[target] for target in targets]
    return []


def _read_packets(
    video: av.container.InputContainer,
    stream: av.VideoStream,
    timeline: Timeline,
    is_required: np.ndarray,
    may_seek: bool,
) -> Iterator[tuple[int, av.Packet]]:
    """Yields the required packets with their indices. Stops early if a seek fails."""
    packets, next_index = containers.demux_packets(video, stream), 0
    for index in np.flatnonzero(is_required).tolist():
        entry = timeline.packets[index]
        has_position = entry["offset"] > 0 and not np.isnan(entry["dts"])
        if may_seek and has_position and index - next_index > _MIN_SEEK_PACKETS:
            try:
                # One second early, because a transport stream has no index.
                video.seek(int(entry["dts"] - 1 / (stream.time_base or 1)), stream=stream)
            except av.FFmpegError:
                return
            packets = containers.demux_packets(video, stream)
            packet = next((p for p in packets if (p.pos or -1) >= entry["offset"]), None)
        else:
            packet = next(itertools.islice(packets, index - next_index, None), None)
        if packet is None or (packet.pos or -1, packet.size) != (entry["offset"], entry["size"]):
            return
        yield index, packet
        next_index = index + 1
