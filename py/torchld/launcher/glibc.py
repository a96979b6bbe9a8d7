"""Talks to the dynamic linker of this process."""

from __future__ import annotations

import ctypes
import os
import sys

from torchld.launcher import switches
from torchld.loader.roots import is_library_name

assert sys.platform == "linux"

_RTLD_DI_LINKMAP = 2


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("path", ctypes.c_char_p))


# PyDLL keeps the GIL, as an import does. The functions are bound now because looking one up
# would clear the error that `dlerror` is about to report.
_libc = ctypes.PyDLL(None)
_dlopen, _dlclose, _dlinfo, _dlerror = _libc.dlopen, _libc.dlclose, _libc.dlinfo, _libc.dlerror
_dlopen.argtypes, _dlopen.restype = (ctypes.c_char_p, ctypes.c_int), ctypes.c_void_p
_dlclose.argtypes = (ctypes.c_void_p,)
_dlinfo.argtypes = (ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
_dlerror.restype = ctypes.c_char_p


def preload(path: str) -> str | None:
    """Open a library for good, and return the error if that fails."""
    error = _open(path, os.RTLD_NOW)
    # An underlinked library calls functions that only its user supplies, which lazy binding
    # allows. A symbol with a version is owed by one library: putting that off would only hide it.
    if error and "undefined symbol" in error and ", version " not in error:
        switches.log(f"binding lazily, since {error}")
        return error if _open(path, os.RTLD_LAZY) else None
    return error


def _open(path: str, binding: int) -> str | None:
    if _dlopen(os.fsencode(path), binding | os.RTLD_LOCAL):
        return None
    return os.fsdecode(_dlerror() or b"unknown error")


def loaded(name: str) -> str | None:
    """The path of the library that already answers to this name."""
    handle = _dlopen(os.fsencode(name), os.RTLD_LAZY | os.RTLD_NOLOAD)
    if not handle:
        _dlerror()
        return None
    link_map = ctypes.POINTER(_LinkMap)()
    _dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    path = os.fsdecode(link_map.contents.path)
    _dlclose(handle)
    return path or name


def mapped_libraries() -> list[str]:
    try:
        with open("/proc/self/maps", "rb") as file:
            rows = [os.fsdecode(line).rstrip("\n").split(maxsplit=5) for line in file]
    except OSError:
        return []
    paths = dict.fromkeys(row[5].removesuffix(" (deleted)") for row in rows if len(row) == 6)
    return sorted(path for path in paths if is_library_name(os.path.basename(path)))
