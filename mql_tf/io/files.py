"""File I/O through `tf.io.gfile`, so that every path may be local or on cloud storage."""

import contextlib
import functools
import hashlib
import io
import json
import math
import os
import pathlib
import re
import shutil
import sys
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
import tensorflow as tf

from mql_tf.errors import MqlError

gfile = tf.io.gfile
PathLike = str | os.PathLike[str]
_BUFFER_BYTES = 2**18
_ARRAY_ERRORS = (ValueError, MemoryError, SyntaxError, tokenize.TokenError)
_URL_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9.]*)://")  # As TensorFlow parses it.


def validate_scheme(path: PathLike) -> None:
    """Rejects a URL whose scheme has no file system registered with TensorFlow."""
    match = _URL_SCHEME.match(os.fspath(path))
    if match and match[1] not in (schemes := gfile.get_registered_schemes()):
        supported = ", ".join(f"{scheme}://" for scheme in sorted(schemes) if scheme)
        raise MqlError(
            f"Cannot access {path}: TensorFlow has no file system for {match[0]}, only for "
            f"{supported} and local paths. Mount or copy the storage, and pass a local path."
        )


def join_path(directory: PathLike, *names: str) -> str:
    validate_scheme(directory)
    return str(gfile.join(os.fspath(directory), *names))


def to_path_list(paths: PathLike | Iterable[PathLike] | None) -> list[PathLike]:
    """Converts `paths` (None, a path or an iterable) to a deduplicated list."""
    if paths is None:
        return []
    if isinstance(paths, str | os.PathLike):
        return [paths]
    return list({to_absolute_path(path): path for path in paths}.values())


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def to_absolute_path(path: PathLike) -> str:
    """Returns a path that is independent of the working directory."""
    validate_scheme(path)
    return os.fspath(path) if is_remote(path) else os.path.abspath(path)


def get_error_cause(error: tf.errors.OpError) -> str:
    """Returns the operating system's message, without TensorFlow's path prefix."""
    return str(error.message).rpartition("; ")[2]


@contextlib.contextmanager
def _convert_errors(action: str, path: PathLike) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise MqlError(f"Cannot {action} {path}: {get_error_cause(error)}") from None


def validate_file(path: PathLike) -> None:
    validate_scheme(path)
    if not gfile.exists(path):
        raise MqlError(f"{path} does not exist.")
    if gfile.isdir(path):
        raise MqlError(f"{path} is a directory; a file is required.")


def split_fragment(location: PathLike) -> tuple[str, str]:
    """Splits `book.xlsx#val` into path and fragment, unless a file has that exact name."""
    validate_scheme(location)
    full_path = os.fspath(location)
    path, _, fragment = full_path.rpartition("#")
    has_fragment = path and not gfile.exists(full_path) and gfile.exists(path)
    return (path, fragment) if has_fragment else (full_path, "")


class _RawFile(io.RawIOBase):
    def __init__(self, file: tf.io.gfile.GFile, size: int) -> None:
        self._file, self._size, self._position = file, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        self._file.seek(self._position)
        block = self._file.read(len(buffer))
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)


@contextlib.contextmanager
def open_binary(path: PathLike) -> Iterator[io.BufferedReader]:
    """Yields a buffered, seekable file object that has no `name` attribute."""
    validate_file(path)
    with _convert_errors("read", path), gfile.GFile(path, "rb") as file:
        yield io.BufferedReader(_RawFile(file, file.size()), _BUFFER_BYTES)


def is_zip(file: BinaryIO) -> bool:
    """Checks for the zip signature, and rewinds `file`."""
    signature = file.read(4)
    file.seek(0)
    return signature == b"PK\x03\x04"


def read_bytes(path: PathLike) -> bytes:
    """Reads one open file to its end, so that an atomic replacement cannot truncate the result."""
    validate_file(path)
    with _convert_errors("read", path), gfile.GFile(path, "rb") as file:
        return b"".join(iter(lambda: file.read(_BUFFER_BYTES), b""))


def read_text(path: PathLike) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise MqlError(
            f"{path}, line {line_number}: not UTF-8 text. Save the file as UTF-8."
        ) from None


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise MqlError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None


def read_array(path: PathLike) -> np.ndarray:
    """Reads a .npy file. Never unpickles."""
    try:
        return np.asarray(np.lib.format.read_array(io.BytesIO(read_bytes(path))))
    except _ARRAY_ERRORS as error:
        raise MqlError(f"{path} is not a readable .npy array of numbers: {error}") from None


