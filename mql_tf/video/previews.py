"""The times and JPEG thumbnails of sampled frames, for HTML pages."""

import base64
import io

import numpy as np
from PIL import Image

from mql_tf.video import decoding, pixels, sampling
from mql_tf.video.clip import Clip


def read_frame_times(clip: Clip, sample_count: int) -> np.ndarray | None:
    """Returns the seconds at which the frames are sampled; None for a clip without timestamps."""
    timestamps = decoding.read_timestamps(clip.path)
    return None if timestamps is None else sampling.sample_times(clip, timestamps, sample_count)


def read_thumbnails(
    clip: Clip, sample_count: int, size: int, keep_aspect_ratio: bool = True
) -> list[str]:
    """Returns a data URL for each sampled frame."""
    return decoding.decode_frames(
        clip, sample_count, lambda x: _encode_jpeg(pixels.convert_frame(x, size, keep_aspect_ratio))
    )


def _encode_jpeg(image: np.ndarray) -> str:
    output = io.BytesIO()
    Image.fromarray(image).save(output, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(output.getvalue()).decode()}"
