"""Validation accuracy against the worker count, with default flags.

python benchmarks/cluster_accuracy.py --data DATASET --out DIR --workers 1 128 2000
python benchmarks/cluster_accuracy.py --data DATASET --out DIR --workers 4 16 --processes

Without --processes, one process emulates the cluster. It runs the product's runner, aggregation
and training loop, and replaces only the scheduler. A gradient is a sum over questions, so one call
computes the shards of --workers_per_call workers. Finished runs in DIR are reused.
"""

import argparse
import dataclasses
import math
import pathlib
import random
import statistics

import mql_tf  # noqa: F401  It must be imported before TensorFlow.

# isort: split
import tensorflow as tf

from mql_tf.io import files
from mql_tf.runs.run import ADAPTED_WEIGHTS_NAME, Run
from trainers.distribute.parameter_server import ParameterServerRunner, get_max_shard_count
from trainers.job import run_directory
from trainers.job.arguments import TrainArguments
from trainers.job.job import Job
from trainers.launch.cluster_size import ClusterSize
from trainers.launch.local import train_locally
from trainers.train import create_training_context, run_training
from trainers.training.loop import TrainingLoop

BACKUP_FRACTION = 0.02


class InlineScheduler:
    """Runs the calls in random order, and repeats some of them during the next update."""

    def __init__(self, worker_count, seed):
        self._worker_count, self._rng, self._late_calls = worker_count, random.Random(seed), []

    def trace_function(self, function):
        return function.get_concrete_function(tf.TensorSpec([None], tf.int64))

    def count_available_workers(self):
        return self._worker_count

    def run_calls(self, function, inputs, should_stop, validate_servers):
        while self._late_calls:
            late_function, arguments = self._late_calls.pop()
            late_function(arguments)
        for values in self._rng.sample(inputs, len(inputs)):
            if should_stop():
                return
            arguments = tf.constant(values, tf.int64)
            if self._rng.random() < BACKUP_FRACTION:
                self._late_calls.append((function, arguments))
            yield function(arguments).numpy()


def emulate_cluster(arguments, workers_per_call):
    strategy = tf.distribute.get_strategy()
    with run_directory.open_job(arguments) as job:
        context, config = create_training_context(job, strategy, None), job.run.train_config
        # A single process accumulates `batch_scale` batches, but a cluster's workers do not.
        config = dataclasses.replace(context.step_functions.config, accumulate=config.accumulate)
        step_functions = dataclasses.replace(context.step_functions, config=config)
        context = dataclasses.replace(context, step_functions=step_functions)
        run_directory.initialize_run_directory(job)
        files.write_arrays(arguments.out / ADAPTED_WEIGHTS_NAME, context.adapted_weights)
        useful_count = min(arguments.worker_count, get_max_shard_count(context, strategy))
        scheduler = InlineScheduler(math.ceil(useful_count / workers_per_call), config.seed)
        path = str(arguments.out / run_directory.WORKER_CONSTANTS_NAME)
        runner = ParameterServerRunner(strategy, scheduler, context, job.options.wire_dtype, path)
        TrainingLoop(job, context, runner, True, lambda: None).run()


def measure_run(args, worker_count, seed):
    """Trains one run, unless it is finished, and returns its figures by column name."""
    out = args.out / f"{'processes' if args.processes else 'inline'}-{worker_count}-{seed}"
    arguments = TrainArguments(args.data, args.model, out, {"seed": seed}, worker_count)
    if not (Run.exists(out) and Run.open(out).read_status().finished):
        if worker_count == 1:
            run_training(arguments)
        elif args.processes:
            train_locally(ClusterSize(args.ps, worker_count), arguments)
        else:
            emulate_cluster(arguments, args.workers_per_call)
    job, status = Job.create(arguments), Run.open(out).read_status()
    pipeline = job.create_pipelines(job.create_symbolic_model())[0]
    batch_size = pipeline.question_count / pipeline.steps_per_epoch
    useful_count = min(worker_count, pipeline.videos_per_batch)
    return {
        "global batch": batch_size,
        "updates": status.step,
        "useful workers": useful_count,
        "questions per useful worker": status.step * batch_size / useful_count,
        "accuracy": 100 * status.best_entry["val_accuracy"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", type=pathlib.Path, required=True)
    parser.add_argument("--model", default="htreemn")
    parser.add_argument("--workers", type=int, nargs="+", required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--processes", action="store_true", help="Start real worker processes.")
    parser.add_argument("--workers_per_call", type=int, default=16)
    parser.add_argument("--ps", type=int, default=2)
    args = parser.parse_args()
    for worker_count in args.workers:
        rows = [measure_run(args, worker_count, seed) for seed in args.seeds]
        means = {name: statistics.mean(row[name] for row in rows) for name in rows[0]}
        figures = ", ".join(f"{name} {value:,.1f}" for name, value in means.items())
        accuracies = ", ".join(f"{row['accuracy']:.1f}" for row in rows)
        print(f"{worker_count:,} workers: {figures} ({accuracies})", flush=True)


if __name__ == "__main__":
    main()
