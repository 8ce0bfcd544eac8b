"""Derives the global batch and its schedule from the dataset and the worker count.

Workers split the preset's batch, so a cluster computes the same updates as one process. The batch
grows only once there are more workers than it has videos, and only as far as the dataset allows.
"""

import dataclasses
import math

from mql_tf.config.hyperparameters import TrainConfig
from mql_tf.data.pipeline import InputPipeline

_MIN_STEPS_PER_EPOCH = 12
_MAX_LEARNING_RATE_FACTOR = 3.0
_MIN_SCALED_STEPS = 150


def choose_batch_scale(pipeline: InputPipeline, accumulation_count: int, replica_count: int) -> int:
    """Returns the smallest multiplier of `pipeline`'s batch that gives each replica a video.

    It is lower if an epoch would otherwise have fewer than `_MIN_STEPS_PER_EPOCH` steps.
    """
    required_scale = math.ceil(replica_count * accumulation_count / pipeline.videos_per_batch)
    return max(1, min(required_scale, pipeline.steps_per_epoch // _MIN_STEPS_PER_EPOCH))


def scale_config(config: TrainConfig, steps_per_epoch: int) -> TrainConfig:
    """Returns the settings for a batch of `config.batch_scale` times the size."""
    if (scale := config.batch_scale) == 1:
        return config
    factor = min(math.sqrt(scale), _MAX_LEARNING_RATE_FACTOR)  # Adam's square-root rule.
    return dataclasses.replace(
        config,
        learning_rate=config.learning_rate * factor,
        warmup_steps=max(config.warmup_steps, min(steps_per_epoch, 500)),
        # The weight decay and the EMA keep their time constants, measured in examples.
        weight_decay=config.weight_decay * scale / factor,
        averaging=config.averaging**scale,
        patience=math.ceil(config.patience * factor),
    )


def get_min_steps(config: TrainConfig) -> int:
    """Returns the number of updates before which early stopping is disabled."""
    return _MIN_SCALED_STEPS if config.batch_scale > 1 else 0


def describe_schedule(config: TrainConfig, pipeline: InputPipeline) -> str:
    """Describes the result of `scale_config` for the training `pipeline`."""
    config = scale_config(config, pipeline.steps_per_epoch)
    min_steps = get_min_steps(config)
    return (
        f"The global batch is {pipeline.question_count / pipeline.steps_per_epoch:,.0f} questions "
        f"(--batch_scale {config.batch_scale}), with a learning rate of {config.learning_rate:.3g}"
        f" and {config.warmup_steps:,} warm-up steps."
        + (f" Early stopping waits for {min_steps:,} updates." if min_steps else "")
    )
