"""Progress with throughput and remaining time: a progress bar on a TTY, otherwise log lines."""

import os
import sys
import threading
import time

from tqdm import tqdm

INTERVAL_VARIABLE = "MQL_PROGRESS_SECONDS"
_LOG_INTERVAL_SECONDS = float(os.environ.get(INTERVAL_VARIABLE, 15))
_LOG_FORMAT = "{desc}: {n_fmt}/{total_fmt}, {rate_noinv_fmt}, {remaining} left"


class _ProgressBar(tqdm):
    """Has a thread lock. tqdm's default is a semaphore, which `os._exit` reports as leaked."""

    _lock = threading.RLock()


def log_status(message: str) -> None:
    """Prints a status line to standard error without corrupting an active progress bar."""
    _ProgressBar.write(message, file=sys.stderr)


class Progress:
    """A context manager that counts from `done` to `total`."""

    def __init__(self, label: str, total: int, unit: str, done: int = 0) -> None:
        self._label, self._total, self._unit = label, total, f" {unit}"
        self._initial_count = self.done = done
        self._start_time = self._last_log_time = time.monotonic()
        self._bar = _ProgressBar(
            desc=label, total=total, unit=self._unit, initial=done, disable=None, leave=False
        )

    def advance(self, count: int = 1) -> None:
        self.done += count
        self._bar.update(count)
        now = time.monotonic()
        if self._bar.disable and now - self._last_log_time >= _LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            style = {"prefix": self._label, "unit": self._unit, "bar_format": _LOG_FORMAT}
            elapsed_seconds = now - self._start_time
            throughput = (self.done - self._initial_count) / elapsed_seconds
            log_status(
                tqdm.format_meter(self.done, self._total, elapsed_seconds, rate=throughput, **style)
            )

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
