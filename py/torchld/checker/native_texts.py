"""What the texts in a native file tell: the NumPy that it was built for, and what it asks for."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

from torchld.binaries import constants
from torchld.binaries.file import Unloadable, parse


class Summary(NamedTuple):
    libraries: tuple[str, ...]
    numpy: int | None  # The major release whose headers it was built with.
    asks_for_global: bool  # It is compiled from Python that names RTLD_GLOBAL.


def _read(path: str) -> bytes:
    try:
        return parse(path, constants.read)
    except Unloadable:
        return b""  # The loader does not need the table of sections.


def _summary(path: str) -> Summary:
    data, numpy = _read(path), None
    # NumPy's headers put both texts into every module that calls `import_array`.
    if b"module compiled against ABI version" in data:
        numpy = 2 if b"numpy._core._multiarray_umath" in data else 1
    libraries = tuple(dict.fromkeys(constants.library_names(data)))
    return Summary(libraries, numpy, b"RTLD_GLOBAL" in data)


class NativeTexts:
    def __init__(self) -> None:
        self.of = cache(_summary)

    def names_module(self, path: str, package: str) -> bool:
        """Whether one of its texts is the name of this package, or of a module in it."""
        name = re.escape(package.encode()) + rb"(?<=\0%b)" % re.escape(package.encode())
        return re.search(name + rb"[.\0]", b"\0" + _read(path)) is not None
