"""Extracts video features in batches that span videos, for both the builder and `ask`."""

import collections
import dataclasses
import functools
import itertools
import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from mql_tf.config.features import FeatureConfig
from mql_tf.config.fields import diff_settings, select_fields
from mql_tf.errors import MqlError
from mql_tf.features import region_proposals
from mql_tf.pretrained.backbone import Backbone, get_backbone_class
from mql_tf.runtime import hardware
from mql_tf.video import decoding, pixels, sampling
from mql_tf.video.clip import Clip

# XLA and cuDNN compile or tune per shape, so the last batch is padded to one of these sizes.
_CPU_BATCH_SIZES = (1, 2, 4, 8, 12, 16)
_GPU_BATCH_SIZES = (4, 16, 32, 64)
_BOXES_PER_BATCH = 512
_MAX_DECODER_THREADS = 16
_NETWORKS: weakref.WeakValueDictionary[tuple, Any] = weakref.WeakValueDictionary()

type _ImageFunction = Callable[[tf.Tensor], tf.Tensor]


@dataclasses.dataclass(frozen=True)
class VideoFeatures:
    frames: np.ndarray  # float16 [frames, feature_dim]
    regions: np.ndarray | None = None  # float16 [frames, regions, feature_dim]
    boxes: np.ndarray | None = None  # float32 [frames, regions, 4]: top, left, bottom, right
    patches: np.ndarray | None = None  # float16 [frames, patches, channels]

    def select_frames(self, indices: np.ndarray) -> VideoFeatures:
        """Gathers the frames at `indices`."""
        optional_arrays = self.regions, self.boxes, self.patches
        return VideoFeatures(
            self.frames[indices], *(None if x is None else x[indices] for x in optional_arrays)
        )


class _DecodedClip(NamedTuple):
    images: np.ndarray  # uint8 [images, size, size, 3], without consecutive duplicates.
    boxes: np.ndarray | None  # [images, regions, 4]
    patch_images: np.ndarray | None  # `images`, at the patch encoder's size.
    image_indices: np.ndarray  # [frames]


def get_provenance(settings: FeatureConfig) -> dict[str, Any]:
    """Returns every setting that determines the features' values, apart from rounding."""
    backbone_class = get_backbone_class(settings.backbone)
    provenance = {
        "backbone": settings.backbone,
        "weights": backbone_class.weights,
        "layer": backbone_class.layer,
        "width": backbone_class.width,
        "frames": settings.frames,
        "sampling": sampling.SAMPLING,
        "regions": settings.regions,
    }
    if backbone_class.patch_encoder:
        provenance["patch_weights"] = backbone_class.patch_encoder.weights
    if settings.regions:
        provenance["region_method"] = settings.region_method
        provenance["proposals"] = region_proposals.PROPOSALS
    return provenance


def diff_provenance(actual: dict[str, Any], expected: dict[str, Any]) -> list[str]:
    """Ignores the sampling, which changes the frames of some videos but not the feature space."""
    return diff_settings(actual | {"sampling": None}, expected | {"sampling": None})


def parse_provenance(provenance: dict[str, Any]) -> FeatureConfig:
    """Returns the settings that reproduce `provenance`."""
    return FeatureConfig(**select_fields(FeatureConfig, provenance))


