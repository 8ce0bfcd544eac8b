"""The training workloads of the speed benchmarks, with the baseline's sizes."""

from typing import NamedTuple

import synthetic_data
import tensorflow as tf

from trainers.job.arguments import TrainArguments
from trainers.job.job import Job
from trainers.train import create_training_context


class Workload(NamedTuple):
    model: str
    questions_per_step: int
    settings: dict


WORKLOADS = {
    "htreemn8": Workload("htreemn", 64, {"questions_per_video": 8}),
    "htreemn1": Workload("htreemn", 64, {"questions_per_video": 1}),
    "mql": Workload("mql", 80, {"readout": "attention", "inner_dropout": 0.1, "clip_norm": 10.0}),
}


def create_context(data_directory, model, **settings):
    return create_training_context(
        Job.create(TrainArguments(data_directory, model, "-", settings)),
        tf.distribute.get_strategy(),
        None,
    )


def create_workload_context(name, scratch_directory, data_directory=None, **settings):
    """Uses a synthetic dataset in `scratch_directory`, unless `data_directory` is given."""
    model, _, workload_settings = WORKLOADS[name]
    data_directory = data_directory or synthetic_data.build_model_dataset(scratch_directory, model)
    return create_context(data_directory, model, preset="paper", **workload_settings, **settings)
