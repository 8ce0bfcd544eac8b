"""Estimates the memory of each task type, and rejects jobs that exceed the memory limit."""

import dataclasses
import math
import os
import pathlib

from mql_tf.data.dataset import Dataset
from mql_tf.errors import MqlError
from trainers.job import partitioning
from trainers.job.job import Job
from trainers.job.options import RuntimeOptions

_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_PROCESS_BYTES = 10**9
_RECORD_COPY_COUNT = 4  # Two batches load at a time, each as serialized and as parsed records.
BYTES_BY_DTYPE = {"float32": 4, "bfloat16": 2}


@dataclasses.dataclass(frozen=True)
class MemoryEstimate:
    """Estimates in bytes."""

    weights: int  # The parameter count.
    state: int  # The master weights, Adam's two moments and the EMA.
    batch: int
    stepping: int  # A process that only computes gradients.
    alone: int  # A process that trains without parameter servers.
    chief: int
    server: int  # The most loaded parameter server.
    worker: int


def get_max_gradient_count(options: RuntimeOptions, max_server_load: int) -> int:
    """Returns how many workers may run at once: a server may have to buffer all their gradients."""
    gradient_bytes = max_server_load * BYTES_BY_DTYPE[options.wire_dtype]
    return max(1, int(options.server_buffer_gb * 1e9 / gradient_bytes))


def estimate_record_bytes(dataset: Dataset) -> int:
    """Returns the mean size of the questions in a record that training reads.

    Every chunk reads its video's whole record, so a video is weighted by its question count.
    """
    shards, shape = dataset.splits["train"], dataset.origin.shape
    frame_bytes = 2 * shape.frames * shape.feature_width
    total_bytes = sum(max(shard.size - shard.video_count * frame_bytes, 0) for shard in shards)
    histograms = (shard.question_histogram.items() for shard in shards)
    square_sum = sum(videos * count**2 for items in histograms for count, videos in items)
    return total_bytes * square_sum // dataset.training_question_count**2


def estimate_memory(job: Job, server_count: int) -> MemoryEstimate:
    model, config = job.create_symbolic_model(), job.run.train_config
    shapes = list(model.checkpoint_shapes.values())
    parameter_count = sum(map(math.prod, shapes))
    compute_bytes = BYTES_BY_DTYPE[job.compute_dtype]
    wire_bytes = BYTES_BY_DTYPE[job.options.wire_dtype]
    state_bytes = 16 if config.averaging else 12  # Per parameter.
    accumulates = config.accumulate > 1 or (config.batch_scale > 1 and not server_count)
    gradient_bytes = 2 * compute_bytes + (4 if accumulates else 0)  # Per parameter.
    batch_count = config.accumulate * config.batch_scale
    video_count = math.ceil(job.create_pipelines(model)[0].videos_per_batch / batch_count)
    batch_bytes = compute_bytes * model.estimate_activation_count(config.batch_size, video_count)
    batch_bytes += _RECORD_COPY_COUNT * video_count * estimate_record_bytes(job.dataset)
    step_bytes = parameter_count * gradient_bytes + batch_bytes + _PROCESS_BYTES
    max_server_load = max(partitioning.compute_server_loads(shapes, max(server_count, 1)))
    # The published weights, the gradient sum and its copy, and the gradients in transit.
    gradient_count = min(job.worker_count, get_max_gradient_count(job.options, max_server_load))
    server_bytes = state_bytes + 8 + wire_bytes * (1 + gradient_count)
    return MemoryEstimate(
        parameter_count,
        state=state_bytes * parameter_count,
        batch=batch_bytes,
        stepping=step_bytes,
        alone=state_bytes * parameter_count + step_bytes,
        chief=8 * parameter_count + _PROCESS_BYTES,  # The chief initializes the weights.
        server=server_bytes * max_server_load + _PROCESS_BYTES,
        worker=2 * wire_bytes * parameter_count + step_bytes,
    )


def get_memory_limit() -> int:
    """Returns the physical memory or the cgroup limit in bytes, whichever is lower."""
    paths = map(pathlib.Path, _CGROUP_LIMIT_PATHS)
    limits = [path.read_text().strip() for path in paths if path.exists()]
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical_bytes, *(int(limit) for limit in limits if limit.isdigit())])


def validate_memory(job: Job, server_count: int, local_worker_count: int) -> None:
    """Raises if this task, or all tasks of a local cluster, would exceed the memory limit."""
    estimate, available_bytes = estimate_memory(job, server_count), get_memory_limit()
    required_bytes = estimate.chief
    if not server_count:
        required_bytes = estimate.alone * max(local_worker_count, 1)
    elif local_worker_count:
        required_bytes += server_count * estimate.server + local_worker_count * estimate.worker
    if required_bytes <= available_bytes:
        return
    if local_worker_count and estimate.alone <= available_bytes:
        hint = "Lower --workers or --ps: all tasks share this machine."
    elif estimate.batch > estimate.state:
        hint = "Lower --batch_size (--accumulate preserves the effective batch size) or --frames."
    elif getattr(job.run.model_config, "readout", "") == "concat":
        hint = "Use --readout attention, or parameter servers on other machines (mql plan)."
    else:
        hint = "Lower --width."
    raise MqlError(
        f"This needs about {required_bytes / 1e9:,.1f} GB of memory and the machine has "
        f"{available_bytes / 1e9:,.1f} GB: {estimate.weights:,} parameters take "
        f"{estimate.state / 1e9:,.1f} GB with Adam's state, and a batch takes "
        f"{estimate.batch / 1e9:,.1f} GB. {hint}"
    )
