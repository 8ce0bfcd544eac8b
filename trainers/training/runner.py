"""The interface between the training loop and a distribution strategy."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import tensorflow as tf

from mql_tf.data.pipeline import InputPipeline
from trainers.training.state import TrainState
from trainers.training.step import StepFunctions


@dataclasses.dataclass(frozen=True)
class TrainingContext:
    step_functions: StepFunctions
    state: TrainState
    training_pipeline: InputPipeline
    validation_pipeline: InputPipeline
    adapted_weights: dict[str, np.ndarray]  # The model's `adapted_weights`, by variable path.

    @property
    def accumulation_count(self) -> int:
        return self.step_functions.config.accumulate


class Runner(Protocol):
    def train(
        self, start: int, stop: int, should_stop: Callable[[], bool] = lambda: False
    ) -> Iterator[np.ndarray | tf.Tensor]:
        """Runs steps [`start`, `stop`) and yields each `StepFunctions.apply_update` result.

        Once `should_stop` returns True, no further step is applied. All applied steps are yielded.
        A step on a GPU may still be running: reading its result waits for it.
        """

    def reduce_any(self, value: bool) -> bool:
        """Returns the logical OR of `value` over all loop processes: a collective operation."""

    def validate(self, should_stop: Callable[[], bool] = lambda: False) -> Iterator[np.ndarray]:
        """Yields `StepFunctions.compute_totals` results for one epoch of the validation split."""
