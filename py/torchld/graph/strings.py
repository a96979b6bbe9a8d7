"""What the texts in a native file tell: the NumPy that it was built for, and what it asks for."""

from __future__ import annotations

import os
import re
from functools import cache
from typing import NamedTuple

from torchld.formats import strings
from torchld.runtime import disk
from torchld.runtime.formats.file import File, Unloadable, parse

# NumPy's headers put these texts into every file that calls `import_array`.
# The second is from its declarations for Cython, whose modules test the size of NumPy's types.
_USES_NUMPY = ("%x but this version of numpy is", "numpy.core.umath failed to import")
_OF_NUMPY_2 = "numpy._core._multiarray_umath"
_GIVES_UP = "multiarray failed to import"
_OF_COMPRESSION = ("string data decompression failed", "s.decompress' - cannot")
_OLDEST_NUMPY = re.compile(rb"C-API version 0x%x \(NumPy (\d\.\d+)\)")


class NumPyUse(NamedTuple):
    built_with: int  # The major release of the headers.
    oldest: str | None  # The release that it needs, if it says.
    is_fatal: bool  # It raises an ImportError if it cannot use NumPy.
    may_go_on: bool  # Under pybind11, that error need not end the module's import.


class Strings:
    def __init__(self) -> None:
        self.has, self.libraries, self.numpy = cache(_has), cache(_libraries), cache(_numpy_use)

    def imports(self, path: str, package: str) -> bool:
        """Whether a module imports a package as it starts: by its C interface, or by Cython."""
        if package == "numpy" and (use := self.numpy(path)):
            return (use.is_fatal or self.has(path, "_cython_")) and not use.may_go_on
        capsule = re.compile(rb"\0%s\.[\w.]*_C_API\0" % re.escape(package.encode()))
        if any(map(capsule.search, _pieces_with(path, "_C_API"))):
            return True
        if package == "cffi":
            return self.has(path, "_cffi_backend\0")
        if _has_source(path):
            return False  # Its source is read instead. A text need not be the name of a module.
        names = (f"\0{package}.", f"\0{package}\0")
        return self.has(path, "_cython_") and any(self.has(path, each) for each in names)

    def may_import(self, path: str, package: str) -> bool:
        """Whether a module names a package or a part of it, or its names cannot be read."""
        name = re.compile(rb"(?<![\w ./-])%s(\.[\w.]+)?\0" % re.escape(package.encode()))
        is_named = any(map(name.search, _pieces_with(path, package)))
        return is_named or _is_compressed(path) or _is_too_large(path)

    def hides_imports(self, path: str) -> bool:
        return _is_compressed(path) and not _has_source(path)


def _is_compressed(path: str) -> bool:
    """Cython compresses a module's names from its release 3.2 on."""
    return any(_has(path, text) for text in _OF_COMPRESSION) and _has(path, "_cython_")


def _is_too_large(path: str) -> bool:
    try:
        return parse(path, strings.are_too_many)
    except Unloadable:
        return False


def _has_source(path: str) -> bool:
    folder, name = os.path.split(path)
    return disk.isfile(os.path.join(folder, f"{name.partition('.')[0]}.pyx"))


def _pieces_with(path: str, *texts: str) -> list[bytes]:
    """With any of them. A long text is found far faster than a short one."""

    def read(file: File) -> list[bytes]:
        return [piece for piece in strings.pieces(file) if any(x in piece for x in wanted)]

    wanted = [text.encode() for text in texts]
    try:
        return parse(path, read)
    except Unloadable:
        return []  # The loader does not need the table of sections.


def _has(path: str, text: str) -> bool:
    return bool(_pieces_with(path, text))


def _libraries(path: str) -> list[str]:
    try:
        return parse(path, lambda file: list(dict.fromkeys(strings.library_names(file))))
    except Unloadable:
        return []


def _numpy_use(path: str) -> NumPyUse | None:
    if not _pieces_with(path, *_USES_NUMPY):
        return None
    oldest = _OLDEST_NUMPY.search(b"".join(_pieces_with(path, "C-API version")))
    major = 2 if _has(path, _OF_NUMPY_2) else 1
    return NumPyUse(
        major,
        oldest[1].decode() if oldest else None,
        _has(path, _GIVES_UP),
        _has(path, "__pybind11_"),
    )