def hash_file(path: PathLike) -> str:
    """Returns the SHA-256 digest of a file of any size."""
    with open_binary(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(value: Any) -> str:
    """Returns the SHA-256 digest of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@contextlib.contextmanager
def replace_atomically(
    path: PathLike, rename: Callable[[str, str], None] | None = None
) -> Iterator[str]:
    """Yields a temporary path, which is renamed to `path` only if the block succeeds."""
    validate_scheme(path)
    target = os.fspath(path) if is_remote(path) else os.path.realpath(path)  # Keeps symlinks.
    directory, name = os.path.split(target)
    temporary_path = join_path(directory, f".{name[:48]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with _convert_errors("write", path):
            gfile.makedirs(directory)
            yield temporary_path
            (rename or functools.partial(gfile.rename, overwrite=True))(temporary_path, target)
    finally:
        remove_path(temporary_path)


def write_bytes(path: PathLike, content: bytes) -> None:
    """Replaces the file atomically. The path `-` is the process's standard output."""
    if path == "-" and sys.__stdout__:
        sys.__stdout__.flush()
        sys.__stdout__.buffer.write(content)
        sys.__stdout__.flush()
        return
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        pathlib.Path(path).write_bytes(content)  # A pipe or a device, such as /dev/stdout.
        return
    with replace_atomically(path) as temporary_path, gfile.GFile(temporary_path, "wb") as file:
        file.write(content)


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))  # A file name may be invalid UTF-8.


def write_json(path: PathLike, value: Any, indent: int | None = 2) -> None:
    write_bytes(path, (json.dumps(value, indent=indent, ensure_ascii=False) + "\n").encode())


def write_array(path: PathLike, array: np.ndarray) -> None:
    buffer = io.BytesIO()
    np.save(buffer, array)
    write_bytes(path, buffer.getvalue())


def write_arrays(path: PathLike, arrays: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    write_bytes(path, buffer.getvalue())


def read_arrays(path: PathLike, max_bytes: float = math.inf) -> dict[str, np.ndarray]:
    """Reads a .npz file. Never unpickles."""
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(read_bytes(path))) as archive:
            assert archive.zip
            if sum(member.file_size for member in archive.zip.infolist()) > max_bytes:
                raise MqlError(f"{path} is over the limit of {max_bytes:,} bytes, decompressed.")
            return {name: np.asarray(array) for name, array in archive.items()}
    except (*_ARRAY_ERRORS, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise MqlError(f"{path} is not a readable .npz archive of numbers: {error}") from None


def remove_path(path: PathLike) -> None:
    """Removes a file or a directory, if it exists."""
    if gfile.isdir(path):
        gfile.rmtree(path)
    elif gfile.exists(path):
        gfile.remove(path)


def remove_files(directory: PathLike, names: Iterable[str]) -> None:
    """Removes the files at these relative paths, and any subdirectories that this leaves empty."""
    parents: set[str] = set()
    for name in names:
        if gfile.exists(path := join_path(directory, name)) and not gfile.isdir(path):
            gfile.remove(path)
        parents.update(map(str, pathlib.PurePosixPath(name).parents[:-1]))
    for parent in sorted(parents, reverse=True):
        path = join_path(directory, parent)
        if gfile.isdir(path) and not os.path.islink(path) and not gfile.listdir(path):
            gfile.rmtree(path)


def move_file(source: str, target: str) -> None:
    try:
        gfile.makedirs(os.path.dirname(target))
        if is_remote(target):
            gfile.rename(source, target, overwrite=True)
        else:
            shutil.move(source, target)  # A linked subdirectory may be on another device.
    except (OSError, tf.errors.OpError) as error:
        raise MqlError(f"Cannot write {target}: {error}") from None


def list_directory(directory: PathLike) -> list[str]:
    """Returns the sorted entry names, or an empty list if `directory` does not exist."""
    validate_scheme(directory)
    if not gfile.exists(directory):
        return []
    if not gfile.isdir(directory):
        raise MqlError(f"{directory} is a file; a directory is required.")
    try:
        return sorted(name.rstrip("/") for name in gfile.listdir(directory))
    except UnicodeDecodeError as error:
        raise MqlError(
            f"A name in {directory} is not UTF-8: {error.object!r}. Rename it."
        ) from None


def list_visible_entries(directory: PathLike) -> list[str]:
    """Returns the directory's entries, except hidden ones."""
    return [name for name in list_directory(directory) if not name.startswith(".")]
