"""Trains and evaluates several models over several seeds, resumably."""

import dataclasses
import gc
import re
from collections.abc import Sequence

from mql_tf.config.fields import SettingValue
from mql_tf.data.dataset import Dataset
from mql_tf.errors import MqlError, format_list
from mql_tf.io import directories, files, locks
from mql_tf.metrics.scores import Prediction
from mql_tf.models import registry
from mql_tf.models.registry import ModelReference
from mql_tf.runs.predictions import predict_most_frequent_answer, predict_zero_shot
from mql_tf.runs.run import Run
from mql_tf.runtime.progress import log_status
from trainers.comparison.existing_runs import plan_existing_runs
from trainers.comparison.experiments import Experiment, plan_experiments
from trainers.comparison.results import MOST_FREQUENT, ZERO_SHOT, Comparison, ExperimentResult
from trainers.comparison.summary import has_summary, validate_summary_directory, write_summary
from trainers.distribute.topology import Topology
from trainers.evaluate import evaluate_run
from trainers.job import memory, run_directory
from trainers.job.arguments import TrainArguments
from trainers.job.job import Job
from trainers.train import run_training

_RUNS_DIRECTORY = "runs"


def compare(
    data: files.PathLike,
    models: Sequence[ModelReference],
    out: files.PathLike,
    *,
    seeds: int = 3,
    split: str | None = None,
    runs: Sequence[files.PathLike] = (),
    blind: Sequence[ModelReference] | None = None,
    set_sizes: Sequence[int] | None = None,
    preset: str = "default",
    precision: str = "auto",
    overwrite: bool = False,
    **overrides: SettingValue | Sequence[SettingValue],
) -> Comparison:
    """Writes tables and figures to `out/<split>`, reusing the existing runs in `out`.

    Args:
        data: A dataset directory from `build_dataset`.
        models: Model names, subclasses of `VideoQaModel` or `FILE.py:CLASS`; or `["all"]`.
        seeds: The number of seeds, which start at 0.
        split: The split to score: by default `test`, or `val` if a setting has several values.
            Checkpoints are always selected on `val`.
        runs: Existing runs to add as rows. They are not modified.
        blind: Models that also get a question-only baseline. By default the first single-question
            model and the first multi-question model.
        set_sizes: The values of M_Q to try for the first multi-question model; by default 1 to 5.
            The value 1 applies to every multi-question model, as its control.
        preset: `default` or `paper`.
        overwrite: Whether to retrain the runs in `out` whose settings or data differ.
        **overrides: Hyperparameters, applied to every model that defines them. A list of values
            gives one row per value.
    """
    if seeds < 1 or not (models or runs):
        raise MqlError(f"Expected --models or --runs, and --seeds >= 1. Got {models} and {seeds}.")
    if Topology.from_environment():
        raise MqlError("mql compare runs as a single process. Start it without TF_CONFIG or srun.")
    uses_all_models = list(models) == ["all"]
    names = list(registry.MODELS if uses_all_models else map(registry.register_model, models))
    question_only_names = None if blind is None else list(map(registry.register_model, blind))
    dataset = Dataset.open(data)
    question_count = dataset.training_question_count
    plan = plan_experiments(
        names, question_only_names, set_sizes, preset, overrides, question_count
    )
    split = split or ("val" if any(x.variant for x in plan.experiments) else "test")
    run_experiments = plan_existing_runs(runs, dataset, split)
    predictions = predict_most_frequent_answer(dataset, split)
    if not predictions[0].answers:
        raise MqlError(f"The {split} split of {data} has no answers. Choose another --split.")

    def create_trial(experiment: Experiment, seed: int) -> _Trial:
        settings = experiment.settings | {"preset": preset, "precision": precision, "seed": seed}
        directory = files.join_path(out, _RUNS_DIRECTORY, f"{experiment.run_name}-seed{seed}")
        arguments = TrainArguments(data, experiment.model, directory, settings)
        return _Trial.create(dataset, arguments, overwrite)

    with locks.lock_directory(out):
        _validate_output(out, split)
        # Ordered by seed. All trials are validated before training starts, to fail fast.
        experiments_by_run = {experiment.run_name: experiment for experiment in plan.experiments}
        trials = {
            (run_name, seed): create_trial(experiment, seed)
            for seed in range(seeds)
            for run_name, experiment in experiments_by_run.items()
        }
        for trial_number, ((run_name, seed), trial) in enumerate(trials.items(), start=1):
            log_status(f"Run {trial_number} of {len(trials)}: {run_name}, seed {seed}")
            trial.train_if_needed()
        baseline = ExperimentResult.from_predictions(MOST_FREQUENT, [predictions], histories=[])
        results = {MOST_FREQUENT.name: baseline}
        if dataset.origin.shape.state_width:
            results[ZERO_SHOT.name] = ExperimentResult.from_predictions(
                ZERO_SHOT, [predict_zero_shot(dataset, split)], histories=[]
            )
        for experiment in plan.experiments:
            seed_trials = [trials[experiment.run_name, seed] for seed in range(seeds)]
            results[experiment.name] = ExperimentResult.from_predictions(
                experiment,
                [t.load_predictions(split, experiment.single_question) for t in seed_trials],
                histories=[trial.job.run.read_status().history for trial in seed_trials],
                parameter_count=seed_trials[0].job.run.count_parameters(),
            )
        for experiment in run_experiments:
            results[experiment.name] = _evaluate_existing_runs(experiment, dataset, split)
        dataset.validate_unchanged()
        comparison = Comparison(split, predictions, results, plan.names_by_set_size)
        write_summary(files.join_path(out, split), comparison)
    return comparison


