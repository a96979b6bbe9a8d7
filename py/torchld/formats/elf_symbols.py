"""Reads the dynamic symbols of an ELF file and their versions, from the tables that glibc uses.

It builds on the launcher's header reader, and decodes each table in bulk. pyelftools is too slow
for this: it takes longer to find the tables of a torch stack than `ldd -r` takes to link it.
"""

from __future__ import annotations

import os
import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, compress, repeat, starmap
from operator import itemgetter
from typing import NamedTuple

from torchld.formats.elf_hash import HashTable, unpack_integers
from torchld.runtime.formats import elf
from torchld.runtime.formats.file import MAX_SYMBOLS, BinaryFile, Unloadable

# These constants have the names that `elf.h` gives them.
_DT_HASH = 4
_DT_SYMTAB = 6
_DT_PLTREL = 20
_DT_FLAGS = 30
_DT_GNU_HASH = 0x6FFFFEF5
_DT_VERSYM = 0x6FFFFFF0
_DT_FLAGS_1 = 0x6FFFFFFB
_DT_VERDEF = 0x6FFFFFFC
_DT_VERNEED = 0x6FFFFFFE
_DF_BIND_NOW = 8
_DF_1_NOW = 1
_EM_S390 = 22  # On this machine, the old-style hash table has words of 64 bits.
_STB_LOCAL = 0
_STB_GLOBAL = 1
_VER_FLG_WEAK = 2

# Each table of relocations has three dynamic tags: for its address, for its size, and for the
# number of relative relocations at its start. The PLT's table has no tag for the last.
_RELA = (7, 8, 0x6FFFFFF9)
_REL = (17, 18, 0x6FFFFFFA)
_PLT = (23, 2, -1)

# The two parts of a symbol's entry in the table of versions.
_VERSION_INDEX = 0x7FFF
_VERSION_HIDDEN = 0x8000
_FIRST_VERSION = 2  # A lower index means that the symbol has no version.

_ZEROS = re.compile(rb"\0+")
_BATCH_SIZE = 256
_MAX_NAME_BYTES = 1 << 19


class Version(NamedTuple):
    """A symbol version, such as `GLIBC_2.34`, and the library that is expected to define it."""

    library: str
    name: str


class Reference(NamedTuple):
    """A symbol that a file must get from another."""

    name: bytes
    version: Version | None


