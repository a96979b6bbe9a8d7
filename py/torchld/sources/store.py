"""Keeps reports, and what was unpacked from an image or from layers, for the next check.

The store can change how long a check takes, but never its verdict. An entry is used only if its
content is still as it was written. Where there is no cache folder, a scratch folder takes its
place.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

MAX_BYTES = 10 << 30
_MAX_UNUSED_SECONDS = 30 * 24 * 3600
_MAX_DRAFT_SECONDS = 24 * 3600
_BLOCK_BYTES = 1 << 16
# This code decides what an entry holds. Its checksum is part of each entry's name, so an entry is
# never used by another version of the code.
_CODE_THAT_FILLS_ENTRIES = (
    "../formats/*.py",
    "../runtime/formats/*.py",
    "images/*.py",
    "unpacker.py",
    "wheels.py",
)


class Store:
    """A cache of folders by key, which several checks can use at the same time.

    An entry is a folder with its content in `files`, and a file `stamp` that has the size and
    usually a checksum of that content.
    """

    def __init__(self, cache: Path | None, scratch: Path) -> None:
        self.scratch = scratch
        folder = scratch
        if cache:
            with contextlib.suppress(OSError):
                (cache / "store").mkdir(exist_ok=True)
                if os.access(cache / "store", os.W_OK):
                    folder = cache / "store"
        self.is_persistent = folder != scratch  # Whether the entries outlast this check.
        self._folder = folder.resolve()
        here = Path(__file__).parent
        code = (file for pattern in _CODE_THAT_FILLS_ENTRIES for file in sorted(here.glob(pattern)))
        self._code_checksum = f"{zlib.crc32(b''.join(map(Path.read_bytes, code))):08x}"
        self._used: dict[Path, int] = {}  # The `_quick_state` of each entry when it was handed out.
        self._has_failed = False  # Whether writing an entry has met an error of the file system.
        # For each entry that was updated in place, a function that says if it is still unchanged.
        self._checks: list[Callable[[], bool]] = []
        self._on_close = contextlib.ExitStack()

    def find(self, key: str) -> Path | None:
        """Return an entry's content, or None if it is absent or has changed since it was made."""
        entry = self._entry_path(key)
        with contextlib.suppress(OSError):
            state = _quick_state(entry)
            if (entry / "stamp").read_bytes() == self._compute_stamp(entry):
                os.utime(entry)
                self._used[entry] = state
                return entry / "files"
        return None

    def find_or_create(self, key: str, fill: Callable[[Path], object]) -> Path:
        """Return the folder for a key. If there is none yet, call `fill` on a new, empty one.

        The key must be safe as a file name.
        """
        try:
            return self.find(key) or self._create(key, fill)
        except Exception as error:
            self._note_failure(error)
            raise

    def has_room_for(self, size: int) -> bool:
        """Return whether an entry of this many bytes would outlast the check."""
        return self.is_persistent and size <= MAX_BYTES

    @contextlib.contextmanager
    def update_in_place(self, key: str) -> Iterator[Path | None]:
        """Give the folder of an entry to update in place, and lock it until the store is closed.

        Give None if another check holds the lock. The caller must verify the folder's content
        before it trusts that content, and must call `finish_update` afterwards. If the update
        fails, the entry is deleted.
        """
        entry = self._entry_path(key)
        if not self._try_lock(entry):
            yield None
            return
        try:
            yield entry
        except Exception as error:
            self._note_failure(error)
            _remove(entry)
            raise

    def finish_update(
        self, key: str, size: int, is_unchanged: Callable[[], bool], secrets: Sequence[str]
    ) -> None:
        """Record an entry of `size` bytes that was updated in place.

        `is_unchanged` says whether the entry is still as the update left it, and `was_reliable`
        calls it later. The files in `secrets` are deleted when the store is closed.
        """
        self._checks.append(is_unchanged)
        for secret in secrets:
            self._on_close.callback(_unlink, secret)
        with contextlib.suppress(OSError):
            (self._entry_path(key) / "stamp").write_bytes(b"%d" % size)
            os.utime(self._entry_path(key))

    def close(self) -> None:
        """Release the locks, delete the secrets, and trim the store."""
        self._on_close.close()
        self.trim()

    def remove(self, key: str) -> None:
        """Delete the entry for a key, if there is one."""
        _remove(self._entry_path(key))

    def was_reliable(self) -> bool:
        """Return whether the store could be written, and nothing that it gave out has changed.

        If not, the result of the check cannot be trusted.
        """
        with contextlib.suppress(OSError):
            is_same = all(_quick_state(entry) == state for entry, state in self._used.items())
            is_same = is_same and all(is_unchanged() for is_unchanged in self._checks)
            return not self.is_persistent or (is_same and not self._has_failed)
        return False

    def trim(self) -> None:
        """Delete stale entries, and then the least recently used ones down to the size limit."""
        if not self.is_persistent:
            return
        bytes_left = MAX_BYTES
        now = time.time()
        with contextlib.suppress(OSError):
            for entry in sorted(self._folder.iterdir(), key=os.path.getmtime, reverse=True):
                age = now - entry.stat().st_mtime
                size = _recorded_size(entry)
                bytes_left -= size
                if entry.name.startswith("draft-"):  # Another check may still be filling it.
                    should_remove = age > _MAX_DRAFT_SECONDS
                else:
                    # Deleting an empty entry would free no room. `torchld layers` uses such
                    # entries to record that a layer is up to date.
                    should_remove = age > _MAX_UNUSED_SECONDS or (bytes_left < 0 and size > 0)
                if should_remove:
                    _remove(entry)

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error.__cause__ or error, OSError):
            self._has_failed = True

    def _entry_path(self, key: str) -> Path:
        return self._folder / f"{key}-{self._code_checksum}"

    def _try_lock(self, entry: Path) -> bool:
        """Lock an entry if it is free. The system releases the lock if this process is killed."""
        if sys.platform == "win32":
            return False
        import fcntl

        try:
            entry.mkdir(exist_ok=True)
            descriptor = os.open(entry, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            self._on_close.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def _create(self, key: str, fill: Callable[[Path], object]) -> Path:
        """Fill a draft folder, and rename it into place so that no check sees it half written."""
        entry = self._entry_path(key)
        draft = self._folder / f"draft-{os.urandom(8).hex()}"
        try:
            (draft / "files").mkdir(parents=True)
            fill(draft / "files")
            (draft / "stamp").write_bytes(self._compute_stamp(draft))
            state = _quick_state(draft)
            if found := self.find(key):  # Another check has just stored the same.
                return found
            _remove(entry)
            draft.rename(entry)
            self._used[entry] = state
        finally:
            _remove(draft)
        return entry / "files"

    def _compute_stamp(self, entry: Path) -> bytes:
        """Return the size of an entry's data, and a checksum of its names, modes and content."""
        size = 0
        checksum = 0
        # Nothing in a scratch folder is used by a later check, so it is not worth reading.
        files = _list_files(entry) if self.is_persistent else []
        for name, path in files:
            status = os.lstat(path)
            header = b"%s %d %o" % (os.fsencode(name), status.st_size, status.st_mode & 0o100)
            checksum = zlib.crc32(header, checksum)
            for offset, data in _read_nonzero_blocks(path):
                checksum = zlib.crc32(data, zlib.crc32(b"%d" % offset, checksum))
                size += len(data)
        return b"%d %08x" % (size, checksum)


def _remove(folder: Path) -> None:
    if folder.exists():
        import shutil  # Imported here, because a check that only reads the store needs none of it.

        shutil.rmtree(folder, ignore_errors=True)


def _unlink(file: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(file)


def _recorded_size(entry: Path) -> int:
    """Return the size in an entry's stamp, or 0 if it has no readable stamp."""
    try:
        return int((entry / "stamp").read_bytes().split()[0])
    except (OSError, ValueError, IndexError):
        return 0


def _quick_state(entry: Path) -> int:
    """Return a hash of an entry's file names, sizes and times, which shows any later change."""
    files = ((name, os.lstat(path)) for name, path in _list_files(entry))
    return hash(tuple((name, status.st_size, status.st_mtime_ns) for name, status in files))


def _list_files(entry: Path) -> list[tuple[str, str]]:
    """Return the name within the entry and the full path of each file and link, in sorted order."""
    top = str(entry / "files")
    paths = []
    for folder, subfolders, names in os.walk(top):
        paths += [os.path.join(folder, name) for name in names]
        paths += filter(os.path.islink, (os.path.join(folder, name) for name in subfolders))
    return [(path[len(top) :], path) for path in sorted(paths)]


def _read_nonzero_blocks(path: str) -> Iterator[tuple[int, bytes]]:
    """Yield each block of a file that is not all zeros, with its offset.

    The sparse copy of a library is mostly holes, which are skipped. For a link, yield its target.
    """
    if os.path.islink(path):
        yield 0, os.fsencode(os.readlink(path))
        return
    with open(path, "rb", buffering=0) as file:
        offset = 0
        while data := file.read(_BLOCK_BYTES):
            is_hole = data == bytes(len(data))
            if not is_hole:
                yield offset, data
            offset += _BLOCK_BYTES
            if is_hole and hasattr(os, "SEEK_DATA"):
                try:
                    offset = file.seek(
                        file.seek(offset, os.SEEK_DATA) // _BLOCK_BYTES * _BLOCK_BYTES
                    )
                except OSError:  # Only holes are left.
                    return
