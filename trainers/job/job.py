"""The resolved configuration of one training job."""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from mql_tf.data.dataset import Dataset
from mql_tf.data.pipeline import InputPipeline
from mql_tf.io import files
from mql_tf.models import batching, registry
from mql_tf.models.base import VideoQaModel
from mql_tf.runs.run import Run, TrainingVideos
from mql_tf.runtime import hardware
from trainers.job import scaling, warm_start
from trainers.job.arguments import TrainArguments
from trainers.job.options import RuntimeOptions


class WorkerHardware(NamedTuple):
    gpu_count: int
    has_bfloat16: bool


@dataclasses.dataclass(frozen=True)
class Job:
    dataset: Dataset
    run: Run
    options: RuntimeOptions
    parent: Run | None = None  # The run that the job resumes or fine-tunes.
    worker_count: int = 1
    worker_hardware: WorkerHardware | None = None  # Set if other processes compute the gradients.

    @classmethod
    def create(cls, arguments: TrainArguments, dataset: Dataset | None = None) -> Self:
        """Applies `arguments` to the stored run's settings if resuming, else to the preset."""
        name, options = registry.register_model(arguments.model), arguments.options
        dataset, directory = dataset or Dataset.open(arguments.data), arguments.out
        init_from = options.init_from and files.to_absolute_path(options.init_from)
        preset: str | None = options.preset
        parent, inherited_settings = None, {}
        may_resume = not options.overwrite and Run.exists(directory)
        stored_run = Run.open(directory) if may_resume else None
        if stored_run and stored_run.read_status().latest:
            parent, init_from = stored_run, init_from or stored_run.init_from or ""
            inherited_settings = parent.settings if parent.model == name else {}
            preset = arguments.settings.get("preset", parent.preset)
        elif init_from:
            parent = Run.open(init_from)
            inherited_settings = warm_start.get_inherited_settings(parent, name)
        settings = {**inherited_settings, **arguments.overrides}
        model_config, train_config = registry.resolve_hyperparameters(
            name,
            preset or "default",
            settings,
            dataset.training_question_count,
            has_states=bool(dataset.origin.shape.state_width),
        )
        if "batch_scale" not in settings and arguments.replica_count > 1:
            spec = batching.get_training_layout(train_config, getattr(model_config, "set_size", 1))
            scale = scaling.choose_batch_scale(
                InputPipeline(dataset, "train", spec),
                train_config.accumulate,
                arguments.replica_count,
            )
            train_config = dataclasses.replace(train_config, batch_scale=scale)
        configs = model_config, train_config
        parent_answers = parent.origin.answers if parent else ()
        origin = warm_start.extend_vocabulary(dataset.origin, parent_answers)
        directory = files.to_absolute_path(directory)
        run = Run(
            directory,
            name,
            *configs,
            origin,
            dataset.checksum,
            preset,
            init_from,
            dataset.directory,
        )
        if name not in registry.MODELS and options.precision == "auto":
            # A custom model may assume float32 inputs.
            options = dataclasses.replace(options, precision="float32")
        return cls(dataset, run, options, parent, arguments.worker_count)

    @property
    def compute_dtype(self) -> str:
        if self.worker_hardware and self.options.precision == "auto":
            return "bfloat16" if self.worker_hardware.has_bfloat16 else "float32"
        return hardware.resolve_compute_dtype(self.options.precision)

    @property
    def gpus_per_worker(self) -> int:
        if self.worker_hardware:
            return self.worker_hardware.gpu_count
        return len(tf.config.get_visible_devices("GPU"))

    @property
    def jit_compile(self) -> bool:
        if self.options.jit_compile == "auto":  # A custom model may use ops that XLA lacks.
            return self.gpus_per_worker > 0 and self.run.model in registry.MODELS
        return self.options.jit_compile == "true"

    @functools.cached_property
    def answer_vectors(self) -> np.ndarray:
        """The vectors of the dataset's answers, then of the answers only `parent` has."""
        vectors = self.dataset.read_answer_vectors()
        if self.parent is None:
            return vectors
        return warm_start.extend_answer_vectors(vectors, self.parent, self.run.origin.answers)

    @property
    def training_videos(self) -> TrainingVideos:
        """Not cached, because its size is O(videos)."""
        parent = self.parent
        inherited_videos = parent.read_training_videos(self.dataset) if parent else TrainingVideos()
        ids = inherited_videos.ids | self.dataset.get_video_ids("train")
        return TrainingVideos(ids, inherited_videos.is_complete)

    def create_symbolic_model(self, precision: str = "float32") -> VideoQaModel:
        return self.run.create_symbolic_model(precision)

    def create_pipelines(self, model: VideoQaModel) -> tuple[InputPipeline, InputPipeline]:
        """Returns the training pipeline and the validation pipeline."""
        dataset, config = self.dataset, self.run.train_config
        batch_size = batching.EVALUATION_BATCH_FACTOR * config.batch_size
        val_spec = dataclasses.replace(
            batching.get_evaluation_batching(model, dataset, batch_size),
            excluded_videos=self._get_excluded_validation_videos(),
        )
        training = batching.get_training_batching(model, dataset, config)
        return InputPipeline(dataset, "train", training), InputPipeline(dataset, "val", val_spec)

    def validate_dataset(self) -> None:
        """Raises if `dataset` is incompatible with the model config or with `parent`."""
        # No model is created here: TensorFlow's runtime must not start before the strategy exists.
        batching.validate_dataset(
            self.dataset, self.run.model_config, (self.parent or self.run).origin
        )

    def _get_excluded_validation_videos(self) -> frozenset[str]:
        """Returns the training video IDs to exclude from an automatic `val` split."""
        # The dataset's own training videos are never in an automatic `val` split.
        if self.parent is None or "val" not in self.dataset.split_rule.held_out_splits:
            return frozenset()
        val_ids = self.dataset.get_video_ids("val")
        excluded_ids = self.parent.read_training_videos(self.dataset).ids & val_ids
        # Excluding every video would leave the validation split empty.
        return frozenset() if excluded_ids == val_ids else excluded_ids
