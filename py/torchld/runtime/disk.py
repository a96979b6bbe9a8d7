"""Every look at the disk that a search or a check takes, so that a cache can repeat them all."""

from __future__ import annotations

import errno
import os
from stat import S_ISDIR, S_ISLNK, S_ISREG

MAX_TEXT_BYTES = 64 << 20  # Torch's RECORD has 2 MB.

# While a check is being recorded: each path that was looked at, and its `signature` just before.
record: dict[str, list[int]] | None = None


def signature(path: str) -> list[int]:
    """It starts with the time of the last change, which no program can set back."""
    try:
        link = os.lstat(path)
        target = os.stat(path) if S_ISLNK(link.st_mode) else link
    except OSError as error:
        return [0, error.errno or 0, os.path.lexists(path)]
    changed = max(link.st_ctime_ns, target.st_ctime_ns)
    return [changed, link.st_ino, target.st_dev, target.st_ino, target.st_size, target.st_mtime_ns]


def noted(path: str) -> str:
    if record is not None and path not in record:
        record[path] = signature(path)
    return path


def stat(path: str) -> os.stat_result:
    return os.stat(noted(path))


def exists(path: str) -> bool:
    return os.path.exists(noted(path))


def isfile(path: str) -> bool:
    return os.path.isfile(noted(path))


def isdir(path: str) -> bool:
    return os.path.isdir(noted(path))


def user() -> int:
    return os.geteuid() if hasattr(os, "geteuid") else 0


def is_closed(path: str) -> bool:
    """Whether this user may not look into a folder above it."""
    try:
        stat(path)
    except (OSError, ValueError) as error:
        return isinstance(error, PermissionError)
    return False


def absolute(path: str) -> str:
    """If the current directory has been deleted, a relative path names nothing that exists."""
    try:
        return os.path.abspath(path)
    except OSError:
        return os.path.join(os.devnull, path)


def realpath(path: str) -> str:
    return os.path.realpath(noted(path if os.path.isabs(path) else absolute(path)))


def listdir(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(noted(folder)))
    except OSError:
        return []


def read_text(*parts: str) -> str:
    """Read the text file whose path has these parts.

    Raises OSError if the file is absent, too large, or something that might never end.
    """
    status = stat(path := os.path.join(*parts))
    if not S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file")
    if status.st_size > MAX_TEXT_BYTES:
        raise OSError(errno.EFBIG, f"it is over {MAX_TEXT_BYTES >> 20} MiB")
    with open(path, "rb", buffering=0) as file:  # In half the time that a text stream takes.
        text = file.read().decode(errors="replace").removeprefix("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def text_or_nothing(*parts: str) -> str:
    """Do as `read_text` does, but return an empty text if the file cannot be read."""
    try:
        return read_text(*parts)
    except OSError:
        return ""


def same_file(one: str, other: str) -> bool:
    """Hard links do not count: one in a host's folder would bring that folder's neighbours."""
    if one == other:
        return True
    try:
        first, second = stat(one), stat(other)
    except OSError:
        return realpath(one) == realpath(other)
    if first.st_ino and not os.path.samestat(first, second):
        return False
    has_one_name = first.st_ino and (first.st_nlink == 1 or S_ISDIR(first.st_mode))
    return bool(has_one_name) or realpath(one) == realpath(other)  # That takes ten times as long.


def identity(path: str) -> object:
    """What the loader tells files apart by: it loads one file once, under however many names."""
    try:
        status = stat(path)
    except OSError:
        return path
    return (status.st_dev, status.st_ino) if status.st_ino else path
