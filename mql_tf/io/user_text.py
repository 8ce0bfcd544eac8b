"""Reads a text file that a user saved, as opposed to one that mql-tf wrote."""

import re
import sys

from bs4.dammit import UnicodeDammit

from mql_tf.errors import MqlError
from mql_tf.io import files

_ENCODINGS = ("utf-8", "utf-16le", "utf-16be", "windows-1252")


def read_user_text(path: files.PathLike, encoding: str = "auto") -> str:
    """Decodes UTF-8, UTF-16 or Windows-1252, unless `encoding` names a codec."""
    content = files.read_bytes(path)
    if encoding != "auto":
        try:
            return content.decode(encoding).removeprefix("\ufeff")
        except (LookupError, UnicodeError) as error:
            raise MqlError(f"{path} cannot be read with --encoding {encoding}: {error}.") from None
    if not content:
        return ""
    result = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    name, text = result.original_encoding or "utf-8", result.unicode_markup or ""
    is_single_byte = not name.startswith("utf")
    # Valid UTF-8 sequences beside invalid ones mean that either reading garbles some accents.
    is_mixed = is_single_byte and not content.decode(errors="ignore").isascii()
    if result.contains_replacement_characters or is_mixed or name not in _ENCODINGS:
        raise MqlError(
            f"{path} is not text in one of UTF-8, UTF-16 and Windows-1252. Save it as UTF-8, or "
            "name its encoding with --encoding."
        )
    # Other single-byte encodings also decode as Windows-1252, so the user must check a sample.
    if is_single_byte and (word := re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", text)):
        message = f"{path} is read as Windows-1252. If {word[0]!r} is wrong, pass --encoding."
        print(message, file=sys.stderr)
    return text
