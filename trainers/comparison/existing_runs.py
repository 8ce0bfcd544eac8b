"""Converts runs that were trained outside a comparison to its experiments."""

import collections
import os
from collections.abc import Sequence

from mql_tf.data.dataset import Dataset
from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.models import batching, registry
from mql_tf.runs.run import Run
from mql_tf.runtime.progress import log_status
from trainers.comparison.experiments import Experiment, create_single_question_experiment


def plan_existing_runs(
    directories: Sequence[files.PathLike], dataset: Dataset, split: str
) -> list[Experiment]:
    """Returns one experiment per group of runs that differ only in their seeds."""
    groups, video_ids = collections.defaultdict(list), dataset.get_video_ids(split)
    for directory in files.to_path_list(directories):
        run = Run.open(directory)
        _validate_run(run, dataset, split, video_ids)
        settings = run.read_all_settings() | {"seed": None}
        groups[files.hash_json([run.model, run.data_checksum, run.init_from, settings])].append(run)
    experiments = []
    for first_run, *other_runs in groups.values():
        name = "run " + os.path.normpath(first_run.directory)
        name += f" and {len(other_runs)} more" if other_runs else ""
        experiment = Experiment(
            name,
            name,
            first_run.model,
            settings={},
            set_size=getattr(first_run.model_config, "set_size", 1),
            role="blind" if first_run.model_config.blind else "model",
            run_directories=tuple(run.directory for run in (first_run, *other_runs)),
        )
        experiments.append(experiment)
        if experiment.set_size > 1 and experiment.role == "model":
            experiments.append(create_single_question_experiment(experiment))
    return experiments


def _validate_run(run: Run, dataset: Dataset, split: str, video_ids: set[str]) -> None:
    registry.get_model_spec(run.model)
    run.count_parameters()  # Raises if the run has no checkpoint.
    batching.validate_dataset(dataset, run.model_config, run.origin)
    if seen_count := len(run.read_training_videos(dataset).ids & video_ids):
        message = f"{run.directory} trained on {seen_count:,} of the {split} split's videos."
        if split in dataset.split_rule.held_out_splits:
            raise MqlError(f"{message} Compare on a dataset whose {split} videos no run has seen.")
        log_status(message)
