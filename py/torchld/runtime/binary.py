"""What the readers of ELF and PE files share: their result, and bounded access to a file."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

# Far above any real file. They bound the work that a damaged one can cause.
MAX_NEEDS = 4096
_MAX_STRING_BYTES = 1 << 20
_MAX_TEXT_BYTES = 64 << 20  # All the strings that are read from one file.


class Unloadable(ValueError):
    """No loader would take the file. The message says why."""


class Machine(NamedTuple):
    bits: int
    byte_order: str
    number: int
    is_windows: bool = False


class Header(NamedTuple):
    """The names of DLLs are in lower case, since Windows ignores case."""

    machine: Machine
    soname: str | None  # The name that it answers to once it is loaded.
    needed: tuple[str, ...]
    is_program: bool
    rpath: tuple[str, ...] = ()  # Empty if there is a RUNPATH, since glibc then ignores it.
    runpath: tuple[str, ...] = ()
    executable_stack: bool = False
    delayed: tuple[str, ...] = ()  # DLLs that are loaded at the first call into them.


class File:
    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream, self.size = stream, size
        self._text_left = _MAX_TEXT_BYTES

    def read(self, offset: int, size: int) -> bytes:
        if size < 0 or offset + size > self.size:
            raise Unloadable("it is cut short")
        self._stream.seek(offset)
        data = self._stream.read(size)
        if len(data) < size:
            raise Unloadable("it is cut short")
        return data

    def starts_with(self, magic: bytes) -> bool:
        return self.read(0, min(len(magic), self.size)) == magic

    def string(self, offset: int) -> bytes:
        for size in (256, 4096, _MAX_STRING_BYTES):
            text, end, _ = self.read(offset, min(size, self.size - offset)).partition(b"\0")
            if end and len(text) <= self._text_left:
                self._text_left -= len(text)
                return text
        raise Unloadable("its names are damaged")


@contextmanager
def opened(path: str) -> Iterator[File]:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise Unloadable("it is not a regular file")
        if not status.st_size:
            raise Unloadable("it is empty")
        with open(path, "rb") as stream:
            yield File(stream, status.st_size)
    except OSError as error:
        raise Unloadable(f"it cannot be read ({error.strerror})") from error