class Symbols:
    """The dynamic symbols of one ELF file: those that it defines, and those that it needs."""

    def __init__(self, file: BinaryFile) -> None:
        """Read the file's tables. Raise `Unloadable` if they are damaged."""
        image = elf.ElfImage(file)
        self._hash_table: HashTable | None = None
        count = 0
        if image.tag(_DT_SYMTAB):
            if address := image.tag(_DT_GNU_HASH):
                self._hash_table = HashTable(image, address)
            count = _count_symbols(image, self._hash_table)
        if count > MAX_SYMBOLS:
            raise Unloadable(f"it has more than {MAX_SYMBOLS} symbols")
        # The size of a symbol's entry, and the offsets of `st_info` and `st_shndx` in it.
        size, info_offset, section_offset = (24, 4, 6) if image.is_64_bit else (16, 12, 14)
        table = image.data(image.tag(_DT_SYMTAB), count * size)
        strings = image.data(image.tag(elf.DT_STRTAB), image.tag(elf.DT_STRSZ))
        self._strings = strings if strings.endswith(b"\0") else strings + b"\0"
        # Each field of the symbols is kept as one array, by the index of the symbol.
        self._name_offsets = unpack_integers(image, "I", table)[:: size // 4]
        self._sections = unpack_integers(image, "H", table)[section_offset // 2 :: size // 2]
        self._infos = table[info_offset::size]
        versions = image.data(image.tag(_DT_VERSYM), 2 * count) if image.tag(_DT_VERSYM) else None
        self._versions = unpack_integers(image, "H", versions or bytes(2 * count))
        self._string_bytes_left = file.string_bytes_left
        self.needed_versions = dict(self._read_needed_versions(image))
        self.defined_versions = dict(self._read_defined_versions(image))
        # A block of the string table with no zero byte would hold an absurdly long name.
        for start in range(0, len(self._strings), _MAX_NAME_BYTES):
            if self._strings.find(0, start, start + _MAX_NAME_BYTES) < 0:
                raise Unloadable("its names are damaged")
        # The symbols that the file needs: those that are undefined and not weak.
        self.references = self._read_references(table[section_offset::size])
        # The names for which `_look_up` has searched so far, and the symbols that it has found.
        self._searched_names: set[bytes] = set()
        self._found_indices: dict[bytes, list[int]] = {}
        self._prefix_counts: dict[bytes, int] = {}
        self._binds_now = image.tag(_DT_FLAGS) & _DF_BIND_NOW or image.tag(_DT_FLAGS_1) & _DF_1_NOW
        self._symbol_shift = _symbol_shift(image)
        self._relocations = _read_relocations(image, _RELA, _REL)
        self._call_relocations = _read_relocations(image, _PLT)

    @cached_property
    def bound_at_load(self) -> frozenset[bytes]:
        """The names that the loader resolves as it loads the file, even with lazy binding."""
        indices = (
            range(len(self._infos)) if self._binds_now else self._symbol_indices(self._relocations)
        )
        return frozenset(self._read_names(indices))

    @cached_property
    def definitions(self) -> frozenset[bytes]:
        """Every name with which this file can satisfy a reference that has no version.

        To look up only a few names, `find_unsatisfied` is faster.
        """
        return frozenset(
            self._read_names([i for i in range(len(self._infos)) if self._satisfies(i, None)])
        )

    @cached_property
    def interposable(self) -> list[Reference]:
        """The file's own strong definitions that it also looks up through the loader.

        If a file in the global scope defines the same name, this file gets that definition instead.
        """
        indices = self._symbol_indices(self._relocations + self._call_relocations)
        own = [i for i in indices if self._sections[i] and self._infos[i] >> 4 == _STB_GLOBAL]
        tags = (self.defined_versions.get(self._versions[i] & _VERSION_INDEX) for i in own)
        versions = (Version("", tag) if tag else None for tag in tags)
        return list(map(Reference, self._read_names(own), versions))

    def find_unsatisfied(self, references: list[Reference]) -> list[Reference]:
        """Return those of the references for which this file has no matching definition."""
        found = self._look_up(set(map(itemgetter(0), references)))
        unsatisfied = []
        for reference in references:
            for index in found.get(reference[0], ()):
                if self._satisfies(index, reference[1]):
                    break
            else:
                unsatisfied.append(reference)
        return unsatisfied

    def defines(self, name: bytes) -> bool:
        """Return whether the file satisfies a reference to this name that has no version."""
        return not self.find_unsatisfied([Reference(name, None)])

    def count_with_prefix(self, prefix: bytes) -> int:
        """Estimate how many of the file's definitions have a name that starts with `prefix`.

        It counts the matches in the string table, and subtracts the names that the file needs.
        """
        if prefix not in self._prefix_counts:
            needed = sum(reference.name.startswith(prefix) for reference in self.references)
            self._prefix_counts[prefix] = max(self._strings.count(b"\0" + prefix) - needed, 0)
        return self._prefix_counts[prefix]

    def needs(self, name: bytes) -> bool:
        """Return whether the file must get this symbol from another file."""
        return name in map(itemgetter(0), self.references)

    def _look_up(self, names: set[bytes]) -> Mapping[bytes, list[int]]:
        """Return the indices of symbols by name, for at least those of `names` that glibc finds.

        Many files need the same names, so no name is looked up in the hash table twice.
        """
        if not self._hash_table:  # Old linkers leave it out.
            return self._indices_by_name
        if len(names) > len(self._infos):  # Reading the file's few names is faster than hashing.
            names &= self._indices_by_name.keys()
        names -= self._searched_names
        self._searched_names |= names
        is_name_at = self._strings.startswith
        for name, index in self._hash_table.find_candidates(names):
            if is_name_at(name + b"\0", self._name_offsets[index]):
                self._found_indices.setdefault(name, []).append(index)
        return self._found_indices

    @cached_property
    def _indices_by_name(self) -> dict[bytes, list[int]]:
        """The indices of all defined symbols, by name."""
        defined = list(compress(range(len(self._infos)), self._sections))
        found: dict[bytes, list[int]] = {}
        for index, name in zip(defined, self._read_names(defined)):
            found.setdefault(name, []).append(index)
        return found

    def _satisfies(self, index: int, wanted: Version | None) -> bool:
        """Return whether the symbol at `index` is an exported definition of the wanted version."""
        if not self._sections[index] or self._infos[index] >> 4 == _STB_LOCAL:
            return False
        if wanted is None:
            # A hidden definition, such as `f@OLD` beside `f@@NEW`, satisfies a reference with no
            # version only if it belongs to the first version that the file defines.
            return self._versions[index] <= _VERSION_HIDDEN | _FIRST_VERSION
        tag = self.defined_versions.get(self._versions[index] & _VERSION_INDEX)
        return tag in (None, wanted.name)

    def _read_references(self, section_bytes: bytes) -> list[Reference]:
        """Return the undefined symbols that are not weak.

        `section_bytes` has one byte of each symbol's section index. That index is 0 for an
        undefined symbol, so a search for zero bytes skips most of the other symbols quickly.
        """
        sections = self._sections
        infos = self._infos
        runs = starmap(range, map(re.Match.span, _ZEROS.finditer(section_bytes)))
        candidates = chain.from_iterable(runs)
        strong = [i for i in candidates if infos[i] >> 4 == _STB_GLOBAL and not sections[i]]
        if max(map(self._name_offsets.__getitem__, strong), default=0) >= len(self._strings):
            raise Unloadable("its symbol table is damaged")
        names = self._read_names(strong)
        if len(names) < len(strong):
            raise Unloadable("its names are damaged")
        version_indices = [self._versions[i] & _VERSION_INDEX for i in strong]
        versions = map(self.needed_versions.get, version_indices)
        # This is faster than calling the constructor of `Reference`.
        return list(map(tuple.__new__, repeat(Reference), zip(names, versions)))

    def _symbol_indices(self, relocations: array[int]) -> list[int]:
        """Return the sorted indices of the symbols that these relocations refer to."""
        indices = {info >> self._symbol_shift for info in relocations}
        return sorted(index for index in indices if index < len(self._infos))

    def _read_names(self, indices: Sequence[int]) -> list[bytes]:
        """Return the names of the symbols at these indices.

        In a damaged file, names can overlap so much that their copies would take far more memory
        than the file. The list is then cut short.
        """
        names: list[bytes] = []
        strings = self._strings
        find = strings.find
        bytes_left = self._string_bytes_left
        for start in range(0, len(indices), _BATCH_SIZE):
            offsets = map(self._name_offsets.__getitem__, indices[start : start + _BATCH_SIZE])
            batch = [strings[offset : find(0, offset)] for offset in offsets]
            bytes_left -= sum(map(len, batch))
            if bytes_left < 0:
                break
            names += batch
        return names

    def _read_string(self, offset: int) -> str:
        """Return the string at an offset in the string table, within the file's limit on bytes."""
        text = self._strings[offset : self._strings.find(0, offset)]
        self._string_bytes_left -= len(text)
        if self._string_bytes_left < 0:
            raise Unloadable("its names are damaged")
        return os.fsdecode(text)

    def _read_needed_versions(self, image: elf.ElfImage) -> Iterator[tuple[int, Version]]:
        """Yield each version that the file needs and that is not weak, with its index."""
        budget = iter(range(_VERSION_INDEX))
        for address, (library, first, _) in _read_linked_records(
            image, image.tag(_DT_VERNEED), "4xIII", budget
        ):
            library_name = self._read_string(library)
            for _, (flags, index, name, _) in _read_linked_records(
                image, address + first, "4xHHII", budget
            ):
                if not flags & _VER_FLG_WEAK:
                    yield index & _VERSION_INDEX, Version(library_name, self._read_string(name))

    def _read_defined_versions(self, image: elf.ElfImage) -> Iterator[tuple[int, str]]:
        """Yield the name of each version that the file defines, with its index."""
        budget = iter(range(_VERSION_INDEX))
        for address, (index, first, _) in _read_linked_records(
            image, image.tag(_DT_VERDEF), "4xH6xII", budget
        ):
            if index >= _FIRST_VERSION:
                yield index, self._read_string(image.unpack("I", address + first)[0])


def _read_linked_records(
    image: elf.ElfImage, address: int, layout: str, budget: Iterator[int]
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yield the address and the fields of each record in a linked list.

    The last field of a record is the distance to the next record, or 0 at the end. Each record
    takes one item from `budget`, so that a damaged list cannot run on without end.
    """
    while address:
        if next(budget, None) is None:
            raise Unloadable("its symbol versions are damaged")
        record = image.unpack(layout, address)
        yield address, record
        if not record[-1]:
            return
        address += record[-1]


def _count_symbols(image: elf.ElfImage, hashes: HashTable | None) -> int:
    """Return the number of symbols. No tag gives it, but the hash table ends where they end."""
    if hashes is None:
        layout = "8xQ" if image.is_64_bit and image.machine.number == _EM_S390 else "4xI"
        return image.unpack(layout, image.tag(_DT_HASH))[0] if image.tag(_DT_HASH) else 0
    if hashes.symbol_count:
        return hashes.symbol_count
    # The file defines nothing, so only its relocations show how many symbols it has.
    highest_info = max(_read_relocations(image, _RELA, _REL, _PLT), default=0)
    return (highest_info >> _symbol_shift(image)) + 1


def _symbol_shift(image: elf.ElfImage) -> int:
    """Return how far to shift a relocation's `r_info` right to get the index of its symbol."""
    return 32 if image.is_64_bit else 8


def _read_relocations(image: elf.ElfImage, *tables: tuple[int, int, int]) -> array[int]:
    """Return the `r_info` field of each relocation in these tables.

    The relative relocations at the start of a table name no symbol, and are skipped.
    """
    code, word_size = ("Q", 8) if image.is_64_bit else ("I", 4)
    infos = array(code)
    for address_tag, size_tag, relative_count_tag in tables:
        kind = image.tag(_DT_PLTREL) if address_tag == _PLT[0] else address_tag
        words_per_entry = 3 if kind == _RELA[0] else 2  # The third word is the addend.
        entry_size = words_per_entry * word_size
        count = image.tag(size_tag) // entry_size
        skipped = min(image.tag(relative_count_tag), count)
        start = image.tag(address_tag) + skipped * entry_size
        data = image.data(start, (count - skipped) * entry_size)
        infos += unpack_integers(image, code, data)[1::words_per_entry]
    return infos
