"""Benchmarks one mql-tf workload and prints a JSON line. `speed.py` calls it.

The training workloads read TFRecords from the builder through the input pipeline.
"""

import argparse
import json
import os
import pathlib
import resource
import statistics
import time
import timeit

import numpy as np
import synthetic_data
import workloads

# isort: split
import tensorflow as tf

from trainers.distribute.synchronous import SynchronousRunner


def measure_training(args):
    """Returns the questions per second, from the median step, and the matmul rate around it."""
    settings = {"precision": args.precision, "jit_compile": args.jit_compile}
    context = workloads.create_workload_context(args.workload, args.scratch, **settings)
    questions_per_step = workloads.WORKLOADS[args.workload].questions_per_step
    runner, end_times = SynchronousRunner(tf.distribute.get_strategy(), context), []
    rates = measure_matmul_rates(context.step_functions.model.compute_dtype)
    for result in runner.train(0, 1 + args.steps):
        assert result[2] == questions_per_step
        end_times.append(time.perf_counter())
    rates += measure_matmul_rates(context.step_functions.model.compute_dtype)
    per_second = questions_per_step / statistics.median(np.diff(end_times))
    return {"per_second": per_second, "matmul_gflops": statistics.median(rates)}


def measure_matmul_rates(dtype):
    """Returns TensorFlow's GFLOP/s in three multiplications of 4096 × 4096 matrices."""
    matrix = tf.cast(tf.random.normal([4096, 4096]), dtype)
    durations = timeit.repeat(lambda: matrix @ matrix, number=1, repeat=4)[1:]
    return [2 * 4096**3 / duration / 1e9 for duration in durations]


def measure_input_wait_fraction(args):
    """Returns the fraction of training time spent waiting for input, with a cold page cache."""
    data_directory = synthetic_data.build_model_dataset(args.scratch, args.model)
    context = workloads.create_context(data_directory, args.model)
    shard_descriptors = [
        os.open(path, os.O_RDONLY) for path in data_directory.glob("**/*.tfrecord-*")
    ]
    dataset = context.training_pipeline.create_dataset(0, 2 * args.steps)
    os.sync()

    @tf.function(
        input_signature=[dataset.element_spec, tf.TensorSpec([], tf.int64)], autograph=False
    )
    def train_step(batch, step):
        return context.step_functions.train_step(context.state, lambda _: batch, step)

    batches, durations = iter(dataset), []
    for step in range(2 * args.steps):
        for descriptor in shard_descriptors:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        start_time, batch, load_end_time = time.perf_counter(), next(batches), time.perf_counter()
        train_step(batch, step).numpy()
        durations.append((load_end_time - start_time, time.perf_counter() - start_time))
    wait_seconds, total_seconds = np.sum(durations[args.steps :], 0)
    return {"wait_fraction": wait_seconds / total_seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[*workloads.WORKLOADS, "input"])
    parser.add_argument("--scratch", type=pathlib.Path, required=True)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--jit_compile", default="auto")
    parser.add_argument("--steps", type=int, default=5, help="number of steps to time")
    parser.add_argument("--model", default="htreemn", help="for the input workload")
    args = parser.parse_args()
    result = (measure_input_wait_fraction if args.workload == "input" else measure_training)(args)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(json.dumps(result | {"peak_mb": peak_mb}))


if __name__ == "__main__":
    main()
