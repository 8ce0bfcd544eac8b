"""Writes a feature directory, resumably. docs/formats.md describes it; `store` reads it."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mql_tf.config.features import FeatureConfig
from mql_tf.errors import MqlError, format_list
from mql_tf.features import extractor
from mql_tf.io import directories, files, manifests, staging
from mql_tf.pretrained.backbone import get_backbone_class
from mql_tf.runtime import executors
from mql_tf.runtime.progress import Progress
from mql_tf.video import decoding, images, sampling
from mql_tf.video.clip import Clip

MANIFEST_NAME = "features.json"
_STAMP_DIRECTORY = "sources"
_INCOMPLETE_STAMP = {"source": None, "precision": None, "bytes": None}
_STAMPS_PER_BATCH, _VIDEOS_PER_BATCH = 256, 16
_IO_BUFFER_SIZE = 4  # The number of videos that are hashed ahead, or are being written.


@dataclasses.dataclass(frozen=True)
class FeatureManifest:
    provenance: dict[str, Any]
    finished: bool


_FORMAT = manifests.ManifestFormat(FeatureManifest)


@dataclasses.dataclass(frozen=True)
class ExtractionResult:
    extracted_count: int
    reused_count: int
    errors: dict[str, str]  # The error message, by video id.


def get_frames_path(directory: files.PathLike, video: str) -> str:
    return files.join_path(directory, f"{video}.npy")


def get_regions_path(directory: files.PathLike, video: str) -> str:
    return files.join_path(directory, "regions", f"{video}.regions.npy")


def get_boxes_path(directory: files.PathLike, video: str) -> str:
    return files.join_path(directory, "regions", f"{video}.boxes.npy")


def get_patches_path(directory: files.PathLike, video: str) -> str:
    return files.join_path(directory, "patches", f"{video}.patches.npy")


def extract_features(
    videos: Mapping[str, str | Clip],
    out: files.PathLike,
    settings: FeatureConfig = FeatureConfig(),
    *,
    precision: str = "auto",
    skip_unreadable: bool = False,
    overwrite: bool = False,
    executor: executors.Executor = executors.run_in_process,
) -> ExtractionResult:
    """Writes `<id>.npy` for each video whose features are missing or out of date.

    Args:
        videos: Paths by id, as `discovery.find_videos` returns them, or clips.
        out: The feature directory.
        settings: The frame count, region count and backbone.
        precision: `auto`, `float32` or `bfloat16`.
        skip_unreadable: List unreadable videos in the result, rather than raise at the end.
        overwrite: Replace features that were extracted with other settings, once all are extracted.
        executor: Runs the tasks, in this process or on Beam.
    """
    clips = [(v, clip if isinstance(clip, Clip) else Clip(clip)) for v, clip in videos.items()]
    provenance = extractor.get_provenance(settings)
    with staging.lock_output(out):
        description = "an output directory of `mql features`"
        directories.validate_output_directory(out, MANIFEST_NAME, description)
        differences = _diff_provenance(out, provenance)
        if differences and not overwrite:
            raise MqlError(
                f"{out} has features extracted with other settings:\n{format_list(differences)}\n"
                "Use those settings or another directory, or run `mql features --overwrite`."
            )
        stamped_videos = set(_list_stamped_videos(out))
        new_file_names = [f"{video}.npy" for video in videos if video not in stamped_videos]
        staging.validate_absent(out, new_file_names)
        directory = staging.get_staging_directory(out) if differences else out
        if differences and _diff_provenance(directory, provenance):
            files.remove_path(directory)
        writer = _FeatureWriter(files.to_absolute_path(directory), settings, precision)
        extraction = _update_features(writer, clips, skip_unreadable, overwrite, executor)
        if differences and len(extraction.errors) == len(clips):
            raise MqlError(
                f"No video can be read, so the features in {out} are kept:\n"
                f"{format_list([*extraction.errors.values()])}"
            )
        if differences:
            staging.commit(out, _list_feature_files)
        return extraction


def _update_features(
    writer: _FeatureWriter,
    clips: Sequence[tuple[str, Clip]],
    skip_unreadable: bool,
    overwrite: bool,
    executor: executors.Executor,
) -> ExtractionResult:
    directory, provenance = writer.directory, extractor.get_provenance(writer.settings)
    manifest_path = files.join_path(directory, MANIFEST_NAME)
    names = set(files.list_directory(directory))
    if MANIFEST_NAME in names:
        provenance["sampling"] = read_manifest(directory).provenance["sampling"]
    stored_clips = [(video, clip) for video, clip in clips if f"{video}.npy" in names]
    with Progress("checking videos", len(stored_clips), "videos") as progress:
        validity_flags = executor(writer.validate_stamps, stored_clips, _STAMPS_PER_BATCH, progress)
    current_videos = {video for video, _ in itertools.compress(stored_clips, validity_flags)}
    stale_clips = [(video, clip) for video, clip in clips if video not in current_videos]
    # With `overwrite`, the manifest stays `finished` while features are replaced per video.
    if stale_clips and not (overwrite and MANIFEST_NAME in names):
        _FORMAT.write_file(manifest_path, FeatureManifest(provenance, finished=False))
    with Progress("features", len(clips), "videos", len(current_videos)) as progress:
        asset_fetchers = [get_backbone_class(writer.settings.backbone).fetch_weights]
        errors = executor(
            writer.write_features, stale_clips, _VIDEOS_PER_BATCH, progress, asset_fetchers
        )
    errors_by_video = {
        video: error for (video, _), error in zip(stale_clips, errors, strict=True) if error
    }
    if errors_by_video and not skip_unreadable:
        raise MqlError(
            f"{len(errors_by_video)} of {len(clips)} videos cannot be read:\n"
            f"{format_list([*errors_by_video.values()])}\n"
            "Replace them, or pass --on_missing skip. The other videos' features are kept."
        )
    hash_clip = create_clip_hasher()
    for video, clip in stale_clips:
        # A file that cannot be opened has no digest, and keeps its features.
        if video in errors_by_video and hash_clip(clip):
            for name in _get_file_names(video):
                files.remove_path(files.join_path(directory, name))
    if provenance["sampling"] != sampling.SAMPLING:
        stamps = (_read_stamp(directory, video) for video in _list_stamped_videos(directory))
        if all("sampling" in stamp for stamp in stamps if stamp):
            provenance["sampling"] = sampling.SAMPLING
    _FORMAT.write_file(manifest_path, FeatureManifest(provenance, finished=True))
    extracted_count = len(stale_clips) - len(errors_by_video)
    return ExtractionResult(extracted_count, len(current_videos), errors_by_video)


def read_manifest(directory: files.PathLike) -> FeatureManifest:
    return _FORMAT.read_file(files.join_path(directory, MANIFEST_NAME))


def read_provenance(directory: files.PathLike) -> dict[str, Any] | None:
    """Returns None unless `directory` has a manifest that `extract_features` wrote."""
    path = files.join_path(directory, MANIFEST_NAME)
    has_manifest = files.gfile.exists(path) and b'"format_version"' in files.read_bytes(path)
    return read_manifest(directory).provenance if has_manifest else None


def is_incomplete(directory: files.PathLike, video: str) -> bool:
    """Returns whether extraction was interrupted while writing the arrays of `video`."""
    return _read_stamp(directory, video) == _INCOMPLETE_STAMP


def _diff_provenance(directory: files.PathLike, provenance: dict[str, Any]) -> list[str]:
    if not files.gfile.exists(files.join_path(directory, MANIFEST_NAME)):
        return []
    return extractor.diff_provenance(read_manifest(directory).provenance, provenance)


def _list_stamped_videos(directory: files.PathLike) -> list[str]:
    """Returns the video ids that have a stamp file, which is written before the arrays."""
    names = files.list_directory(files.join_path(directory, _STAMP_DIRECTORY))
    return [name.removesuffix(".json") for name in names if name.endswith(".json")]


def _list_feature_files(directory: files.PathLike) -> list[str]:
    """Returns relative paths, with the manifest last."""
    videos = [v for v in _list_stamped_videos(directory) if _read_stamp(directory, v)]
    return [*(name for video in videos for name in _get_file_names(video)), MANIFEST_NAME]


def _read_stamp(directory: files.PathLike, video: str) -> dict[str, Any] | None:
    """Returns None if the stamp is missing, corrupt or has other keys."""
    try:
        stamp = files.read_json(_get_stamp_path(directory, video))
    except MqlError:
        return None
    is_valid = isinstance(stamp, dict) and stamp.keys() - {"sampling"} == _INCOMPLETE_STAMP.keys()
    return stamp if is_valid else None


def _get_file_names(video: str) -> list[str]:
    """Returns the relative paths of a video's files, with the stamp last."""
    path_getters = get_frames_path, get_regions_path, get_boxes_path, get_patches_path
    return [get_path("", video) for get_path in (*path_getters, _get_stamp_path)]


