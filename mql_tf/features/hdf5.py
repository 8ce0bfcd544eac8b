"""Reads external features from one HDF5 file.

Either each video is an array named by its id, or one array has a row for each of a list of ids.
"""

import contextlib
import math
import posixpath
from collections.abc import Iterator

import h5py
import numpy as np

from mql_tf.config import limits
from mql_tf.errors import MqlError
from mql_tf.io import files

_ID_ARRAY_NAMES = ("ids", "id", "video_ids", "video_id", "vids", "vid", "names")


class Hdf5Features:
    """`location` is a file path, or `file#name` to select one array or group."""

    def __init__(self, location: files.PathLike) -> None:
        self._path, fragment = files.split_fragment(location)
        self._exit_stack = contextlib.ExitStack()
        arrays: dict[str, h5py.Dataset] = {}
        with self._convert_errors(f"{self._path} is neither a directory nor a readable HDF5 file"):
            file = self._exit_stack.enter_context(files.open_binary(self._path))
            self._file = self._exit_stack.enter_context(h5py.File(file))
            self._file.visititems(
                lambda name, item: arrays.update({name: item} if _is_internal_array(item) else {})
            )
            selected_names = [
                name for name in arrays if not fragment or f"/{fragment}/" in f"/{name}/"
            ]
            id_array_names = [  # The selected group's id list, or else a top-level id list.
                name
                for name in (*selected_names, *(name for name in arrays if "/" not in name))
                if posixpath.basename(name) in _ID_ARRAY_NAMES and arrays[name].ndim == 1
            ]
            features = {name: arrays[name] for name in selected_names if name not in id_array_names}
            if not features:
                raise MqlError(
                    f"{self._path} has no array {fragment}; it has {_format_names(list(arrays))}."
                )
            if id_array_names:
                locations = self._locate_rows(arrays[id_array_names[0]], features)
            else:
                locations = self._locate_arrays(features)
        self.locations: dict[str, tuple[str, int | tuple]] = {}
        for video, entry in locations:
            if self.locations.setdefault(video, entry) != entry:
                raise MqlError(
                    f"{self._path} has two entries for video {video}. If it has several types "
                    f"of feature, name the array or group to use: {self._path}#NAME."
                )

    def read_features(self, video: str) -> np.ndarray:
        name, row = self.locations[video]
        with self._convert_errors(f"Video {video} cannot be read from {self._path}"):
            array = self._file[name]
            shape = array.shape[1:] if isinstance(row, int) else array.shape
            max_bytes = limits.MAX_FEATURE_BYTES_PER_VIDEO
            if math.prod(shape) * array.dtype.itemsize > max_bytes:
                raise OSError(f"it is over the limit of {max_bytes:,} bytes")
            return np.asarray(array[row])

    def _locate_rows(self, ids: h5py.Dataset, arrays: dict[str, h5py.Dataset]) -> list[tuple]:
        candidate_names = [n for n, a in arrays.items() if a.ndim > 1 and len(a) == len(ids)]
        if len(candidate_names) != 1:
            raise MqlError(
                f"{self._path} has {len(candidate_names)} arrays with a row for each id "
                f"({_format_names(candidate_names or list(arrays))}). "
                f"Name the one to use: {self._path}#NAME."
            )
        video_ids = (v.decode() if isinstance(v, bytes) else str(int(v)) for v in ids[()])
        return [(video, (candidate_names[0], row)) for row, video in enumerate(video_ids)]

    def _locate_arrays(self, arrays: dict[str, h5py.Dataset]) -> list[tuple]:
        # Up to three arrays of rank 3 are likely [videos, frames, width], not videos with clips.
        max_rank = 2 if len(arrays) <= 3 else 4
        if all(sum(size > 1 for size in array.shape) > max_rank for array in arrays.values()):
            raise MqlError(
                f"{self._path} has no list named ids to map rows to videos, and its "
                f"arrays ({_format_names(list(arrays))}) are not of shape [frames, width]."
            )
        base_names = {posixpath.basename(name) for name in arrays}
        is_grouped = len(base_names) < len(arrays) and all("/" in name for name in arrays)
        return [(name.split("/")[-2 if is_grouped else -1], (name, ())) for name in arrays]

    @contextlib.contextmanager
    def _convert_errors(self, message: str) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, RuntimeError, ValueError, TypeError) as error:
            raise MqlError(f"{message}: {error}") from None

    def __del__(self) -> None:
        self._exit_stack.close()


def _is_internal_array(item: object) -> bool:
    """Excludes external and virtual datasets, which would make HDF5 open other files."""
    return isinstance(item, h5py.Dataset) and not item.external and not item.is_virtual


def _format_names(names: list[str]) -> str:
    return ", ".join([*names[:5], "..."] if len(names) > 5 else names) or "none"
