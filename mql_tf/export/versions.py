"""The numbered version directories of an export."""

import contextlib
import fnmatch
import os
from collections.abc import Iterator

from mql_tf.errors import MqlError
from mql_tf.export import manifest
from mql_tf.io import directories, files


def _list_version_numbers(directory: files.PathLike) -> list[int]:
    directories.validate_checkpoint_path(directory)
    names = files.list_directory(directory)
    return sorted(int(name) for name in names if name.isascii() and name.isdigit())


def list_versions(directory: files.PathLike) -> list[str]:
    """Returns the directories of the finished versions, oldest first."""
    paths = [files.join_path(directory, str(number)) for number in _list_version_numbers(directory)]
    return list(filter(_is_finished, paths))


def _is_finished(version_directory: str) -> bool:
    return bool(files.gfile.exists(files.join_path(version_directory, *manifest.MANIFEST_PATH)))


def get_next_version(directory: files.PathLike) -> str:
    """Returns the path for a new version. Raises unless `directory` is empty or an export."""
    version_numbers, names = _list_version_numbers(directory), files.list_directory(directory)
    newest_name = str(max(version_numbers, default=1))
    directories.validate_output_directory(directory, newest_name, "an export")
    for version_number in version_numbers:
        version_directory = files.join_path(directory, str(version_number))
        if _is_finished(version_directory):
            manifest.ExportManifest.read(version_directory)
        # An export killed while moving files on an object store leaves its staging directory.
        elif not any(fnmatch.fnmatch(name, f".{version_number}.*.partial") for name in names):
            raise MqlError(
                f"{directory} is not an export: {version_directory} is not a version that "
                "`mql export` finished. Choose another --out."
            )
    return files.join_path(directory, str(max(version_numbers, default=0) + 1))


@contextlib.contextmanager
def publish_version(version_directory: str) -> Iterator[str]:
    """Yields a staging directory, then renames it to `version_directory`, atomically if local."""
    rename = _move_in_order if files.is_remote(version_directory) else None
    with files.replace_atomically(version_directory, rename=rename) as staging_directory:
        yield staging_directory


def _move_in_order(staging_directory: str, version_directory: str) -> None:
    """Moves `saved_model.pb` and the manifest last: an object store has no atomic rename."""
    move_order = {"saved_model.pb": 1, manifest.MANIFEST_PATH[-1]: 2}
    listings = files.gfile.walk(staging_directory)
    entries = [(directory, name) for directory, _, names in listings for name in names]
    try:
        for directory, name in sorted(entries, key=lambda entry: move_order.get(entry[1], 0)):
            destination = version_directory + directory.removeprefix(staging_directory)
            files.move_file(files.join_path(directory, name), files.join_path(destination, name))
    except BaseException:
        files.remove_path(version_directory)
        raise


def find_newest_version(directory: files.PathLike) -> str:
    """Returns the newest finished version, or `directory` if it is itself a version."""
    finished_versions = list_versions(directory)
    if _is_finished(os.fspath(directory)):
        return os.fspath(directory)
    if not finished_versions:
        raise MqlError(f"{directory} contains no finished export. Create one with `mql export`.")
    return finished_versions[-1]
