"""Reads a file's read-only data, which holds the texts that its code uses."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchld.formats import sections
from torchld.runtime.formats.file import File

_MAX_BYTES = 32 << 20  # A larger section holds GPU code or tables, and would slow down each check.
_PIECE, _OVERLAP = 1 << 18, 256
_LONGEST_NAME = 80
_SONAME = re.compile(rb"[\0/](lib[\w+-]+\.so(?:\.\d+)+)\0$")
_DLL = re.compile(rb"\0([\w+-]+\.dll)\0$")


def pieces(file: File) -> Iterator[bytes]:
    """They overlap, so each short text is whole in one. Raises `Unloadable`."""
    offset, size = sections.find(file, in_elf=b".rodata", in_pe=b".rdata")
    for start in range(0, size if size <= _MAX_BYTES else 0, _PIECE):
        yield file.read(offset + start, min(_PIECE + _OVERLAP, size - start))


def are_too_many(file: File) -> bool:
    """Then `pieces` gives none."""
    return sections.find(file, in_elf=b".rodata", in_pe=b".rdata")[1] > _MAX_BYTES


def library_names(data: bytes, *, of_dlls: bool) -> Iterator[str]:
    """The texts that are a DLL's name, or else a soname with a version."""
    suffix, name = (rb"\.dll\0", _DLL) if of_dlls else (rb"\.so\.[\d.]{1,16}\0", _SONAME)
    for end in re.finditer(suffix, data):
        before = b"\0" + data[max(end.start() - _LONGEST_NAME, 0) : end.end()]
        if match := name.search(before):
            yield match[1].decode()
