"""Gives Python the bytecode that the build has compiled, for each module that has none on disk.

An archive holds `.pyc` files, then an index of them, the index's size and Python's magic number.
The index goes by the hash of the source, so bytecode is never stale and fits wherever the file is.
"""

from __future__ import annotations

import _imp
import marshal
import os
import sys
from _frozen_importlib_external import MAGIC_NUMBER, SourceFileLoader, cache_from_source

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install(listing: str) -> None:
    """`listing` is a file with the path of each archive, from its own folder."""
    if sys.flags.optimize or "get_data" in vars(SourceFileLoader):
        return
    archives = _Archives(listing)
    read, to_code = SourceFileLoader.get_data, SourceFileLoader.source_to_code
    suffix = f".{sys.implementation.cache_tag}.pyc"

    def get_data(self: Any, path: str) -> bytes:
        try:
            return read(self, path)
        except OSError:
            # A loader that changes the code as it compiles it must see the source.
            is_plain = type(self).source_to_code is to_code and str(path).endswith(suffix)
            is_own = is_plain and path == cache_from_source(self.path)
            if is_own and (compiled := archives.find(read(self, self.path))):
                return compiled
            raise

    SourceFileLoader.get_data = get_data  # type: ignore[method-assign]


class _Archives:
    def __init__(self, listing: str) -> None:
        try:
            with open(listing, "rb") as file:
                names = os.fsdecode(file.read()).splitlines()
        except OSError:
            names = []  # Python then compiles, as it does without us.
        paths = (os.path.normpath(os.path.join(listing, os.pardir, name)) for name in names)
        self._indexes = {path: index for path in dict.fromkeys(paths) if (index := _index(path))}

    def find(self, source: bytes) -> bytes:
        """A whole `.pyc` file, or nothing."""
        # As `importlib.util.source_hash`, whose import the program would notice.
        key = _imp.source_hash(int.from_bytes(MAGIC_NUMBER, "little"), source)
        for path, index in self._indexes.items():
            if key in index:
                start, size = index[key]
                with open(path, "rb") as file:
                    file.seek(start)
                    compiled = file.read(size)
                if len(compiled) == size and compiled[8:16] == key:  # It may have been built anew.
                    return compiled
        return b""


def _index(path: str) -> dict[bytes, tuple[int, int]]:
    """Empty if the archive is absent, damaged or for another Python."""
    try:
        with open(path, "rb") as file:
            end = file.seek(-8, os.SEEK_END)
            size, magic = int.from_bytes(file.read(4), "little"), file.read(4)
            file.seek(end - size)
            return dict(marshal.loads(file.read(size))) if magic == MAGIC_NUMBER else {}
    except (OSError, EOFError, TypeError, ValueError):
        return {}
