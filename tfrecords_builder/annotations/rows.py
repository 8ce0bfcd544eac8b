"""A table's rows, stored compressed: as objects they take about 600 bytes each."""

import dataclasses
import itertools
import marshal
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mql_tf.errors import MqlError

_BATCH_SIZE = 4096


@dataclasses.dataclass(frozen=True)
class Row:
    location: str  # File and line, for messages.
    cells: dict[str, Any]  # Keyed by normalized column name. JSON values may be lists or None.
    error: str = ""  # The parse error, if any.
    source: list | dict[str, Any] | None = None  # As stored: a line's cells, or a JSON object.


class CompressedRows(Sequence[Row]):
    """A sequence for iteration. Indexing takes time linear in the index."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._batches: list[bytes] = []
        self._row_count = 0
        for batch in itertools.batched(rows, _BATCH_SIZE, strict=False):
            try:
                content = marshal.dumps([tuple(vars(row).values()) for row in batch])
            except ValueError:
                raise MqlError(
                    f"{batch[0].location} or a later row is nested too deeply to be a question."
                ) from None
            self._batches.append(zlib.compress(content, level=1))
            self._row_count += len(batch)

    def __len__(self) -> int:
        return self._row_count

    def __iter__(self) -> Iterator[Row]:
        for batch in self._batches:
            yield from itertools.starmap(Row, marshal.loads(zlib.decompress(batch)))

    def __getitem__(self, index: Any) -> Any:
        indices = range(self._row_count)[index]
        if isinstance(indices, int):
            return next(itertools.islice(self, indices, None))
        rows = list(itertools.islice(self, max(indices, default=-1) + 1))
        return [rows[row_index] for row_index in indices]