class FeatureExtractor:
    """Extracts features with a backbone that is loaded on first use."""

    def __init__(
        self, settings: FeatureConfig, precision: str = "auto", use_patches: bool = True
    ) -> None:
        self.settings = settings
        self.dtype = hardware.resolve_compute_dtype(precision)
        backbone_class = get_backbone_class(settings.backbone)
        self._image_size = backbone_class.image_size
        self._patch_encoder_class = backbone_class.patch_encoder if use_patches else None
        self._batch_sizes = _GPU_BATCH_SIZES if hardware.has_gpu() else _CPU_BATCH_SIZES

    def load_networks(self) -> None:
        _ = self._feature_map_function, self._patch_encoder_class and self._patch_function

    def extract_clip(self, clip: Clip) -> VideoFeatures:
        """Returns one clip's features. The first call decodes while the backbone loads."""
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(self._decode_clip, clip)
            _ = self._feature_map_function
        [features] = self._encode_clips([future.result()])
        assert isinstance(features, VideoFeatures)
        return features

    def extract_clips(self, clips: Iterable[Clip]) -> Iterator[VideoFeatures | MqlError]:
        """Yields each clip's features or error, in order.

        A thread pool decodes ahead by one batch, or by one clip per thread if that is more.
        """
        thread_count = min(_MAX_DECODER_THREADS, os.process_cpu_count() or 1)
        buffer_size = max(thread_count, math.ceil(self._batch_sizes[-1] / self.settings.frames))
        with ThreadPoolExecutor(thread_count) as pool:
            decoded_clips = pool.map(self._try_decode_clip, clips, buffersize=buffer_size)
            yield from self._encode_clips(decoded_clips)

    def _encode_clips(
        self, clips: Iterable[_DecodedClip | MqlError]
    ) -> Iterator[VideoFeatures | MqlError]:
        """Batches images across `clips`, and yields each clip once its last image is computed."""
        # Each unfinished clip's `image_indices` or error, and the features of its images so far.
        pending_clips: collections.deque[np.ndarray | MqlError] = collections.deque()
        image_features: list[VideoFeatures] = []

        def generate_images() -> Iterator[tuple[_DecodedClip, int]]:
            for clip in clips:
                if isinstance(clip, MqlError):
                    pending_clips.append(clip)
                else:
                    pending_clips.append(clip.image_indices)
                    yield from ((clip, index) for index in range(len(clip.images)))

        for batch in itertools.batched(generate_images(), self._batch_sizes[-1], strict=False):
            image_features += self._compute_batch(batch)
            yield from _pop_finished_clips(pending_clips, image_features)
        yield from _pop_finished_clips(pending_clips, image_features)

    def _try_decode_clip(self, clip: Clip) -> _DecodedClip | MqlError:
        try:
            return self._decode_clip(clip)
        except MqlError as error:
            return MqlError(str(error))  # The traceback of `error` references decoded frames.

    def _decode_clip(self, clip: Clip) -> _DecodedClip:
        sizes = [self._image_size]
        if self._patch_encoder_class:
            sizes.append(self._patch_encoder_class.image_size)
        rows = decoding.decode_frames(
            clip, self.settings.frames, lambda x: [pixels.convert_frame(x, size) for size in sizes]
        )
        frames, *patch_frames = map(np.stack, zip(*rows, strict=True))
        is_distinct = np.concatenate([[True], (frames[1:] != frames[:-1]).any((1, 2, 3))])
        images, boxes = frames[is_distinct], None
        if region_count := self.settings.regions:
            boxes = np.stack([region_proposals.propose_regions(x, region_count) for x in images])
        patch_images = patch_frames[0][is_distinct] if patch_frames else None
        return _DecodedClip(images, boxes, patch_images, np.cumsum(is_distinct) - 1)

    def _compute_batch(self, batch: Sequence[tuple[_DecodedClip, int]]) -> list[VideoFeatures]:
        """Returns the single-frame features of each (clip, image index) pair."""
        padded_size = next(size for size in self._batch_sizes if size >= len(batch))
        padded_batch = list(itertools.islice(itertools.cycle(batch), padded_size))
        images = np.stack([clip.images[index] for clip, index in padded_batch])
        boxes = [clip.boxes[index] for clip, index in padded_batch if clip.boxes is not None]
        features = self._run_network(images, np.stack(boxes) if boxes else None)
        patch_images = [x.patch_images[i] for x, i in padded_batch if x.patch_images is not None]
        if patch_images:
            patches = self._map_half_batches(self._patch_function, np.stack(patch_images))
            features = dataclasses.replace(features, patches=patches.numpy())
        return [features.select_frames(np.array([index])) for index in range(len(batch))]

    def _run_network(self, images: np.ndarray, boxes: np.ndarray | None) -> VideoFeatures:
        feature_maps = self._compute_feature_maps(images)
        if boxes is None:
            return VideoFeatures(self._pool_features(feature_maps).numpy())
        flat_boxes = boxes.reshape(-1, 4)
        box_indices = np.repeat(np.arange(len(images), dtype=np.int32), boxes.shape[1])
        batches = []
        for start in range(0, len(box_indices), _BOXES_PER_BATCH):
            batch = slice(start, start + _BOXES_PER_BATCH)
            if self.settings.region_method == "pool":
                region_maps = _crop_and_resize(feature_maps, flat_boxes[batch], box_indices[batch])
            else:
                crops = tf.round(_crop_and_resize(images, flat_boxes[batch], box_indices[batch]))
                region_maps = self._compute_feature_maps(tf.cast(crops, tf.uint8))
            batches.append(self._pool_features(region_maps).numpy())
        features = np.concatenate(batches).reshape(*boxes.shape[:2], -1)
        return VideoFeatures(features[:, 0], features, boxes)  # Region 0 is the full frame.

    def _compute_feature_maps(self, images: np.ndarray) -> tf.Tensor:
        return self._map_half_batches(self._feature_map_function, images)

    def _map_half_batches(self, function: _ImageFunction, images: np.ndarray) -> tf.Tensor:
        """Runs two half batches concurrently, so that the cores stay busy between ops."""
        size = self._batch_sizes[-1] // 2
        slices = (images[start : start + size] for start in range(0, len(images), size))
        with ThreadPoolExecutor(2) as pool:
            return tf.concat(list(pool.map(function, slices)), 0)

    @functools.cached_property
    def _network(self) -> Backbone:
        return _load_shared_network(get_backbone_class(self.settings.backbone), self.dtype)

    @functools.cached_property
    def _feature_map_function(self) -> _ImageFunction:
        return trace_image_function(self._network.compute_feature_maps, self._image_size)

    @functools.cached_property
    def _patch_function(self) -> _ImageFunction:
        assert self._patch_encoder_class is not None
        encoder = self._patch_encoder = _load_shared_network(self._patch_encoder_class, self.dtype)
        return trace_image_function(encoder.compute_patches, encoder.image_size)

    def _pool_features(self, feature_maps: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._network.pool_features(feature_maps), tf.float16)


