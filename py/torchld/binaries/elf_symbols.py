"""Reads the dynamic symbols of an ELF file, and their versions, where glibc reads them.

It builds on the header reader, and decodes each table in bulk. pyelftools took longer to find
the tables of a torch stack than `ldd -r` takes to link it.
"""

from __future__ import annotations

import os
import sys
from array import array
from collections.abc import Iterator
from functools import cached_property
from itertools import compress
from operator import not_
from typing import NamedTuple

from torchld.binaries import elf
from torchld.binaries.file import MAX_SYMBOLS, File, Unloadable

_DT_HASH, _DT_SYMTAB, _DT_PLTREL, _DT_GNU_HASH = 4, 6, 20, 0x6FFFFEF5
# For each table of relocations, the tags of its address, its size, and its number of relative ones.
_RELA, _REL, _PLT = (7, 8, 0x6FFFFFF9), (17, 18, 0x6FFFFFFA), (23, 2, -1)
_DT_FLAGS, _DF_BIND_NOW, _DT_FLAGS_1, _DF_1_NOW = 30, 8, 0x6FFFFFFB, 1
_DT_VERSYM, _DT_VERDEF, _DT_VERNEED = 0x6FFFFFF0, 0x6FFFFFFC, 0x6FFFFFFE
_EM_S390 = 22  # Its old-style hash table has words of 64 bits.
_STB_LOCAL, _STB_GLOBAL = 0, 1
_VER_FLG_WEAK = 2
_VERSION_INDEX, _VERSION_HIDDEN = 0x7FFF, 0x8000
_BATCH = 256
_STRIDE = 1 << 19  # No name is that long.
_FIRST_VERSION = 2  # Lower indices mean that a symbol has none.


class Version(NamedTuple):
    library: str
    name: str


class Reference(NamedTuple):
    """A symbol that a file must get from another."""

    name: bytes
    version: Version | None


