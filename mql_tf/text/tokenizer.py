"""The tokenizer. It uses only graph ops, so the builder, the parser and exports share it."""

import itertools
from collections.abc import Sequence

import tensorflow as tf
import tensorflow_text as text

TOKENIZER = "case-folded words and clitics, without closing punctuation"

_TOKEN_PATTERN = "|".join(
    [
        r"(?:\pL\.){2,}",  # u.s.
        r"\b(?:mrs?|ms|dr|st|jr|vs)\.",
        r"n't\b|'(?:s|re|ve|ll|d|m)\b",
        r"\pN+(?:[.,:]\pN+)+",  # 3.5, 1,000, 10:30
        r"[\pL\pN\pM]+",
        r"[^\s\pZ\pC]",
    ]
)


def tokenize(questions: tf.Tensor) -> tf.RaggedTensor:
    """Splits strings `[questions]` into tokens `[questions, (tokens)]`.

    Case and the closing question mark are dropped: datasets and users differ in both, and
    neither should change an answer.
    """
    folded_text = text.case_fold_utf8(questions)
    folded_text = tf.strings.regex_replace(folded_text, r"[\s\pZ\pC]+", " ")
    folded_text = tf.strings.regex_replace(folded_text, "[‘’`]", "'")
    folded_text = tf.strings.regex_replace(folded_text, "[“”]", '"')
    folded_text = tf.strings.regex_replace(folded_text, r"(\pL)n't\b", r"\1 n't")
    spaced_text = tf.strings.regex_replace(folded_text, f"({_TOKEN_PATTERN})", r" \1 ")
    return text.regex_split(tf.strings.regex_replace(spaced_text, "( +[?.!])+ *$", ""), " +")


@tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
def _tokenize_to_components(questions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """In eager mode, every call would compile the regular expressions again."""
    tokens = tokenize(questions)
    return tokens.values, tokens.row_splits


def tokenize_texts(questions: Sequence[str]) -> list[tuple[str, ...]]:
    tokens, splits = _tokenize_to_components(tf.constant(questions, tf.string, [len(questions)]))
    words = [token.decode() for token in tokens.numpy()]
    return [tuple(words[start:stop]) for start, stop in itertools.pairwise(splits.numpy())]
