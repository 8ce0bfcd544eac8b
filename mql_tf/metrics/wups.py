"""WUPS (Malinowski and Fritz 2014; HTreeMN, Eq. 9), on WordNet's nouns."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

from mql_tf.pretrained import assets


def compute_wups(prediction: str, answers: Iterable[str], threshold: float) -> float:
    """Returns the maximum WUPS over `answers`. A comma-separated answer is a set of terms."""

    def score_answer(answer: str) -> float:
        coverage = _compute_coverage(prediction, answer, threshold)
        return min(coverage, _compute_coverage(answer, prediction, threshold))

    return max(map(score_answer, answers))


def _compute_coverage(answer_a: str, answer_b: str, threshold: float) -> float:
    def score_terms(a: str, b: str) -> float:
        similarity = _compute_wu_palmer(a.strip(), b.strip())
        return similarity if similarity >= threshold else 0.1 * similarity

    terms_a, terms_b = answer_a.split(","), answer_b.split(",")
    return math.prod(max(score_terms(a, b) for b in terms_b) for a in terms_a)


@functools.cache
def _compute_wu_palmer(first_word: str, second_word: str) -> float:
    if first_word == second_word:
        return 1.0
    synsets = (_load_wordnet().synsets(word, pos="n") for word in (first_word, second_word))
    return max(itertools.starmap(_compute_similarity, itertools.product(*synsets)), default=0.0)


def _compute_similarity(first_synset: Any, second_synset: Any) -> float:
    """Returns NLTK's `wup_similarity`, which searches the hypernyms again for every pair."""
    first_name, second_name = first_synset.name(), second_synset.name()
    common_names = _get_hypernym_distances(first_name).keys() & _get_hypernym_distances(second_name)
    subsumer = min(common_names, key=lambda name: (-_get_depths(name)[0], name != first_name, name))
    depth = _get_depths(subsumer)[1] + 1
    path_length = sum(_compute_path_length(name, subsumer) for name in (first_name, second_name))
    return 2 * depth / (path_length + 2 * depth)


@functools.cache
def _compute_path_length(name: str, hypernym_name: str) -> int:
    """The shortest path may pass through a higher hypernym."""
    distances, hypernym_distances = map(_get_hypernym_distances, (name, hypernym_name))
    return min(distances[ancestor] + distance for ancestor, distance in hypernym_distances.items())


@functools.cache
def _get_hypernym_distances(name: str) -> dict[str, int]:
    """Returns the shortest distance to the synset `name` itself and to each of its hypernyms."""
    pairs = sorted(_load_wordnet().synset(name).hypernym_distances(), key=lambda pair: -pair[1])
    return {hypernym.name(): distance for hypernym, distance in pairs}


@functools.cache
def _get_depths(name: str) -> tuple[int, int]:
    synset = _load_wordnet().synset(name)
    return synset.min_depth(), synset.max_depth()


@functools.cache
def _load_wordnet() -> Any:
    import nltk

    class EnglishWordNetReader(nltk.corpus.reader.WordNetCorpusReader):
        def map_wn(self, version: str = "wordnet") -> None:
            """Skips the multilingual synset mapping, which takes seconds."""

    directory = assets.fetch_wordnet()
    nltk.data.path.append(str(directory))  # NLTK reads only from directories on this path.
    return EnglishWordNetReader(
        str(directory / "corpora/wordnet"), nltk.corpus.reader.CorpusReader(str(directory), [])
    )
