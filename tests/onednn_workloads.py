"""Runs every network at several batch sizes, as a subprocess of `test_onednn_kernels`.

A `MARKER` line precedes each workload, so that oneDNN's log can be split by workload.
"""

import dataclasses
import functools
import pathlib
import sys

import mql_tf  # noqa: F401  It must be imported before TensorFlow.

# isort: split
import numpy as np
import tensorflow as tf

from mql_tf.config.features import BACKBONES, FeatureConfig
from mql_tf.data.schema import DataDimensions
from mql_tf.features.extractor import FeatureExtractor
from mql_tf.models import registry
from mql_tf.pretrained import sentence_encoder
from mql_tf.runtime import hardware
from mql_tf.text import answers
from mql_tf.video.clip import Clip
from tests import batches, samples

MARKER = "workload"
BATCH_SIZES = (1, 2, 3, 17)  # The extractor splits 17 images into batches of 16 and 1.
DIMENSIONS = DataDimensions(
    frames=4, feature_width=768, regions=2, word_width=300, answers=100, tower_width=768
)
# Each of these models applies a subset of the layers of `htreemn` or of its own MQL form.
REDUNDANT_MODELS = {"htreemn_noh", "treemn", "san", "mlan", "r_stan"}


@functools.cache
def load_extractor(backbone):
    return FeatureExtractor(FeatureConfig(backbone=backbone))


def create_backbone_workload(backbone, directory, use_regions):
    """Returns `run_batch`, whose `batch_size` counts frames, or regions with `use_regions`."""

    def run_batch(batch_size):
        frame_count, region_count = (1, batch_size) if use_regions else (batch_size, 0)
        images = np.random.default_rng(0).integers(0, 256, (frame_count, 64, 64, 3), np.uint8)
        path = samples.write_video(directory / f"{frame_count}.mp4", images)
        extractor = load_extractor(backbone)
        extractor.settings = FeatureConfig(frame_count, region_count, backbone=backbone)
        features = extractor.extract_clip(Clip(str(path)))
        # The extractor drops repeated frames, which would reduce the batch size.
        assert len(np.unique(features.frames, axis=0)) == frame_count

    return run_batch


def create_text_tower_workload():
    embedder = answers.AnswerEmbedder("siglip")
    return lambda batch_size: embedder.embed_texts(
        [f"{i} of {batch_size} dogs" for i in range(batch_size)]
    )


def create_sentence_encoder_workload():
    return lambda batch_size: sentence_encoder.embed_questions(
        [("who", "is", str(i)) for i in range(batch_size)]
    )


def generate_inputs(batch_size, set_size):
    rng = np.random.default_rng(0)
    questions = [
        dataclasses.replace(
            batches.create_random_question(rng, video, 4, True),
            words=rng.normal(size=(4, DIMENSIONS.word_width)),
        )
        for video in range(batch_size)
    ]
    regions = rng.normal(
        size=(batch_size, DIMENSIONS.frames, DIMENSIONS.regions, DIMENSIONS.feature_width)
    )
    return batches.create_inputs(regions[:, :, 0], regions, questions, set_size=set_size)


def get_batch_spec(tensor):
    if isinstance(tensor, tf.RaggedTensor):
        return tf.RaggedTensorSpec([None, None, *tensor.shape[2:]], tensor.dtype, ragged_rank=1)
    return None if tensor is None else tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype)


def create_model_workload(name):
    """Returns the default preset's forward and backward pass, traced with a dynamic batch size."""
    config, _ = registry.resolve_hyperparameters(name)
    model = registry.get_model_class(name)(
        config, DIMENSIONS, hardware.resolve_compute_dtype("auto")
    )

    @tf.function(autograph=False)
    def compute_gradients(inputs, seed):
        with tf.GradientTape() as tape:
            outputs = model(inputs, seed=seed, return_outputs=True)
            loss = tf.reduce_sum(outputs.auxiliary_loss - tf.nn.log_softmax(outputs.logits)[:, 0])
        return tape.gradient(loss, model.trainable_variables)

    seed = tf.constant([1, 2], tf.int64)
    specs = tf.nest.map_structure(get_batch_spec, generate_inputs(1, model.set_size))
    function = compute_gradients.get_concrete_function(specs, seed)
    return lambda batch_size: function(generate_inputs(batch_size, model.set_size), seed)


def get_workload_factories(directory):
    """Returns, by workload name, a function that creates its `run_batch(batch_size)`."""
    factories = {
        f"{backbone}_{input_type}": functools.partial(
            create_backbone_workload, backbone, directory, use_regions=input_type == "regions"
        )
        for backbone in BACKBONES
        if backbone != "blip"  # It has the layers of `siglip` and of the sentence encoder.
        for input_type in ("frames", "regions")
    }
    factories["siglip_text"] = create_text_tower_workload
    factories["sentence_encoder"] = create_sentence_encoder_workload
    model_names = [name for name in registry.MODELS if name not in REDUNDANT_MODELS]
    return factories | {n: functools.partial(create_model_workload, n) for n in model_names}


def run_workloads(directory):
    for name, create_workload in get_workload_factories(directory).items():
        run_batch = None
        for batch_size in BATCH_SIZES:
            print(f"{MARKER},{name},{batch_size}", flush=True)
            run_batch = run_batch or create_workload()
            run_batch(batch_size)


if __name__ == "__main__":
    run_workloads(pathlib.Path(sys.argv[1]))
