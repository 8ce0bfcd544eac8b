"""Rejects a file that is shorter than its container's headers declare.

A decoder stops silently at the end of such a file, so a partial video would appear complete.
Frame counts and durations are often wrong in complete files, so only byte sizes are checked.
"""

import os
import struct
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from mql_tf.errors import MqlError
from mql_tf.io import files

_MP4_BOX_TYPES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"wide", b"skip", b"sidx")
_RIFF_UNKNOWN_SIZES = (0, 2**32 - 1)  # Written by muxers that could not seek.
_EBML_SEGMENT = 0x18538067
_ASF_OBJECT_TYPES = (b"\x36\x26\xb2\x75", b"\x30\x26\xb2\x75")  # GUID prefixes.


class _Chunk(NamedTuple):
    length: int  # 0 if the rest of the file cannot be checked.
    header_length: int = 0  # Nonzero only if the chunk has nested chunks.


type _ChunkReader = Callable[[BinaryIO], _Chunk]


def validate_not_truncated(path: str, container: str) -> None:
    """Raises if the file is truncated. `container` is FFmpeg's name for the format."""
    if read_chunk := _CHUNK_READERS.get(container.partition(",")[0]):
        with files.open_binary(path) as file:
            if not _is_complete(file, read_chunk, 0, file.seek(0, os.SEEK_END)):
                raise MqlError(f"{path} is truncated: it ends before the end of its last chunk.")


def _is_complete(
    file: BinaryIO, read_chunk: _ChunkReader, offset: int, end: int, is_nested: bool = False
) -> bool:
    file_size = file.seek(0, os.SEEK_END)
    while offset < end:
        file.seek(offset)
        if is_nested and file.read(min(8, end - offset)) == bytes(8):
            return False  # Preallocated by a download and never written.
        file.seek(offset)
        try:
            length, header_length = read_chunk(file)
        except EOFError:
            return False
        except struct.error, IndexError:
            return True  # A file may end in padding that is shorter than a header.
        if length <= 0:  # A corrupt size may be negative.
            return True
        body_start, offset = offset + header_length, offset + length
        if offset > file_size:
            return False
        has_children = header_length and not is_nested
        if has_children and not _is_complete(file, read_chunk, body_start, offset, is_nested=True):
            return False
    return True


def _read_mp4_box(file: BinaryIO) -> _Chunk:
    length, type_code = struct.unpack(">I4s", file.read(8))
    if type_code not in _MP4_BOX_TYPES:
        return _Chunk(length if type_code == b"uuid" else 0)  # Cameras append non-box data.
    return _Chunk(struct.unpack(">Q", file.read(8))[0] if length == 1 else length)


def _read_riff_chunk(file: BinaryIO) -> _Chunk:
    type_code, length = struct.unpack("<4sI", file.read(8))
    if type_code not in (b"RIFF", b"LIST", b"JUNK", b"idx1") or length in _RIFF_UNKNOWN_SIZES:
        return _Chunk(0)
    return _Chunk(8 + length, 12) if type_code == b"RIFF" else _Chunk(8 + length + length % 2)


def _read_ebml_element(file: BinaryIO) -> _Chunk:
    start, values, byte_counts = file.tell(), [], []
    for _ in ("id", "size"):
        first_byte = file.read(1)
        byte_counts.append(9 - first_byte[0].bit_length())
        values.append(int.from_bytes(first_byte + file.read(byte_counts[-1] - 1)))
    header_length, length = file.tell() - start, values[1] - 2 ** (7 * byte_counts[1])
    is_streamed = length == 2 ** (7 * byte_counts[1]) - 1
    if is_streamed or values[0] >> 28 != 1 and values[0] != 0xEC:  # Neither top-level nor Void.
        return _Chunk(0)
    return _Chunk(header_length + length, header_length if values[0] == _EBML_SEGMENT else 0)


def _read_asf_object(file: BinaryIO) -> _Chunk:
    type_code, length = struct.unpack("<4s12xQ", file.read(24))
    return _Chunk(length if type_code in _ASF_OBJECT_TYPES else 0)


def _read_flv_tag(file: BinaryIO) -> _Chunk:
    if not file.tell():
        return _Chunk(struct.unpack(">5xI", file.read(9))[0] + 4)
    type_code, length = divmod(struct.unpack(">I", file.read(4))[0], 2**24)
    return _Chunk(15 + length if type_code in (8, 9, 18) else 0)


def _read_ogg_page(file: BinaryIO) -> _Chunk:
    type_code, segment_count = struct.unpack("4s22xB", file.read(27))
    return _Chunk(27 + segment_count + sum(file.read(segment_count)) if type_code == b"OggS" else 0)


def _read_gif_block(file: BinaryIO) -> _Chunk:
    def read_byte(offset: int) -> int:
        file.seek(offset)
        if not (byte := file.read(1)):
            raise EOFError  # GIF has no padding, so an incomplete block is a truncation.
        return byte[0]

    def read_palette_size(offset: int) -> int:
        flags = read_byte(offset)
        return 3 << (flags % 8 + 1) if flags >= 128 else 0

    if not (start := file.tell()):
        return _Chunk(13 + read_palette_size(10))
    if (introducer := file.read(1)) not in (b"!", b","):
        return _Chunk(0)
    offset = start + (2 if introducer == b"!" else 11 + read_palette_size(start + 9))
    while length := read_byte(offset):
        offset += 1 + length
    return _Chunk(file.tell() - start)


# Each function parses the chunk header at the file's current offset.
_CHUNK_READERS = {
    "mov": _read_mp4_box,
    "avi": _read_riff_chunk,
    "matroska": _read_ebml_element,
    "asf": _read_asf_object,
    "flv": _read_flv_tag,
    "ogg": _read_ogg_page,
    "gif": _read_gif_block,
}
