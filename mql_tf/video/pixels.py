"""Converts decoded frames to upright, standard-dynamic-range RGB images."""

import functools
import threading

import av
import av.filter
import numpy as np
from av.sidedata.sidedata import Type

from mql_tf.config import limits
from mql_tf.errors import MqlError

_BACKGROUND = 255  # Transparent pixels are composited on white, as in a browser.
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}  # The code points of ITU-T H.273.
_TONE_MAPPER_LOCK = threading.Lock()
_UNSUPPORTED_MATRICES = {
    8: "YCgCo",
    10: "BT.2020 constant luminance",
    11: "SMPTE 2085",
    12: "chromaticity-derived",
    13: "chromaticity-derived constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}


class UnsupportedFormatError(Exception):
    """The message continues a sentence whose subject is the file."""


def validate_frame_size(path: str, width: int, height: int) -> None:
    if width * height > limits.MAX_PIXELS_PER_FRAME:
        raise MqlError(
            f"{path} has frames of {width}×{height}, over the limit of "
            f"{limits.MAX_PIXELS_PER_FRAME:,} pixels. Scale it down."
        )


def is_hdr(frame: av.VideoFrame) -> bool:
    return frame.color_trc in _HDR_TRANSFERS


def convert_frame(frame: av.VideoFrame, size: int, keep_aspect_ratio: bool = False) -> np.ndarray:
    """Returns uint8 `[size, size, 3]`, or with `keep_aspect_ratio` a longer side of `size`."""
    width = height = size
    if keep_aspect_ratio:
        scale = size / max(frame.width, frame.height)
        width, height = (max(1, round(scale * side)) for side in (frame.width, frame.height))
    try:
        sdr_frame = _tone_map_frame(frame, size) if is_hdr(frame) else _remove_alpha(frame)
        pixels = sdr_frame.to_ndarray(
            width=width, height=height, format="rgb24", interpolation="BILINEAR"
        )
    except av.FFmpegError:
        matrix_name = _UNSUPPORTED_MATRICES.get(frame.colorspace)
        cause = f"{matrix_name} color matrix" if matrix_name else f"{frame.format.name} format"
        raise UnsupportedFormatError(
            f"uses the {cause}, which FFmpeg cannot convert to RGB. Re-encode it as BT.709."
        ) from None
    return _rotate_upright(pixels, frame)


def _tone_map_frame(frame: av.VideoFrame, size: int) -> av.VideoFrame:
    pixels = frame.to_ndarray(width=size, height=size, format="rgb48le", interpolation="BILINEAR")
    # A new frame has no per-frame metadata, which would make the filter recompute its table.
    rgb_frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels, np.uint16), "rgb48le")
    rgb_frame.color_trc, rgb_frame.color_primaries = frame.color_trc, frame.color_primaries
    with _TONE_MAPPER_LOCK:
        graph = _create_tone_mapper(size, frame.color_trc, frame.color_primaries)
        graph.vpush(rgb_frame)
        return graph.vpull()


@functools.lru_cache(maxsize=8)
def _create_tone_mapper(size: int, transfer: int, primaries: int) -> av.filter.Graph:
    """The graph takes seconds to compute its lookup table for `transfer` and `primaries`.

    Reference white becomes SDR's white, and brighter colors are clipped. The perceptual intent
    would keep highlights, but darkens the rest of the image by a fifth or more.
    """
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add("buffer", f"video_size={size}x{size}:pix_fmt=rgb48le:time_base=1"),
        graph.add("scale", "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()
    return graph


def _remove_alpha(frame: av.VideoFrame) -> av.VideoFrame:
    if not (frame.format.has_palette or any(c.is_alpha for c in frame.format.components)):
        return frame
    pixels = frame.to_ndarray(format="rgba")
    rgb, alpha = pixels[..., :3], pixels[..., 3:]
    if alpha.min() < 255:
        opacity = alpha.astype(np.uint16)
        rgb = ((rgb * opacity + _BACKGROUND * (255 - opacity) + 127) // 255).astype(np.uint8)
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb, np.uint8), "rgb24")


def _rotate_upright(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    matrix = frame.side_data.get(Type.DISPLAYMATRIX)
    if matrix is None:
        return pixels
    # A stored (x, y) is displayed at (a x + c y, b x + d y). The matrix may include a flip.
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32, 5).tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.transpose(1, 0, 2), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
