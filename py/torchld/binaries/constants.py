"""Reads a file's read-only data, which holds the texts that its code uses."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

from torchld.binaries import elf, pe
from torchld.binaries.file import MAX_SECTIONS, File

_MAX_BYTES = 32 << 20  # A larger section holds GPU code or tables, and would slow down each check.
_PIECE, _OVERLAP = 1 << 18, 256
_LONGEST_NAME = 80
_SONAME = re.compile(rb"[\0/](lib[\w+-]+\.so(?:\.\d+)+)\0$")
_DLL = re.compile(rb"\0([\w+-]+\.dll)\0$")


def pieces(file: File) -> Iterator[bytes]:
    """They overlap, so each short text is whole in one. Raises `Unloadable`."""
    places = pe.Image(file).sections_named(b".rdata") if file.starts_with(b"MZ") else _rodata(file)
    offset, size = next(iter(places), (0, 0))
    for start in range(0, size if size <= _MAX_BYTES else 0, _PIECE):
        yield file.read(offset + start, min(_PIECE + _OVERLAP, size - start))


def library_names(data: bytes, *, of_dlls: bool) -> Iterator[str]:
    """The texts that are a DLL's name, or else a soname with a version."""
    suffix, name = (rb"\.dll\0", _DLL) if of_dlls else (rb"\.so\.[\d.]{1,16}\0", _SONAME)
    for end in re.finditer(suffix, data):
        before = b"\0" + data[max(end.start() - _LONGEST_NAME, 0) : end.end()]
        if match := name.search(before):
            yield match[1].decode()


def _rodata(file: File) -> list[tuple[int, int]]:
    image = elf.Image(file)
    order = image.machine.byte_order
    header = struct.Struct(order + ("40xQ10xHHH" if image.is_wide else "32xI10xHHH"))
    row = struct.Struct(order + ("I20xQQ24x" if image.is_wide else "I12xII16x"))
    start, size, count, names_at = header.unpack(file.read(0, header.size))
    if size != row.size or not names_at < count <= MAX_SECTIONS:
        return []
    rows = list(row.iter_unpack(file.read(start, count * size)))
    names = file.read(*rows[names_at][1:])
    return [(offset, size) for at, offset, size in rows if names.startswith(b".rodata\0", at)]
