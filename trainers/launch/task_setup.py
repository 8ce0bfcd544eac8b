"""What the Kubernetes and Slurm job files share: validation, environment and shell scripts."""

import importlib.resources

from mql_tf.errors import MqlError
from trainers.distribute.devices import GPU_COUNT_VARIABLE
from trainers.job.arguments import TrainArguments
from trainers.launch.cluster_size import ClusterSize
from trainers.launch.resources import Resources

_MIN_INTER_OP_THREADS = 2  # A blocking op must not occupy the only thread.


def validate_restartable(size: ClusterSize, arguments: TrainArguments) -> None:
    size.validate_strategy(arguments.options.strategy)
    if arguments.options.overwrite:
        raise MqlError("--overwrite would erase the run each time that a task is restarted.")


def create_environment(resources: Resources) -> dict[str, str]:
    """Returns every task's variables. By default, thread pools have one thread per node core."""
    return {
        "TF_NUM_INTRAOP_THREADS": str(resources.cores),
        "TF_NUM_INTEROP_THREADS": str(max(resources.cores, _MIN_INTER_OP_THREADS)),
        "OMP_NUM_THREADS": str(resources.cores),
        GPU_COUNT_VARIABLE: str(resources.gpus),
    }


def read_script(name: str) -> str:
    return (importlib.resources.files("trainers.launch") / "scripts" / name).read_text("utf-8")
