"""Frozen word vectors: GloVe 840B.300d by default, or a user's file in GloVe's text format."""

import codecs
import contextlib
import dataclasses
import functools
import hashlib
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from spacy.strings import StringStore

from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.pretrained import assets
from mql_tf.text.parsing import parser
from mql_tf.text.tokenizer import tokenize_texts

_GLOVE_IDENTITY = f"GloVe 840B.300d, from {assets.SPACY_MODEL}"


@dataclasses.dataclass(frozen=True)
class WordVectors:
    row_by_word: dict[str, int]  # By case-folded word. Row 0 is all zeros, for unknown words.
    table: np.ndarray  # float16 [words + 1, embedding_dim]
    identity: str  # Recorded in the provenance: a name, or a file's checksum.
    path: str | None = None

    def embed_tokens(self, tokens: Sequence[str]) -> np.ndarray:
        return self.table[[self.row_by_word.get(token, 0) for token in tokens]]

    def select_words(self, words: Iterable[str]) -> WordVectors:
        """Returns the subset for `words`, which is small enough to send to a worker."""
        known_words = sorted(set(words) & self.row_by_word.keys())
        rows = {word: row for row, word in enumerate(known_words, start=1)}
        table = self.table[[0, *(self.row_by_word[word] for word in known_words)]]
        return dataclasses.replace(self, row_by_word=rows, table=table)

    def embed_phrases(self, phrases: Sequence[str]) -> np.ndarray:
        """Returns each phrase's mean word vector, or zeros if it has no known word."""
        tokenized_phrases = tokenize_texts(phrases)
        return np.stack([self.embed_tokens(words or [""]).mean(0) for words in tokenized_phrases])


def load_word_vectors(location: files.PathLike | None = None) -> WordVectors:
    """Loads a text file, a zip of one, or `zip#member`. Defaults to GloVe 840B."""
    if location is None:
        return _load_glove()
    hasher = hashlib.sha256()

    def hash_lines(lines: Iterable[bytes]) -> Iterator[bytes]:
        for line in lines:
            hasher.update(line)
            yield line

    with _open_text(location) as lines:
        rows, table = _parse_vectors(hash_lines(lines), str(location))
    identity = f"sha256:{hasher.hexdigest()}"
    return WordVectors(rows, table, identity, files.to_absolute_path(location))


@contextlib.contextmanager
def _open_text(location: files.PathLike) -> Iterator[IO[bytes]]:
    path, member = files.split_fragment(location)
    with files.open_binary(path) as file:
        if not files.is_zip(file):
            yield file
            return
        try:
            archive = zipfile.ZipFile(file)
            names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
            matches = [name for name in names if member in ("", name)]
            if len(matches) != 1:
                raise MqlError(
                    f"{path} contains {', '.join(names) or 'nothing'}. Name the one to use: "
                    f"{path}#{names[-1] if names else 'NAME'}"
                )
            yield archive.open(matches[0])
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise MqlError(f"{path} is a zip file that cannot be read: {error}") from None


@functools.cache
def _load_glove() -> WordVectors:
    vectors: Any = parser.load_spacy_model().vocab.vectors
    strings = StringStore().from_disk(assets.fetch_spacy_model() / "vocab/strings.json")
    words = ((strings[key], row) for key, row in vectors.key2row.items())
    table = np.zeros((len(vectors.data) + 1, vectors.shape[1]), np.float16)
    table[1:] = vectors.data
    rows = {word: row + 1 for word, row in words if word == word.lower()}
    return WordVectors(rows, table, _GLOVE_IDENTITY)


def _parse_vectors(lines: Iterable[bytes], name: str) -> tuple[dict[str, int], np.ndarray]:
    """Returns row indices and the table. Among case variants, prefers lowercase, then the first."""
    rows: dict[str, int] = {}
    table, dimension = bytearray(), 0
    for line_number, line in enumerate(lines, start=1):
        fields = line.removeprefix(codecs.BOM_UTF8 if line_number == 1 else b"").split()
        is_header = line_number == 1 and len(fields) == 2 and all(map(bytes.isdigit, fields))
        if not fields or is_header:
            continue  # A blank line, or word2vec's header.
        dimension = dimension or len(fields) - 1
        try:
            word = b" ".join(fields[:-dimension]).decode()  # Some tokens contain spaces.
            with np.errstate(over="ignore"):
                vector = np.array(fields[-dimension:], np.float32).astype(np.float16)
        except ValueError:
            word = ""
        has_extra_number = " " in word and _is_number(fields[-dimension - 1])
        if not word or not np.isfinite(vector).all() or has_extra_number:
            raise MqlError(
                f"{name}, line {line_number}: expected UTF-8 text with a word and then "
                f"{dimension or 'its'} finite numbers, as in GloVe's text files."
            )
        if not table:
            table += np.zeros_like(vector).tobytes()
        if word == word.casefold() or word.casefold() not in rows:
            start = vector.nbytes * rows.setdefault(word.casefold(), len(rows) + 1)
            table[start : start + vector.nbytes] = vector.tobytes()
    if not rows:
        raise MqlError(f"{name} contains no word vectors.")
    return rows, np.frombuffer(table, np.float16).reshape(-1, dimension)


def _is_number(field: bytes) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True
