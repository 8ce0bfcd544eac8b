"""Reads the output of `mql features`, or external `.npy`, `.npz` or HDF5 files."""

import dataclasses
import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from mql_tf.config import limits
from mql_tf.errors import MqlError
from mql_tf.features import cache
from mql_tf.features.extractor import VideoFeatures
from mql_tf.features.hdf5 import Hdf5Features
from mql_tf.io import files, staging
from mql_tf.pretrained import blip
from mql_tf.video import discovery, sampling

EXTERNAL = "external"
_FEATURE_ARRAY_NAMES = ("features", "feature", "feats", "feat", "embeddings")
_FLOAT16_TINY, _FLOAT16_MAX = (float(np.finfo(np.float16).tiny), float(np.finfo(np.float16).max))


class FeatureStore:
    def __init__(self, location: files.PathLike) -> None:
        staging.complete_pending_commit(location)
        self.location = files.to_absolute_path(location)
        self._provenance: dict[str, Any] | None = None
        self._hdf5: Hdf5Features | None = None
        if not files.gfile.isdir(location):
            self._hdf5 = Hdf5Features(location)
            self.paths = {video: f"{location}, video {video}," for video in self._hdf5.locations}
        elif cache.read_provenance(location):
            manifest = cache.read_manifest(location)
            self._provenance = manifest.provenance
            if not manifest.finished:
                raise MqlError(f"{location} is unfinished. Run the same `mql features` again.")
            names = (name for name in files.list_directory(location) if name.endswith(".npy"))
            self.paths = {
                name.removesuffix(".npy"): files.join_path(location, name) for name in names
            }
        else:
            self.paths = discovery.find_files(location, {".npy"})
            self.paths = self.paths or discovery.find_files(location, {".npz"})
        if not self.paths:
            raise MqlError(
                f"{location} contains no .npy or .npz features. For video files, use --videos."
            )

    def __reduce__(self) -> tuple:
        return FeatureStore, (self.location,)  # Each worker reopens the store.

    def get_provenance(self, widths: Iterable[int], frame_counts: Iterable[int]) -> dict[str, Any]:
        """Returns the recorded provenance, or for external features one inferred from shapes."""
        if self._provenance is not None:
            return dict(self._provenance)
        unique_dims, dim_counts = np.unique(list(widths), return_counts=True)
        return {
            "backbone": EXTERNAL,
            "width": int(unique_dims[dim_counts.argmax()]),
            "frames": min(int(np.median(list(frame_counts))), limits.MAX_FRAMES_PER_VIDEO),
            "sampling": sampling.SAMPLING_BY_COUNT,
            "regions": 0,
        }

    @property
    def recorded_provenance(self) -> dict[str, Any] | None:
        """None for external features."""
        return self._provenance

    @property
    def region_count(self) -> int:
        """The number of regions per frame."""
        return int(self._provenance["regions"]) if self._provenance else 0

    def read_frames(self, video: str) -> np.ndarray:
        """Returns all stored frames, validated."""
        if self._hdf5:
            return validate_frames(self._hdf5.read_features(video), self.paths[video])
        return read_frame_features(self.paths[video])

    def read_features(
        self, video: str, frames: int, regions: int, checksum: str = ""
    ) -> VideoFeatures:
        """Returns evenly spaced frames, with the top `regions` regions per frame.

        Raises if `checksum`, from `compute_checksum`, is given and no longer matches.
        """
        stored_frames = self.read_frames(video)
        if checksum not in ("", compute_checksum(stored_frames)):
            raise MqlError(f"{self.paths[video]} changed during the build. Run it again.")
        indices = sampling.sample_frame_indices(len(stored_frames), frames)
        features = VideoFeatures(stored_frames, *self.read_regions(video, regions))
        patches = self.read_patches(video, len(stored_frames))
        return dataclasses.replace(features, patches=patches).select_frames(indices)

    def read_patches(self, video: str, frame_count: int) -> np.ndarray | None:
        """Returns the patches of all stored frames, or None if the backbone has none."""
        if "patch_weights" not in (self._provenance or {}):
            return None
        self._validate_complete(video)
        patches = files.read_array(path := cache.get_patches_path(self.location, video))
        expected_shape = frame_count, blip.PATCH_COUNT, blip.HIDDEN_SIZE
        if (patches.dtype, patches.shape) != (np.float16, expected_shape):
            raise MqlError(
                f"{path} contains {patches.dtype} of shape {list(patches.shape)}; expected float16 "
                f"of shape {list(expected_shape)}. Run `mql features` again."
            )
        return patches

    def read_regions(self, video: str, regions: int) -> list[np.ndarray]:
        """Returns the top `regions` regions per frame and their boxes, or [] if `regions` is 0."""
        if regions:
            self._validate_complete(video)
        path_getters = (cache.get_regions_path, cache.get_boxes_path)
        paths = [get_path(self.location, video) for get_path in path_getters]
        return [files.read_array(path)[:, :regions] for path in paths if regions]

    def _validate_complete(self, video: str) -> None:
        if cache.is_incomplete(self.location, video):
            raise MqlError(f"{self.paths[video]} is incomplete. Run `mql features` again.")


