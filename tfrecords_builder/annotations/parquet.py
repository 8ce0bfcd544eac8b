"""Reads a Parquet file's rows as objects with JSON's types."""

import math
from collections.abc import Iterator
from typing import Any

from mql_tf.errors import MqlError
from mql_tf.io import files
from tfrecords_builder.annotations.json_tables import Entry
from tfrecords_builder.annotations.sheets import validate_file_size

SIGNATURE = b"PAR1"
_BATCH_SIZE = 4096


def read_entries(path: str) -> Iterator[Entry]:
    import pyarrow
    import pyarrow.parquet

    def convert_column(column: Any) -> Any:
        """Python's types have no nanoseconds, and would print a float32 0.1 with 17 digits."""
        if pyarrow.types.is_float32(column.type):
            return column.cast("string").cast("float64")
        return column.cast("string") if pyarrow.types.is_timestamp(column.type) else column

    with files.open_binary(path) as file:
        try:
            reader = pyarrow.parquet.ParquetFile(file)
            groups = map(reader.metadata.row_group, range(reader.metadata.num_row_groups))
            validate_file_size(path, sum(group.total_byte_size for group in groups))
            batches = (
                pyarrow.record_batch(list(map(convert_column, x.columns)), names=x.column_names)
                for x in reader.iter_batches(_BATCH_SIZE)
            )
            for index, row in enumerate((row for x in batches for row in x.to_pylist()), start=1):
                yield f"{path}, row {index}", _convert_value(row)
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise MqlError(f"{path} is not a valid Parquet file: {error}") from None


def _convert_value(value: Any) -> Any:
    if isinstance(value, dict):
        if value.keys() == {"bytes", "path"}:  # A video or an image in a Hugging Face dataset.
            return value["path"]
        return {key: _convert_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_value, value))
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")  # `parse_cell_text` rejects invalid text.
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)
