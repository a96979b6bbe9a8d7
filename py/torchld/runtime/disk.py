"""Reads the file system, and can record which paths were read.

The library search and the checker access the disk through this module. The cache of reports then
knows every path that a report depends on, and can test whether any of them has changed.
"""

from __future__ import annotations

import errno
import os
from stat import S_ISDIR, S_ISLNK, S_ISREG

# The largest file that `read_text` accepts. For comparison, the RECORD of torch has 2 MB.
MAX_TEXT_BYTES = 64 << 20

# While a check is being recorded, this maps each path that was read to its `file_signature` from
# just before the first read. At any other time it is None.
record: dict[str, tuple[int, ...]] | None = None


def file_signature(path: str) -> tuple[int, ...]:
    """Return numbers that change whenever the file, or the symlink that leads to it, changes.

    The first number is the ctime, which no program can set back. It is 0 if the path cannot be
    read.
    """
    try:
        link = os.lstat(path)
        if not S_ISLNK(link.st_mode):
            return link.st_ctime_ns, link.st_dev, link.st_ino, link.st_size, link.st_mtime_ns
        target = os.stat(path)
    except OSError as error:
        return 0, error.errno or 0, os.path.lexists(path)
    changed = max(link.st_ctime_ns, target.st_ctime_ns)
    return changed, link.st_ino, target.st_dev, target.st_ino, target.st_size, target.st_mtime_ns


def track(path: str) -> str:
    """Record that the current check depends on `path`, and return the path unchanged."""
    if record is not None and path not in record:
        record[path] = file_signature(path)
    return path


def stat(path: str) -> os.stat_result:
    return os.stat(track(path))


def exists(path: str) -> bool:
    return os.path.exists(track(path))


def isfile(path: str) -> bool:
    return os.path.isfile(track(path))


def isdir(path: str) -> bool:
    return os.path.isdir(track(path))


def effective_uid() -> int:
    """Return the effective user ID, or 0 on Windows."""
    return os.geteuid() if hasattr(os, "geteuid") else 0


def is_inaccessible(path: str) -> bool:
    """Return whether this user lacks permission to enter one of the folders above `path`."""
    try:
        stat(path)
    except (OSError, ValueError) as error:
        return isinstance(error, PermissionError)
    return False


def absolute(path: str) -> str:
    """Do as `os.path.abspath` does, but never raise.

    If the current directory has been deleted, a relative path becomes one that cannot exist.
    """
    try:
        return os.path.abspath(path)
    except OSError:
        return os.path.join(os.devnull, path)


def realpath(path: str) -> str:
    return os.path.realpath(track(path if os.path.isabs(path) else absolute(path)))


def listdir(folder: str) -> list[str]:
    """Return the sorted names in a folder, or an empty list if the folder cannot be read."""
    try:
        return sorted(os.listdir(track(folder)))
    except OSError:
        return []


def read_text(*parts: str) -> str:
    """Join `parts` into a path, and return the text of that file with Unix line endings.

    Raises OSError if the file is absent, too large, or not a regular file. Reading a pipe or a
    device might never end.
    """
    path = os.path.join(*parts)
    status = stat(path)
    if not S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file")
    if status.st_size > MAX_TEXT_BYTES:
        raise OSError(errno.EFBIG, f"it is over {MAX_TEXT_BYTES >> 20} MiB")
    with open(path, "rb", buffering=0) as file:  # This is twice as fast as a text stream.
        text = file.read().decode(errors="replace").removeprefix("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_text_or_empty(*parts: str) -> str:
    """Do as `read_text` does, but return "" if the file cannot be read."""
    try:
        return read_text(*parts)
    except OSError:
        return ""


def same_file(one: str, other: str) -> bool:
    """Return whether two paths lead to the same file once symlinks are resolved.

    Two hard links count as different files. A library that is loaded through a hard link in one of
    the host's folders would find its own dependencies in that folder.
    """
    if one == other:
        return True
    try:
        first, second = stat(one), stat(other)
    except OSError:
        return realpath(one) == realpath(other)
    if first.st_ino and not os.path.samestat(first, second):
        return False
    if first.st_ino and (first.st_nlink == 1 or S_ISDIR(first.st_mode)):
        return True  # It has no other hard link, so skip `realpath`, which is ten times slower.
    return realpath(one) == realpath(other)


def file_identity(path: str) -> object:
    """Return the key by which the loader tells files apart: their device and inode.

    The loader loads a file only once, however many names the file has. If the inode is unknown, the
    key is the path.
    """
    try:
        status = stat(path)
    except OSError:
        return path
    return (status.st_dev, status.st_ino) if status.st_ino else path
