"""The interface of a pretrained image network. `config.features.BACKBONES` is the registry."""

import pkgutil
from collections.abc import Sequence
from typing import ClassVar, Protocol

import numpy as np
import tensorflow as tf

from mql_tf.config.features import BACKBONES


class TextTower(Protocol):
    def __init__(self, dtype: str) -> None: ...

    def compute_text_embeddings(self, texts: Sequence[str]) -> np.ndarray:
        """Returns float32 `[texts, width]` embeddings in the image features' space."""


class PatchEncoder(Protocol):
    image_size: ClassVar[int]
    weights: ClassVar[str]

    def __init__(self, dtype: str) -> None: ...

    def compute_patches(self, images: tf.Tensor) -> tf.Tensor:
        """Maps uint8 RGB `[images, size, size, 3]` to float16 `[images, patches, channels]`."""


class Backbone(Protocol):
    image_size: ClassVar[int]
    width: ClassVar[int]
    weights: ClassVar[str]
    layer: ClassVar[str]
    text_tower: ClassVar[type[TextTower] | None]
    patch_encoder: ClassVar[type[PatchEncoder] | None]  # Its patches yield question states.

    def __init__(self, dtype: str) -> None: ...

    @staticmethod
    def fetch_weights() -> object:
        """Downloads the checkpoint into the asset cache, unless it is cached."""

    def compute_feature_maps(self, images: tf.Tensor) -> tf.Tensor:
        """Maps uint8 RGB `[images, size, size, 3]` to feature maps `[images, h, w, channels]`."""

    def pool_features(self, maps: tf.Tensor) -> tf.Tensor:
        """Pools feature maps, or resized crops of them, to float32 `[images, width]`."""


def get_backbone_class(name: str) -> type[Backbone]:
    backbone_class: type[Backbone] = pkgutil.resolve_name(BACKBONES[name])
    return backbone_class
