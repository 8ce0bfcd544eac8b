"""Dataset validation and `BatchingConfig` construction for a model."""

import dataclasses

from mql_tf.config.hyperparameters import ModelConfig, TrainConfig
from mql_tf.data.dataset import Dataset
from mql_tf.data.metadata import DatasetMetadata
from mql_tf.data.pipeline import BatchingConfig
from mql_tf.errors import MqlError
from mql_tf.models.base import VideoQaModel

# Inference stores no activations for gradients, so a larger batch fits in memory.
EVALUATION_BATCH_FACTOR = 3


def validate_dataset(dataset: Dataset, config: ModelConfig, expected: DatasetMetadata) -> None:
    """Raises unless a model with `config`, trained with metadata `expected`, accepts `dataset`."""
    uses_regions = bool(getattr(config, "use_regions", False) and expected.shape.regions)
    expected.validate_compatible(
        dataset.origin, regions=uses_regions, source_name=dataset.directory
    )
    if dataset.origin.shape.choices and not config.answer_text:
        raise MqlError(
            f"{dataset.directory} is multiple choice, which needs a model with --answer_text."
        )


def get_evaluation_batching(
    model: VideoQaModel, dataset: Dataset, batch_size: int
) -> BatchingConfig:
    """Returns an unshuffled `BatchingConfig` with one set per target question."""
    layout = BatchingConfig(batch_size, questions_per_video=batch_size, set_size=model.set_size)
    return _add_model_inputs(layout, model, dataset)


def get_training_layout(config: TrainConfig, set_size: int) -> BatchingConfig:
    """Returns the settings that assign questions to steps, which need no model."""
    return BatchingConfig(
        sets_per_batch=config.batch_size * config.accumulate,
        questions_per_video=config.questions_per_video,
        batch_scale=config.batch_scale,
        set_size=set_size,
        seed=config.seed,
    )


def get_training_batching(
    model: VideoQaModel, dataset: Dataset, config: TrainConfig
) -> BatchingConfig:
    layout = get_training_layout(config, model.set_size)
    separation = getattr(model.config, "separation", 0.0)
    return _add_model_inputs(dataclasses.replace(layout, separation=separation), model, dataset)


def _add_model_inputs(
    batching: BatchingConfig, model: VideoQaModel, dataset: Dataset
) -> BatchingConfig:
    answers = model.metadata.dataset.answers
    return dataclasses.replace(
        batching,
        use_regions=bool(model.region_count),
        use_states=model.uses_states,
        use_trees=model.uses_trees,
        companion_rule=model.companion_rule,
        vocabulary=() if answers == dataset.origin.answers else tuple(answers),
    )
