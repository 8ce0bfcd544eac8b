"""Converts queries to signature inputs, with the training-time preprocessing."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from mql_tf.errors import MqlError
from mql_tf.export.manifest import ExportManifest
from mql_tf.export.request_encoding import Arrays
from mql_tf.features.question_states import QuestionEncoder
from mql_tf.serving import arguments
from mql_tf.serving.arguments import Query
from mql_tf.serving.video_loader import VideoLoader
from mql_tf.text import answers
from mql_tf.text.parsing.trees import ParsedQuestion
from mql_tf.text.parsing.user_trees import align_trees
from mql_tf.text.questions import tokenize_questions

_MAX_CACHED_CHOICES = 10_000
_PADDING_BY_KIND = {"O": "", "i": -1, "f": 0}  # By NumPy's `dtype.kind`.


@dataclasses.dataclass(frozen=True)
class ParsedQuery:
    query: Query
    tokens: list[tuple[str, ...]]
    parses: list[ParsedQuestion]  # Empty unless the model takes trees.


class Preprocessor:
    def __init__(self, manifest: ExportManifest) -> None:
        self._manifest, self.video_loader = manifest, VideoLoader(manifest)
        backbone = manifest.origin.features["backbone"]
        self.answer_embedder = answers.AnswerEmbedder(backbone, cache_size=_MAX_CACHED_CHOICES)
        self._question_encoder = QuestionEncoder()

    def load_question_encoder(self) -> None:
        if self._manifest.uses_states:
            _ = self._question_encoder.network

    def parse_queries(self, queries: Sequence[Query]) -> list[ParsedQuery]:
        """Tokenizes and parses the questions of all queries in one batch."""
        for query in queries:
            arguments.validate_question_count(query.questions)
        tokens = tokenize_questions([text for query in queries for text in query.questions])
        parses = []
        if self._manifest.reads_trees:
            from mql_tf.text.parsing import parser  # Imported lazily: spaCy is slow to load.

            parses = parser.parse_questions(tokens, self._manifest.origin.concreteness)
        offsets = itertools.accumulate((len(query.questions) for query in queries), initial=0)
        slices = itertools.starmap(slice, itertools.pairwise(offsets))
        return [
            ParsedQuery(query, tokens[s], _apply_user_trees(query.trees, tokens[s], parses[s]))
            for query, s in zip(queries, slices, strict=True)
        ]

    def create_inputs(self, queries: Sequence[ParsedQuery]) -> Arrays:
        """Returns the inputs that all answering signatures take, with one video per query."""
        rows = list(map(self._create_video_inputs, queries))
        return {name: _stack_padded([row[name] for row in rows]) for name in rows[0]}

    def create_choice_inputs(self, queries: Sequence[Query]) -> Arrays:
        """Returns the additional inputs of `choose`."""
        specs = self._manifest.get_choice_specs()
        if not specs:
            raise MqlError("Only a model trained with --answer_text can score choices.")
        choices = (arguments.validate_choices(q.choices, len(q.questions)) for q in queries)
        texts = _stack_padded([_stack_padded(rows, object) for rows in choices])
        arrays = {"choices": texts}
        if spec := specs.get("choice_embeddings"):
            embeddings = np.zeros((*texts.shape, spec.shape[-1]), np.float32)
            embeddings[texts != ""] = self.answer_embedder.embed_texts(texts[texts != ""].tolist())
            arrays["choice_embeddings"] = embeddings
        return arrays

    def _create_video_inputs(self, parsed_query: ParsedQuery) -> Arrays:
        features = self.video_loader.update_features(parsed_query.query.video)
        self.video_loader.validate_features(features, "the video argument")
        arrays = {"frames": features.frames.astype(np.float32)}
        arrays["questions"] = np.array(parsed_query.query.questions, object)
        if self._manifest.uses_regions and features.regions is not None:
            arrays["regions"] = features.regions.astype(np.float32)
        if parses := parsed_query.parses:
            parents = [parse.tree.get_parent_indices() for parse in parses]
            arrays["parents"] = _stack_padded(parents, np.int32)
            arrays["visual"] = _stack_padded([parse.visual_mask for parse in parses], np.int32)
        if self._manifest.uses_states:
            patches = features.patches if self.video_loader.uses_patches else None
            memory = self._question_encoder.get_video_memory(patches)
            states = self._question_encoder.encode_questions(memory, parsed_query.tokens)
            arrays["word_states"] = _stack_padded([x.words for x in states], np.float32)
            arrays["answer_states"] = np.array([x.answer for x in states], np.float32)
        return arrays


def _apply_user_trees(
    texts: Sequence[str], tokens: Sequence[tuple[str, ...]], parses: list[ParsedQuestion]
) -> list[ParsedQuestion]:
    if not (parses and any(texts)):
        return parses
    if len(texts) != len(tokens):
        raise MqlError(f"Expected one tree per question ({len(tokens)}). Got {len(texts)}.")
    for index, tree in enumerate(align_trees(texts, tokens)):
        if not isinstance(tree, str):
            parses[index] = ParsedQuestion(tree, parses[index].visual_mask)
        elif texts[index]:
            raise MqlError(f"Question {index + 1}: {tree}.")
    return parses


def _stack_padded(rows: Sequence[Sequence | np.ndarray], dtype: type | None = None) -> np.ndarray:
    """Stacks arrays of one rank, padding each axis to its maximum size."""
    arrays: list[np.ndarray] = [np.asarray(row, dtype) for row in rows]
    shape = len(arrays), *map(max, zip(*(array.shape for array in arrays), strict=True))
    result = np.full(shape, _PADDING_BY_KIND[arrays[0].dtype.kind], arrays[0].dtype)
    for index, array in enumerate(arrays):
        result[index][tuple(slice(size) for size in array.shape)] = array
    return result
