"""Resolves the video names in annotations to the available files."""

import posixpath
import re
import unicodedata
from collections.abc import Mapping, Sequence

from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.io.user_text import read_user_text
from mql_tf.video.clip import TimeSpan
from mql_tf.video.discovery import VIDEO_EXTENSIONS
from tfrecords_builder.annotations.cells import strip_decimal_point
from tfrecords_builder.annotations.sheets import validate_file_size

_MAP_LINE = re.compile(r'"?(.+?)"?\s*[\s,;]\s*"?(?:vid(?:eo)?(?=\d))?([^\s,;"]+)"?[\s,;]*', re.I)


def read_id_map(path: files.PathLike, encoding: str = "auto") -> dict[str, str]:
    """Returns file names keyed by video id, from MSVD-style `<file name> vid<id>` lines."""
    validate_file_size(path)
    names: dict[str, str] = {}
    for line_number, line in enumerate(read_user_text(path, encoding).splitlines(), start=1):
        if not line.strip(" \t,;"):
            continue
        location = f"{path}, line {line_number}"
        if not (match := _MAP_LINE.fullmatch(line.strip())):
            raise MqlError(f"{location}: expected a file name and then a video id.")
        name, video = match.groups()
        if names.setdefault(video, name) != name:
            raise MqlError(f"{location}: id {video} is both {names[video]} and {name}.")
    if not names:
        raise MqlError(f"{path} contains no ids.")
    return names


class VideoIdResolver:
    """Matches a name verbatim, by its stem, or with MSR-VTT's or ActivityNet's prefix.

    Args:
        paths: Video or feature paths, keyed by id.
        id_map: File names, keyed by annotation id.
        video_directories: Empty if `paths` refers to features, which cannot be trimmed to a span.
    """

    def __init__(
        self,
        paths: Mapping[str, str],
        id_map: dict[str, str] | None,
        video_directories: Sequence[files.PathLike],
    ) -> None:
        # macOS file names use Unicode NFD, whereas spreadsheets use NFC.
        self._ids_by_name = {unicodedata.normalize("NFC", video): video for video in paths}
        self._id_map, self._paths = id_map, paths
        self._roots = {files.to_absolute_path(path).rstrip("/") for path in video_directories}
        self._directory_by_video: dict[str, str] = {}

    def resolve_name(self, name: str, span: TimeSpan) -> str:
        """Returns the video id, or raises `LookupError` if no file matches `name`."""
        if self._id_map is not None:
            numeric_id = strip_decimal_point(re.sub(r"^vid(eo)?(?=\d)", "", name))
            mapped_name = self._id_map.get(name) or self._id_map.get(numeric_id)
            if mapped_name is None:
                raise LookupError(f"video {name} is not in the id map")
            name = mapped_name
        directory, basename = posixpath.split(unicodedata.normalize("NFC", name).replace("\\", "/"))
        stem, extension = posixpath.splitext(basename)
        if extension.lower() not in {*VIDEO_EXTENSIONS, ".npy", ".npz"}:
            stem = strip_decimal_point(basename)
        suffix = "" if self._roots else span.suffix
        candidates = (f"{video}{suffix}" for video in (basename, stem, f"video{stem}", f"v_{stem}"))
        clip_id = next((self._ids_by_name[s] for s in candidates if s in self._ids_by_name), None)
        if clip_id is None and suffix:
            raise LookupError(
                f"there are no features for {stem}{suffix}; pass --videos to extract the clip"
            )
        if clip_id is None:
            raise LookupError(f"there is no file for video {name}")
        video, parent = clip_id.removesuffix(suffix), posixpath.dirname(self._paths[clip_id])
        is_consistent = _normalize_basename(directory) in (".", "", _normalize_basename(parent))
        if self._roots and parent not in self._roots and not is_consistent:
            raise LookupError(f"there is no file for video {name}, only {self._paths[clip_id]}")
        if directory and self._directory_by_video.setdefault(video, directory) != directory:
            raise MqlError(
                f"The annotations name {basename} in both {self._directory_by_video[video]} and "
                f"{directory}, but video ids exclude the directory. Rename one of the files."
            )
        return video


def _normalize_basename(path: str) -> str:
    return unicodedata.normalize("NFC", posixpath.basename(path)).casefold()
