"""A matrix in one of the text formats: plain, compressed, or in one of SuiteSparse's tar files."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from ...errors import InvalidValueError, SparsekitError
from .. import kinds
from ..archive import Archive, check_growth, first_line, most_bytes, some
from .market import read_market
from .smtx import read_smtx
from .suitesparse import read_boeing

READERS = {kinds.MARKET: read_market, kinds.SMTX: read_smtx, kinds.BOEING: read_boeing}
OPENERS: dict[str, Any] = {kinds.GZIP: gzip.open, kinds.BZIP2: bz2.open, kinds.XZ: lzma.open}
_PIECE = 1 << 24


def read_text(path: Path, kind: str) -> Archive:
    name, notes = PurePosixPath(path.name), list[str]()
    if kinds.by_name(name.name) in OPENERS:
        name = name.with_suffix("")
    if kind in OPENERS:
        content = _decompressed(path, kind)
        kind = kinds.of_content(content, name.name)
    else:
        content = path.read_bytes()
    if kind == kinds.TAR:
        name, content, notes = _main_member(content)
        kind = kinds.of_content(content, name.name)
    if kind not in READERS:
        raise InvalidValueError(f"it is a compressed {kind} file; decompress it first")
    # Only comments may hold anything but ASCII. Every kind of line end comes as "\n".
    text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "replace").read()
    del content
    archive = READERS[kind](text.replace("\N{NO-BREAK SPACE}", " "), name.stem)
    archive.skipped += notes
    return archive


@contextlib.contextmanager
def _unpacking(kind: str) -> Iterator[None]:
    try:
        yield
    except SparsekitError:
        raise
    except (EOFError, OSError, ValueError, lzma.LZMAError, tarfile.TarError, zlib.error) as error:
        cause = first_line(error)
        raise InvalidValueError(f"it is cut short, or no {kind} file ({cause})") from None


def _decompressed(path: Path, kind: str) -> bytes:
    stored, pieces = path.stat().st_size, []
    with _unpacking(kind), OPENERS[kind](path) as file:
        while file.tell() <= most_bytes(stored) and (piece := file.read(_PIECE)):
            pieces.append(piece)
        check_growth(file.tell(), stored)
    return b"".join(pieces)


def _main_member(content: bytes) -> tuple[PurePosixPath, bytes, list[str]]:
    """The only matrix in a tar file, or that named as its folder is; and a note on any others."""
    with _unpacking(kinds.TAR), tarfile.open(fileobj=io.BytesIO(content), mode="r:") as tar:
        files = {PurePosixPath(each.name): each for each in tar if each.isfile()}
        # macOS adds a "._" file beside each.
        names = [n for n in files if kinds.by_name(n.name) in READERS and n.name[0] != "."]
        main = names if len(names) == 1 else [n for n in names if n.stem == n.parent.name]
        if len(main) != 1:
            held = some([name.name for name in names or files]) or "nothing"
            raise InvalidValueError(f"it is a tar archive of {held}; unpack it, and name one file")
        check_growth(files[main[0]].size, len(content))  # a member may have holes
        member: Any = tar.extractfile(files[main[0]])
        others = [name.name for name in names if name != main[0]]
        notes = [f"Only {main[0].name!r} is read, and not {some(others)}."] if others else []
        return main[0], member.read(), notes
