"""What Windows tells of the machine, through kernel32."""

import ctypes
from typing import Any

_RELATION_CACHE, _INSTRUCTION_CACHE = 2, 1


class _Cache(ctypes.Structure):
    """SYSTEM_LOGICAL_PROCESSOR_INFORMATION, as it is filled in for a cache."""

    _fields_ = (
        ("processors", ctypes.c_uint64),
        ("relationship", ctypes.c_uint32),
        ("_alignment", ctypes.c_uint32),
        ("level", ctypes.c_uint8),
        ("associativity", ctypes.c_uint8),
        ("line_size", ctypes.c_uint16),
        ("size", ctypes.c_uint32),
        ("type", ctypes.c_uint32),
    )


def _kernel32() -> Any:
    return ctypes.WinDLL("kernel32")  # type: ignore[attr-defined]


def caches() -> dict[str, int]:
    """The sizes of the first core's data caches, by "l1" to "l3"."""
    query, size = _kernel32().GetLogicalProcessorInformation, ctypes.c_uint32(0)
    query(None, ctypes.byref(size))
    records = (_Cache * (size.value // ctypes.sizeof(_Cache)))()
    if not query(records, ctypes.byref(size)):
        return {}
    return {
        f"l{each.level}": each.size
        for each in records
        if each.relationship == _RELATION_CACHE
        and each.processors & 1
        and each.type != _INSTRUCTION_CACHE
        and each.level in (1, 2, 3)
    }


def loaded_library(name: str) -> ctypes.CDLL | None:
    """A library that this process has loaded already. No other copy of it is searched for."""
    find = _kernel32().GetModuleHandleW
    find.restype = ctypes.c_void_p
    handle = find(name)
    return ctypes.CDLL(name, handle=handle) if handle else None
