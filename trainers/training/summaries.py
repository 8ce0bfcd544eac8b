"""TensorBoard summaries: scalars and hyperparameters."""

import tensorflow as tf
from tensorboard.plugins.hparams import api as hparams_api

from mql_tf.io import files
from mql_tf.runs.run import Run
from trainers.job.run_directory import TENSORBOARD_DIRECTORY
from trainers.training.runner import TrainingContext
from trainers.training.step import MetricTotals

_SUMMARY_INTERVAL_STEPS = 20


class SummaryWriter:
    """Writes a run's event file on the chief, and nothing on other tasks."""

    def __init__(self, run: Run, context: TrainingContext, is_chief: bool) -> None:
        self._context = context
        self._question_count = self._seconds = 0.0  # Since the previous step summary.
        self._writer = tf.summary.create_noop_writer()
        if is_chief:
            directory = files.join_path(run.directory, TENSORBOARD_DIRECTORY)
            self._writer = tf.summary.create_file_writer(directory)
            self._write_hparams(run)

    def _write_hparams(self, run: Run) -> None:
        values = {
            name: value if isinstance(value, bool | int | float) else str(value)
            for name, value in {"model": run.model, **run.settings}.items()
        }
        with self._writer.as_default():
            hparams = [hparams_api.HParam(name) for name in values]
            hparams_api.hparams_config(hparams, [hparams_api.Metric("val_accuracy")])
            hparams_api.hparams(values)

    def record_step(
        self, step: int, totals: MetricTotals, gradient_norm: float, seconds: float
    ) -> None:
        """Records the one-based `step`, which took `seconds`, and periodically writes a summary."""
        self._question_count += float(totals.question_count)
        self._seconds += seconds
        if step % _SUMMARY_INTERVAL_STEPS:
            return
        learning_rate = self._context.step_functions.compute_learning_rate(tf.constant(step - 1))
        self.write_scalars(
            step,
            step_loss=totals.loss / totals.question_count,
            gradient_norm=gradient_norm,
            learning_rate=learning_rate,
            questions_per_second=self._question_count / self._seconds,
        )
        self._question_count = self._seconds = 0.0

    def write_scalars(self, step: int, **values: float | None) -> None:
        """Writes the `values` that are not None."""
        with self._writer.as_default(step):
            for name, value in values.items():
                if value is not None:
                    tf.summary.scalar(name, value)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
