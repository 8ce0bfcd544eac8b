"""Still images, directories of frames and animations, read by Pillow.

Pillow decodes GIFs because FFmpeg does not restore the background color between their frames.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal

import av
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.Image import DecompressionBombError

from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.video import pixels, sampling, truncation
from mql_tf.video.clip import Clip

EXTENSIONS = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "TIFF", "WEBP")
# Extra images in other formats are previews or depth maps.
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP")
_DECODE_ERRORS = (OSError, SyntaxError, ValueError, EOFError, IndexError, DecompressionBombError)
_NUMBER_PATTERN = re.compile(r"\d+(?:\.\d+)?")
_MAX_IGNORED_DELAY_MS, _DEFAULT_DELAY_MS = 10, 100  # As in browsers.


def list_frame_names(names: Sequence[str]) -> list[str]:
    """Returns the image names in numeric order, or [] unless they differ only in their numbers."""
    parts = {name: os.path.splitext(name.lower()) for name in names if not name.startswith(".")}
    stems = {name: stem for name, (stem, extension) in parts.items() if extension in EXTENSIONS}
    patterns = {_NUMBER_PATTERN.sub("/", stem) for stem in stems.values()}
    if len(patterns) != 1 or "/" not in patterns.pop() or len(set(stems.values())) < len(stems):
        return []
    return sorted(stems, key=lambda name: list(map(Decimal, _NUMBER_PATTERN.findall(stems[name]))))


def list_frame_paths(directory: str) -> list[str]:
    if names := list_frame_names(files.list_directory(directory)):
        return [files.join_path(directory, name) for name in names]
    raise MqlError(f"{directory} is a directory, but not one of numbered frames.")


def is_image(path: str) -> bool:
    """Returns whether `path` is an image, an animation or a directory."""
    if files.gfile.isdir(path):
        return True
    with _open_image(path) as image:
        return image is not None


def read_timestamps(path: str) -> np.ndarray | None:
    """Implements `decoding.read_timestamps` for a path that `is_image` accepts."""
    if files.gfile.isdir(path):
        return None
    with _open_image(path) as image:
        return None if image is None else _read_animation_timestamps(image)


def decode_frames[T](
    clip: Clip, sample_count: int, convert: Callable[[av.VideoFrame], T]
) -> list[T]:
    """Implements `decoding.decode_frames` for images. Returns [] if the file is not an image."""
    if files.gfile.isdir(clip.path):
        paths, decoded_frames = list_frame_paths(clip.path), []
        for index in sampling.select_untimed_frames(clip, len(paths), sample_count):
            if not (frame := decode_frames(Clip(paths[index]), 1, convert)):
                raise MqlError(f"{paths[index]} cannot be decoded as an image.")
            decoded_frames += frame
        return decoded_frames
    with _open_image(clip.path) as image:
        if image is None:
            return []
        if (timestamps := _read_animation_timestamps(image)) is None:
            indices = sampling.select_untimed_frames(clip, 1, sample_count)
        else:
            indices = sampling.select_frames(clip, timestamps, sample_count)
        frames = {i: convert(_read_upright_frame(image, i)) for i in sorted(set(indices))}
        return [frames[index] for index in indices]


@contextlib.contextmanager
def _open_image(path: str) -> Iterator[Image.Image | None]:
    with files.open_binary(path) as file:
        try:
            try:
                image = Image.open(file, formats=_FORMATS)
            except UnidentifiedImageError:
                yield None
                return
            pixels.validate_frame_size(path, *image.size)
            if image.format == "GIF":
                truncation.validate_not_truncated(path, "gif")
            yield image
        except _DECODE_ERRORS as error:
            raise MqlError(f"{path} cannot be decoded as an image: {error}") from None


def _read_animation_timestamps(image: Image.Image) -> np.ndarray | None:
    frame_count = getattr(image, "n_frames", 1) if image.format in _ANIMATED_FORMATS else 1
    if frame_count == 1:
        return None
    delays = [0.0]
    for index in range(frame_count):
        image.seek(index)
        image.load()
        delay = image.info.get("duration", 0)
        delays.append(delay if delay > _MAX_IGNORED_DELAY_MS else _DEFAULT_DELAY_MS)
    return np.cumsum(delays) / 1000


def _read_upright_frame(image: Image.Image, index: int) -> av.VideoFrame:
    image.seek(index)
    upright_image = ImageOps.exif_transpose(image)
    if upright_image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no defined range. Save it with 8 or 16 bits")
    if upright_image.mode.startswith("I;16"):  # Pillow would clip 16 bits, not scale them.
        upright_image = Image.fromarray((np.asarray(upright_image) >> 8).astype(np.uint8))
    return av.VideoFrame.from_ndarray(np.asarray(upright_image.convert("RGBA")), "rgba")
