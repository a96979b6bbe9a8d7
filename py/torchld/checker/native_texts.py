"""What the texts in a native file tell: the NumPy that it was built for, and what it asks for."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

from torchld.binaries import constants
from torchld.binaries.file import Unloadable, parse
from torchld.binaries.names import is_dll_name

_OLDEST_NUMPY = re.compile(rb"C-API version 0x%x \(NumPy (\d\.\d+)\)")


class NumPyUse(NamedTuple):
    built_with: int  # The major release of the headers.
    oldest: str | None  # The release that it needs, if it says.
    is_fatal: bool  # It raises an ImportError if it cannot use NumPy.


class Summary(NamedTuple):
    libraries: tuple[str, ...]
    numpy: NumPyUse | None
    asks_for_global: bool  # It is compiled from Python that names RTLD_GLOBAL.


def _read(path: str) -> bytes:
    try:
        return parse(path, constants.read)
    except Unloadable:
        return b""  # The loader does not need the table of sections.


def _summary(path: str) -> Summary:
    data = _read(path)
    libraries = tuple(dict.fromkeys(constants.library_names(data, of_dlls=is_dll_name(path))))
    return Summary(libraries, _numpy_use(data), b"RTLD_GLOBAL" in data)


def _numpy_use(data: bytes) -> NumPyUse | None:
    """NumPy's headers put these texts into every file that calls `import_array`."""
    if b"%x but this version of numpy is" not in data:
        return None
    major, oldest = 2 if b"numpy._core._multiarray_umath" in data else 1, _OLDEST_NUMPY.search(data)
    return NumPyUse(major, oldest[1].decode() if oldest else None, b"array failed to imp" in data)


class NativeTexts:
    def __init__(self) -> None:
        self.of = cache(_summary)

    def imports(self, path: str, package: str) -> bool:
        """Whether a module imports a package as it starts: by its C interface, or by Cython."""
        if package == "numpy" and self.of(path).numpy:
            return True
        data = _read(path)
        if package == "cffi":
            return b"_cffi_backend\0" in data
        return b"_cython_" in data and any(f"\0{package}{end}".encode() in data for end in ".\0")
