"""The Keras API, which `mql_tf` exports. Importing it registers the models for `.keras` files."""

import dataclasses
from typing import cast

import tensorflow as tf

from mql_tf.config.fields import SettingValue, select_fields
from mql_tf.config.hyperparameters import ModelConfig as ModelConfig
from mql_tf.config.hyperparameters import MultiQuestionConfig as MultiQuestionConfig
from mql_tf.config.hyperparameters import RegionConfig as RegionConfig
from mql_tf.config.hyperparameters import TrainConfig
from mql_tf.data.batch import Inputs, Targets
from mql_tf.data.dataset import Dataset
from mql_tf.data.pipeline import InputPipeline
from mql_tf.data.sample import TrainingSample
from mql_tf.errors import MqlError
from mql_tf.export.saved_model import export_model as export_model
from mql_tf.io import files
from mql_tf.models import batching, registry
from mql_tf.models.base import VideoQaModel
from mql_tf.models.multi_question import MultiQuestionModel as MultiQuestionModel
from mql_tf.models.outputs import EncoderOutput as EncoderOutput
from mql_tf.models.registry import ModelReference
from mql_tf.runs.run import Run

for _name in registry.MODELS:
    registry.get_model_class(_name)


def create_model(
    model: ModelReference, data: files.PathLike, preset: str = "default", **overrides: SettingValue
) -> VideoQaModel:
    """Returns a Keras model with initial weights, adapted to a dataset's training split.

    Args:
        model: A name such as `htreemn`, a subclass of `VideoQaModel`, or `FILE.py:CLASS`.
        data: The dataset's directory.
        preset: `default` or `paper`.
        **overrides: The model's hyperparameters, and `label_smoothing`.
    """
    for name in select_fields(TrainConfig, overrides).keys() - {"label_smoothing"}:
        raise MqlError(f"{name} is not a setting of a model. Use compile, fit or load_dataset.")
    dataset = Dataset.open(data)
    run = _create_run(model, dataset, preset, overrides)
    instance = run.create_model()
    batching.validate_dataset(dataset, instance.config, instance.metadata.dataset)
    instance.adapt(TrainingSample.from_dataset(dataset))
    return instance


def load_model(run: files.PathLike, model: ModelReference | None = None) -> VideoQaModel:
    """Returns the Keras model of a run, with its best weights.

    Args:
        run: The run's directory.
        model: The class, or `FILE.py:CLASS`, if the run is of a custom model.
    """
    return Run.open(run, model).load_model()


def load_dataset(
    data: files.PathLike,
    split: str,
    model: ModelReference | VideoQaModel,
    batch_size: int | None = None,
    *,
    shuffle: bool | None = None,
    preset: str = "default",
    **overrides: SettingValue,
) -> tf.data.Dataset:
    """Returns one epoch of `(Inputs, Targets)` batches, with each question once.

    Args:
        data: The dataset's directory.
        split: `train`, `val` or `test`.
        model: A model instance or a `ModelReference`. It determines the question sets, whether
            regions are read, and the vocabulary of the labels.
        batch_size: The mean number of questions, or of sets in training a multi-question model.
            Defaults to the preset's.
        shuffle: Whether to batch for training, in a new order on each iteration. Defaults to True
            for `train`. Otherwise questions are in the split's order.
        preset: `default` or `paper`.
        **overrides: Hyperparameters, such as `questions_per_video`, `set_size` or `seed`.
    """
    dataset = Dataset.open(data)
    if batch_size is not None:
        overrides["batch_size"] = batch_size
    if isinstance(model, str | type):
        run = _create_run(model, dataset, preset, overrides)
        instance = run.create_symbolic_model()
    else:
        instance = cast(VideoQaModel, model)
        name = instance.metadata.name
        reference = name if name in registry.MODELS else type(instance)
        run = _create_run(reference, dataset, preset, vars(instance.config) | overrides)
        if run.model_config != instance.config:
            raise MqlError("The hyperparameters of an existing model cannot be overridden.")
    batching.validate_dataset(dataset, instance.config, instance.metadata.dataset)
    is_shuffled = split == "train" if shuffle is None else shuffle
    if is_shuffled:
        config = batching.get_training_batching(instance, dataset, run.train_config)
    else:
        config = batching.get_evaluation_batching(instance, dataset, run.train_config.batch_size)
    pipeline = InputPipeline(dataset, split, dataclasses.replace(config, use_trees=False))
    seed = run.train_config.seed
    batches = _shuffle_epochs(pipeline, seed) if is_shuffled else pipeline.create_dataset()
    return _finalize_batches(batches, dataset)


def _create_run(
    model: ModelReference, dataset: Dataset, preset: str, overrides: dict[str, SettingValue]
) -> Run:
    name = registry.register_model(model)
    configs = registry.resolve_hyperparameters(
        name,
        preset,
        overrides,
        dataset.training_question_count,
        has_states=bool(dataset.origin.shape.state_width),
    )
    return Run("", name, *configs, dataset.origin, dataset.checksum, preset)


def _shuffle_epochs(pipeline: InputPipeline, seed: int) -> tf.data.Dataset:
    """Returns one epoch of `pipeline`, with the epoch index resampled on each iteration."""
    step_count = pipeline.steps_per_epoch

    @tf.autograph.experimental.do_not_convert
    def load_epoch(random_bits: tf.Tensor) -> tf.data.Dataset:
        first_step = random_bits % 2**31 * step_count
        return pipeline.create_dataset(first_step, first_step + step_count)

    epochs = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).take(1)
    return epochs.flat_map(load_epoch).apply(tf.data.experimental.assert_cardinality(step_count))


def _finalize_batches(batches: tf.data.Dataset, dataset: Dataset) -> tf.data.Dataset:
    """Calls `dataset.validate_unchanged` after each element of `batches` is read.

    Also drops the layout, which a user's `map` over the other fields would leave stale.
    """

    @tf.autograph.experimental.do_not_convert
    def validate_build(inputs: Inputs, targets: Targets) -> tuple[Inputs, Targets]:
        tf.numpy_function(dataset.validate_unchanged, [], [])
        return inputs._replace(layout=None), targets

    return batches.map(validate_build)
