"""The coordinator's cost against the worker count, with real tf.distribute servers.

python benchmarks/cluster_scale.py --workers 16 64 256 --ps 16

Several servers share each host process. The model is a constant gradient for 1,024 parameters per
parameter server, so the time is that of scheduling, RPCs and aggregation. Each cluster runs in an
isolated network namespace.
"""

import argparse
import contextlib
import json
import os
import pathlib
import resource
import subprocess
import sys
import tempfile
import time
import types

import mql_tf  # noqa: F401  It must be imported before TensorFlow.

# isort: split
import keras
import tensorflow as tf

from mql_tf.config.hyperparameters import TrainConfig
from mql_tf.runtime.process_group import ProcessGroup
from trainers.distribute import membership, probes
from trainers.distribute.coordinator import ElasticCoordinator, ElasticStrategy
from trainers.distribute.parameter_server import ParameterServerRunner
from trainers.distribute.scheduler import Scheduler
from trainers.distribute.topology import Topology
from trainers.distribute.worker_pool import WorkerPool
from trainers.training.runner import TrainingContext
from trainers.training.state import TrainState
from trainers.training.step import VALIDATION_TOTAL_COUNT, StepFunctions

SERVERS_PER_PROCESS = 32


class ConstantGradient(StepFunctions):
    def compute_gradients(self, weights, load_micro_batch, step, replica_offset=0):
        return [tf.ones([3]), *(0 * weight + 1 for weight in weights)]

    def compute_totals(self, weights, batch):
        return tf.zeros([VALIDATION_TOTAL_COUNT])


def create_jobs(server_count, worker_count):
    ports = iter(range(20_000, 32_000))
    counts = {"chief": 1, "ps": server_count, "worker": worker_count}
    return {job: [f"127.0.0.1:{next(ports)}" for _ in range(n)] for job, n in counts.items()}


def read_process_usage(pid):
    """Returns a process's CPU seconds, socket count and resident megabytes."""
    directory, socket_count = pathlib.Path(f"/proc/{pid}"), 0
    fields = (directory / "stat").read_text().rpartition(") ")[2].split()
    for path in (directory / "fd").iterdir():
        with contextlib.suppress(OSError):
            socket_count += os.readlink(path).startswith("socket:")
    seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return seconds, socket_count, int(fields[21]) * resource.getpagesize() / 1e6


def run_servers(jobs, job, start):
    indices = range(start, min(start + SERVERS_PER_PROCESS, len(jobs[job])))
    # Each server blocks one thread of the process-wide inter-op pool.
    config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=len(indices) + 4)
    servers = [
        tf.distribute.Server({job: {i: jobs[job][i]}}, job, i, config=config) for i in indices
    ]
    servers[0].join()