def _load_shared_network[T](network_class: Callable[[str], T], dtype: str) -> T:
    """Returns the instance that another extractor holds, if there is one."""
    network: T | None = _NETWORKS.get((network_class, dtype))
    if network is None:
        network = _NETWORKS[network_class, dtype] = network_class(dtype)
    return network


def trace_image_function(function: _ImageFunction, image_size: int) -> _ImageFunction:
    images = tf.TensorSpec([None, image_size, image_size, 3], tf.uint8)
    traced_function: _ImageFunction
    traced_function = tf.function(function, autograph=False).get_concrete_function(images)
    return traced_function


def _pop_finished_clips(
    pending_clips: collections.deque[np.ndarray | MqlError], image_features: list[VideoFeatures]
) -> Iterator[VideoFeatures | MqlError]:
    """Removes the leading errors and fully computed clips from both arguments, and yields them."""
    while pending_clips:
        if isinstance(entry := pending_clips[0], MqlError):
            yield entry
        elif (image_count := entry[-1] + 1) <= len(image_features):
            fields = zip(*(vars(image_features[index]).values() for index in entry), strict=True)
            arrays: list[Any] = [None if x[0] is None else np.concatenate(x) for x in fields]
            del image_features[:image_count]
            yield VideoFeatures(*arrays)
        else:
            return
        pending_clips.popleft()


def _crop_and_resize(images: tf.Tensor, boxes: np.ndarray, box_indices: np.ndarray) -> tf.Tensor:
    """Crops each box from its image, and resizes it bilinearly to the image's size."""
    crop_size = images.shape[1:3]
    return tf.image.crop_and_resize(tf.cast(images, tf.float32), boxes, box_indices, crop_size)
