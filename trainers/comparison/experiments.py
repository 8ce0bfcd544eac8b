"""Plans the experiments of a comparison and the runs that they require."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from mql_tf.config.fields import select_fields
from mql_tf.config.hyperparameters import TrainConfig
from mql_tf.errors import MqlError
from mql_tf.models import registry

VARIED_SETTINGS = ("seed", "blind", "set_size")  # Set per run, so not overridable.
_DEFAULT_SET_SIZES = (1, 2, 3, 4, 5)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """One table row. Experiments with the same `run_name` share a trained model."""

    name: str
    run_name: str
    model: str
    settings: dict[str, Any]
    set_size: int = 1
    single_question: bool = False
    # Or `blind`, `baseline` (without training), `control` (with M_Q = 1) or `sweep` (over M_Q).
    role: str = "model"
    variant: str = ""  # The values of the settings that the comparison varies: `width=64`.
    run_directories: tuple[str, ...] = ()  # Existing runs, one per seed, in place of training.

    @property
    def uses_companions(self) -> bool:
        return self.set_size > 1 and not self.single_question


@dataclasses.dataclass(frozen=True)
class ExperimentPlan:
    experiments: list[Experiment]
    names_by_set_size: dict[int, str]  # The experiment name per M_Q.


def create_single_question_experiment(experiment: Experiment) -> Experiment:
    return dataclasses.replace(experiment, name=f"{experiment.name}, M-S", single_question=True)


def plan_experiments(
    models: Sequence[str],
    blind: Sequence[str] | None,
    set_sizes: Sequence[int] | None,
    preset: str,
    overrides: dict[str, Any],
    training_question_count: int,
) -> ExperimentPlan:
    """Returns the experiments for the arguments of `compare.compare`.

    A model has one experiment per combination of the values in `overrides` that are lists. Its
    question-only baseline and its M_Q sweep take the first values.
    """
    config_classes: list[Any] = [
        TrainConfig,
        *(registry.get_model_spec(x).config_class for x in models),
    ]
    fields = (field for config in config_classes for field in dataclasses.fields(config))
    # A custom model's field may itself be a list.
    scalar_names = {field.name for field in fields if isinstance(field.default, int | float | str)}
    grid = {
        name: list(dict.fromkeys(values))
        for name, values in overrides.items()
        if name in scalar_names and isinstance(values, list | tuple)
    }
    if not all(grid.values()):
        raise MqlError("A list of values for a setting must not be empty.")
    first_values = overrides | {name: values[0] for name, values in grid.items()}

    def select_settings(model: str, values: dict[str, Any]) -> dict[str, Any]:
        config_class = registry.get_model_spec(model).config_class
        return select_fields(config_class, values) | select_fields(TrainConfig, values)

    def create_variants(model: str) -> Iterator[Experiment]:
        model_grid = {n: values for n, values in select_settings(model, grid).items() if values[1:]}
        for values in itertools.product(*model_grid.values()):
            settings = dict(zip(model_grid, values, strict=True))
            variant = ", ".join(f"{name}={value}" for name, value in settings.items())
            experiment = create_experiment(model, variant and f"{model}, {variant}", **settings)
            yield dataclasses.replace(experiment, variant=variant)

    def create_experiment(
        model: str, name: str = "", role: str = "model", **extra_settings: Any
    ) -> Experiment:
        settings = select_settings(model, first_values) | extra_settings
        model_config, _ = registry.resolve_hyperparameters(model, preset, settings)
        set_size = getattr(model_config, "set_size", 1)
        run_name = (name or model).replace(", ", "-").replace("M_Q = ", "sets_of_")
        run_name = re.sub(r"[^\w.=+-]", "_", run_name)
        return Experiment(name or model, run_name, model, settings, set_size, role=role)

    experiments = [variant for model in dict.fromkeys(models) for variant in create_variants(model)]
    model_names = ", ".join(models) or "existing --runs"
    for name in overrides:
        if name in VARIED_SETTINGS or not any(name in e.settings for e in experiments):
            raise MqlError(f"--{name} is not a setting that can be overridden for {model_names}.")
    mql_experiments = [experiment for experiment in experiments if experiment.set_size > 1]
    if blind is None:
        single_question_models = [e.model for e in experiments if e.set_size <= 1]
        blind = single_question_models[:1] + [e.model for e in mql_experiments[:1]]
    experiments += map(create_single_question_experiment, mql_experiments)
    experiments += [
        create_experiment(model, f"{model}, blind", "blind", blind=True)
        for model in dict.fromkeys(blind)
    ]

    if set_sizes and not mql_experiments:
        raise MqlError("--set_sizes needs a multi-question model among --models.")
    sweep_sizes = set(_DEFAULT_SET_SIZES if set_sizes is None else set_sizes)
    if not (mql_experiments and sweep_sizes):
        return ExperimentPlan(experiments, {})

    def resize_sets(reference: Experiment, set_size: int) -> Experiment:
        """Keeps the number of questions per step approximately constant."""
        _, train_config = registry.resolve_hyperparameters(
            reference.model, preset, reference.settings, training_question_count
        )
        question_count = train_config.batch_size * reference.set_size
        batch_size = max(1, round(question_count / max(set_size, 1)))
        name, role = f"{reference.model}, M_Q = {set_size}", "control" if set_size == 1 else "sweep"
        return create_experiment(
            reference.model, name, role, set_size=set_size, batch_size=batch_size
        )

    references: dict[str, Experiment] = {}
    for experiment in mql_experiments:
        references.setdefault(experiment.model, experiment)
    first_reference, *other_references = references.values()
    sweep = {
        n: resize_sets(first_reference, n) for n in sorted(sweep_sizes - {first_reference.set_size})
    }
    experiments += sweep.values()
    experiments += [resize_sets(reference, 1) for reference in other_references if 1 in sweep_sizes]
    names = {
        n: x.name for n, x in sorted((sweep | {first_reference.set_size: first_reference}).items())
    }
    return ExperimentPlan(experiments, names if sweep else {})
