"""Runs tasks on Apache Beam, with the same functions that run them in one process.

Workers return results as files in the output directory, which must be on shared storage.
"""

import dataclasses
import pickle
import shlex
import subprocess
import sys
import threading
import uuid
from collections.abc import Sequence
from typing import Any

from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.runtime import executors
from mql_tf.runtime.process_group import ProcessGroup
from mql_tf.runtime.progress import Progress

_POLL_SECONDS = 3.0
_TEMP_DIRECTORY = ".mql-beam"
# Under apache_beam.runners. These runners listen on all interfaces, without authentication.
_LOCAL_RUNNERS = ("direct", "interactive", "portability.fn_api_runner", "portability.prism_runner")
_SUBPROCESS_SCRIPT = "import pickle, sys; pickle.load(sys.stdin.buffer).run()"


def create_executor(
    options: str | None,
    output_directory: files.PathLike,
    input_paths: Sequence[files.PathLike] = (),
    expose_ports: bool = False,
) -> executors.Executor:
    """Returns a Beam executor or, if `options` is None, the in-process executor.

    `options` has command-line syntax. `input_paths` are the other paths that workers access.
    A local runner is confined to a network namespace, unless `expose_ports` is true.
    """
    if options is None:
        return executors.run_in_process
    return _BeamExecutor(options, output_directory, input_paths, expose_ports)


class _BeamExecutor:
    def __init__(
        self,
        options: str,
        output_directory: files.PathLike,
        input_paths: Sequence[files.PathLike],
        expose_ports: bool,
    ) -> None:
        try:
            import apache_beam
        except ImportError:
            raise MqlError(
                'Apache Beam is not installed. In a clone of mql-tf, run: pip install ".[beam]"'
            ) from None
        absolute_directory = files.to_absolute_path(output_directory)
        self._temp_directory = files.join_path(absolute_directory, _TEMP_DIRECTORY)
        try:
            self._options = shlex.split(options)
            pipeline = apache_beam.Pipeline(argv=self._options)
        except (ValueError, RuntimeError, SystemExit) as error:
            raise MqlError(f"--beam {options!r} has invalid pipeline options: {error}") from None
        self._is_confined = _has_local_runner(pipeline) and not expose_ports
        if self._is_confined:
            for path in filter(files.is_remote, (output_directory, *input_paths)):
                raise MqlError(
                    f"A local Beam runner is confined, and has no network to reach {path}. Use "
                    "local paths, or pass --expose_ports to let other hosts reach the runner."
                )

    def __call__(
        self,
        task: executors.Task,
        items: Sequence[Any],
        batch_size: int,
        progress: Progress,
        asset_fetchers: Sequence[executors.AssetFetcher] = (),
    ) -> list:
        start_indices = range(0, len(items), batch_size)
        batches = [(start, items[start : start + batch_size]) for start in start_indices]
        if not batches:
            return []
        result_directory = files.join_path(self._temp_directory, uuid.uuid4().hex)
        stop_event = threading.Event()
        files.gfile.makedirs(result_directory)
        initial_count = progress.done

        def poll_progress() -> None:
            while not stop_event.wait(_POLL_SECONDS):
                names = files.list_directory(result_directory)
                item_count = batch_size * sum(name.endswith(".json") for name in names)
                progress.advance(initial_count + min(item_count, len(items)) - progress.done)

        progress_thread = threading.Thread(target=poll_progress, daemon=True)
        progress_thread.start()
        try:
            pipeline = _Pipeline(self._options, batches, _BatchWorker(task, result_directory))
            if self._is_confined:
                for fetch_asset in asset_fetchers:
                    fetch_asset()
                _run_isolated_pipeline(pipeline)
            else:
                pipeline.run()
            paths = [files.join_path(result_directory, f"{start}.json") for start, _ in batches]
            responses = list(map(files.read_json, paths))
        finally:
            stop_event.set()
            progress_thread.join()
            files.remove_path(self._temp_directory)
        for response in responses:
            if "error" in response:
                raise MqlError(response["error"])
        return [result for response in responses for result in response["results"]]


def _has_local_runner(pipeline: Any) -> bool:
    """Returns whether the runner starts its servers and workers on this machine."""
    runner = type(pipeline.runner).__module__.removeprefix("apache_beam.runners.")
    options = pipeline.options.get_all_options()
    if runner == "portability.flink_runner":
        return options["flink_master"] in ("[auto]", "[local]")
    if runner == "portability.spark_runner":
        return bool(options["spark_master_url"].startswith("local"))
    return runner.startswith(_LOCAL_RUNNERS) or options["job_endpoint"] == "embed"


def _run_isolated_pipeline(pipeline: _Pipeline) -> None:
    with ProcessGroup(isolate_network=True) as group:
        process = group.start([sys.executable, "-c", _SUBPROCESS_SCRIPT], stdin=subprocess.PIPE)
        process.communicate(pickle.dumps(pipeline))
    if process.returncode:
        raise MqlError(
            f"The Beam pipeline failed with status {process.returncode}; see above. A local runner "
            "has no network, unless you pass --expose_ports."
        )


@dataclasses.dataclass(frozen=True)
class _Pipeline:
    options: list[str]
    batches: list[tuple[int, Sequence[Any]]]
    worker: _BatchWorker

    def run(self) -> None:
        import apache_beam as beam

        with beam.Pipeline(argv=self.options) as pipeline:
            _ = pipeline | beam.Create(self.batches) | "Run" >> beam.Map(self.worker.run)


@dataclasses.dataclass(frozen=True)
class _BatchWorker:
    task: executors.Task
    directory: str

    def run(self, batch: tuple[int, Sequence[Any]]) -> None:
        start, items = batch
        if not files.gfile.isdir(self.directory):
            raise MqlError(f"A Beam worker cannot access {self.directory}. Use shared storage.")
        try:
            response: dict[str, Any] = {"results": list(self.task(items))}
        except MqlError as error:
            response = {"error": str(error)}
        files.write_json(files.join_path(self.directory, f"{start}.json"), response, indent=None)
