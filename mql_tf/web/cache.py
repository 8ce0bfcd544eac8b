"""A least-recently-used cache of results that are computed from uploaded videos."""

import asyncio
import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import numpy as np

from mql_tf.config.server import MAX_PENDING_EXTRACTIONS
from mql_tf.web.guards import create_overload_error

_ENTRY_OVERHEAD_BYTES = 2048


@dataclasses.dataclass
class _Computation:
    future: asyncio.Future
    stop_event: threading.Event
    waiter_count: int = 0


class ResultCache:
    """Holds at most `max_bytes`. Only the event loop's thread may call it.

    A key is a video id, the kind of result, and that kind's parameters.
    """

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self._entries: dict[tuple, tuple[Any, int]] = {}  # The most recently used is last.
        self._pending: dict[tuple, _Computation] = {}
        self.byte_count = self.hit_count = self.miss_count = 0

    async def get[T](
        self, key: tuple, compute: Callable[[threading.Event], T], executor: Executor | None
    ) -> T:
        """Concurrent calls share one `compute`, whose event is set once all are cancelled."""
        if key in self._entries:
            self.hit_count += 1
            self._entries[key] = self._entries.pop(key)
            return self._entries[key][0]
        computation = self._pending.get(key) or self._start_computation(key, compute, executor)
        computation.waiter_count += 1
        try:
            value = await asyncio.shield(computation.future)
            if self._pending.get(key) is computation:  # Otherwise another waiter stored it.
                del self._pending[key]
                self._store_value(key, value)
            return value
        finally:
            computation.waiter_count -= 1
            if not computation.waiter_count and self._pending.get(key) is computation:
                del self._pending[key]
                computation.stop_event.set()
                computation.future.cancel()

    def remove_video(self, video_id: str) -> None:
        for key in [key for key in self._entries if key[0] == video_id]:
            self.byte_count -= self._entries.pop(key)[1]

    def _start_computation(
        self, key: tuple, compute: Callable[[threading.Event], Any], executor: Executor | None
    ) -> _Computation:
        if sum(other_key[1] == key[1] for other_key in self._pending) >= MAX_PENDING_EXTRACTIONS:
            raise create_overload_error(f"{MAX_PENDING_EXTRACTIONS} videos waiting for {key[1]}")
        self.miss_count += 1
        stop_event = threading.Event()
        future = asyncio.get_running_loop().run_in_executor(executor, compute, stop_event)
        self._pending[key] = _Computation(future, stop_event)
        return self._pending[key]

    def _store_value(self, key: tuple, value: Any) -> None:
        self._entries[key] = value, _ENTRY_OVERHEAD_BYTES + _count_bytes(value)
        self.byte_count += self._entries[key][1]
        while self.byte_count > self._max_bytes:
            self.byte_count -= self._entries.pop(next(iter(self._entries)))[1]


def _count_bytes(value: Any) -> int:
    """Sums the arrays and strings in nested lists and dataclasses."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, str):
        return len(value)
    items = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    return sum(map(_count_bytes, items))
