"""Loads a video's features as a model's training data had them."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mql_tf.config.features import FeatureConfig
from mql_tf.errors import MqlError, format_list
from mql_tf.export.manifest import ExportManifest
from mql_tf.features import extractor, store
from mql_tf.features.extractor import VideoFeatures
from mql_tf.io import files
from mql_tf.serving import arguments
from mql_tf.video.clip import Clip, TimeSpan
from mql_tf.video.sampling import sample_frame_indices

_REGION_SETTINGS = ("regions", "region_method", "proposals")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadedVideo(VideoFeatures):
    """Features with their source, so that they can be extracted again for another export."""

    clip: Clip
    input_spec: str  # See `VideoLoader`.


class VideoLoader:
    """Loaders with the same `input_spec` return the same features."""

    def __init__(self, manifest: ExportManifest) -> None:
        self._manifest, self._dimensions = manifest, manifest.origin.shape
        self._provenance: dict[str, Any] = dict(manifest.origin.features)
        self._provenance["frames"] = self._provenance.pop("chosen_from", self._provenance["frames"])
        self.is_external = self._provenance["backbone"] == store.EXTERNAL
        self.uses_patches = manifest.uses_states and not manifest.model_config["blind"]
        provenance = manifest.origin.features | {"sampling": None}
        self.input_spec = files.hash_json([provenance, manifest.uses_regions, self.uses_patches])
        self._load_features_cached = functools.lru_cache(maxsize=1)(self.load_features)

    @property
    def feature_config(self) -> FeatureConfig:
        """The settings with which the training data's features were extracted."""
        if self.is_external:
            raise MqlError(
                "This model was trained on features from an external backbone, so it cannot "
                "process a video file. Pass that backbone's features instead."
            )
        config = extractor.parse_provenance(self._provenance)
        actual = extractor.get_provenance(config)
        if differences := extractor.diff_provenance(actual, self._provenance):
            raise MqlError(
                f"This release's features differ from the model's:\n{format_list(differences)}"
            )
        return config

    def load_networks(self) -> None:
        if not self.is_external:
            self._extractor.load_networks()

    def load_features(self, path: files.PathLike, span: TimeSpan) -> LoadedVideo:
        arguments.validate_video_path(path)
        if not arguments.is_feature_file(path):
            features = self._extractor.extract_clip(Clip(str(path), span))
        elif span == TimeSpan():
            features = VideoFeatures(store.read_frame_features(path))
        else:
            raise MqlError(f"{path} contains features without timestamps; omit --start and --end.")
        clip = Clip(files.to_absolute_path(path), span)
        sampled_features = self._sample_frames(features, str(path))
        return LoadedVideo(**vars(sampled_features), clip=clip, input_spec=self.input_spec)

    def extract_clips(self, clips: Iterable[Clip]) -> Iterator[VideoFeatures | MqlError]:
        """Yields each clip's features or error, batching the backbone across clips."""
        for result in self._extractor.extract_clips(clips):
            yield result if isinstance(result, MqlError) else self._sample_frames(result, "a clip")

    def validate_store(self, feature_store: store.FeatureStore) -> None:
        """Raises unless `feature_store` was extracted as the training data's features were."""
        actual = dict(feature_store.recorded_provenance or {"backbone": store.EXTERNAL})
        expected = dict(self._provenance)
        if self.is_external or actual["backbone"] == store.EXTERNAL:
            actual, expected = ({"backbone": x["backbone"]} for x in (actual, expected))
        elif not self._manifest.uses_regions:
            actual |= {name: expected.get(name) for name in _REGION_SETTINGS}
        else:  # Regions are ranked, so any prefix of the stored ones is valid.
            actual["regions"] = min(actual["regions"], expected["regions"])
        if differences := extractor.diff_provenance(actual, expected):
            raise MqlError(
                f"The features in {feature_store.location} differ from the model's:\n"
                f"{format_list(differences)}\nPass the model's kind of features, or only --videos."
            )

    def read_stored_features(
        self, feature_store: store.FeatureStore, clip_id: str
    ) -> VideoFeatures:
        region_count = self._dimensions.regions if self._manifest.uses_regions else 0
        features = feature_store.read_features(clip_id, self._dimensions.frames, region_count)
        return self._sample_frames(features, feature_store.paths[clip_id])

    def update_features(self, video: VideoFeatures) -> VideoFeatures:
        """Re-extracts the features if they were loaded for an export with different inputs."""
        if not isinstance(video, LoadedVideo) or video.input_spec == self.input_spec:
            return video
        if arguments.is_feature_file(video.clip.path):
            raise MqlError(
                f"The model now takes different features than when {video.clip.path} was loaded. "
                "Load the video, or its new features, again."
            )
        return self._load_features_cached(video.clip.path, video.clip.span)

    def validate_features(self, features: VideoFeatures, name: str) -> None:
        uses_arrays = {"regions": self._manifest.uses_regions, "patches": self.uses_patches}
        for field, is_required in uses_arrays.items():
            if is_required and getattr(features, field) is None:
                raise MqlError(
                    f"This model requires {field}, which {name} lacks. Pass the video file."
                )

    def get_frame_selection(self) -> tuple[int, np.ndarray]:
        """Returns how many frames are sampled, and the indices of those in `load_features`."""
        frame_count = self._provenance["frames"]
        return frame_count, sample_frame_indices(frame_count, self._dimensions.frames)

    def _sample_frames(self, features: VideoFeatures, name: str) -> VideoFeatures:
        if features.frames.shape[1] != self._dimensions.feature_width:
            raise MqlError(
                f"{name} has feature dimension {features.frames.shape[1]}; the model expects "
                f"{self._dimensions.feature_width}."
            )
        self.validate_features(features, name)
        indices = sample_frame_indices(len(features.frames), self._dimensions.frames)
        return features.select_frames(indices)

    @functools.cached_property
    def _extractor(self) -> extractor.FeatureExtractor:
        config = self.feature_config
        if not self._manifest.uses_regions:
            config = dataclasses.replace(config, regions=0)
        return extractor.FeatureExtractor(config, use_patches=self.uses_patches)
