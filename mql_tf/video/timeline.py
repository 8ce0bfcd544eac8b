"""The time at which a player shows each frame of a video file.

Header frame counts and durations are unreliable, so this is computed from the packets. They are
decoded only if their timestamps do not determine the order of the frames.
"""

import array
import dataclasses
import math
from collections.abc import Iterator

import av
import numpy as np

from mql_tf.errors import MqlError
from mql_tf.video import containers, truncation

# Codecs whose key frames can be decoded independently.
_SKIPPABLE_CODECS = {
    *("h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "mpeg2video", "mjpeg", "prores", "theora"),
    *("h263", "flv1", "msmpeg4v2", "msmpeg4v3", "wmv1", "wmv2", "wmv3", "mpeg1video"),
}
_CONTAINERS_WITHOUT_PTS = ("avi", "asf")  # FFmpeg derives their pts from the decoding order.
_MAX_GAP_SECONDS = 10  # As in FFmpeg, a longer gap in a transport stream is a discontinuity.
_PARSER_DELAY_PACKETS = 2  # The number of packets by which a continuity error precedes its cause.
_PACKET_DTYPE = np.dtype(
    [(name, float) for name in ("pts", "dts", "duration")]
    + [(name, np.int64) for name in ("offset", "size")]
    + [(name, bool) for name in ("is_key", "is_corrupt", "is_discarded")]
)


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The frames in presentation order. Times are seconds from the start of the earliest stream."""

    timestamps: np.ndarray  # [frames + 1]: each frame's start, then the last frame's end.
    packet_indices: np.ndarray  # [frames]
    packets: np.ndarray  # [packets] of `_PACKET_DTYPE`, in file order. Its times are in ticks.
    first_packet_index: int  # Of the first key frame. Earlier packets cannot be decoded.
    can_decode_sparsely: bool  # Whether decoding may start at any key frame.
    follows_pts: bool  # Whether the frames are all packets, ordered and timed by their stored pts.


def scan_timeline(path: str, should_decode: bool | None = None) -> Timeline:
    """Reads every packet. `should_decode` lists the frames by decoding; None if needed."""
    with containers.open_video(path) as (video, stream):
        truncation.validate_not_truncated(path, video.format.name)
        can_decode_sparsely = stream.codec_context.codec.canonical_name in _SKIPPABLE_CODECS
        allows_discontinuities = bool(video.format.flags & av.format.Flags.ts_discont.value)
        has_pts = video.format.name not in _CONTAINERS_WITHOUT_PTS
        is_reordered = stream.codec_context.has_b_frames
        seconds_per_tick, frame_duration = (
            float(stream.time_base or 1),
            1 / float(stream.guessed_rate or 25),
        )
        start_offset = 0.0
        if stream.start_time is not None and video.start_time is not None:
            start_offset = max(
                0, round(stream.start_time * seconds_per_tick - video.start_time / av.time_base, 5)
            )
        audio_times = array.array("d")
        packets = np.fromiter(_describe_packets(video, stream, audio_times), _PACKET_DTYPE)
    _validate_packets(path, packets, allows_discontinuities)
    has_pts &= not np.isnan(packets["pts"]).any()
    has_order = has_pts or not (is_reordered or np.isnan(packets["dts"]).any())
    dts = _fill_missing_times(seconds_per_tick * packets["dts"], frame_duration)
    stored_times = seconds_per_tick * packets["pts"] if has_pts else dts
    # No frame is decoded before a key frame and shown after it.
    is_reset = packets["is_key"][1:] & (np.diff(stored_times) < 0)
    if allows_discontinuities:
        is_reset |= _find_discontinuities(dts, np.sort(audio_times))
    times = _join_segments(np.split(stored_times, np.flatnonzero(is_reset) + 1), frame_duration)
    is_shown, first_index = ~packets["is_discarded"], int(packets["is_key"].argmax())
    is_continuous = np.array_equal(times, stored_times)
    times += start_offset - times[is_shown].min()
    can_decode_sparsely &= bool(packets["is_key"].any())
    if should_decode is None:
        should_decode = not (
            can_decode_sparsely and has_order and len(np.unique(times)) == len(times)
        )
    if should_decode:
        frames = containers.decode_sequentially(path, first_index)
        indices = np.array([frame.pts for frame in frames], float)
        can_decode_sparsely &= not np.isnan(indices).any() and len(np.unique(indices)) == len(
            indices
        )
        indices = _fill_missing_times(indices, 1).astype(int).clip(0, len(times) - 1)
    else:
        # Frames that are shown before the first key frame refer to packets before the file's start.
        indices = np.flatnonzero(is_shown & (times >= times[first_index]))
        indices = indices[times[indices].argsort()]
    if not len(indices):
        raise MqlError(f"{path} has no frames that can be decoded.")
    starts = np.sort(times[indices])
    last_duration = seconds_per_tick * packets["duration"][indices[-1]] or _get_median_gap(
        starts, frame_duration
    )
    timestamps = np.append(starts, starts[-1] + last_duration)
    follows_pts = has_order and is_continuous and len(indices) == is_shown.sum()
    return Timeline(
        timestamps, indices, packets, first_index, can_decode_sparsely, bool(follows_pts)
    )


def _describe_packets(
    video: av.container.InputContainer, stream: av.VideoStream, audio_times: array.array
) -> Iterator[tuple]:
    """Yields a `_PACKET_DTYPE` row per packet, and fills `audio_times` for a transport stream."""
    has_discontinuities = video.format.flags & av.format.Flags.ts_discont.value
    for packet in video.demux(stream, *video.streams.audio[: bool(has_discontinuities)]):
        pts, dts = (math.nan if ticks is None else ticks for ticks in (packet.pts, packet.dts))
        if packet.stream_index != stream.index:
            audio_times.append(pts * float(packet.time_base or 0))
        elif packet.size:
            flags = packet.is_keyframe, packet.is_corrupt, packet.is_discard
            yield pts, dts, packet.duration or 0, packet.pos or -1, packet.size, *flags


def _validate_packets(path: str, packets: np.ndarray, allows_discontinuities: bool) -> None:
    if packets["is_discarded"].all():
        raise MqlError(f"{path} has no frames.")
    for index in np.flatnonzero(packets["is_corrupt"]):
        # The continuity counter of a transport stream restarts with each joined segment.
        if not (
            allows_discontinuities
            and packets["is_key"][index : index + _PARSER_DELAY_PACKETS + 1].any()
        ):
            raise MqlError(f"{path} is truncated or corrupt at frame {index}.")


def _fill_missing_times(times: np.ndarray, frame_duration: float) -> np.ndarray:
    """Replaces each NaN by interpolation, or at either end by steps of `frame_duration`."""
    steps, is_known = frame_duration * np.arange(len(times)), ~np.isnan(times)
    if not is_known.any():
        return steps
    estimates = steps + np.interp(steps, steps[is_known], (times - steps)[is_known])
    return np.where(is_known, times, estimates)


def _find_discontinuities(dts: np.ndarray, audio_times: np.ndarray) -> np.ndarray:
    """Marks each step that goes back, or that is a long, unusual gap with no audio in it."""
    gaps = np.diff(dts)
    is_long = gaps > _MAX_GAP_SECONDS * max(1, _get_median_gap(dts, 0))
    audio_starts, audio_ends = audio_times.searchsorted([dts[:-1] + gaps / 3, dts[1:] - gaps / 3])
    return np.asarray((gaps < 0) | is_long & (audio_starts == audio_ends))


def _join_segments(segment_times: list[np.ndarray], frame_duration: float) -> np.ndarray:
    """Shifts each segment's times to follow the previous segment's."""
    first_segment, *later_segments = segment_times
    segments = [first_segment]
    for segment in later_segments:
        previous_end = segments[-1].max() + _get_median_gap(np.sort(segments[-1]), frame_duration)
        segments.append(segment - segment.min() + previous_end)
    return np.concatenate(segments)


def _get_median_gap(times: np.ndarray, default: float) -> float:
    return (len(times) > 1 and float(np.median(np.diff(times)))) or default
