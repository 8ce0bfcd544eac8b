"""Parses tokens into a constituency tree and a visual-word mask."""

import functools
import itertools
import threading
from collections.abc import Mapping, Sequence

import numpy as np
import spacy
import srsly
from spacy.tokens import Doc
from spacy.vectors import Vectors

from mql_tf.pretrained import assets
from mql_tf.text.parsing import constituency, visual_words
from mql_tf.text.parsing.trees import ParsedQuestion

PARSER = f"{assets.SPACY_MODEL}, {constituency.RULES}"
_LOCK = threading.Lock()


@functools.cache
def load_spacy_model() -> spacy.Language:
    """Loads the pipeline for tokenized text, without the string table of the vectors' words.

    The vectors are memory-mapped, because a question needs only a few rows of their 400 MB.
    """
    directory = assets.fetch_spacy_model()
    model = spacy.load(directory, exclude=["ner", "senter", "tokenizer", "strings", "vectors"])
    table = np.asarray(np.load(directory / "vocab/vectors", mmap_mode="c"))
    vectors = Vectors(data=table, name=model.vocab.vectors.name)
    vectors.key2row = srsly.read_msgpack(directory / "vocab/key2row")
    model.vocab.vectors = vectors
    for label in itertools.chain.from_iterable(model.pipe_labels.values()):
        model.vocab.strings.add(label)
    return model


def parse_questions(
    questions: Sequence[tuple[str, ...]], concreteness: Mapping[str, float] | None = None
) -> list[ParsedQuestion]:
    """Parses tokenized `questions`. Duplicate questions are parsed once."""
    unique_questions = list(dict.fromkeys(questions))
    # The memory zone frees the vocabulary's new words, which would accumulate in a server.
    with _LOCK, (model := load_spacy_model()).memory_zone():
        documents = model.pipe(map(_to_document, unique_questions), batch_size=128)
        parses = {
            tokens: _convert_document(document, tokens, concreteness or {})
            for tokens, document in zip(unique_questions, documents, strict=True)
        }
    return [parses[tokens] for tokens in questions]


def _to_document(tokens: tuple[str, ...]) -> Doc:
    """Creates a one-sentence `Doc`, cased and punctuated like the parser's training data."""
    words = [tokens[0].capitalize(), *tokens[1:], "?"]
    return Doc(load_spacy_model().vocab, words, sent_starts=[i == 0 for i in range(len(words))])


def _convert_document(
    document: Doc, tokens: tuple[str, ...], concreteness: Mapping[str, float]
) -> ParsedQuestion:
    parsed_tokens = document[: len(tokens)]
    words = [
        # A word whose head is the added question mark becomes a root.
        constituency.Word(text, t.tag_, t.dep_, t.head.i if t.head.i < len(tokens) else t.i)
        for text, t in zip(tokens, parsed_tokens, strict=True)
    ]
    visual_mask = tuple(visual_words.is_visual(token, concreteness) for token in parsed_tokens)
    return ParsedQuestion(constituency.build_tree(words), visual_mask)
