"""A text file's bytes, however it was saved."""

import codecs
import lzma
import zlib
from pathlib import Path
from typing import Any

from ..errors import InvalidValueError
from .archive import COMPRESSIONS, check_growth, first_line, most_bytes

_PIECE = 1 << 24


def read_text(path: Path) -> bytes:
    """Decompressed, with no byte order mark, and with plain newlines.

    Only comments may hold anything but ASCII, so their encoding does not matter.
    """
    opener: Any = COMPRESSIONS.get(path.suffix.lower())
    content = path.read_bytes() if opener is None else _decompressed(path, opener)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", "replace").encode()
    content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return content.replace("\N{NO-BREAK SPACE}".encode(), b" ")


def _decompressed(path: Path, opener: Any) -> bytes:
    stored, pieces = path.stat().st_size, []
    try:
        with opener(path) as file:
            while file.tell() <= most_bytes(stored) and (piece := file.read(_PIECE)):
                pieces.append(piece)
            check_growth(file.tell(), stored)
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        cause = first_line(error)
        raise InvalidValueError(f"it is cut short, or no {path.suffix} file ({cause})") from None
    return b"".join(pieces)
