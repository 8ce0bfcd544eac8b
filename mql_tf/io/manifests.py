"""Reads, migrates, validates and writes the JSON files that mql-tf stores."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import pydantic

from mql_tf.errors import MqlError
from mql_tf.io import files

type Content = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ManifestFormat[T]:
    """A versioned JSON object, as the dataclass `schema`.

    `migrations[i]` converts the content of format version `i + 1` to the next version.
    """

    schema: type[T]
    migrations: Sequence[Callable[[Content], Content]] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def read_file(self, path: files.PathLike) -> T:
        return self.parse_content(files.read_json(path), os.fspath(path))

    def parse_content(self, content: Any, source: str) -> T:
        version = content.get("format_version") if isinstance(content, dict) else None
        if not isinstance(version, int) or version < 1:
            raise MqlError(f"{source} was not written by mql-tf: it has no format_version.")
        if version > self.version:
            raise MqlError(
                f"{source} has format version {version}; this release reads up to version "
                f"{self.version}. Upgrade mql-tf."
            )
        try:
            for migrate in self.migrations[version - 1 :]:
                content = migrate(content)
        except (LookupError, TypeError, AttributeError) as error:
            raise _create_invalid_error(source, repr(error)) from None
        return parse_json(content, self.schema, source)

    def write_file(self, path: files.PathLike, manifest: Any, indent: int = 2) -> None:
        content = {"format_version": self.version, **dataclasses.asdict(manifest)}
        files.write_json(path, content, indent)


def use_defaults(content: Content) -> Content:
    """Migrates to a format that only added fields, so `content` is returned unchanged."""
    return content


def read_json[T](path: files.PathLike, schema: type[T]) -> T:
    """Reads a file whose format version is that of its directory's manifest."""
    return parse_json(files.read_json(path), schema, os.fspath(path))


def parse_json[T](content: Any, schema: type[T], source: str) -> T:
    try:
        parsed_manifest: T = _get_adapter(schema).validate_python(content)  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        raise _create_invalid_error(source, f"{location}: {first_error['msg']}") from None
    return parsed_manifest


_get_adapter = functools.cache(pydantic.TypeAdapter)


def _create_invalid_error(source: str, cause: str) -> MqlError:
    return MqlError(f"{source} is invalid ({cause}).")
