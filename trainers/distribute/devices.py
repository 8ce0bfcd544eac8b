"""Assigns GPUs to tasks, and checks that a task has the GPUs that its job file requested."""

import collections
import os
from collections.abc import Mapping

import tensorflow as tf

from mql_tf.errors import MqlError
from trainers.distribute.topology import Topology

GPU_COUNT_VARIABLE = "MQL_GPUS_PER_WORKER"
SHARED_GPUS_VARIABLE = "MQL_SHARED_GPUS"  # Not empty if several workers use one GPU.
VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"


def configure_devices(topology: Topology | None) -> None:
    """Enables GPU memory growth, and hides all GPUs from parameter servers and their chief.

    Call it before TensorFlow lists its devices. It sets environment variables because
    `tf.distribute.Server` creates its own devices, to which `tf.config` does not apply.

    Raises:
        MqlError: If a worker has fewer GPUs than `MQL_GPUS_PER_WORKER`.
    """
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if topology and topology.server_count and topology.job != "worker":
        os.environ[VISIBLE_DEVICES_VARIABLE] = ""
        return
    expected_count = get_requested_gpu_count()
    if (gpu_count := len(tf.config.get_visible_devices("GPU"))) < expected_count:
        raise MqlError(
            f"The job requests {expected_count} GPU(s) per worker (--gpus), but TensorFlow finds "
            f"{gpu_count} in {topology.task_name if topology else 'this process'}, with "
            f"{VISIBLE_DEVICES_VARIABLE}={os.environ.get(VISIBLE_DEVICES_VARIABLE, '(unset)')}. "
            "Install mql-tf with its [cuda] extra, and check that NVIDIA's driver libraries are "
            "on LD_LIBRARY_PATH. TF_CPP_MIN_LOG_LEVEL=0 logs the cause."
        )


def get_requested_gpu_count() -> int:
    """Returns the GPUs per worker that the job file requested, or 0."""
    count_text = os.environ.get(GPU_COUNT_VARIABLE) or "0"
    if not count_text.isdecimal():
        raise MqlError(f"{GPU_COUNT_VARIABLE} must be a non-negative integer. Got {count_text!r}.")
    return int(count_text)


def describe_devices() -> str:
    """Returns this task's compute devices, as in `2 x NVIDIA H100 (compute capability 9.0)`."""
    gpu_counts = collections.Counter(map(_describe_gpu, tf.config.get_visible_devices("GPU")))
    if gpu_counts:
        return ", ".join(f"{count} x {name}" for name, count in gpu_counts.items())
    thread_count = os.environ.get("TF_NUM_INTRAOP_THREADS") or os.process_cpu_count()
    return f"CPU ({thread_count} intra-op threads)"


def assign_local_gpus(task_counts: Mapping[str, int]) -> dict[tuple[str, int], str]:
    """Divides this machine's GPUs among the workers of a local cluster.

    Every worker gets the same number of GPUs, as `tf.distribute` requires. If there are more
    workers than GPUs, each gets one, in round-robin order.

    Args:
        task_counts: The number of tasks by job name.

    Returns:
        The value of `CUDA_VISIBLE_DEVICES` by (job name, task index). It is empty for no GPU.
    """
    gpu_ids = _list_gpu_ids()
    gpus_per_worker = max(1, len(gpu_ids) // task_counts["worker"]) if gpu_ids else 0
    assignments = {(job, i): "" for job, count in task_counts.items() for i in range(count)}
    for index in range(task_counts["worker"]):
        positions = range(index * gpus_per_worker, (index + 1) * gpus_per_worker)
        assignments["worker", index] = ",".join(gpu_ids[p % len(gpu_ids)] for p in positions)
    return assignments


def _list_gpu_ids() -> list[str]:
    """Returns the indices or UUIDs by which a subprocess selects this process's GPUs."""
    gpu_count = len(tf.config.list_physical_devices("GPU"))
    if visible_devices := os.environ.get(VISIBLE_DEVICES_VARIABLE):
        return [gpu_id.strip() for gpu_id in visible_devices.split(",")][:gpu_count]
    return list(map(str, range(gpu_count)))


def _describe_gpu(gpu: tf.config.PhysicalDevice) -> str:
    details = tf.config.experimental.get_device_details(gpu)
    name = details.get("device_name", "GPU")
    if capability := details.get("compute_capability"):
        return f"{name} (compute capability {capability[0]}.{capability[1]})"
    return str(name)
