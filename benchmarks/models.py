"""Times every model's default preset on short questions, and on long ones with deep trees.

    python benchmarks/models.py

Prints training and validation throughput in questions per second, including the input pipeline.
The long questions have 10 times the words, so a ratio above 10 means superlinear scaling.
"""

import argparse
import pathlib
import tempfile
import time

import synthetic_data
import tensorflow as tf

from mql_tf.models.registry import MODELS
from trainers.job.arguments import TrainArguments
from trainers.job.job import Job
from trainers.train import create_training_context

# Video count, questions per video, question lengths.
DATASET_SIZES = {"short": (125, 8, range(4, 13)), "long": (250, 8, range(40, 121))}


def measure_throughput(function, pipeline, step_count):
    """Returns questions per second, after one untimed warm-up batch."""
    batches = iter(pipeline.create_dataset(0, step_count + 1))
    function(next(batches))
    start_time = time.perf_counter()
    return sum(float(function(batch)[2]) for batch in batches) / (time.perf_counter() - start_time)


def benchmark_model(model, data_directories):
    batch_size = Job.create(
        TrainArguments(data_directories[-1], model, "-")
    ).run.train_config.batch_size
    jobs = [
        Job.create(TrainArguments(directory, model, "-", {"batch_size": batch_size}))
        for directory in data_directories
    ]
    context = create_training_context(jobs[0], tf.distribute.get_strategy(), None)
    step = tf.zeros([], tf.int64)
    trace = tf.function(
        input_signature=[context.training_pipeline.create_dataset().element_spec], autograph=False
    )

    @trace
    def train_step(batch):
        return context.step_functions.train_step(context.state, lambda _: batch, step)

    @trace
    def validation_step(batch):
        return context.step_functions.compute_totals(
            context.state.read_weights(for_inference=True), batch
        )

    pipelines = [job.create_pipelines(job.create_symbolic_model()) for job in jobs]
    return [
        [
            measure_throughput(function, pair[split_index], step_count)
            for pair, step_count in zip(pipelines, (8, 2), strict=True)
        ]
        for split_index, function in enumerate((train_step, validation_step))
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--scratch", help="directory that caches the synthetic datasets")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        scratch_directory = pathlib.Path(args.scratch or temporary_directory)
        data_directories = [
            synthetic_data.build_synthetic_dataset(scratch_directory / name, *sizes, frame_count=16)
            for name, sizes in DATASET_SIZES.items()
        ]
        print(" " * 12, "training: short   long  ratio   validation: short   long  ratio")
        for model in args.only:
            columns = [
                f"{short_throughput:{width},.0f}{long_throughput:7,.0f}"
                f"{short_throughput / long_throughput:7.1f}"
                for width, (short_throughput, long_throughput) in zip(
                    (16, 20), benchmark_model(model, data_directories), strict=True
                )
            ]
            print(f"{model:<12}{''.join(columns)}", flush=True)


if __name__ == "__main__":
    main()
