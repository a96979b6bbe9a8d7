"""Finds a section of an ELF or PE file by its name.

A loader never needs the names of sections, so the launcher's readers mostly ignore them.
"""

from __future__ import annotations

import struct

from torchld.runtime.formats import elf, pe
from torchld.runtime.formats.file import MAX_SECTIONS, BinaryFile


def find(file: BinaryFile, *, in_elf: bytes, in_pe: bytes) -> tuple[int, int]:
    """Return the offset and size of a section, or `(0, 0)` if the file has no such section.

    `in_elf` and `in_pe` are the section's names in the two formats. Raise `Unloadable` if the file
    is damaged.
    """
    if file.starts_with(b"MZ"):
        places = pe.PeImage(file).sections_named(in_pe)
    else:
        places = _find_elf_sections(file, in_elf + b"\0")
    return next(iter(places), (0, 0))


def _find_elf_sections(file: BinaryFile, name: bytes) -> list[tuple[int, int]]:
    """Return the offset and size of each section with this name, which ends in a zero byte."""
    bits, order = elf.read_encoding(file)
    header = struct.Struct(order + ("40xQ10xHHH" if bits == 64 else "32xI10xHHH"))
    row = struct.Struct(order + ("I20xQQ24x" if bits == 64 else "I12xII16x"))
    start, size, count, names_index = header.unpack(file.read(0, header.size))
    if size != row.size or not names_index < count <= MAX_SECTIONS:
        return []
    rows = list(row.iter_unpack(file.read(start, count * size)))
    names = file.read(*rows[names_index][1:])
    return [
        (offset, size) for name_offset, offset, size in rows if names.startswith(name, name_offset)
    ]
