"""Reads and caches what a check needs from a native file besides its header.

That is the file's symbol tables, and the strings that are embedded in it. The strings show which
NumPy the file was built for, and which libraries it may open by name.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, cached_property
from typing import Generic, TypeVar

from torchld.formats import strings
from torchld.runtime.formats.file import BinaryFile, Unloadable, parse_binary

_Table = TypeVar("_Table")
_Result = TypeVar("_Result")

# NumPy's headers put the first string into every file that calls `import_array`. The second is
# from NumPy's declarations for Cython, whose modules test the size of NumPy's types.
_NUMPY_MARKERS = ("%x but this version of numpy is", "numpy.core.umath failed to import")
_NUMPY_2_MARKER = "numpy._core._multiarray_umath"
_NUMPY_IMPORT_ERROR = "multiarray failed to import"
_OLDEST_NUMPY_START = b"C-API version 0x%x (NumPy "  # This is faster to find than the pattern.
_OLDEST_NUMPY = re.compile(re.escape(_OLDEST_NUMPY_START) + rb"(\d\.\d+)\)")


class SymbolTables(Generic[_Table]):
    """A cache of symbol tables, which parses each file once with `reader`."""

    def __init__(self, reader: Callable[[BinaryFile], _Table]) -> None:
        self._reader = reader
        self._results: dict[str, _Table | Unloadable] = {}

    def read(self, path: str) -> _Table | None:
        """Return a file's symbol tables, or None if they cannot be read."""
        result = self._parse_once(path)
        return None if isinstance(result, Unloadable) else result

    def read_error(self, path: str) -> str | None:
        """Return why a file's symbol tables cannot be read, or None if they can."""
        result = self._parse_once(path)
        return str(result) if isinstance(result, Unloadable) else None

    def _parse_once(self, path: str) -> _Table | Unloadable:
        if path not in self._results:
            try:
                self._results[path] = parse_binary(path, self._reader)
            except Unloadable as error:
                # A new exception does not keep the frames of the traceback alive.
                self._results[path] = Unloadable(str(error))
        return self._results[path]


class NumPyUse:
    """How a native file uses NumPy's C API. Each answer takes a search of the file."""

    def __init__(self, path: str) -> None:
        self.path = path

    @cached_property
    def built_with(self) -> int:
        """The major release of NumPy whose headers the file was compiled with."""
        return 2 if _contains(self.path, _NUMPY_2_MARKER) else 1

    @cached_property
    def oldest(self) -> str | None:
        """The oldest release of NumPy that the file accepts, if the file says."""

        def search(file: BinaryFile) -> str | None:
            chunks = (chunk for chunk in strings.read_chunks(file) if _OLDEST_NUMPY_START in chunk)
            match = next(filter(None, map(_OLDEST_NUMPY.search, chunks)), None)
            return match[1].decode() if match else None

        return _read_or_none(self.path, search)

    @property
    def is_fatal(self) -> bool:
        """Whether the file raises an ImportError if it cannot use the installed NumPy."""
        return _contains(self.path, _NUMPY_IMPORT_ERROR)

    @property
    def import_may_continue(self) -> bool:
        """Whether the file uses pybind11, whose modules may go on if NumPy's API fails to load."""
        return _contains(self.path, "__pybind11_")


class EmbeddedStrings:
    """Answers questions about the strings in native files, and remembers each answer."""

    def __init__(self) -> None:
        self.contains = cache(_contains)
        self.libraries = cache(_read_library_names)
        self.numpy = cache(_read_numpy_use)


def _read_or_none(path: str, reader: Callable[[BinaryFile], _Result]) -> _Result | None:
    """Return what `reader` makes of a file's strings, or None if they cannot be read."""
    try:
        return parse_binary(path, reader)
    except Unloadable:
        return None  # The loader does not need the section table, so the file may still load.


def _contains(path: str, *texts: str) -> bool:
    """Tell whether any of the texts occurs in a file's embedded strings."""
    return bool(_read_or_none(path, lambda file: strings.contains_any(file, *texts)))


def _read_library_names(path: str) -> list[str]:
    """Return the embedded strings of a file that look like library names, without duplicates."""
    names = _read_or_none(path, lambda file: list(strings.find_library_names(file)))
    return list(dict.fromkeys(names or ()))


def _read_numpy_use(path: str) -> NumPyUse | None:
    """Return how a file uses NumPy's C API, or None if it does not use that API."""
    return NumPyUse(path) if _contains(path, *_NUMPY_MARKERS) else None
