"""Selects a tf.distribute strategy and creates its runner."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from mql_tf.config.hyperparameters import TrainConfig
from mql_tf.errors import MqlError
from mql_tf.io import files
from trainers.distribute import devices
from trainers.distribute.coordinator import ElasticCoordinator, ElasticStrategy
from trainers.distribute.parameter_server import ParameterServerRunner, get_max_shard_count
from trainers.distribute.scheduler import Scheduler
from trainers.distribute.synchronous import SynchronousRunner
from trainers.distribute.topology import Topology
from trainers.distribute.worker_pool import WorkerPool
from trainers.job import memory, partitioning
from trainers.job.job import Job
from trainers.job.run_directory import WORKER_CONSTANTS_NAME
from trainers.training.events import report_status
from trainers.training.runner import Runner, TrainingContext
from trainers.training.state import TrainState

_BACKUP_FRACTION = 0.05  # Connected workers beyond the useful count.
_LOCAL_STRATEGIES = ("single", "mirrored")


def select_strategy(requested_name: str, slurm_server_count: int) -> tuple[str, Topology | None]:
    """Returns the strategy name and, for a multi-process strategy, the cluster topology."""
    is_local = requested_name in _LOCAL_STRATEGIES
    topology = None if is_local else Topology.from_environment(slurm_server_count)
    if topology is None:
        if requested_name not in ("auto", *_LOCAL_STRATEGIES) or slurm_server_count:
            flag = "--ps" if slurm_server_count else f"--strategy {requested_name}"
            raise MqlError(
                f"{flag} needs a cluster of two or more tasks, from TF_CONFIG, MQL_TASK_COUNTS or "
                "srun. `mql cluster` starts one on this machine."
            )
        if requested_name != "auto":
            return requested_name, None
        return "mirrored" if len(tf.config.get_visible_devices("GPU")) > 1 else "single", None
    compatible_name = "parameter_server" if topology.server_count else "multi_worker"
    if requested_name not in ("auto", compatible_name):
        raise MqlError(
            f"--strategy {requested_name} is incompatible with this cluster, which has "
            f"{topology.server_count} parameter servers. Use {compatible_name}; under Slurm, --ps "
            "sets their count."
        )
    return compatible_name, topology


def create_strategy(
    name: str, topology: Topology | None, gpus_per_worker: int = 0
) -> tf.distribute.Strategy:
    """Creates the strategy. In a cluster, call it before TensorFlow's runtime is initialized."""
    if topology is None:
        return tf.distribute.get_strategy() if name == "single" else _get_mirrored_strategy()
    if name == "parameter_server":
        return ElasticStrategy(topology, gpus_per_worker)
    # NCCL requires a separate GPU for each replica.
    use_nccl = gpus_per_worker and not os.environ.get(devices.SHARED_GPUS_VARIABLE)
    implementation = tf.distribute.experimental.CommunicationImplementation[
        "NCCL" if use_nccl else "AUTO"
    ]
    options = tf.distribute.experimental.CommunicationOptions(implementation=implementation)
    return tf.distribute.MultiWorkerMirroredStrategy(topology.create_resolver(), options)


@functools.cache
def _get_mirrored_strategy() -> tf.distribute.Strategy:
    """Returns a singleton: a second instance would reuse collective keys for other shapes."""
    replicas = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    return tf.distribute.MirroredStrategy([device.name for device in replicas])


def create_state(
    strategy: tf.distribute.Strategy,
    topology: Topology | None,
    initial_variables: Sequence[keras.Variable],
    config: TrainConfig,
    wire_dtype: str,
) -> TrainState:
    if topology and topology.server_count:
        return TrainState(initial_variables, config, wire_dtype, topology.server_count)
    # Synchronous workers broadcast and all-reduce each partition as gRPC messages.
    max_size = partitioning.MAX_PARTITION_SIZE if topology else math.inf
    with strategy.scope():
        return TrainState(initial_variables, config, wire_dtype, max_partition_size=max_size)


@contextlib.contextmanager
def open_runner(
    strategy: tf.distribute.Strategy, job: Job, context: TrainingContext
) -> Iterator[Runner]:
    if not isinstance(strategy, ElasticStrategy):
        video_count = context.training_pipeline.videos_per_batch
        useful_count = math.ceil(video_count / job.run.train_config.accumulate)
        if useful_count < strategy.num_replicas_in_sync:
            report_status(
                f"This dataset's global batch can use only {useful_count:,} of the "
                f"{strategy.num_replicas_in_sync:,} replicas. The others add nothing to an update."
            )
        yield SynchronousRunner(strategy, context)
        return
    coordinator, topology = ElasticCoordinator(strategy), strategy.topology
    path = files.join_path(job.run.directory, WORKER_CONSTANTS_NAME)
    pool_size = _choose_pool_size(strategy, job, context)
    with contextlib.closing(WorkerPool(coordinator, topology, pool_size)) as pool:
        scheduler = Scheduler(coordinator, pool)
        yield ParameterServerRunner(strategy, scheduler, context, job.options.wire_dtype, path)
    files.remove_path(path)


def _choose_pool_size(strategy: ElasticStrategy, job: Job, context: TrainingContext) -> int:
    """Returns the number of workers to connect, and logs why if that is not all of them."""
    shapes = list(context.step_functions.model.checkpoint_shapes.values())
    server_loads = partitioning.compute_server_loads(shapes, strategy.topology.server_count)
    max_shard_count = get_max_shard_count(context, strategy)
    max_gradient_count = memory.get_max_gradient_count(job.options, max(server_loads))
    if (useful_count := min(max_shard_count, max_gradient_count)) < job.worker_count:
        cause = "This dataset's global batch"
        if useful_count < max_shard_count:
            cause = "With this --server_buffer_gb, the parameter servers"
        report_status(
            f"{cause} can use only {useful_count:,} of the {job.worker_count:,} workers. "
            "The others replace workers that are slow or fail."
        )
    return min(math.ceil(max_shard_count * (1 + _BACKUP_FRACTION)), max_gradient_count)
