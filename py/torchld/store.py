"""Keeps what a check has unpacked from an image or a lock, for the next check.

The store is never needed. Without one, or if it cannot be written, a scratch folder serves.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path

_SECONDS_KEPT = 30 * 24 * 3600
# An entry serves only the code that has chosen what to keep in it.
_WHAT_FILLS_IT = ("binaries/*.py", "images/*.py", "inputs/wheels.py")


class Store:
    def __init__(self, cache: Path | None, scratch: Path) -> None:
        self.scratch, self._folder = scratch, scratch
        with contextlib.suppress(OSError):
            if cache:
                (cache / "unpacked").mkdir(exist_ok=True)
                self._folder = (
                    cache / "unpacked" if os.access(cache / "unpacked", os.W_OK) else scratch
                )
        self._folder = self._folder.resolve()
        code = (
            file for each in _WHAT_FILLS_IT for file in sorted(Path(__file__).parent.glob(each))
        )
        self._suffix = f"{zlib.crc32(b''.join(map(Path.read_bytes, code))):08x}"

    def find(self, key: str) -> Path | None:
        """None also if some of its files have since been deleted or cut short."""
        entry = self._folder / f"{key}-{self._suffix}"
        with contextlib.suppress(OSError):
            if (entry / "stamp").read_bytes() == _stamp(entry / "files"):
                os.utime(entry)
                return entry / "files"
        return None

    def entry(self, key: str, fill: Callable[[Path], object]) -> Path:
        """The folder for a key, filled first if need be. The key must be a safe file name."""
        if found := self.find(key):
            return found
        entry = self._folder / f"{key}-{self._suffix}"
        draft = Path(tempfile.mkdtemp(prefix="draft-", dir=self._folder))
        try:
            (draft / "files").mkdir()
            fill(draft / "files")
            (draft / "stamp").write_bytes(_stamp(draft / "files"))
            if entry.exists() and not self.find(key):
                shutil.rmtree(entry, ignore_errors=True)
            try:
                draft.rename(entry)
            except OSError:
                if not self.find(key):  # Otherwise another check has just stored the same.
                    raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        self._evict()
        return entry / "files"

    def _evict(self) -> None:
        for entry in self._folder.iterdir():
            with contextlib.suppress(OSError):
                if entry.stat().st_mtime < time.time() - _SECONDS_KEPT:
                    shutil.rmtree(entry)


def _stamp(top: Path) -> bytes:
    paths = (os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names)
    sizes = [os.lstat(path).st_size for path in paths]
    return b"%d files, %d bytes" % (len(sizes), sum(sizes))
