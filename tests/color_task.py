"""A task on video files that trains and exports in seconds, with a fake backbone.

A video is one color. `SIDE_QUESTION` has random answers, so a model is unsure of it.
"""

import types
from unittest import mock

import numpy as np
import tensorflow as tf

from mql_tf.config import features
from mql_tf.export.saved_model import export_model
from mql_tf.models import registry
from tests import samples
from tests.fast_model import MeanPooling
from tfrecords_builder.build import build_dataset
from trainers.train import train

COLORS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}
COLOR_QUESTION, SIDE_QUESTION = "What color is the screen?", "Which side wins?"
MARKUP_QUESTION = f"What is the title {samples.MARKUP}"
SETTINGS = samples.NO_REGULARIZATION | {"width": 16, "components": 0, "batch_size": 16}
SETTINGS |= {"learning_rate": 0.02, "epochs": 12, "validate_every": 12, "precision": "float32"}


class MeanColor:
    image_size, width, weights, layer = 8, 3, "none", "mean color"
    text_tower = patch_encoder = None
    fetch_weights = staticmethod(dict)

    def __init__(self, dtype):
        pass

    def compute_feature_maps(self, images):
        return tf.cast(images, tf.float32) / 127.5 - 1

    def pool_features(self, maps):
        return tf.reduce_mean(maps, [1, 2])


class LateAttention(MeanPooling):
    """Reports attention weights that grow with the frame's index."""

    def encode_questions(self, inputs, seed):
        outputs = super().encode_questions(inputs, seed)
        weights = tf.tile([[[0.1, 0.2, 0.3, 0.4]]], [tf.shape(outputs.vector)[0], 1, 1])
        return outputs._replace(attention={"frames": weights})


def use_fake_backbone(name="vgg16"):
    return mock.patch.dict(features.BACKBONES, {name: f"{__name__}:{MeanColor.__name__}"})


def write_color_video(path, colors, seconds=1):
    """Shows each color for `seconds`."""
    images = [np.full((48, 64, 3), COLORS[color], np.uint8) for color in colors]
    codec = "libvpx" if str(path).endswith(".webm") else "mpeg4"
    return samples.write_video(path, np.repeat(images, round(10 * seconds), 0), codec)


def get_paths(directory):
    paths = {name: directory / name for name in ("videos", "features", "data", "run", "export")}
    tables = {split: directory / f"{split}.csv" for split in ("train", "val", "test")}
    return types.SimpleNamespace(**paths, tables=tables)


def create_task(directory):
    paths, rng, rows = get_paths(directory), np.random.default_rng(0), []
    paths.videos.mkdir(parents=True)
    for index in range(72):
        color = list(COLORS)[index % 3]
        write_color_video(paths.videos / f"{index}.mp4", [color], 0.1)
        rows += [(index, COLOR_QUESTION, color), (index, MARKUP_QUESTION, samples.MARKUP)]
        rows += [(index, SIDE_QUESTION, rng.choice(["left", "right", "top", "bottom"]))]
    for index, path in enumerate(paths.tables.values()):
        samples.write_table(path, rows[72 * index : 72 * (index + 1)])
    texts = ["who singing", *(f"{question} {answer}" for _, question, answer in rows)]
    vectors = samples.write_word_vectors(directory / "vectors.txt", texts)
    with mock.patch.dict(registry.CUSTOM_MODELS):
        options = {"videos": paths.videos, "features": paths.features, "frames": 4}
        build_dataset(paths.data, **paths.tables, **options, word_vectors=vectors)
        train(paths.data, LateAttention, paths.run, **SETTINGS)
        export_model(paths.run, paths.export, target_accuracy=0.97)
