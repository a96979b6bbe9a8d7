"""Gives Python the bytecode that the build has compiled, for each module that has none on disk.

An archive holds `.pyc` files, then an index of them, the index's size and Python's magic number.
The index goes by the hash of the source, so bytecode is never stale and fits wherever the file is.
"""

from __future__ import annotations

import _imp
import marshal
import os
import sys
from _frozen_importlib_external import MAGIC_NUMBER, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install(listing: str) -> None:
    """`listing` is a file with the path of each archive, from its own folder."""
    if sys.flags.optimize or "get_data" in vars(SourceFileLoader):
        return
    archives = _Archives(listing)
    read, to_code = SourceFileLoader.get_data, SourceFileLoader.source_to_code
    suffix = f"{sys.implementation.cache_tag}.pyc"

    def get_data(self: Any, path: str) -> bytes:
        try:
            return read(self, path)
        except OSError:
            # A loader that changes the code as it compiles it must see the source.
            is_plain = type(self).source_to_code is to_code
            is_own = str(path).endswith(str(self.path).rpartition(os.sep)[2][: -len("py")] + suffix)
            if is_plain and is_own and (compiled := archives.find(_read(self.path))):
                return compiled
            raise

    SourceFileLoader.get_data = get_data  # type: ignore[method-assign]


def archives_in(listing: str) -> list[str]:
    """Return the path of each archive that a listing names."""
    try:
        names = os.fsdecode(_read(listing)).splitlines()
    except OSError:
        return []  # Python then compiles, as it does without us.
    return [os.path.normpath(os.path.join(listing, os.pardir, name)) for name in names]


class _Archives:
    def __init__(self, listing: str) -> None:
        paths = archives_in(listing)
        self._indexes: dict[str, dict[bytes, tuple[int, int]] | None] = dict.fromkeys(paths)

    def find(self, source: bytes) -> bytes:
        """A whole `.pyc` file, or nothing."""
        # As `importlib.util.source_hash`, whose import the program would notice.
        key = _imp.source_hash(int.from_bytes(MAGIC_NUMBER, "little"), source)
        for path, index in self._indexes.items():
            if index is None:
                index = self._indexes[path] = _index(path)
            if key in index:
                start, size = index[key]
                compiled = _read(path, start, size)
                if len(compiled) == size and compiled[8:16] == key:  # It may have been built anew.
                    return compiled
        return b""


def _index(path: str) -> dict[bytes, tuple[int, int]]:
    """Empty if the archive is absent, damaged or for another Python."""
    try:
        trailer = _read(path, end := os.stat(path).st_size - 8, 8)
        size, magic = int.from_bytes(trailer[:4], "little"), trailer[4:]
        return dict(marshal.loads(_read(path, end - size, size))) if magic == MAGIC_NUMBER else {}
    except (OSError, EOFError, TypeError, ValueError):
        return {}


def _read(path: str, start: int = 0, size: int = -1) -> bytes:
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        return file.read(size)
