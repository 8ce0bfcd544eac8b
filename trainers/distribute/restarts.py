"""Ends a cluster whose chief cannot make progress. Launchers restart tasks without a limit."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

from mql_tf.errors import MqlError
from mql_tf.io import files, manifests
from mql_tf.runs.run import Run
from trainers.job.run_directory import RESTARTS_NAME

MAX_STARTS_WITHOUT_PROGRESS = 8  # Below the crash limit of the job files' restart loop.


@dataclasses.dataclass(frozen=True)
class RestartRecord:
    step: int = 0  # The checkpointed step at the chief's latest start.
    start_count: int = 0  # The number of consecutive starts from that step.
    error: str = ""  # Set if the chief has failed permanently.
    error_time: float = 0.0


def read_restart_record(run: Run) -> RestartRecord:
    path = files.join_path(run.directory, RESTARTS_NAME)
    return manifests.read_json(path, RestartRecord) if files.gfile.exists(path) else RestartRecord()


@contextlib.contextmanager
def record_chief_start(run: Run) -> Iterator[None]:
    """Counts this start, and records a permanent error so that the other tasks exit too."""
    if not Run.exists(run.directory):
        run.write_manifest()
    path, step = files.join_path(run.directory, RESTARTS_NAME), run.read_status().step
    record = read_restart_record(run)
    start_count = record.start_count if record.step == step and not record.error else 0
    files.write_json(path, dataclasses.asdict(RestartRecord(step, start_count + 1)))
    try:
        if start_count >= MAX_STARTS_WITHOUT_PROGRESS:
            raise MqlError(
                f"The chief started {start_count} times from step {step:,} without writing a "
                "checkpoint. Fix the error in its earlier logs; the same command then resumes."
            )
        yield
    except Exception as error:
        record = RestartRecord(step, 0, str(error) or type(error).__name__, time.time())
        with contextlib.suppress(MqlError):  # The storage may be the cause.
            files.write_json(path, dataclasses.asdict(record))
        raise
    files.remove_path(path)
