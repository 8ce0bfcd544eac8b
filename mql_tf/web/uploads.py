"""Stores uploaded videos by the hash of their content, in bounded disk space."""

import asyncio
import contextlib
import dataclasses
import hashlib
import os
import shutil
import uuid
import weakref
from collections.abc import Iterator
from typing import IO, Any

from starlette.exceptions import HTTPException

from mql_tf.config.server import ServerConfig
from mql_tf.errors import MqlError
from mql_tf.video import decoding

VIDEO_ID_PATTERN = "[0-9a-f]{32}"
_EXTENSIONS_BY_SIGNATURE = {b"\x93NUM": ".npy", b"PK\x03\x04": ".npz"}
_MAX_VIDEO_COUNT = 10_000


@dataclasses.dataclass(frozen=True)
class Upload:
    """Its file is deleted once the store and all requests have dropped their references."""

    id: str
    path: str
    byte_count: int
    duration: float | None  # None for an image or a feature file.

    @contextlib.contextmanager
    def convert_errors(self) -> Iterator[None]:
        """Converts an error about the file to a response that omits the server's path."""
        try:
            yield
        except MqlError as error:
            raise HTTPException(422, str(error).replace(self.path, "The file")) from None


class UploadStore:
    """Evicts the least recently used videos. Only the event loop's thread may call it."""

    def __init__(self, directory: str, config: ServerConfig) -> None:
        self._directory, self._config = directory, config
        self._uploads: dict[str, Upload] = {}  # The most recently used is last.
        self.byte_count = 0

    async def add(self, file: IO[Any]) -> Upload:
        digest = await asyncio.to_thread(hashlib.file_digest, file, "sha256")  # type: ignore[arg-type]
        if (video_id := digest.hexdigest()[:32]) not in self._uploads:
            upload = await asyncio.to_thread(self._save_file, video_id, file)
            if self._uploads.setdefault(video_id, upload) is upload:
                self.byte_count += upload.byte_count
        upload = self.get(video_id)
        max_bytes = self._config.storage_mb * 2**20
        while len(self._uploads) > _MAX_VIDEO_COUNT or self.byte_count > max_bytes:
            self.remove(next(iter(self._uploads)))
        return upload

    def __contains__(self, video_id: str) -> bool:
        return video_id in self._uploads

    def get(self, video_id: str) -> Upload:
        upload = self._uploads[video_id] = self._pop(video_id)
        return upload

    def remove(self, video_id: str) -> None:
        self.byte_count -= self._pop(video_id).byte_count

    def _pop(self, video_id: str) -> Upload:
        if video_id not in self._uploads:
            raise HTTPException(404, "No stored video has this id. Upload it again.")
        return self._uploads.pop(video_id)

    def _save_file(self, video_id: str, file: IO[Any]) -> Upload:
        file.seek(0)
        extension = _EXTENSIONS_BY_SIGNATURE.get(file.read(4), "")
        file.seek(0)
        path = os.path.join(self._directory, uuid.uuid4().hex + extension)
        try:
            with open(path, "xb") as output:
                shutil.copyfileobj(file, output)
            upload = Upload(video_id, path, os.path.getsize(path), None)
            with upload.convert_errors():
                duration = None if extension else decoding.read_duration(path)
            if duration and duration > (limit := self._config.max_duration):
                raise HTTPException(
                    413, f"The video lasts {duration:,.1f} s; the limit is {limit:,g}."
                )
        except BaseException:
            _remove_file(path)
            raise
        upload = dataclasses.replace(upload, duration=duration)
        weakref.finalize(upload, _remove_file, path)
        return upload


def _remove_file(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)
