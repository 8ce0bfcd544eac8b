"""A video, or a time span of one."""

import dataclasses
import re

from mql_tf.errors import MqlError

_SECONDS_PATTERN = r"\d{1,7}(?:[.,]\d*)?|\.\d+|\d(?:\.\d+)?[eE](?:-\d{1,2}|\+?0?\d)"
_TIME_PATTERN = re.compile(rf"(?:(?:(\d{{1,3}}):)?(\d{{1,4}}):)?({_SECONDS_PATTERN}) ?s?", re.ASCII)
_SPAN_SUFFIX = re.compile(r"@\d+(\.\d+)?-(\d+(\.\d+)?|end)$")


@dataclasses.dataclass(frozen=True)
class TimeSpan:
    """Seconds on a player's timeline. If `end` is None, the span extends to the last frame."""

    start: float = 0.0
    end: float | None = None

    @classmethod
    def parse(cls, start: str, end: str) -> TimeSpan:
        """Parses seconds or `[hours:]minutes:seconds`. Either may be empty."""
        span = cls(_parse_seconds(start) if start else 0.0, _parse_seconds(end) if end else None)
        if span.end is not None and span.end <= span.start:
            raise MqlError(
                f"the end ({end}) is not after the start ({start or 0}), to the millisecond"
            )
        return span

    @property
    def suffix(self) -> str:
        """The suffix that a clip's id adds to its video's id; empty for the full video."""
        end = "end" if self.end is None else f"{self.end:.10g}"
        return "" if self == TimeSpan() else f"@{self.start:.10g}-{end}"


@dataclasses.dataclass(frozen=True)
class Clip:
    path: str  # A video file, a still image or a directory of frames.
    span: TimeSpan = TimeSpan()


def get_video_id(clip_id: str) -> str:
    """Removes `TimeSpan.suffix` from a clip's id."""
    return _SPAN_SUFFIX.sub("", clip_id)


def get_time_span(clip_id: str) -> TimeSpan:
    """Returns the span whose `suffix` ends a clip's id."""
    match = _SPAN_SUFFIX.search(clip_id)
    start, _, end = match[0][1:].partition("-") if match else ("0", "", "end")
    return TimeSpan(float(start), None if end == "end" else float(end))


def format_time(seconds: float) -> str:
    """Formats `[hours:]minutes:seconds` to a tenth of a second, as `TimeSpan.parse` accepts."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    prefix = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else minutes
    return f"{prefix}:{tenths / 10:04.1f}"


def _parse_seconds(text: str) -> float:
    match = _TIME_PATTERN.fullmatch(text)
    if not match:
        raise MqlError(f"the time {text[:40]!r} is neither seconds nor minutes:seconds")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise MqlError(f"the comma in the time {text!r} may be a thousands or a decimal separator")
    hours, minutes, seconds = (float(field.replace(",", ".")) for field in match.groups("0"))
    return round(3600 * hours + 60 * minutes + seconds, 3)