def compute_checksum(frames: np.ndarray) -> str:
    return hashlib.sha256(frames.tobytes()).hexdigest()[:16]


def read_frame_features(path: files.PathLike) -> np.ndarray:
    files.validate_file(path)
    if files.gfile.stat(path).length > limits.MAX_FEATURE_BYTES_PER_VIDEO:
        raise MqlError(f"{path} is over the limit of {limits.MAX_FEATURE_BYTES_PER_VIDEO:,} bytes.")
    is_archive = str(path).lower().endswith(".npz")
    return validate_frames(_read_archive(path) if is_archive else files.read_array(path), str(path))


def _read_archive(path: files.PathLike) -> np.ndarray:
    """Returns a .npz file's array that is named like features, or else its only matrix."""
    arrays = files.read_arrays(path, limits.MAX_FEATURE_BYTES_PER_VIDEO)
    matrix_names = [name for name, x in arrays.items() if x.ndim > 1 and x.dtype.kind in "fiu"]
    for names in (
        [x for x in arrays if x.lower() in _FEATURE_ARRAY_NAMES],
        list(arrays),
        matrix_names,
    ):
        if len(names) == 1:
            return arrays[names[0]]
    raise MqlError(
        f"{path} has the arrays {', '.join(arrays)[:200] or 'none'}; expected one matrix, or an "
        "array named features."
    )


def validate_frames(array: np.ndarray, name: str) -> np.ndarray:
    """Converts `array` to float16 `[frames, feature_dim]`, or raises if it is out of range."""
    axis_sizes = [size for size in array.shape if size != 1]  # Pooling layers leave axes of size 1.
    if not array.ndim or len(axis_sizes) > 4 or not array.size or array.dtype.kind not in "fiu":
        raise MqlError(
            f"{name} contains {array.dtype} of shape {list(array.shape)}; features are numbers of "
            "shape [frames, width], [clips, frames, width] or [frames, crops, width]."
        )
    array = array if array.ndim == 2 else np.atleast_2d(array.squeeze())
    if not np.isfinite(array).all():
        raise MqlError(f"{name} contains NaN or infinite values.")
    if not array.any():
        raise MqlError(f"{name} contains only zeros, as written for a video that was not decoded.")
    if array.ndim > 2:
        array = _average_inner_axes(array, name)
    if (max_magnitude := max(float(array.max()), -float(array.min()))) > _FLOAT16_MAX:
        raise MqlError(
            f"{name} contains a value of magnitude {max_magnitude:g}, beyond float16's "
            f"{_FLOAT16_MAX:g}. Scale the features down."
        )
    if 0 < max_magnitude < _FLOAT16_TINY:
        raise MqlError(
            f"{name} has maximum magnitude {max_magnitude:g}, too small for float16. Rescale it."
        )
    return array.astype(np.float16)


def _average_inner_axes(array: np.ndarray, name: str) -> np.ndarray:
    """Averages the inner axes of `[clips, crops, frames, width]`; either may be absent."""
    if array.shape[-1] <= max(array.shape[1:-1]):
        raise MqlError(
            f"{name} has shape {list(array.shape)}, whose last axis is too short to be the width. "
            "Transpose it to [clips, frames, width]."
        )
    return np.asarray(array.mean(tuple(range(1, array.ndim - 1)), np.float64))
