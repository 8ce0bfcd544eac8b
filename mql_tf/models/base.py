"""The base class of every model: the shared input stage, answer head and forward pass."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import keras
import tensorflow as tf

from mql_tf.config.hyperparameters import ModelConfig
from mql_tf.data.batch import Inputs
from mql_tf.data.sample import TrainingSample
from mql_tf.data.schema import DataDimensions
from mql_tf.errors import MqlError
from mql_tf.io import manifests
from mql_tf.layers.answer_head import AnswerHead, AnswerHeadInputs
from mql_tf.layers.dropout import apply_dropout, derive_seed
from mql_tf.layers.gru import Gru
from mql_tf.layers.linear import Linear
from mql_tf.layers.lstm import Lstm
from mql_tf.layers.sequences import Bidirectional
from mql_tf.models import construction
from mql_tf.models.keras_trainer import KerasTrainer, ModelMetadata
from mql_tf.models.outputs import EncoderOutput, ModelOutputs
from mql_tf.models.state_input import StateInput
from mql_tf.models.video_input import VideoInput
from mql_tf.video.sampling import sample_frame_indices

_TYPICAL_NODE_COUNT = 20


class VideoQaModel(KerasTrainer):
    """Maps `Inputs` to float32 logits `[targets, answers]`.

    A subclass creates its layers in `create_encoder` and applies them in `encode_questions`.

    Args:
        config: The hyperparameters, of type `config_class`.
        dimensions: The dataset's dimensions.
        precision: `float32`, or `bfloat16` for the trainer, which keeps float32 master weights.
    """

    config_class: ClassVar[type[ModelConfig]] = ModelConfig
    uses_trees: ClassVar[bool] = False
    attention_rows: ClassVar[str] = "question"  # Or `words`, `nodes` or `steps`.

    def __init__(self, config: Any, dimensions: DataDimensions, precision: str = "float32") -> None:
        super().__init__(name="model", dtype=precision, autocast=False)
        if config.frames > dimensions.frames:
            raise MqlError(
                f"--frames is {config.frames}, but the dataset has {dimensions.frames} per video."
            )
        self.config, self.dimensions = config, dimensions
        if self.uses_states and not config.blind and 0 < config.frames < dimensions.frames:
            raise MqlError(
                f"--frames is {config.frames}, but the dataset's question states are computed from "
                f"all {dimensions.frames}. Pass --frames to `mql build`, or train with "
                "--nouse_states."
            )
        self.precision = precision
        self.frame_count: int = config.frames or dimensions.frames
        input_feature_dim = dimensions.feature_width
        self.feature_width: int = min(config.components or input_feature_dim, input_feature_dim)
        with construction.enter_build_scope(precision):
            self.build(None)
            if not all(layer.built for layer in self.layers):
                inputs = construction.create_example_inputs(dimensions, self.set_size)
                self(inputs)
                with keras.StatelessScope():  # Builds layers called only if `training`.
                    self(inputs, training=True)
        paths = [variable.path for variable in self.weights]
        if duplicates := {path for path in paths if paths.count(path) > 1}:
            raise MqlError(f"Two weights have the path {min(duplicates)}. Give each a unique name.")

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        is_builtin = cls.__module__.startswith("mql_tf.")
        keras.saving.register_keras_serializable("mql_tf" if is_builtin else "Custom")(cls)

    @property
    def set_size(self) -> int:
        """The number of questions that the model encodes together."""
        return 1

    @property
    def companion_rule(self) -> str:
        """The member of `companion_ranking.RULES` that selects companion questions."""
        return "varied"

    @property
    def region_count(self) -> int:
        """The number of regions per frame that the model takes."""
        return self.dimensions.regions if getattr(self.config, "use_regions", False) else 0

    @property
    def uses_states(self) -> bool:
        """Whether the model takes `Inputs.word_states` and `Inputs.answer_states`."""
        return bool(self.config.use_states and self.dimensions.state_width)

    @property
    def checkpointed_weights(self) -> list[keras.Variable]:
        """The trainable weights, then non-trainable state, e.g. batch norm statistics."""
        constant_ids = {id(v) for v in (*self.adapted_weights, *self.classifier.weights)}
        moving_statistics = [v for v in self.non_trainable_weights if id(v) not in constant_ids]
        return [*self.trainable_weights, *moving_statistics]

    @property
    def checkpoint_shapes(self) -> dict[str, tuple[int, ...]]:
        """Shapes by weight path. A scalar has shape `(1,)`, as weights are partitioned by row."""
        return {v.path: tuple(v.shape) or (1,) for v in self.checkpointed_weights}

    @property
    def adapted_weights(self) -> list[keras.Variable]:
        """The constants that a run stores once: those that `adapt` sets, and integer weights."""
        shared_layers = self.video_input, self.state_input, self.classifier
        excluded_ids = {id(v) for x in self.layers if x not in shared_layers for v in x.weights}
        excluded_ids.add(id(getattr(self.classifier, "vectors", None)))
        weights = self.non_trainable_weights
        return [v for v in weights if id(v) not in excluded_ids or "float" not in v.dtype]

    def adapt(self, sample: TrainingSample) -> None:
        """Sets the weights that are computed from the training data."""
        self.video_input.adapt(sample.frames)
        if self.state_input:
            self.state_input.adapt(sample.word_states)
        self.classifier.adapt_to_answers(sample.answer_vectors)
        self.classifier.adapt(sample.frames)

    def build(self, _: object) -> None:
        config, dimensions, dtype = self.config, self.dimensions, self.dtype_policy
        self.video_input = VideoInput(
            config, dimensions.feature_width, self.feature_width, dtype=dtype, name="video_input"
        )
        self.state_input = None
        if self.uses_states:
            self.state_input = StateInput(config, dimensions, dtype=dtype, name="state_input")
        self.create_layers()
        head_flags = config.answer_text, config.answer_tower, self.uses_states
        self.classifier = AnswerHead(
            config.width, dimensions, *head_flags, dtype=dtype, name="classifier"
        )

    def create_linear(self, input_dim: int, units: int, name: str) -> Linear:
        return Linear(input_dim, units, dtype=self.dtype_policy, name=name)

    def create_recurrent[T: (Lstm, Gru)](
        self, layer_class: type[T], input_dim: int, name: str
    ) -> T:
        units = self.config.width
        return layer_class(input_dim, units, dtype=self.dtype_policy, name=name)

    def create_bidirectional(
        self, layer_class: type[Lstm | Gru], input_dim: int, name: str
    ) -> Bidirectional:
        units, dtype = self.config.width, self.dtype_policy
        return Bidirectional(layer_class, input_dim, units, dtype=dtype, name=name)

    def apply_dropout(self, x: tf.Tensor, seed: tf.Tensor | None, name: str) -> tf.Tensor:
        return apply_dropout(x, self.config.dropout, seed, name)

    def create_layers(self) -> None:
        self.create_encoder()

    def create_encoder(self) -> None:
        raise NotImplementedError

    def encode_questions(self, inputs: Inputs, seed: tf.Tensor | None) -> EncoderOutput:
        """Encodes each question of the batch independently. `seed` is None at inference."""
        raise NotImplementedError

    def encode_targets(self, inputs: Inputs, seed: tf.Tensor | None) -> EncoderOutput:
        """Encodes the questions at `inputs.target_indices`."""
        question_indices = tf.gather_nd(inputs.sets, inputs.target_indices)
        return self.encode_questions(inputs, seed).select_questions(question_indices)

    def compute_auxiliary_loss(self, inputs: Inputs, words: tf.RaggedTensor) -> tf.Tensor:
        """Returns a loss per question of the batch. `words` are the vectors before dropout."""
        return tf.zeros_like(inputs.video_indices, tf.float32)

    def estimate_activation_count(self, set_count: int, video_count: int) -> int:
        """Estimates a training step's activations for `set_count` sets, `video_count` videos."""
        width, item_count = self.config.width, 1 + self.region_count
        video_cost = 3 * item_count * self.dimensions.feature_width + 30 * width
        question_cost = 2 * (_TYPICAL_NODE_COUNT + 2 * self.region_count) * width
        question_count = set_count * self.set_size
        return int(self.frame_count * (video_count * video_cost + question_count * question_cost))

    def call(
        self,
        inputs: Inputs,
        training: bool = False,
        seed: tf.Tensor | None = None,
        return_outputs: bool = False,
    ) -> tf.Tensor | ModelOutputs:
        """Returns the logits, or all outputs if `return_outputs`. `seed` fixes dropout masks."""
        if training and seed is None:
            seed = tf.random.uniform([2], maxval=tf.int64.max, dtype=tf.int64)
        if inputs.layout is None or (self.uses_trees and inputs.layout.trees is None):
            inputs = inputs.with_layout(self.uses_trees)
        frames, regions = map(self._select_frames, (inputs.frames, inputs.regions))
        words = tf.cast(inputs.words.values, self.compute_dtype)
        words = apply_dropout(words, self.config.word_dropout, seed, "words")
        if self.state_input:
            has_video = self.video_input.mask_videos(tf.ones(tf.shape(frames)[:1]), seed) > 0
            word_terms, answer_states = self.state_input(inputs, has_video, seed=seed)
            words += word_terms
        encoder_inputs = inputs._replace(
            frames=self.video_input(frames, seed=seed, role="frames"),
            words=inputs.words.with_values(words),
        )
        if self.region_count:
            regions = self.video_input(regions, seed=seed, role="regions")
            encoder_inputs = encoder_inputs._replace(regions=regions)
        vectors, attention = self.encode_targets(encoder_inputs, seed)
        question_indices = tf.gather_nd(inputs.sets, inputs.target_indices)
        head_inputs = AnswerHeadInputs(
            self.video_input.mask_videos(frames, seed),
            video_indices=tf.gather(inputs.video_indices, question_indices),
            choices=inputs.choices,
            choice_list=inputs.get_layout().choices,
            answer_states=tf.gather(answer_states, question_indices) if self.state_input else None,
        )
        logits = self.classifier.call(self.apply_dropout(vectors, seed, "classifier"), head_inputs)
        auxiliary_loss = self.compute_auxiliary_loss(encoder_inputs, inputs.words)
        outputs = ModelOutputs(*logits, tf.gather(auxiliary_loss, question_indices), attention)
        return outputs if return_outputs else outputs.logits

    def call_with_weights(
        self,
        weights: Sequence[tf.Tensor],
        constants: Sequence[Any],
        inputs: Inputs,
        seed: tf.Tensor | None,
    ) -> tuple[ModelOutputs, list[tf.Tensor], list[tf.Tensor]]:
        """Runs the forward pass without reading or writing a variable.

        Args:
            weights: The values of `checkpointed_weights`, with shapes `checkpoint_shapes`.
            constants: The values of `non_trainable_variables`, used unless in `weights`.
            inputs: The batch.
            seed: The seed of all dropout; None at inference.

        Returns:
            The outputs, the layers' losses, and the new values of the non-trainable `weights`.
        """
        pairs = zip(weights, self.checkpointed_weights, strict=True)
        weights = [weight if variable.ndim else weight[0] for weight, variable in pairs]
        variables, trainable_count = self.non_trainable_variables, len(self.trainable_variables)
        values = dict(zip(map(id, variables), constants, strict=True))
        moving_statistics = self.checkpointed_weights[trainable_count:]
        values.update(zip(map(id, moving_statistics), weights[trainable_count:], strict=True))
        for index, variable in enumerate(variables):
            if variable.name == "seed_generator_state" and seed is not None:  # Keras RNG state.
                values[id(variable)] = tf.cast(derive_seed(seed, f"state_{index}"), variable.dtype)
        outputs, new_values, layer_losses = self.stateless_call(
            weights[:trainable_count],
            list(values.values()),
            inputs,
            training=seed is not None,
            seed=seed,
            return_outputs=True,
            return_losses=True,
        )
        values.update(zip(map(id, variables), new_values, strict=True))
        return outputs, layer_losses, [values[id(variable)] for variable in moving_statistics]

    def _select_frames(self, x: tf.Tensor) -> tf.Tensor:
        if self.frame_count == self.dimensions.frames:
            return x
        return tf.gather(x, sample_frame_indices(self.dimensions.frames, self.frame_count), axis=1)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        inputs = construction.create_example_inputs(self.dimensions, self.set_size)
        construction.record_output_shapes(self, inputs)
        super().summary(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        names = [name for name in ("config", "dimensions", "metadata") if hasattr(self, name)]
        fields = {name: dataclasses.asdict(getattr(self, name)) for name in names}
        trainable_flags = [layer.trainable for layer in self._flatten_layers()]
        return fields | {"precision": self.precision, "trainable_flags": trainable_flags}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        hyperparameters = manifests.parse_json(config["config"], cls.config_class, cls.__name__)
        model = cls(hyperparameters, DataDimensions(**config["dimensions"]), config["precision"])
        trainable_flags = config["trainable_flags"]
        for layer, is_trainable in zip(model._flatten_layers(), trainable_flags, strict=True):
            if layer.trainable != is_trainable:
                layer.trainable = is_trainable
        if "metadata" in config:
            model.metadata = manifests.parse_json(config["metadata"], ModelMetadata, cls.__name__)
        return model
