"""Tell a file's format by how it starts, and by its name only if that says nothing."""

import re
import zipfile
from pathlib import Path

from ..errors import InvalidValueError

SAFETENSORS, TORCH, NPY, NPZ, MATLAB = "safetensors", "torch.save", ".npy", ".npz", "MATLAB"
MARKET, SMTX, BOEING = "Matrix Market", "DLMC", "Rutherford-Boeing"
TAR, GZIP, BZIP2, XZ = "tar", "gzip", "bzip2", "xz"
START = 4096  # bytes that are looked at

_ZIP = "zip"
_SIGNATURES = {
    SAFETENSORS: rb".{4}\0{4}\{",
    TAR: rb".{257}ustar",
    _ZIP: rb"PK\x03\x04",
    TORCH: rb"\x80[\x02-\x05]",
    NPY: rb"\x93NUMPY",
    "MATLAB 7.3": rb"MATLAB 7\.3",
    MATLAB: rb"MATLAB 5\.0",
    GZIP: rb"\x1f\x8b\x08",
    BZIP2: rb"BZh[1-9]",
    XZ: rb"\xfd7zXZ\0",
    "GGUF": rb"GGUF",
    "HDF5": rb"\x89HDF",
    "LFS": rb"version https://git-lfs",
    "HTML": rb"(?i:\s*<(!doctype )?html)",
    MARKET: rb"(?i:.*%matrixmarket)",
    SMTX: rb"[0-9]+, [0-9]+, [0-9]+\s*\n",
    BOEING: rb"(?i:([^\n]*\n){2}[rcipq][suhzr][ae] +[0-9])",
}
_SUFFIXES = {
    ".safetensors": SAFETENSORS,
    **dict.fromkeys([".pt", ".pth", ".bin", ".ckpt", ".pkl", ".tar"], TORCH),
    ".npy": NPY,
    ".npz": NPZ,
    ".mat": MATLAB,
    **dict.fromkeys([".mtx", ".mm"], MARKET),
    ".smtx": SMTX,
    **dict.fromkeys([".rb", ".hb", ".rua"], BOEING),
    **dict.fromkeys([".gz", ".tgz"], GZIP),
    ".bz2": BZIP2,
    ".xz": XZ,
    ".gguf": "GGUF",
    ".onnx": "ONNX",
}
_SOURCE = "use the PyTorch or safetensors checkpoint that it was made from"
REFUSALS = {
    "GGUF": f"it is a GGUF file, llama.cpp's own format, and most likely quantised; {_SOURCE}",
    "ONNX": f"it is an ONNX graph, and sparsekit speeds up PyTorch models; {_SOURCE}",
    "HDF5": "it is an HDF5 file, as Keras writes; use the model's PyTorch or safetensors weights",
    "MATLAB 7.3": (
        "it is in MATLAB's format 7.3, which scipy cannot read; save it with -v7, or take the "
        "Matrix Market download"
    ),
    "LFS": "it is a Git LFS pointer, not the file itself; run `git lfs pull`",
    "HTML": "it is a web page, as a failed download leaves; fetch the file again",
    _ZIP: "it is a zip archive; unpack it, and name the file or folder of weights",
}


def by_name(name: str) -> str | None:
    return _SUFFIXES.get(Path(name).suffix.lower())


def of_file(path: Path) -> str:
    """The file's format, if sparsekit reads it; or else an error that says what it is."""
    if not path.is_file():
        cause = "it is a folder" if path.is_dir() else "it is not a file"
        raise InvalidValueError(cause if path.exists() else "there is no such file")
    with path.open("rb") as file:
        start = file.read(START)
    kind = _told(start, path.name)
    return _readable(_in_zip(path) if kind == _ZIP else kind)


def of_content(content: bytes, name: str) -> str:
    """`of_file`, for what has been decompressed."""
    return _readable(_told(content[:START], name))


def _readable(kind: str | None) -> str:
    if kind is None:
        raise InvalidValueError(
            "it is in no format that sparsekit reads: safetensors, torch.save, NumPy, MATLAB, "
            "Matrix Market, Rutherford-Boeing or DLMC"
        )
    if kind in REFUSALS:
        raise InvalidValueError(REFUSALS[kind])
    return kind


def _told(start: bytes, name: str) -> str | None:
    if not start:
        raise InvalidValueError("it is empty")
    fitting = (kind for kind, mark in _SIGNATURES.items() if re.match(mark, start, re.DOTALL))
    return next(fitting, by_name(name))


def _in_zip(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as file:
            names = file.namelist()
    except (NotImplementedError, ValueError, zipfile.BadZipFile):  # its reader will say why
        return NPZ if by_name(path.name) == NPZ else TORCH
    if any(name.endswith("/data.pkl") for name in names):
        return TORCH
    return NPZ if any(name.endswith(".npy") for name in names) else _ZIP
