"""Dataset metadata, copied to runs and exports so that their preprocessing is identical."""

import dataclasses
from typing import Any

from mql_tf.config.fields import diff_settings
from mql_tf.data.schema import DataDimensions
from mql_tf.errors import MqlError, format_list


@dataclasses.dataclass(frozen=True)
class DatasetMetadata:
    shape: DataDimensions
    features: dict[str, Any]  # Provenance: backbone, weights, layer, sampling, regions.
    text: dict[str, Any]  # Provenance: tokenizer, word vectors, parser, visual words, companions.
    word_vectors_path: str | None
    answers: list[str]  # The vocabulary, most frequent first.
    concreteness: dict[str, float]

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The provenance that must match between a model and its data."""
        return self.features | self.text | {"sampling": None}  # See `extractor.diff_provenance`.

    def validate_compatible(
        self, other_metadata: DatasetMetadata, *, regions: bool, source_name: str
    ) -> None:
        """Raises unless a model trained with this metadata accepts data with `other_metadata`."""
        expected, actual = self.preprocessing, other_metadata.preprocessing
        if not regions:
            for name in ("regions", "region_method", "proposals"):
                expected[name] = actual[name] = None
        if changes := diff_settings(actual, expected):
            raise MqlError(
                f"{source_name} was built with different settings than the model's training data:\n"
                f"{format_list(changes)}\nRebuild it with the same settings."
            )
