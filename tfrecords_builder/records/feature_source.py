"""Extracts or loads the features that a build requires, and validates them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mql_tf.config.features import FeatureConfig
from mql_tf.config.fields import select_fields
from mql_tf.errors import MqlError
from mql_tf.features import cache
from mql_tf.features.store import EXTERNAL, FeatureStore, compute_checksum
from mql_tf.io import files
from mql_tf.runtime import executors
from mql_tf.runtime.progress import Progress
from mql_tf.video.clip import Clip
from tfrecords_builder.annotations.annotation_loader import AnnotationLoader

_VALIDATION_BATCH_SIZE = 512


def resolve_config(directory: files.PathLike | None, settings: dict[str, Any]) -> FeatureConfig:
    """Returns `settings`, with defaults from the provenance of the feature directory, if any."""
    provenance = cache.read_provenance(directory) if directory is not None else None
    if provenance and settings.get("backbone", provenance["backbone"]) == provenance["backbone"]:
        settings = select_fields(FeatureConfig, provenance) | settings
    return FeatureConfig(**settings)


def extract_annotated_clips(
    loader: AnnotationLoader,
    videos: Mapping[str, str],
    directory: files.PathLike,
    config: FeatureConfig,
    *,
    precision: str,
    overwrite: bool,
    executor: executors.Executor,
) -> FeatureStore:
    """Extracts features for the clips that have questions, and drops unreadable clips."""
    clips = {clip: Clip(videos[row.video], row.span) for clip, row in loader.clips.items()}
    result = cache.extract_features(
        clips,
        directory,
        config,
        skip_unreadable=True,
        precision=precision,
        overwrite=overwrite,
        executor=executor,
    )
    loader.drop_clips(result.errors)
    return FeatureStore(directory)


def validate_features(
    store: FeatureStore,
    loader: AnnotationLoader,
    overrides: dict[str, Any],
    executor: executors.Executor,
) -> tuple[dict[str, Any], dict[str, str]]:
    """Drops clips with invalid features. Returns the provenance and each clip's checksum."""
    clips = list(loader.clips)
    region_count = min(store.region_count, overrides.get("regions", store.region_count))
    validator = _FeatureValidator(store, region_count)
    with Progress("checking features", len(clips), "videos") as progress:
        results = executor(validator.validate_clips, clips, _VALIDATION_BATCH_SIZE, progress)
    clip_results = dict(zip(clips, results, strict=True))
    errors = {clip: clip_results.pop(clip) for clip in clips if isinstance(clip_results[clip], str)}
    if not clip_results:
        loader.drop_clips(errors)
    frame_counts, feature_dims, checksums = zip(*clip_results.values(), strict=True)
    source_provenance = store.get_provenance(feature_dims, frame_counts)
    expected_dim = source_provenance["width"]
    for clip, dim in zip(clip_results, feature_dims, strict=True):
        if dim != expected_dim:
            path = store.paths[clip]
            errors[clip] = f"{path} has feature dimension {dim}, expected {expected_dim}"
    loader.drop_clips(errors)
    provenance = _apply_overrides(source_provenance, overrides, max(frame_counts), store.location)
    return provenance, dict(zip(clip_results, checksums, strict=True))


@dataclasses.dataclass(frozen=True)
class _FeatureValidator:
    store: FeatureStore
    region_count: int

    def validate_clips(self, clips: Sequence[str]) -> Iterator[list | str]:
        """Yields each clip's frame count, feature dimension and checksum, or an error message."""
        for clip in clips:
            try:
                frames = self.store.read_frames(clip)
                self.store.read_regions(clip, self.region_count)
                self.store.read_patches(clip, len(frames))
            except MqlError as error:
                yield str(error)
            else:
                yield [*frames.shape, compute_checksum(frames)]


def _apply_overrides(
    source_provenance: dict[str, Any],
    overrides: dict[str, Any],
    max_frame_count: int,
    directory: str,
) -> dict[str, Any]:
    """Returns the provenance after subsampling to the requested frame and region counts."""
    available_settings = {**source_provenance, "frames": max_frame_count}
    for name, value in overrides.items():
        stored_value = available_settings.get(name)
        if value > stored_value if name in ("frames", "regions") else value != stored_value:
            raise MqlError(
                f"--{name} is {value}, but the features in {directory} have "
                f"{stored_value or 'none'}. Omit the flag, or extract again from --videos."
            )
    provenance = source_provenance | overrides
    stored_frame_count = source_provenance["frames"]
    if source_provenance["backbone"] != EXTERNAL and provenance["frames"] != stored_frame_count:
        # Subsampling stored frames selects different frames than sampling the video does.
        provenance["chosen_from"] = stored_frame_count
    if not provenance["regions"]:
        return {k: v for k, v in provenance.items() if k not in ("region_method", "proposals")}
    return provenance
