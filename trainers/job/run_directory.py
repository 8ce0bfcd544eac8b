"""Decides whether a `train` command creates, resumes or overwrites a run, or is rejected."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator
from typing import Any

from mql_tf.config.fields import diff_settings
from mql_tf.data.dataset import ANSWER_VECTORS_NAME, Dataset
from mql_tf.errors import MqlError, format_list
from mql_tf.io import directories, files, staging
from mql_tf.models import registry
from mql_tf.runs.run import (
    ADAPTED_WEIGHTS_NAME,
    MANIFEST_NAME,
    STATUS_NAME,
    TRAINING_VIDEOS_NAME,
    Run,
)
from mql_tf.runtime.progress import log_status
from trainers.job.arguments import TrainArguments
from trainers.job.job import Job

TENSORBOARD_DIRECTORY, LOG_DIRECTORY = "tensorboard", "logs"
# Files of an unfinished cluster run.
RESTARTS_NAME, WORKER_CONSTANTS_NAME = "restarts.json", "worker_constants.bin"
_LOG_FILE_PATTERNS = {
    TENSORBOARD_DIRECTORY: r"events\.out\.tfevents\..+\.v2",
    LOG_DIRECTORY: r"(chief|ps|worker)-\d+\.log",
}
# Settings that affect neither the weight shapes nor the step-to-batch mapping.
_MUTABLE_SETTINGS = (
    *("learning_rate", "clip_norm"),
    *("epochs", "validate_every", "patience", "max_steps"),
)


@contextlib.contextmanager
def open_job(arguments: TrainArguments, dataset: Dataset | None = None) -> Iterator[Job]:
    """Locks the output directory and yields the job.

    A job that overwrites a run trains in the staging directory, where the same arguments resume
    it, and replaces that run once it has finished.
    """
    with staging.lock_output(out := arguments.out):
        job = Job.create(arguments, dataset)
        validate_output(job.run, job.options.overwrite)
        job.validate_dataset()
        if not (job.options.overwrite and Run.exists(out)):
            yield job
            return
        directory = staging.get_staging_directory(job.run.directory)
        if _is_resumable(
            directory, job.run, is_scale_derived="batch_scale" not in arguments.settings
        ):
            yield Job.create(arguments.redirect_output(directory), job.dataset)
        else:
            files.remove_path(directory)
            yield dataclasses.replace(job, run=dataclasses.replace(job.run, directory=directory))
        staging.commit(out, list_run_files)


def find_finished_run(arguments: TrainArguments) -> Run | None:
    """Returns the run in `arguments.out`, if it is finished and these arguments describe it."""
    if not Run.exists(arguments.out):
        return None
    model = registry.register_model(arguments.model)  # `Run.open` needs a custom config's class.
    run = Run.open(arguments.out)
    if run.model != model or not run.read_status().finished:
        return None
    # A resumed run may have been started with other flags, so compare only those given.
    stored_options = {"preset": run.preset, "init_from": run.init_from}
    settings = {**run.settings, **stored_options, **arguments.settings}
    job = Job.create(dataclasses.replace(arguments, settings=settings))
    return None if diff_run_settings(run, job.run) else run


def _is_resumable(staging_directory: str, run: Run, is_scale_derived: bool) -> bool:
    if not Run.exists(staging_directory):
        return False
    staged_run = Run.open(staging_directory)
    mutable_settings = [] if staged_run.read_status().finished else [*_MUTABLE_SETTINGS]
    if is_scale_derived:  # The staged run keeps the scale of the cluster that started it.
        mutable_settings.append("batch_scale")
    if changes := diff_run_settings(staged_run, run, exclude=mutable_settings):
        details = format_list(changes)
        log_status(f"Discarding an interrupted --overwrite with other settings:\n{details}")
    return not changes


def validate_output(run: Run, overwrite: bool, ignored_settings: Collection[str] = ()) -> None:
    """Raises unless `run.directory` is new, resumable as `run`, or a run to `overwrite`."""
    directories.validate_output_directory(run.directory, MANIFEST_NAME, "a run")
    if not Run.exists(run.directory):
        return
    existing_run = Run.open(run.directory)
    if overwrite:
        return
    if Run.exists(directory := staging.get_staging_directory(run.directory)):
        log_status(f"{directory} holds an interrupted replacement, which --overwrite resumes.")
    status = existing_run.read_status()
    if status.finished:
        raise MqlError(
            f"{run.directory} is a finished run. Choose another --out (with --init_from to "
            "fine-tune this run), or pass --overwrite."
        )
    changes = diff_run_settings(existing_run, run, {*_MUTABLE_SETTINGS, *ignored_settings})
    if status.latest and changes:
        raise MqlError(
            f"{run.directory} is an unfinished run with other settings. It has:\n"
            f"{format_list(changes)}\n"
            "Rerun its command to resume it, choose another --out, or pass --overwrite."
        )


def initialize_run_directory(job: Job) -> None:
    vectors, videos = job.answer_vectors, job.training_videos  # Read before they are overwritten.
    job.dataset.validate_unchanged()
    job.run.write_manifest()
    files.write_array(files.join_path(job.run.directory, ANSWER_VECTORS_NAME), vectors)
    job.run.write_training_videos(videos)


def list_run_files(directory: files.PathLike) -> list[str]:
    """Returns the relative paths of the files that a run owns, with its manifest last."""
    run = Run.open(directory)
    names = []
    with contextlib.suppress(MqlError):  # A corrupt status file lists no checkpoint.
        names = run.list_checkpoint_files(run.read_status().checkpoint_names)
    for subdirectory, pattern in _LOG_FILE_PATTERNS.items():
        entries = files.list_directory(files.join_path(directory, subdirectory))
        names += [f"{subdirectory}/{name}" for name in entries if re.fullmatch(pattern, name)]
    names += [ANSWER_VECTORS_NAME, ADAPTED_WEIGHTS_NAME, TRAINING_VIDEOS_NAME]
    return [*names, RESTARTS_NAME, WORKER_CONSTANTS_NAME, STATUS_NAME, MANIFEST_NAME]


def diff_run_settings(
    existing_run: Run, requested_run: Run, exclude: Collection[str] = ()
) -> list[str]:
    def get_settings(run: Run) -> dict[str, Any]:
        settings = {name: value for name, value in run.settings.items() if name not in exclude}
        if not run.origin.shape.state_width:  # These have no effect, and formats 1 and 2 omit them.
            settings |= {"use_states": None, "state_dropout": None}
        for name in ("init_from", "preset"):
            if getattr(existing_run, name) is not None:  # Formats 1 and 2 omit both fields.
                settings[name] = getattr(run, name) or None
        provenance = {f"data {name}": value for name, value in run.origin.preprocessing.items()}
        return {"model": run.model, "data checksum": run.data_checksum, **provenance, **settings}

    return diff_settings(get_settings(existing_run), get_settings(requested_run))
