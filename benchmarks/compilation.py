"""Trains compiled and uncompiled, and prints the speeds, the program count and the padding.

    python benchmarks/compilation.py --data DATASET --models htreemn mql

Padding is the fraction of unused rows in the first epoch. Speed is the median over later steps.
"""

import argparse
import itertools
import os
import pathlib
import tempfile
import time

import numpy as np
import workloads  # Before TensorFlow, as it imports mql_tf.

# isort: split
import tensorflow as tf

from trainers.distribute.synchronous import SynchronousRunner


def count_rows(inputs):
    """Returns the rows of each tensor that the step computes, including any padding."""
    counts = {"videos": len(inputs.frames), "sets": len(inputs.sets)}
    counts["words"] = np.size(inputs.layout.packing.word_indices)
    if trees := inputs.layout.trees:
        counts["nodes"] = np.size(trees.word_message_rows) + np.size(trees.phrase_message_rows)
    return counts


def measure_padding(padded_pipeline, pipeline):
    padded_counts = [count_rows(inputs) for inputs, _ in padded_pipeline.create_dataset()]
    used_counts = [
        count_rows(x) | {"words": len(x.words.values), "nodes": len(x.parents.values)}
        for x, _ in pipeline.create_dataset()
    ]
    return {
        name: 1 - sum(row[name] for row in used_counts) / sum(row[name] for row in padded_counts)
        for name in padded_counts[0]
    }


def measure_steps(steps, count):
    """Returns the seconds that each of the next `count` steps takes."""
    end_times = [time.perf_counter()]
    for result in itertools.islice(steps, count):
        assert np.isfinite(result).all()
        end_times.append(time.perf_counter())
    return np.diff(end_times)


def benchmark_model(data_directory, model, dump_directory):
    contexts = [
        workloads.create_context(data_directory, model, jit_compile=flag)
        for flag in ("true", "false")
    ]
    pipelines = [context.training_pipeline for context in contexts]
    runs = [SynchronousRunner(tf.distribute.get_strategy(), c).train(0, 2**32) for c in contexts]
    earlier_programs = set(dump_directory.glob("*before_optimizations.txt"))
    epoch_seconds = [measure_steps(run, pipelines[0].steps_per_epoch).sum() for run in runs]
    programs = set(dump_directory.glob("*before_optimizations.txt")) - earlier_programs
    rounds = [[np.median(measure_steps(run, 10)) for run in runs] for _ in range(3)]
    padding = ", ".join(f"{name} {x:.1%}" for name, x in measure_padding(*pipelines).items())
    print(f"{model}: {len(programs)} programs; padding: {padding}")
    for name, first, step in zip(
        ("compiled", "uncompiled"), epoch_seconds, np.median(rounds, 0), strict=True
    ):
        print(
            f"  {name}: first epoch {first:.0f} s, then {1000 * step:.0f} ms per step", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--models", nargs="+", default=["htreemn", "mql"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        dump_flags = f"--xla_dump_to={directory} --xla_dump_hlo_module_re=train_batch"
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {dump_flags}"
        for model in args.models:
            benchmark_model(args.data, model, pathlib.Path(directory))


if __name__ == "__main__":
    main()
