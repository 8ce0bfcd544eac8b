"""Model and training hyperparameters.

The defaults are the papers' values. `models.presets` defines the `--preset default` overrides.
"""

import dataclasses

from mql_tf.config import limits
from mql_tf.config.fields import define_field, validate_fields
from mql_tf.errors import MqlError


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    width: int = define_field(1024, "Hidden size; must be even.", 2)
    dropout: float = define_field(0.0, "Dropout rate on hidden states.", 0, 0.99)
    feature_dropout: float = define_field(
        0.0, "Dropout rate on frame and region features.", 0, 0.99
    )
    video_dropout: float = define_field(
        0.0, "Modality dropout: probability of zeroing a video in training.", 0, 0.99
    )
    word_dropout: float = define_field(0.0, "Dropout rate on the word vectors.", 0, 0.99)
    normalize: bool = define_field(False, "Scale each frame and region feature to a fixed L2 norm.")
    components: int = define_field(
        0, "Number of PCA components, fitted on the training features; 0 disables PCA.", 0
    )
    feature_noise: float = define_field(
        0.0, "Standard deviation of the noise added to video features in training.", 0
    )
    answer_text: bool = define_field(
        False, "Also score answers by their word vectors. Required for multiple choice."
    )
    answer_tower: bool = define_field(
        False, "With --answer_text, add answer-video similarity if the backbone has a text tower."
    )
    use_states: bool = define_field(
        False, "Use BLIP-VQA's question states and answer scores, if the dataset has them."
    )
    state_dropout: float = define_field(0.0, "Dropout rate on the words' states.", 0, 0.99)
    frames: int = define_field(
        0, "Number of evenly spaced frames to sample from those stored; 0 for all.", 0
    )
    blind: bool = define_field(False, "Train a question-only baseline, with no video input.")

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.width % 2:
            raise MqlError(f"--width must be even, half for each direction, not {self.width}.")


@dataclasses.dataclass(frozen=True)
class TreeConfig(ModelConfig):
    word_context: bool = define_field(False, "Encode the leaves with a BiLSTM over the question.")
    carry: float = define_field(
        0.0, "Initialize W_B near this multiple of the identity; 0 for random.", 0, 1
    )


@dataclasses.dataclass(frozen=True)
class MultiQuestionConfig(ModelConfig):
    set_size: int = define_field(
        5, "M_Q: number of questions encoded jointly.", 1, limits.MAX_QUESTIONS_PER_SET
    )
    padding: str = define_field(
        "zero",
        "Padding for a set with fewer than M_Q questions: masked zeros, or duplicate questions.",
        choices=("zero", "duplicate"),
    )
    companions: str = define_field(
        "similar",
        "Companion selection: by similarity to the target, or by similarity and diversity.",
        choices=("similar", "varied"),
    )
    separation: float = define_field(
        0.0, "Probability that a training question is encoded without companions.", 0, 1
    )


@dataclasses.dataclass(frozen=True)
class RegionConfig(ModelConfig):
    use_regions: bool = define_field(True, "Use region features, if the dataset has them.")


@dataclasses.dataclass(frozen=True)
class MultiRegionConfig(MultiQuestionConfig, RegionConfig):
    pass


@dataclasses.dataclass(frozen=True)
class MqlConfig(MultiRegionConfig):
    blocks: int = define_field(6, "Number of Transformer blocks.", 1)
    heads: int = define_field(8, "Number of attention heads; must divide --width.", 1)
    feed_forward: int = define_field(
        4096, "Feed-forward dimension of each block and of the readout.", 1
    )
    inner_dropout: float = define_field(
        0.0, "Dropout rate on each block's attention weights and feed-forward units.", 0, 0.99
    )
    readout: str = define_field(
        "concat",
        "Reduction of the output tokens to one vector: attention pooling or concatenation.",
        choices=("attention", "concat"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads:
            raise MqlError(f"--heads {self.heads} must divide --width {self.width}.")


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    batch_size: int = define_field(
        64, "Mean questions per batch; question sets for a multi-question model.", 1
    )
    questions_per_video: int = define_field(
        1, "Maximum number of questions that share one video encoding.", 1
    )
    accumulate: int = define_field(1, "Gradient accumulation: number of batches per step.", 1)
    batch_scale: int = define_field(
        1,
        "Global batch multiplier, which also scales the learning rate and the schedule. "
        "A cluster derives it from its worker count.",
        1,
    )
    learning_rate: float = define_field(1e-4, "Adam learning rate.", 0)
    warmup_steps: int = define_field(0, "Number of learning rate warmup steps.", 0)
    clip_norm: float = define_field(10.0, "Maximum global gradient norm; 0 disables clipping.", 0)
    weight_decay: float = define_field(
        0.0, "Decoupled weight decay, scaled by the learning rate.", 0
    )
    label_smoothing: float = define_field(
        0.0, "Fraction of the target probability distributed uniformly over the answers.", 0, 0.99
    )
    averaging: float = define_field(
        0.0,
        "Exponential moving average (EMA) decay of the inference weights; 0 disables EMA.",
        0,
        0.99999,
    )
    epochs: int = define_field(100, "Maximum number of epochs.", 1)
    validate_every: int = define_field(1, "Validation interval in epochs.", 1)
    patience: int = define_field(
        10, "Early stopping: number of epochs without a higher validation accuracy.", 1
    )
    max_steps: int = define_field(0, "Maximum number of steps; 0 for no limit.", 0)
    seed: int = define_field(
        0, "Random seed for initialization, shuffling and dropout.", 0, 2**31 - 1
    )

    def __post_init__(self) -> None:
        validate_fields(self)
