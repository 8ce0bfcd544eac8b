"""Reads tensors from a safetensors file, without intermediate copies."""

import functools
import json
import struct
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from mql_tf.errors import MqlError

_ALIGNMENT = 64  # TensorFlow's kernels require this alignment, in bytes.


def read_float32_tensor(path: Path, name: str) -> tf.Tensor:
    """Returns the tensor `name`. On a CPU, it uses the buffer that the file is read into.

    `safe_open` and `tf.constant` each copy the data while holding the GIL, and page faults make
    each copy slower than the read. NumPy allocates the buffer in huge pages.
    """
    data_offset, entries = _read_header(path)
    with path.open("rb") as file:
        entry = entries[name]
        start, end = entry["data_offsets"]
        allocation = np.empty(end - start + _ALIGNMENT, np.uint8)
        buffer = allocation[-allocation.ctypes.data % _ALIGNMENT :][: end - start]
        file.seek(data_offset + start)
        if entry["dtype"] != "F32" or file.readinto(buffer.data) != len(buffer):
            raise MqlError(f"{path} is corrupt at {name}. Delete its directory to fetch it again.")
    array = buffer.view(np.float32).reshape(entry["shape"])
    # `identity` copies it to the GPU if there is one, and otherwise shares the buffer.
    return tf.identity(tf.experimental.dlpack.from_dlpack(array.__dlpack__()))


@functools.lru_cache(1)
def _read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """Returns the byte offset of the tensors' data, and their entries by name."""
    with path.open("rb") as file:
        [header_size] = struct.unpack("<Q", file.read(8))
        return 8 + header_size, json.loads(file.read(header_size))