def _evaluate_existing_runs(
    experiment: Experiment, dataset: Dataset, split: str
) -> ExperimentResult:
    log_status(f"Evaluating {experiment.name}")
    runs = list(map(Run.open, experiment.run_directories))
    evaluations = [evaluate_run(run, dataset, split, experiment.single_question) for run in runs]
    return ExperimentResult.from_predictions(
        experiment,
        [evaluation.predictions for evaluation in evaluations],
        histories=[evaluation.history for evaluation in evaluations],
        parameter_count=runs[0].count_parameters(),
    )


def _validate_output(out: files.PathLike, split: str) -> None:
    """Raises if `out` or `out/split` is non-empty and is not a comparison's output."""
    runs_directory = files.join_path(out, _RUNS_DIRECTORY)
    names = files.list_visible_entries(runs_directory)
    run_names = [name for name in names if re.fullmatch(r".+-seed\d+", name)]
    run_paths = [files.join_path(runs_directory, name) for name in run_names]
    if first_run_path := next(filter(Run.exists, run_paths), None):
        Run.open(first_run_path)
    elif len(run_paths) < len(names) or any(
        name != _RUNS_DIRECTORY and not has_summary(files.join_path(out, name))
        for name in files.list_visible_entries(out)
    ):
        directories.validate_output_directory(out, "", "a comparison")
    validate_summary_directory(files.join_path(out, split))


@dataclasses.dataclass(frozen=True)
class _Trial:
    """The training run of one (model, seed) pair."""

    job: Job
    arguments: TrainArguments
    is_stale: bool  # The directory contains a run with different settings.

    @classmethod
    def create(cls, dataset: Dataset, arguments: TrainArguments, overwrite: bool) -> _Trial:
        job = Job.create(arguments.replace_settings(overwrite=True), dataset)
        directory, differences = arguments.out, []
        if Run.exists(directory) and job.run.read_status().step:
            differences = run_directory.diff_run_settings(Run.open(directory), job.run)
        if differences and not overwrite:
            raise MqlError(
                f"{directory} was trained with other settings. It has:\n"
                f"{format_list(differences)}\n"
                "Choose another --out, or pass --overwrite to retrain such runs."
            )
        # A finished run needs no training memory, and may come from a larger cluster.
        if differences or not job.run.read_status().finished:
            memory.validate_memory(job, server_count=0, local_worker_count=0)
        return cls(job, arguments, bool(differences))

    def train_if_needed(self) -> None:
        if self.is_stale or not self.job.run.read_status().finished:
            run_training(self.arguments.replace_settings(overwrite=self.is_stale), self.job.dataset)
            gc.collect()  # Traced graphs have reference cycles.

    def load_predictions(self, split: str, single_question: bool) -> list[Prediction]:
        """Returns the predictions, cached in the run directory with a hash of their inputs."""
        run, dataset = self.job.run, self.job.dataset
        suffix = "-alone" if single_question else ""
        path = files.join_path(run.directory, f"predictions-{split}{suffix}.json")
        shard_hashes = [shard.sha256 for shard in dataset.splits[split]]
        input_hash = files.hash_json([run.read_status().history, shard_hashes])
        cached_content = files.read_json(path) if files.gfile.exists(path) else {}
        if cached_content.get("from") == input_hash:
            return [Prediction(**fields) for fields in cached_content["predictions"]]
        log_status(f"Evaluating {run.directory}{', single-question' if single_question else ''}")
        evaluation = evaluate_run(Run.open(run.directory), dataset, split, single_question)
        rows = list(map(dataclasses.asdict, evaluation.predictions))
        files.write_json(path, {"from": input_hash, "predictions": rows}, indent=None)
        return evaluation.predictions
