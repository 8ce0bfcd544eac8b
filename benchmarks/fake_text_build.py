"""Runs `mql build` with spaCy and MiniLM replaced by fakes, which take no time or memory.

    python benchmarks/fake_text_build.py FLAGS...

Only `parser.parse_questions` and `sentence_encoder.embed_questions` are replaced. Both are called
once per shard, so their results never accumulate.
"""

import functools
import runpy

import numpy as np

import mql_tf  # noqa: F401  It must be imported before TensorFlow.
from mql_tf.normalization import l2_normalize
from mql_tf.pretrained import sentence_encoder
from mql_tf.text.parsing import parser
from mql_tf.text.parsing.trees import ParsedQuestion, Tree


@functools.cache
def create_leaf(word):
    return Tree("W", word=word)


def parse_as_flat_trees(questions, concreteness=None):
    return [
        ParsedQuestion(Tree("S", tuple(map(create_leaf, tokens))), (True,) * len(tokens))
        for tokens in questions
    ]


def sample_embeddings(questions):
    return l2_normalize(np.random.default_rng(0).normal(size=(len(questions), 8))).astype("f4")


if __name__ == "__main__":
    parser.parse_questions = parse_as_flat_trees
    sentence_encoder.embed_questions = sample_embeddings
    runpy.run_module("trainers.cli.build", run_name="__main__", alter_sys=True)
