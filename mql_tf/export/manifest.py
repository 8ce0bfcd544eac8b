"""An export's metadata, from which a client builds its requests."""

import dataclasses
import datetime
import json
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from mql_tf.data.metadata import DatasetMetadata
from mql_tf.io import files, manifests

if TYPE_CHECKING:
    from mql_tf.models.base import VideoQaModel

MANIFEST_PATH = ("assets.extra", "mql.json")
ANSWER_SIGNATURE = "serving_default"
CHOOSE_SIGNATURE = "choose"
EXPLAIN_SIGNATURE = "explain"
DESCRIBE_SIGNATURE = "describe"
LOOKUP_SIGNATURE = "lookup"
LOOKUP_SPECS = {"tokens": tf.TensorSpec([None], tf.string, "tokens")}
DESCRIBE_SPECS = {"request": tf.TensorSpec([None], tf.string, "request")}
_TREE_MODELS_OF_VERSION_1 = ("htreemn", "htreemn_noh", "treemn")


@dataclasses.dataclass(frozen=True)
class Abstention:
    """The probabilities below which a model abstains, chosen on validation data."""

    target_accuracy: float
    threshold: float  # For a question without companions.
    companion_threshold: float

    def get_threshold(self, has_companions: bool) -> float:
        return self.companion_threshold if has_companions else self.threshold


@dataclasses.dataclass(frozen=True)
class ExportManifest:
    format_version: int  # As exported: a migration cannot add signatures to the SavedModel.
    model: str
    model_config: dict[str, Any]
    origin: DatasetMetadata
    reads_trees: bool
    attention_rows: str = ""  # See `VideoQaModel`.
    export_time: str = ""  # Empty in formats 1 and 2.
    abstention: Abstention | None = None

    @classmethod
    def from_model(
        cls, model: VideoQaModel, abstention: Abstention | None = None
    ) -> ExportManifest:
        origin = dataclasses.replace(model.metadata.dataset, word_vectors_path=None)
        name, config = model.metadata.name, dataclasses.asdict(model.config)
        fields = name, config, origin, model.uses_trees, model.attention_rows
        return cls(
            FORMAT.version, *fields, datetime.datetime.now(datetime.UTC).isoformat(), abstention
        )

    @classmethod
    def read(cls, version_directory: files.PathLike) -> ExportManifest:
        return FORMAT.read_file(files.join_path(version_directory, *MANIFEST_PATH))

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1)

    def get_threshold(self, question_count: int, has_choices: bool) -> float:
        """Returns 0 for the other question format than in training, which is not calibrated."""
        if self.abstention is None or has_choices != bool(self.origin.shape.choices):
            return 0.0
        return self.abstention.get_threshold(has_companions=question_count > 1)

    @property
    def uses_regions(self) -> bool:
        return bool(self.origin.shape.regions and self.model_config.get("use_regions"))

    @property
    def uses_states(self) -> bool:
        return bool(self.origin.shape.state_width and self.model_config.get("use_states"))

    def get_input_specs(self) -> dict[str, tf.TensorSpec]:
        """Returns the input specs shared by `serving_default`, `explain` and `choose`."""
        dimensions = self.origin.shape
        shape = [None, dimensions.frames, dimensions.feature_width]
        specs = [tf.TensorSpec(shape, tf.float32, "frames")]
        specs.append(tf.TensorSpec([None, None], tf.string, "questions"))
        if self.uses_regions:
            shape = [None, dimensions.frames, dimensions.regions, dimensions.feature_width]
            specs.append(tf.TensorSpec(shape, tf.float32, "regions"))
        if self.reads_trees:
            specs += [tf.TensorSpec([None] * 3, tf.int32, name) for name in ("parents", "visual")]
        if self.uses_states:
            shape = [None, None, None, dimensions.state_width]
            specs.append(tf.TensorSpec(shape, tf.float32, "word_states"))
            specs.append(tf.TensorSpec(shape[1:], tf.float32, "answer_states"))
        return {spec.name: spec for spec in specs}

    def get_choice_specs(self) -> dict[str, tf.TensorSpec]:
        """Returns the additional input specs of `choose`; empty without `answer_text`."""
        if not self.model_config["answer_text"]:
            return {}
        specs = [tf.TensorSpec([None] * 3, tf.string, "choices")]
        uses_tower = self.model_config.get("answer_tower") and self.origin.shape.tower_width
        if uses_tower or self.uses_states:
            shape = [None, None, None, self.origin.shape.embedding_width]
            specs.append(tf.TensorSpec(shape, tf.float32, "choice_embeddings"))
        return {spec.name: spec for spec in specs}


FORMAT = manifests.ManifestFormat(
    ExportManifest,
    migrations=[
        lambda content: content | {"reads_trees": content["model"] in _TREE_MODELS_OF_VERSION_1},
        manifests.use_defaults,
    ],
)
