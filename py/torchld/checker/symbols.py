"""Reads the dynamic symbols of an ELF file.

pyelftools finds the tables and reads the versions. The symbols themselves are decoded in bulk:
an object apiece would take seconds for one of torch's libraries.
"""

from __future__ import annotations

import struct
import sys
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from torchld.runtime.binary import Unloadable

_STB_LOCAL, _STB_GLOBAL = 0, 1
_VER_FLG_WEAK = 2
_VERSION_INDEX = 0x7FFF
_TABLES = ("SHT_DYNSYM", "SHT_DYNAMIC", "SHT_GNU_versym", "SHT_GNU_verneed", "SHT_GNU_verdef")


class Version(NamedTuple):
    library: str
    name: str


class Reference(NamedTuple):
    """A symbol that a file must get from another."""

    name: bytes
    version: Version | None


class Symbols:
    def __init__(self, path: str) -> None:
        """Raises `Unloadable` if the tables are damaged."""
        self.is_known = False  # A file may lack the section headers that lead to the tables.
        self.needed_versions: Mapping[int, Version] = {}
        self.defined_versions: Mapping[int, str] = {}
        self._strings = self._bindings = b""
        self._offsets = self._sections = self._versions = array("I")
        with _open(path) as elf:
            tables = {kind: next(elf.iter_sections(kind), None) for kind in _TABLES}
            if (table := tables["SHT_DYNSYM"]) is not None:
                self._read_symbols(elf, table, tables["SHT_GNU_versym"])
                self._read_versions(tables["SHT_GNU_verneed"], tables["SHT_GNU_verdef"])
                self.is_known = True

    @cached_property
    def references(self) -> list[Reference]:
        """The undefined symbols that are not weak."""
        return [
            Reference(self._name(self._offsets[i]), self.needed_versions.get(self._version(i)))
            for i, section in enumerate(self._sections)
            if not section and self._bindings[i] >> 4 == _STB_GLOBAL
        ]

    @cached_property
    def definitions(self) -> frozenset[bytes]:
        strings, find = self._strings, self._strings.find
        return frozenset(
            strings[offset : find(0, offset)]
            for offset, section, binding in zip(self._offsets, self._sections, self._bindings)
            if section and binding >> 4 != _STB_LOCAL
        )

    def offers(self, reference: Reference) -> bool:
        if reference.name not in self.definitions:
            return False
        if reference.version is None or not self.defined_versions:
            return True
        versions = self._versions_by_name[reference.name]
        return None in versions or reference.version.name in versions

    def mentions(self, name: str) -> bool:
        """Whether the name is among the strings, which is quicker to tell than `offers`."""
        return name.encode(errors="surrogateescape") + b"\0" in self._strings

    @cached_property
    def _versions_by_name(self) -> dict[bytes, list[str | None]]:
        versions: dict[bytes, list[str | None]] = {}
        for i, section in enumerate(self._sections):
            if section:
                version = self.defined_versions.get(self._version(i))
                versions.setdefault(self._name(self._offsets[i]), []).append(version)
        return versions

    def _name(self, offset: int) -> bytes:
        return self._strings[offset : self._strings.find(0, offset)]

    def _version(self, symbol: int) -> int:
        return self._versions[symbol] & _VERSION_INDEX if symbol < len(self._versions) else 0

    def _read_symbols(self, elf: Any, table: Any, versions: Any) -> None:
        size, binding_at, section_at = (24, 4, 6) if elf.elfclass == 64 else (16, 12, 14)
        data = _data(elf, table)
        data = data[: len(data) // size * size]
        self._strings = _data(elf, table.stringtable)
        self._offsets = _integers(elf, "I", data)[:: size // 4]
        self._sections = _integers(elf, "H", data)[section_at // 2 :: size // 2]
        self._bindings = data[binding_at::size]
        if versions is not None:
            self._versions = _integers(elf, "H", _data(elf, versions))

    def _read_versions(self, needed: Any, defined: Any) -> None:
        if needed is not None:
            self.needed_versions = {
                entry["vna_other"] & _VERSION_INDEX: Version(library.name, entry.name)
                for library, entries in _bounded(needed)
                for entry in entries
                if not entry["vna_flags"] & _VER_FLG_WEAK
            }
        if defined is not None:
            self.defined_versions = {
                version["vd_ndx"]: next(names).name
                for version, names in _bounded(defined)
                if version["vd_ndx"] > 1  # The first is the file itself.
            }


def ranges_read(path: str) -> list[tuple[int, int]]:
    """The parts of a file, as (start, size), that `Symbols` and the runtime's reader look at."""
    try:
        with _open(path) as elf:
            sections = [s for kind in _TABLES for s in elf.iter_sections(kind)]
            if not sections:
                return []
            sections += [elf.get_section(section["sh_link"]) for section in sections]
            sections.append(elf.get_section(elf.get_shstrndx()))
            sections += [*elf.iter_sections("SHT_GNU_HASH"), *elf.iter_sections("SHT_HASH")]
            return [
                (0, elf["e_ehsize"]),
                (elf["e_phoff"], elf["e_phentsize"] * elf["e_phnum"]),
                (elf["e_shoff"], elf["e_shentsize"] * elf.num_sections()),
                *{(s["sh_offset"], min(s["sh_size"], elf.stream_len)) for s in sections},
            ]
    except Unloadable:
        return []


@contextmanager
def _open(path: str) -> Iterator[Any]:
    try:
        with open(path, "rb") as file:
            yield ELFFile(file)
    except (ELFError, OSError, ValueError, OverflowError, struct.error, StopIteration) as error:
        raise Unloadable(f"its symbol tables are damaged ({error})") from error
    except (AssertionError, AttributeError, RecursionError, TypeError) as error:
        # pyelftools trusts the links between sections.
        raise Unloadable("its section headers are damaged") from error


def _data(elf: Any, section: Any) -> bytes:
    if section["sh_offset"] + section["sh_size"] > elf.stream_len:
        raise ValueError(f"{section.name} runs past the end of the file")
    elf.stream.seek(section["sh_offset"])
    return bytes(elf.stream.read(section["sh_size"]))


def _integers(elf: Any, code: str, data: bytes) -> array[int]:
    values = array(code, data)
    if elf.little_endian != (sys.byteorder == "little"):
        values.byteswap()
    return values


def _bounded(section: Any) -> Any:
    if section.num_versions() > _VERSION_INDEX:
        raise ValueError(f"{section.name} claims {section.num_versions()} entries")
    return section.iter_versions()