@dataclasses.dataclass(frozen=True)
class _FeatureWriter:
    """Executor tasks on (id, clip) pairs. A stamp records a video's source digest and dtype."""

    directory: str
    settings: FeatureConfig
    precision: str

    def validate_stamps(self, clips: Sequence[tuple[str, Clip]]) -> Iterator[bool]:
        hash_clip = create_clip_hasher()
        for video, clip in clips:
            stamp = _read_stamp(self.directory, video)
            yield (
                stamp is not None
                and self.precision in ("auto", stamp["precision"])
                and stamp["bytes"] == self._count_bytes(video)
                and stamp["source"] == hash_clip(clip)
                and ("sampling" in stamp or self._migrate_stamp(video, clip, stamp))
            )

    def _migrate_stamp(self, video: str, clip: Clip, stamp: dict[str, Any]) -> bool:
        """Returns whether features that were sampled by count are valid, and records if so."""
        try:
            if not decoding.matches_sampling_by_count(clip, self.settings.frames):
                return False
        except MqlError:
            return False
        migrated_stamp = stamp | {"sampling": sampling.SAMPLING}
        files.write_json(_get_stamp_path(self.directory, video), migrated_stamp)
        return True

    def write_features(self, clips: Sequence[tuple[str, Clip]]) -> Iterator[str | None]:
        """Writes each clip's features, and yields its error message or None.

        Hashing and writing run in a thread pool, so that the backbone does not wait for storage.
        """
        source_digests: collections.deque[str | None] = collections.deque()

        def hash_and_yield_clips(pool: ThreadPoolExecutor) -> Iterator[Clip]:
            sources = [clip for _, clip in clips]
            digests = pool.map(create_clip_hasher(), sources, buffersize=_IO_BUFFER_SIZE)
            # Hash before decoding, to detect concurrent modification.
            for clip, digest in zip(sources, digests, strict=True):
                source_digests.append(digest)
                yield clip

        # One thread hashes, so that the clips of a file share one hash.
        with ThreadPoolExecutor(1) as hash_pool, ThreadPoolExecutor(_IO_BUFFER_SIZE + 1) as pool:
            results = self._extractor.extract_clips(hash_and_yield_clips(hash_pool))
            videos = (video for video, _ in clips)
            digests = (source_digests.popleft() for _ in clips)
            yield from pool.map(
                self._write_result, videos, results, digests, buffersize=_IO_BUFFER_SIZE
            )

    def _write_result(
        self, video: str, result: extractor.VideoFeatures | MqlError, digest: str | None
    ) -> str | None:
        if isinstance(result, MqlError):
            return str(result)
        files.write_json(_get_stamp_path(self.directory, video), _INCOMPLETE_STAMP)
        if result.regions is not None and result.boxes is not None:
            files.write_array(get_regions_path(self.directory, video), result.regions)
            files.write_array(get_boxes_path(self.directory, video), result.boxes)
        if result.patches is not None:
            files.write_array(get_patches_path(self.directory, video), result.patches)
        files.write_array(get_frames_path(self.directory, video), result.frames)
        byte_count = self._count_bytes(video)
        stamp = {"source": digest, "precision": self._extractor.dtype, "bytes": byte_count}
        stamp["sampling"] = sampling.SAMPLING
        # `stamp` is written last, so a valid stamp implies complete arrays.
        files.write_json(_get_stamp_path(self.directory, video), stamp)
        return None

    def _count_bytes(self, video: str) -> int:
        paths = (files.join_path(self.directory, name) for name in _get_file_names(video)[:-1])
        return sum(files.gfile.stat(path).length for path in paths if files.gfile.exists(path))

    @functools.cached_property
    def _extractor(self) -> extractor.FeatureExtractor:
        return extractor.FeatureExtractor(self.settings, self.precision)


def create_clip_hasher() -> Callable[[Clip], str | None]:
    """Returns a caching function from a clip to its digest, or to None if it is unreadable."""

    @functools.cache
    def hash_path(path: str) -> str:
        if not files.gfile.isdir(path):
            return files.hash_file(path)
        return files.hash_json(list(map(files.hash_file, images.list_frame_paths(path))))

    def hash_clip(clip: Clip) -> str | None:
        try:
            return hash_path(clip.path) + clip.span.suffix
        except MqlError:
            return None

    return hash_clip


def _get_stamp_path(directory: files.PathLike, video: str) -> str:
    return files.join_path(directory, _STAMP_DIRECTORY, f"{video}.json")
