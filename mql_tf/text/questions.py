"""Question validation, shared by the builder and `ask`."""

import re
from collections.abc import Container, Iterable, Sequence

from mql_tf.config import limits
from mql_tf.errors import MqlError
from mql_tf.text.tokenizer import tokenize_texts


def try_tokenize_questions(questions: Sequence[str]) -> list[tuple[str, ...] | str]:
    """Returns, per question, its tokens or an error message."""
    prefixes = [question[: limits.MAX_CHARACTERS_PER_QUESTION] for question in questions]
    valid_prefixes = [prefix.encode(errors="replace").decode() for prefix in prefixes]
    tokenized_texts = tokenize_texts(valid_prefixes)
    return [_find_error(*pair) or pair[1] for pair in zip(questions, tokenized_texts, strict=True)]


def tokenize_questions(questions: Sequence[str]) -> list[tuple[str, ...]]:
    """Returns each question's tokens. Raises for the first invalid question."""
    results = try_tokenize_questions(questions)
    raise_first_error(questions, [result if isinstance(result, str) else "" for result in results])
    return [tokens for tokens in results if not isinstance(tokens, str)]


def raise_first_error(questions: Sequence[str], errors: Iterable[str]) -> None:
    """Raises for the first question whose entry in `errors` is not empty."""
    for ordinal, (question, error) in enumerate(zip(questions, errors, strict=True), start=1):
        if error:
            raise MqlError(f"Question {ordinal} ({question[:40]!r}): {error}.")


def find_vocabulary_error(tokens: Sequence[str], known_tokens: Container[str]) -> str:
    """Returns a message if more than half of the words, excluding punctuation, are unknown."""
    words = [token for token in tokens if any(map(str.isalnum, token))]
    unknown_words = [word for word in words if word not in known_tokens]
    if 2 * len(unknown_words) > len(words):
        return (
            f"{len(unknown_words)} of its {len(words)} words have no word vector: "
            f"{', '.join(dict.fromkeys(unknown_words))}. Check the spelling and the language"
        )
    return "" if words else "the question has no words"


def is_unicode(text: str) -> bool:
    """Returns False for lone surrogates, which JSON and argv allow but UTF-8 cannot encode."""
    return not re.search("[\ud800-\udfff]", text)


def _find_error(question: str, tokens: tuple[str, ...]) -> str | None:
    max_length, max_tokens = limits.MAX_CHARACTERS_PER_QUESTION, limits.MAX_TOKENS_PER_QUESTION
    if len(question) > max_length:
        return f"the question is over the limit of {max_length:,} characters"
    if not is_unicode(question):
        return "the question is not valid Unicode text"
    if len(tokens) > max_tokens:
        return f"the question has {len(tokens)} tokens; the limit is {max_tokens}"
    return None if tokens else "the question has no words"