def run_chief(jobs, update_count, server_pid, shards_per_worker):
    topology, worker_count = Topology(jobs, "chief", 0), len(jobs["worker"])
    while probes.find_unresponsive_tasks(topology.peer_addresses):
        time.sleep(1)
    shard_count = shards_per_worker * worker_count
    start_time, config = time.perf_counter(), TrainConfig(batch_scale=shard_count)
    strategy = ElasticStrategy(topology, 0)
    variables = [keras.Variable("zeros", (1024,)) for _ in jobs["ps"]]
    state = TrainState(variables, config, "bfloat16", len(variables))
    pipeline = types.SimpleNamespace(videos_per_batch=shard_count, load_batch=lambda *_: None)
    context = TrainingContext(ConstantGradient(None, [], config), state, pipeline, pipeline, {})
    coordinator = ElasticCoordinator(strategy)
    pool = WorkerPool(coordinator, topology, worker_count)
    scheduler = Scheduler(coordinator, pool)
    with tempfile.TemporaryDirectory() as directory:
        runner = ParameterServerRunner(strategy, scheduler, context, "bfloat16", f"{directory}/c")
    pids = os.getpid(), server_pid
    initial_usage = [read_process_usage(pid) for pid in pids]
    setup_seconds, samples = time.perf_counter() - start_time, []
    for result in runner.train(0, update_count + 2):
        samples.append((time.perf_counter(), result[2], *map(read_process_usage, pids)))
    times, shard_counts, chief_usage, server_usage = zip(*samples[1:], strict=True)
    gradient_count, server_count = sum(shard_counts[1:]), len(jobs["ps"])
    startup_seconds = samples[0][0] - start_time - setup_seconds
    figures = {
        "connected workers": len(pool.workers),
        "set-up, s": setup_seconds,
        "connection and first update, s": startup_seconds,
        "start-up per worker, ms": 1000 * startup_seconds / worker_count,
        "update, s": (times[-1] - times[0]) / update_count,
        "update per gradient, ms": 1000 * (times[-1] - times[0]) / gradient_count,
        "chief CPU per update, s": (chief_usage[-1][0] - chief_usage[0][0]) / update_count,
    }
    for name, (usage, initial, count) in {
        "chief": (chief_usage, initial_usage[0], 1),
        "server": (server_usage, initial_usage[1], server_count),
    }.items():
        cpu_seconds = (usage[-1][0] - usage[0][0]) / count
        figures |= {
            f"{name} CPU per gradient, ms": 1000 * cpu_seconds / gradient_count,
            f"{name} sockets per worker": (usage[-1][1] - initial[1]) / worker_count / count,
            f"{name} MB per worker": (usage[-1][2] - initial[2]) / worker_count / count,
        }
    print(json.dumps({name: float(value) for name, value in figures.items()}), flush=True)
    os._exit(0)


def measure_cluster(args, worker_count):
    command = [sys.executable, __file__, f"--ps={args.ps}", f"--workers={worker_count}"]
    environment = os.environ | {"no_grpc_proxy": "127.0.0.1"}
    server_environment = environment | {
        "TF_NUM_INTRAOP_THREADS": "1",
        # By default, the servers of one process would share their connections.
        "TF_GRPC_DEFAULT_OPTIONS": "grpc.use_local_subchannel_pool=1",
    }
    tasks = [("ps", 0), *(("worker", i) for i in range(0, worker_count, SERVERS_PER_PROCESS))]
    with ProcessGroup(isolate_network=True) as group:
        processes = [
            group.start(
                [*command, f"--job={job}", f"--start={start}"],
                env=server_environment,
                stderr=subprocess.DEVNULL,
            )
            for job, start in tasks
        ]
        flags = ["--job=chief", f"--updates={args.updates}", f"--server_pid={processes[0].pid}"]
        flags.append(f"--shards_per_worker={args.shards_per_worker}")
        chief = group.start([*command, *flags], env=environment, stdout=subprocess.PIPE)
        return json.loads(chief.communicate()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--ps", type=int, default=16, choices=range(1, SERVERS_PER_PROCESS + 1))
    parser.add_argument("--updates", type=int, default=5)
    parser.add_argument("--shards_per_worker", type=int, default=1)
    for name, value_type in (("--job", str), ("--start", int), ("--server_pid", int)):
        parser.add_argument(name, type=value_type, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        probes.PROBE_TIMEOUT_SECONDS = 60  # Hundreds of tasks compete for this machine's cores.
        membership.configure_process()
        jobs = create_jobs(args.ps, args.workers[0])
        if args.job == "chief":
            run_chief(jobs, args.updates, args.server_pid, args.shards_per_worker)
        run_servers(jobs, args.job, args.start)
    columns = [measure_cluster(args, worker_count) for worker_count in args.workers]
    print(f"{'workers':<32}" + "".join(f"{count:>10,}" for count in args.workers))
    for name in columns[0]:
        print(f"{name:<32}" + "".join(f"{column[name]:>10.3g}" for column in columns))


if __name__ == "__main__":
    main()
