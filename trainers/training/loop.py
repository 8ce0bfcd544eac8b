"""Epochs, validation, early stopping and checkpoints."""

import contextlib
import dataclasses
import math
import signal
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.models.calibration import TEMPERATURES
from mql_tf.runs.run import RunStatus
from mql_tf.runtime import hardware
from mql_tf.runtime.progress import Progress
from mql_tf.runtime.signals import DeferredSignals
from trainers.job import scaling
from trainers.job.job import Job
from trainers.training import events
from trainers.training.checkpoints import Checkpointer
from trainers.training.runner import Runner, TrainingContext
from trainers.training.step import VALIDATION_TOTAL_COUNT, MetricTotals
from trainers.training.summaries import SummaryWriter

# Reading a loss waits for the GPU, which is then idle until the next step is enqueued.
_GPU_READ_INTERVAL_STEPS = 16


class TrainingLoop:
    """Trains a run from its latest checkpoint to completion."""

    def __init__(
        self,
        job: Job,
        context: TrainingContext,
        runner: Runner,
        is_chief: bool,
        heartbeat: Callable[[], None],
    ) -> None:
        """Initializes the loop. Only the chief writes files; `heartbeat` resets the watchdog."""
        run, config = job.run, context.step_functions.config
        self._run, self._runner, self._status = run, runner, run.read_status()
        self._dataset, self._signals, self._is_stopping = job.dataset, DeferredSignals(), False
        self._config, self._checkpointer = config, Checkpointer(context.state.shards)
        self._steps_per_epoch = context.training_pipeline.steps_per_epoch
        self._checkpoint_seconds = job.options.checkpoint_seconds
        self._is_chief, self._heartbeat = is_chief, heartbeat
        self._last_step = min(config.epochs * self._steps_per_epoch, config.max_steps or 2**48)
        self._read_interval = _GPU_READ_INTERVAL_STEPS if hardware.has_gpu() else 1
        self._summary_writer = SummaryWriter(run, context, is_chief)
        self._last_save_time = time.monotonic()

    def run(self) -> RunStatus:
        """Trains to completion. On SIGINT or SIGTERM, checkpoints and re-raises the signal."""
        if self._status.latest:
            events.report_status(f"Resuming from step {self._status.step:,}.")
            prefix = self._run.get_checkpoint_prefix(self._status.latest)
            self._checkpointer.restore_training_state(prefix)
            self._heartbeat()
        progress = Progress("training", self._last_step, "steps", self._status.step)
        with self._signals, contextlib.closing(self._summary_writer), progress:
            while not (self._status.finished or self._is_stopping):
                step, totals, start_time = self._train_until_validation(progress)
                if not self._is_stopping:
                    self._run_validation(step, totals, start_time)
            if self._is_stopping:
                self._save_before_exit(step)
            # A launcher kills all workers once one exits, so wait for the chief's checkpoint.
            self._runner.reduce_any(True)
        if self._is_stopping:  # The caller's signal handler returned.
            raise MqlError(f"Training was interrupted at step {self._status.step:,}.")
        return self._status

    def _should_stop(self) -> bool:
        """Returns whether any worker received a signal, so all workers stop at one step."""
        self._is_stopping = self._runner.reduce_any(self._signals.received is not None)
        return self._is_stopping

    def _save_before_exit(self, step: int) -> None:
        if step:
            self._save_checkpoint(dataclasses.replace(self._status, step=step))
            message = f"Saved a checkpoint at step {step:,}. The same command resumes from it."
            events.report_status(message)
        self._signals.received = self._signals.received or signal.SIGTERM

    def _train_until_validation(self, progress: Progress) -> tuple[int, MetricTotals, float]:
        """Trains until the next validation. Returns the step, metric totals and start time."""
        start_time, step, totals = time.monotonic(), self._status.step, MetricTotals()
        validation_interval = self._steps_per_epoch * self._config.validate_every
        # Fine-tuning validates its initial weights, and an interrupted validation is repeated.
        is_due = step % validation_interval == 0 if step else bool(self._run.init_from)
        if is_due and all(entry["step"] != step for entry in self._status.history):
            return step, totals, start_time
        stop = min((step // validation_interval + 1) * validation_interval, self._last_step)
        results: list[np.ndarray | tf.Tensor] = []
        read_time = start_time

        def read_results() -> None:
            nonlocal totals, read_time
            rows, previous_time = [np.asarray(result) for result in results], read_time
            read_time = time.monotonic()
            for row_step, (*values, gradient_norm) in enumerate(rows, step + 1 - len(rows)):
                totals, step_totals = totals.add_values(values), MetricTotals(*values)
                self._validate_finite(math.isfinite(step_totals.loss + gradient_norm), row_step)
                seconds = (read_time - previous_time) / len(rows)
                self._summary_writer.record_step(row_step, step_totals, gradient_norm, seconds)
            results.clear()

        for result in self._runner.train(step, stop, self._should_stop):
            step += 1
            results.append(result)
            # The interval is in steps, so that all workers detect divergence at the same one.
            if step % self._read_interval == 0:
                read_results()
            self._heartbeat()
            progress.advance()
            events.report_progress(step, self._last_step)
            is_checkpoint_due = time.monotonic() - self._last_save_time >= self._checkpoint_seconds
            if is_checkpoint_due and step < stop and not results:
                self._save_checkpoint(dataclasses.replace(self._status, step=step))
        read_results()
        return step, totals, start_time

    def _run_validation(self, step: int, totals: MetricTotals, start_time: float) -> None:
        values = np.zeros(VALIDATION_TOTAL_COUNT)
        for batch_values in self._runner.validate(self._should_stop):
            values += batch_values
            self._heartbeat()
        if self._is_stopping:
            return
        metric_values, calibration_errors = np.split(values, [len(MetricTotals._fields)])
        val_totals = MetricTotals().add_values(metric_values)
        self._validate_finite(math.isfinite(val_totals.loss), step)
        question_count = totals.question_count
        scores = {
            "loss": totals.loss / question_count if question_count else None,
            "accuracy": totals.correct_count / question_count if question_count else None,
            "val_loss": val_totals.loss / val_totals.question_count,
            "val_accuracy": val_totals.correct_count / val_totals.question_count,
        }
        self._summary_writer.write_scalars(step, **scores)
        epoch, seconds = math.ceil(step / self._steps_per_epoch), time.monotonic() - start_time
        entry = {"step": step, "epoch": epoch, "seconds": round(seconds, 1), **scores}
        entry["temperature"] = TEMPERATURES[calibration_errors.argmin()]
        history = (*self._status.history, entry)
        status = dataclasses.replace(self._status, step=step, history=history)
        is_best = status.best_entry is entry
        is_early_stop = epoch - status.best_entry["epoch"] >= self._config.patience
        is_early_stop &= step >= scaling.get_min_steps(self._config)
        is_finished = is_early_stop or step >= self._last_step
        self._save_checkpoint(dataclasses.replace(status, finished=is_finished), is_best)
        loss_text = f"loss {scores['loss']:.3f}, " if totals.question_count else ""
        events.report_status(
            f"epoch {epoch}, step {step:,}: {loss_text}validation accuracy "
            f"{scores['val_accuracy']:.2%}{' (best)' if is_best else ''}, {seconds:.0f} s"
        )

    def _save_checkpoint(self, status: RunStatus, is_best: bool = False) -> None:
        latest_name = None if status.finished else f"step-{status.step}"
        best_name = f"best-{status.step}" if is_best else status.best
        status = dataclasses.replace(status, latest=latest_name, best=best_name, unreferenced=())
        self._dataset.validate_unchanged()
        self._validate_finite(bool(self._checkpointer.is_state_finite()), status.step)
        self._heartbeat()
        if self._is_chief:
            self._write_checkpoints(self._status, status)
        self._status, self._last_save_time = status, time.monotonic()
        self._heartbeat()

    def _write_checkpoints(self, old_status: RunStatus, new_status: RunStatus) -> None:
        """Writes checkpoints, listing each in status.json from before creation until deletion."""
        run, names = self._run, old_status.checkpoint_names | new_status.checkpoint_names

        def write_status(status: RunStatus) -> tuple[str, ...]:
            unreferenced_names = tuple(sorted(names - {status.latest, status.best}))
            run.write_status(dataclasses.replace(status, unreferenced=unreferenced_names))
            return unreferenced_names

        files.remove_files(run.directory, run.list_checkpoint_files(old_status.unreferenced))
        write_status(old_status)
        if (best_name := new_status.best) and best_name != old_status.best:
            self._checkpointer.save_inference_weights(run.get_checkpoint_prefix(best_name))
            self._heartbeat()
        if (latest_name := new_status.latest) and latest_name != old_status.latest:
            self._checkpointer.save_training_state(run.get_checkpoint_prefix(latest_name))
        self._summary_writer.flush()
        files.remove_files(run.directory, run.list_checkpoint_files(write_status(new_status)))

    def _validate_finite(self, is_finite: bool, step: int) -> None:
        if not is_finite:
            checkpoint_note = "No checkpoint had been written."
            if self._status.latest:
                checkpoint_note = (
                    f"The last good checkpoint, at step {self._status.step:,}, is intact."
                )
            raise MqlError(
                f"Training diverged at step {step:,}: the loss or its gradient is not finite. "
                f"{checkpoint_note} Run it again with a lower --learning_rate."
            )
