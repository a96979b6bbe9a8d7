"""Keeps reports, and what was unpacked from an image or from layers, for the next check.

It can change the time that a check takes, and never the verdict. An entry is used only if its
content is as it was written. Without a store, a scratch folder serves.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

MOST_BYTES = 10 << 30
_SECONDS_KEPT = 30 * 24 * 3600
_SECONDS_TO_FILL = 24 * 3600
_BLOCK = 1 << 16
# An entry serves only the code that has chosen what to keep in it.
_WHAT_FILLS_IT = (
    "../formats/*.py",
    "../runtime/formats/*.py",
    "images/*.py",
    "unpacker.py",
    "wheels.py",
)


class Store:
    def __init__(self, cache: Path | None, scratch: Path) -> None:
        self.scratch, self._folder = scratch, scratch
        with contextlib.suppress(OSError):
            if cache:
                (own := cache / "store").mkdir(exist_ok=True)
                self._folder = own if os.access(own, os.W_OK) else scratch
        self.is_kept, self._folder = self._folder != scratch, self._folder.resolve()
        code = (
            file for each in _WHAT_FILLS_IT for file in sorted(Path(__file__).parent.glob(each))
        )
        self._suffix = f"{zlib.crc32(b''.join(map(Path.read_bytes, code))):08x}"
        self._used: dict[Path, int] = {}  # The `_state` of each entry when it was handed out.
        self._has_failed = False
        self._checks: list[Callable[[], bool]] = []  # Whether each entry of `keep` is unchanged.
        self._held = contextlib.ExitStack()

    def find(self, key: str) -> Path | None:
        """None also if its files have since been changed or deleted."""
        entry = self._path(key)
        with contextlib.suppress(OSError):
            state = _state(entry)
            if (entry / "stamp").read_bytes() == self._stamp(entry):
                os.utime(entry)
                self._used[entry] = state
                return entry / "files"
        return None

    def entry(self, key: str, fill: Callable[[Path], object]) -> Path:
        """The folder for a key, filled first if need be. The key must be a safe file name."""
        try:
            return self.find(key) or self._filled(key, fill)
        except Exception as error:
            self._has_failed |= isinstance(error.__cause__ or error, OSError)
            raise

    def has_room_for(self, size: int) -> bool:
        """Whether an entry of this many bytes would outlast the check."""
        return self.is_kept and size <= MOST_BYTES

    @contextlib.contextmanager
    def changing(self, key: str) -> Iterator[Path | None]:
        """Lock an entry that is updated in place until `close`, and give its folder.

        Give None if another check has it. The caller must test what is in the folder before it
        trusts that, and then call `keep`. If the update fails, the entry is deleted.
        """
        entry = self._path(key)
        if not self._lock(entry):
            yield None
            return
        try:
            yield entry
        except Exception as error:
            self._has_failed |= isinstance(error.__cause__ or error, OSError)
            _remove(entry)
            raise

    def keep(
        self, key: str, size: int, is_unchanged: Callable[[], bool], secrets: Sequence[str]
    ) -> None:
        """Note an entry that was updated in place. Its files in `secrets` go at `close`."""
        self._checks.append(is_unchanged)
        for each in secrets:
            self._held.callback(_unlink, each)
        with contextlib.suppress(OSError):
            (self._path(key) / "stamp").write_bytes(b"%d" % size)
            os.utime(self._path(key))

    def close(self) -> None:
        """Free the entries that it has locked, and trim the store."""
        self._held.close()
        self.trim()

    def remove(self, key: str) -> None:
        _remove(self._path(key))

    def is_sound(self) -> bool:
        """Whether it could be written, and nothing that it has handed out has changed since."""
        with contextlib.suppress(OSError):
            is_same = all(_state(entry) == state for entry, state in self._used.items())
            is_same = is_same and all(is_unchanged() for is_unchanged in self._checks)
            return not self.is_kept or (is_same and not self._has_failed)
        return False

    def trim(self) -> None:
        """Delete the entries that were used longest ago, down to the limit."""
        room, now = MOST_BYTES, time.time()
        with contextlib.suppress(OSError):
            entries = self._folder.iterdir() if self.is_kept else ()
            for entry in sorted(entries, key=os.path.getmtime, reverse=True):
                age, is_draft = now - entry.stat().st_mtime, entry.name.startswith("draft-")
                room -= (size := _size(entry))
                is_over = room < 0 and size  # An empty entry says that a layer is up to date.
                if age > _SECONDS_TO_FILL if is_draft else age > _SECONDS_KEPT or is_over:
                    _remove(entry)

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}-{self._suffix}"

    def _lock(self, entry: Path) -> bool:
        """Return whether it has got the lock. The system frees that if this process is killed."""
        if sys.platform == "win32":
            return False
        import fcntl

        try:
            entry.mkdir(exist_ok=True)
            descriptor = os.open(entry, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            self._held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def _filled(self, key: str, fill: Callable[[Path], object]) -> Path:
        entry, draft = self._path(key), self._folder / f"draft-{os.urandom(8).hex()}"
        try:
            (draft / "files").mkdir(parents=True)
            fill(draft / "files")
            (draft / "stamp").write_bytes(self._stamp(draft))
            state = _state(draft)
            if found := self.find(key):  # Another check has just stored the same.
                return found
            _remove(entry)
            draft.rename(entry)
            self._used[entry] = state
        finally:
            _remove(draft)
        return entry / "files"

    def _stamp(self, entry: Path) -> bytes:
        """The room that its files take, and a checksum of their names, modes and content."""
        size = checksum = 0
        for name, path in _files(entry) if self.is_kept else ():
            status = os.lstat(path)
            header = b"%s %d %o" % (os.fsencode(name), status.st_size, status.st_mode & 0o100)
            checksum = zlib.crc32(header, checksum)
            for offset, data in _blocks(path):
                checksum = zlib.crc32(data, zlib.crc32(b"%d" % offset, checksum))
                size += len(data)
        return b"%d %08x" % (size, checksum)


def _remove(folder: Path) -> None:
    if folder.exists():
        import shutil  # A check that only reads the store is the quicker without it.

        shutil.rmtree(folder, ignore_errors=True)


def _unlink(file: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(file)


def _size(entry: Path) -> int:
    try:
        return int((entry / "stamp").read_bytes().split()[0])
    except (OSError, ValueError, IndexError):
        return 0


def _state(entry: Path) -> int:
    """It is quick, and shows a change by any program."""
    files = ((name, os.lstat(path)) for name, path in _files(entry))
    return hash(tuple((name, status.st_size, status.st_mtime_ns) for name, status in files))


def _files(entry: Path) -> list[tuple[str, str]]:
    """The name in the entry and the path of each file and link."""
    top = str(entry / "files")
    paths = [
        os.path.join(folder, name)
        for folder, folders, names in os.walk(top)
        for name in (*names, *(x for x in folders if os.path.islink(os.path.join(folder, x))))
    ]
    return [(path[len(top) :], path) for path in sorted(paths)]


def _blocks(path: str) -> Iterator[tuple[int, bytes]]:
    """Those that are not all zeros, with their offsets. A library's copy is mostly holes."""
    if os.path.islink(path):
        yield 0, os.fsencode(os.readlink(path))
        return
    with open(path, "rb", buffering=0) as file:
        offset = 0
        while data := file.read(_BLOCK):
            is_hole = data == bytes(len(data))
            yield from () if is_hole else [(offset, data)]
            offset += _BLOCK
            if is_hole and hasattr(os, "SEEK_DATA"):
                try:
                    offset = file.seek(file.seek(offset, os.SEEK_DATA) // _BLOCK * _BLOCK)
                except OSError:  # Only holes are left.
                    return
