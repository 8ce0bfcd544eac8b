"""Frame sampling, shared by all decoders."""

import numpy as np

from mql_tf.errors import MqlError
from mql_tf.video.clip import Clip, TimeSpan

SAMPLING = "frame shown at the middle of equal durations"
# For arrays of features, and for videos in feature directories of releases before 0.3.0.
SAMPLING_BY_COUNT = "middle frame of equal parts"
_EPSILON_SECONDS = 1e-7  # A time at the boundary of two frames belongs to the second.
_MAX_JITTER = 0.25  # In frames. Containers round the timestamps of a constant frame rate.


def sample_frame_indices(frame_count: int, sample_count: int) -> np.ndarray:
    """Returns the midpoints of `sample_count` equal segments. Indices repeat in short clips."""
    return (2 * np.arange(sample_count) + 1) * frame_count // (2 * sample_count)


def resolve_span(clip: Clip, timestamps: np.ndarray) -> tuple[float, float]:
    """Returns the start and end of the part of `clip.span` that has frames.

    `timestamps` has each frame's presentation time, then the video's end time, in seconds.
    """
    span, duration = clip.span, round(float(timestamps[-1]), 6)
    if span.start >= duration:
        raise MqlError(f"{clip.path} ends at {duration:g} s, before the start at {span.start:g} s.")
    # `span.end` may slightly exceed the duration. A large excess implies a wrong time unit.
    if span.end and span.end > 2 * duration + 5:
        raise MqlError(
            f"{clip.path} ends at {duration:g} s, long before the end at {span.end:g} s."
        )
    start, end = np.clip([span.start, span.end or np.inf], timestamps[0], timestamps[-1]).tolist()
    return start, end


def sample_times(clip: Clip, timestamps: np.ndarray, sample_count: int) -> np.ndarray:
    """Returns the midpoints of `sample_count` equal durations of the clip, in seconds."""
    start, end = resolve_span(clip, timestamps)
    return start + (end - start) * (np.arange(sample_count) + 0.5) / sample_count


def select_frames(clip: Clip, timestamps: np.ndarray, sample_count: int) -> list[int]:
    """Returns the indices of the frames that are shown at `sample_times`."""
    grid, period = np.linspace(timestamps[0], timestamps[-1], len(timestamps), retstep=True)
    starts = grid if np.abs(timestamps - grid).max() <= _MAX_JITTER * period else timestamps
    times = sample_times(clip, timestamps, sample_count) + _EPSILON_SECONDS
    return [*map(int, starts[:-1].searchsorted(times) - 1)]


def select_untimed_frames(clip: Clip, frame_count: int, sample_count: int) -> list[int]:
    """Returns evenly spaced indices into a directory of frames, or a still image."""
    if clip.span != TimeSpan():
        raise MqlError(f"{clip.path} has no timestamps, so it has no start or end.")
    return [*map(int, sample_frame_indices(frame_count, sample_count))]


def select_frames_by_count(clip: Clip, timestamps: np.ndarray, sample_count: int) -> list[int]:
    """Returns the indices that `SAMPLING_BY_COUNT` selects. Its times start at the first frame."""
    starts = (timestamps[:-1] - timestamps[0]).round(6)
    start = int(starts.searchsorted(clip.span.start, "right")) - 1
    stop = int(starts.searchsorted(clip.span.end or np.inf))
    return [*map(int, start + sample_frame_indices(max(stop - start, 1), sample_count))]