class Symbols:
    def __init__(self, file: File) -> None:
        """Raises `Unloadable` if the tables are damaged."""
        image = elf.Image(file)
        count = _count(image) if image.tag(_DT_SYMTAB) else 0
        if count > MAX_SYMBOLS:
            raise Unloadable(f"it has more than {MAX_SYMBOLS} symbols")
        size, info_at, section_at = (24, 4, 6) if image.is_wide else (16, 12, 14)
        table = image.data(image.tag(_DT_SYMTAB), count * size)
        self._strings = image.data(image.tag(elf.DT_STRTAB), image.tag(elf.DT_STRSZ)) + b"\0"
        self._offsets = _integers(image, "I", table)[:: size // 4]
        self._sections = _integers(image, "H", table)[section_at // 2 :: size // 2]
        self._infos = table[info_at::size]
        versions = image.data(image.tag(_DT_VERSYM), 2 * count) if image.tag(_DT_VERSYM) else None
        self._versions = _integers(image, "H", versions or bytes(2 * count))
        if count and max(self._offsets) >= len(self._strings):
            raise Unloadable("its symbol table is damaged")
        self._text_left = file.text_left
        self.needed_versions = dict(self._needed_versions(image))
        self.defined_versions = dict(self._defined_versions(image))
        self._names = self._all_names()
        del self._strings, self._offsets
        self._counts: dict[bytes, int] = {}
        binds_now = image.tag(_DT_FLAGS) & _DF_BIND_NOW or image.tag(_DT_FLAGS_1) & _DF_1_NOW
        self._bound_at_load = iter(range(count)) if binds_now else _relocated(image, _RELA, _REL)
        self._relocations = _relocated(image, _RELA, _REL, _PLT)

    @cached_property
    def bound_at_load(self) -> frozenset[bytes]:
        """The names that even lazy binding cannot put off until a call."""
        return frozenset(self._names[i] for i in self._bound_at_load if i < len(self._names))

    @cached_property
    def references(self) -> list[Reference]:
        """The undefined symbols that are not weak."""
        needed = self.needed_versions
        return [
            Reference(name, needed.get(version & _VERSION_INDEX))
            for name, version, info, _ in compress(self._rows(), map(not_, self._sections))
            if info >> 4 == _STB_GLOBAL
        ]

    @cached_property
    def definitions(self) -> frozenset[bytes]:
        """The names that a reference with no version can get."""
        if not self.defined_versions and min(compress(self._infos, self._sections), default=0) >> 4:
            return frozenset(compress(self._names, self._sections))  # The usual case, in bulk.
        return frozenset(
            name
            for name, version, info, section in self._rows()
            if section and info >> 4 != _STB_LOCAL and version <= _VERSION_HIDDEN | _FIRST_VERSION
        )

    @cached_property
    def interposable(self) -> list[Reference]:
        """Its own strong definitions that it looks up, so that a global one takes their place."""
        rows, tags = list(self._rows()), self.defined_versions
        looked_up = (rows[i] for i in sorted(set(self._relocations)) if i < len(rows))
        return [
            Reference(
                name, Version("", tag) if (tag := tags.get(version & _VERSION_INDEX)) else None
            )
            for name, version, info, section in looked_up
            if section and info >> 4 == _STB_GLOBAL
        ]

    def lacking(self, references: list[Reference]) -> list[Reference]:
        """Those of the references that this file does not meet."""
        names = self.definitions
        if not self.defined_versions:
            return [each for each in references if each.name not in names]
        tagged = self._tagged_definitions
        return [
            each
            for each in references
            if not (
                (each.name, each.version.name) in tagged or (each.name, None) in tagged
                if each.version
                else each.name in names
            )
        ]

    def count_starting(self, start: bytes) -> int:
        """How many of its definitions start like that."""
        if start not in self._counts:
            self._counts[start] = sum(name.startswith(start) for name in self.definitions)
        return self._counts[start]

    def mentions(self, name: str) -> bool:
        """Whether it defines or needs a symbol of this name."""
        return os.fsencode(name) in self._names

    @cached_property
    def _tagged_definitions(self) -> frozenset[tuple[bytes, str | None]]:
        return frozenset(
            (name, self.defined_versions.get(version & _VERSION_INDEX))
            for name, version, info, section in self._rows()
            if section and info >> 4 != _STB_LOCAL
        )

    def _rows(self) -> Iterator[tuple[bytes, int, int, int]]:
        return zip(self._names, self._versions, self._infos, self._sections)

    def _all_names(self) -> list[bytes]:
        strings, find = self._strings, self._strings.find
        if any(find(0, at, at + _STRIDE) < 0 for at in range(0, len(strings), _STRIDE)):
            raise Unloadable("its names are damaged")
        names: list[bytes] = []
        # In batches, because names may overlap and so take far more room than the file does.
        for start in range(0, len(self._offsets), _BATCH):
            batch = [strings[at : find(0, at)] for at in self._offsets[start : start + _BATCH]]
            self._spend(sum(map(len, batch)))
            names += batch
        return names

    def _text(self, offset: int) -> str:
        text = self._strings[offset : self._strings.find(0, offset)]
        self._spend(len(text))
        return os.fsdecode(text)

    def _spend(self, size: int) -> None:
        self._text_left -= size
        if self._text_left < 0:
            raise Unloadable("its names are damaged")

    def _needed_versions(self, image: elf.Image) -> Iterator[tuple[int, Version]]:
        room = iter(range(_VERSION_INDEX))
        for at, (library, first, _) in _chain(image, image.tag(_DT_VERNEED), "4xIII", room):
            for _, (flags, index, name, _) in _chain(image, at + first, "4xHHII", room):
                if not flags & _VER_FLG_WEAK:
                    yield index & _VERSION_INDEX, Version(self._text(library), self._text(name))

    def _defined_versions(self, image: elf.Image) -> Iterator[tuple[int, str]]:
        room = iter(range(_VERSION_INDEX))
        for at, (index, first, _) in _chain(image, image.tag(_DT_VERDEF), "4xH6xII", room):
            if index >= _FIRST_VERSION:
                yield index, self._text(image.unpack("I", at + first)[0])


def _chain(
    image: elf.Image, address: int, layout: str, room: Iterator[int]
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Records with their addresses. The last field of each is the distance to the next."""
    while address:
        if next(room, None) is None:
            raise Unloadable("its symbol versions are damaged")
        yield address, (record := image.unpack(layout, address))
        address = record[-1] and address + record[-1]


def _count(image: elf.Image) -> int:
    """No tag gives the number of symbols, but the hash table ends where they do."""
    address = image.tag(_DT_GNU_HASH)
    if not address:
        layout = "8xQ" if image.is_wide and image.machine.number == _EM_S390 else "4xI"
        return image.unpack(layout, image.tag(_DT_HASH))[0] if image.tag(_DT_HASH) else 0
    buckets, first, words = image.unpack("III", address)
    address += 16 + words * image.machine.bits // 8
    last = max(_integers(image, "I", image.data(address, 4 * buckets)), default=0)
    if last < first or not last:  # It defines nothing, so only the relocations tell.
        return max(_relocated(image, _RELA, _REL, _PLT), default=0) + 1
    chains = address + 4 * (buckets - first)
    while last <= MAX_SYMBOLS and not image.unpack("I", chains + 4 * last)[0] & 1:
        last += 1
    return last + 1


def _relocated(image: elf.Image, *tables: tuple[int, int, int]) -> Iterator[int]:
    """The symbol of each relocation. The tables are read at once, the result only if it is used."""
    code, width, shift = ("Q", 8, 32) if image.is_wide else ("I", 4, 8)
    infos = array(code)
    for address, size, relative in tables:
        has_addend = _RELA[0] == (image.tag(_DT_PLTREL) if address == _PLT[0] else address)
        step = (2 + has_addend) * width
        skipped = min(image.tag(relative), image.tag(size) // step) * step
        data = image.data(image.tag(address) + skipped, image.tag(size) // step * step - skipped)
        infos += _integers(image, code, data)[1 :: 2 + has_addend]
    return (info >> shift for info in infos)


def _integers(image: elf.Image, code: str, data: bytes) -> array[int]:
    values = array(code, data)
    if (image.machine.byte_order == "<") != (sys.byteorder == "little"):
        values.byteswap()
    return values
