"""Predicts a cluster's time per update. docs/clusters.md derives the formulas."""

import dataclasses
import math

from mql_tf.config.fields import define_field, validate_fields
from trainers.launch.cluster_size import ClusterSize

# CPU seconds per gradient, from benchmarks/cluster_scale.py. The chief's are not divided among its
# cores, because much of that time holds the GIL.
_CHIEF_SECONDS, _RPC_SECONDS = 0.003, 0.003
_MAX_SLOWDOWN = 1.05  # Workers are useful until the time per update is this close to its minimum.


@dataclasses.dataclass(frozen=True)
class Hardware:
    cores: int = define_field(15, "CPU cores per task. The MQL paper uses 15.", 1)
    gigabits: float = define_field(
        10.0, "Network bandwidth per task, in Gbit/s per direction.", 0.001
    )
    scaling: float = define_field(
        0.7, "Assumed parallel efficiency of cores beyond this machine's core count.", 0, 1
    )
    batch_seconds: float = define_field(
        0.0, "A worker's measured seconds per batch; 0 to measure on this machine.", 0
    )

    def __post_init__(self) -> None:
        validate_fields(self)

    def estimate_speedup(self, measured_cores: int) -> float:
        ratio = self.cores / measured_cores
        return ratio if ratio <= 1 else 1 + self.scaling * (ratio - 1)


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model and dataset, with timings scaled to the cluster's hardware."""

    weights: int
    fullest_server: int  # The parameter count of the most loaded server; all, without servers.
    wire_bytes: int  # Per parameter.
    batch_seconds: float  # For `videos_per_batch` videos.
    single_video_seconds: float
    add_seconds_per_weight: float
    update_seconds_per_weight: float
    videos_per_batch: int  # In one batch of --batch_size.
    videos_per_update: int
    questions_per_update: float
    batch_scale: int
    accumulate: int
    max_gradient_count: int  # See `memory.get_max_gradient_count`.

    @property
    def bytes_per_step(self) -> int:
        """The bytes that one worker transfers to fetch the weights and send a gradient."""
        return 2 * self.wire_bytes * self.weights

    @property
    def max_worker_count(self) -> int:
        """Each worker needs one video per accumulated batch."""
        return min(max(1, self.videos_per_update // self.accumulate), self.max_gradient_count)

    def estimate_gradient_seconds(self, worker_count: int) -> float:
        """Interpolates between `single_video_seconds` and `batch_seconds`."""
        batch_count = self.accumulate * math.ceil(self.batch_scale / worker_count)
        video_count = math.ceil(self.videos_per_update / (worker_count * batch_count))
        variable_seconds = max(0.0, self.batch_seconds - self.single_video_seconds)
        seconds_per_video = variable_seconds / max(1, self.videos_per_batch - 1)
        return batch_count * (self.single_video_seconds + (video_count - 1) * seconds_per_video)


@dataclasses.dataclass(frozen=True)
class Forecast:
    workers: int  # The number that compute a gradient in each update.
    seconds_per_update: float
    questions_per_second: float
    limit: str  # The largest term of `seconds_per_update`.
    server_gigabits: float  # The mean on the most loaded server, per direction.


def compute_forecast(workload: Workload, size: ClusterSize, hardware: Hardware) -> Forecast:
    worker_count = min(size.workers, workload.max_worker_count)
    link_bytes_per_second = hardware.gigabits * 1e9 / 8
    gradient_count = worker_count * math.ceil(workload.batch_scale / worker_count)
    server_bytes = gradient_count * workload.fullest_server * workload.wire_bytes
    terms = {
        "the gradients": workload.estimate_gradient_seconds(worker_count),
        "the optimizer": workload.fullest_server * workload.update_seconds_per_weight,
    }
    if size.servers:
        rpc_seconds = _RPC_SECONDS / hardware.estimate_speedup(1)
        add_seconds = workload.fullest_server * workload.add_seconds_per_weight
        worker_bytes = workload.bytes_per_step * gradient_count / worker_count
        # These run concurrently, so the slowest one counts.
        transfer_terms = {
            "the workers' network": worker_bytes / link_bytes_per_second,
            "the servers' network": 2 * server_bytes / link_bytes_per_second,
            "the servers' processors": gradient_count * (add_seconds + rpc_seconds),
            "the chief": gradient_count * _CHIEF_SECONDS,
        }
        name = max(transfer_terms, key=transfer_terms.__getitem__)
        terms[name] = transfer_terms[name]
    else:
        ring_bytes = workload.bytes_per_step * (size.workers - 1) / size.workers
        terms["the all-reduce"], server_bytes = ring_bytes / link_bytes_per_second, 0
    seconds = sum(terms.values())
    return Forecast(
        worker_count,
        seconds,
        questions_per_second=workload.questions_per_update / seconds,
        limit=max(terms, key=terms.__getitem__),
        server_gigabits=server_bytes * 8 / 1e9 / seconds,
    )


def find_useful_workers(workload: Workload, size: ClusterSize, hardware: Hardware) -> Forecast:
    """Returns the forecast for the fewest workers that give nearly the shortest update."""
    counts = range(1 if size.servers else 2, size.workers + 1)
    forecasts = [compute_forecast(workload, ClusterSize(size.servers, n), hardware) for n in counts]
    threshold = _MAX_SLOWDOWN * min(forecast.seconds_per_update for forecast in forecasts)
    return next(forecast for forecast in forecasts if forecast.seconds_per_update <= threshold)
