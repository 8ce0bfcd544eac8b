"""VGG16 up to its first fully connected layer (fc6, after ReLU), with ImageNet weights."""

import functools

import numpy as np
import tensorflow as tf

from mql_tf.pretrained import assets, weight_files, winograd
from mql_tf.runtime import hardware

# The checkpoint's layer indices of the convolutions of each stage. Max pooling follows each stage.
_STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
# With few channels, Winograd convolution is slower than direct convolution.
_DIRECT_STAGES = {"float32": 1, "bfloat16": 2}
_MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
_STDDEV = np.array([0.229, 0.224, 0.225], np.float32) * 255


class Vgg16:
    image_size = 224
    width = 4096
    weights = assets.VGG16
    layer = "fc6"
    text_tower = None
    patch_encoder = None
    fetch_weights = staticmethod(assets.fetch_vgg16)

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        # cuDNN selects the convolution algorithm itself.
        self._direct_stage_count = len(_STAGES) if hardware.has_gpu() else _DIRECT_STAGES[dtype]
        self._stages: list[list[tuple[tf.Tensor, tf.Tensor]]] = [[] for _ in _STAGES]
        read_weight = functools.partial(weight_files.read_float32_tensor, assets.fetch_vgg16())
        for stage, indices in enumerate(_STAGES):
            for index in indices:
                kernel = tf.transpose(read_weight(f"features.{index}.weight"), [2, 3, 1, 0])
                if stage >= self._direct_stage_count:
                    kernel = winograd.transform_kernel(kernel, dtype)
                else:
                    # An array is traced as a constant. With any other kernel and a batch of one
                    # image, oneDNN selects its reference convolution on AVX2.
                    kernel = kernel.numpy().astype(dtype)
                bias = read_weight(f"features.{index}.bias")
                self._stages[stage].append((kernel, tf.cast(bias, dtype)))
        kernel = tf.reshape(read_weight("pre_logits.fc1.weight"), [self.width, -1])
        self._fc6_kernel = tf.cast(kernel, dtype)  # [4096, channels × 7 × 7]
        self._fc6_bias = read_weight("pre_logits.fc1.bias")

    def compute_feature_maps(self, images: tf.Tensor) -> tf.Tensor:
        """Returns conv5_3: `[images, 14, 14, 512]`."""
        x = tf.cast((tf.cast(images, tf.float32) - _MEAN) / _STDDEV, self._dtype)
        for stage, layers in enumerate(self._stages[: self._direct_stage_count]):
            x = tf.nn.max_pool2d(x, 2, 2, "VALID") if stage else x
            for kernel, bias in layers:
                x = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias))
        if self._direct_stage_count == len(_STAGES):
            return x
        x = tf.transpose(tf.nn.max_pool2d(x, 2, 2, "VALID"), [1, 2, 0, 3])
        for stage, layers in enumerate(self._stages[self._direct_stage_count :]):
            x = _max_pool_hwnc(x) if stage else x
            for kernel, bias in layers:
                x = tf.nn.relu(tf.nn.bias_add(winograd.convolve(x, kernel), bias))
        return tf.transpose(x, [2, 0, 1, 3])

    def pool_features(self, maps: tf.Tensor) -> tf.Tensor:
        pooled_maps = tf.nn.max_pool2d(tf.cast(maps, self._dtype), 2, 2, "VALID")
        channels_first_maps = tf.transpose(pooled_maps, [0, 3, 1, 2])
        flat_maps = tf.reshape(channels_first_maps, [-1, self._fc6_kernel.shape[1]])
        pre_activations = tf.transpose(tf.matmul(self._fc6_kernel, flat_maps, transpose_b=True))
        return tf.nn.relu(tf.cast(pre_activations, tf.float32) + self._fc6_bias)


def _max_pool_hwnc(x: tf.Tensor) -> tf.Tensor:
    """Applies 2×2 max pooling to `[size, size, images, channels]`."""
    map_size, channels = x.shape[0], x.shape[-1]
    pooled_maps = tf.nn.max_pool2d(tf.reshape(x, [1, map_size, map_size, -1]), 2, 2, "VALID")
    return tf.reshape(pooled_maps, [map_size // 2, map_size // 2, -1, channels])
