"""Keeps the newest version of a model loaded."""

import asyncio
import dataclasses
import weakref

from mql_tf.runtime import garbage_collection
from mql_tf.runtime.progress import log_status
from mql_tf.serving.model_source import AnyAnswerer, ModelSource

_MAX_DELAY_FACTOR = 30  # A version that fails to load, for example during a copy, is retried.


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    source: ModelSource  # Pinned to its version.
    answerer: AnyAnswerer

    @classmethod
    def load(cls, source: ModelSource) -> LoadedModel:
        answerer = source.create_answerer()
        answerer.load_networks()
        return cls(source, answerer)


class ModelLoader:
    """Replaces `current` once a new version is warm. A request keeps the model it started with."""

    def __init__(self, source: ModelSource) -> None:
        self._source, self._lock = source, asyncio.Lock()
        self.current = LoadedModel.load(source.pin_newest_version())
        self._retired_models: list[weakref.ref] = []
        self._last_error = ""
        self.failure_count = 0
        garbage_collection.release_memory()

    async def poll_versions(self, interval_seconds: float) -> None:
        """Runs until it is cancelled."""
        delay_factor = 1
        while True:
            await asyncio.sleep(delay_factor * interval_seconds)
            is_current = await self.load_newest_version()
            delay_factor = 1 if is_current else min(delay_factor + 1, _MAX_DELAY_FACTOR)
            if any(reference() is None for reference in self._retired_models):
                self._retired_models = [x for x in self._retired_models if x() is not None]
                await asyncio.to_thread(garbage_collection.release_memory)

    async def load_newest_version(self) -> bool:
        """Loads the newest version if it is not the current one. Returns False on an error."""
        async with self._lock:
            try:
                source = await asyncio.to_thread(self._source.pin_newest_version)
                if source != self.current.source:
                    model = await asyncio.to_thread(LoadedModel.load, source)
                    self._retired_models.append(weakref.ref(self.current))
                    self.current = model
                    log_status(f"Now serving version {source.version}.")
            except Exception as error:  # No error in a new version may stop the current one.
                self.failure_count += 1
                if str(error) != self._last_error:
                    log_status(f"Still serving version {self.current.source.version}: {error}")
                self._last_error = str(error)
                return False
            self._last_error = ""
            return True
