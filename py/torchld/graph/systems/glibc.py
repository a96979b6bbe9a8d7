"""Implements `Binding` for Linux with glibc. The resolution of symbols is in `elf_binding`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchld.formats.elf_symbols import Symbols
from torchld.graph import framework_builds
from torchld.graph.file_contents import SymbolTables
from torchld.graph.scopes import Scope
from torchld.graph.systems.elf_binding import ElfBinding
from torchld.graph.systems.elf_order import ElfOrder
from torchld.graph.systems.interface import LoadOrderConflict
from torchld.runtime import disk
from torchld.runtime.formats.names import is_extension_name
from torchld.runtime.model.glibc import host as glibc_host
from torchld.runtime.model.links import Link
from torchld.runtime.model.search import Search
from torchld.targets import known_hosts


class HostVersionNeed(NamedTuple):
    """A symbol version that a locked file needs from one of the host's libraries."""

    family: str  # Such as "GLIBC".
    version: tuple[int, ...]  # Such as (2, 28).
    library: str  # Such as "libc.so.6".
    path: str  # The file that needs the version.
    name: str  # Such as "GLIBC_2.28".


class GlibcBinding(ElfBinding):
    """The `Binding` for ELF files. That protocol documents the methods."""

    def is_extension(self, path: str) -> bool:
        name = os.path.basename(path)
        if is_extension_name(name):
            return True
        return name.endswith(".so") and self.defines(path, f"PyInit_{name.partition('.')[0]}")

    def defines(self, path: str, symbol: str) -> bool:
        symbols = self.tables.read(path)
        return bool(symbols and symbols.defines(os.fsencode(symbol)))

    def opens_libraries(self, path: str) -> bool:
        symbols = self.tables.read(path)
        return bool(symbols and symbols.needs(b"dlopen"))

    def imports_modules(self, path: str) -> bool:
        symbols = self.tables.read(path)
        return bool(symbols and symbols.needs(b"PyImport_ImportModule"))

    def driver_functions(self, path: str) -> list[str]:
        if "libcuda.so.1" not in self.search.needed(path):
            return []
        symbols = self.tables.read(path)
        if not symbols:
            return []
        names = (reference.name for reference in symbols.references)
        return [os.fsdecode(name) for name in names if name.startswith(b"cu")]

    def find_load_order_conflicts(self, scopes: Sequence[Scope]) -> Iterator[LoadOrderConflict]:
        order = ElfOrder(self.search, self.catalog, self.files, self.tables, self.packages)
        return order.find_conflicts(scopes)

    def symbol_table_error(self, path: str) -> str | None:
        return self.tables.read_error(path)

    def other_cxx_abi(self, scope: Scope, names: Sequence[bytes]) -> int | None:
        framework = scope.framework
        if framework is None:
            return None
        tables = (self.tables.read(path) for path in scope.members if path in framework.libraries)
        framework_abi = framework_builds.cxx11_abi(framework, filter(None, tables))
        if any(b"cxx11" in name for name in names):
            file_abi = 1
        elif any(b"Ss" in name for name in names):  # How the old ABI mangles `std::string`.
            file_abi = 0
        else:
            return None
        return framework_abi if file_abi != framework_abi else None

    def duplicates_conflict(self, path: str, other: str) -> bool:
        if self.search.sharing.is_private(path) or self.search.sharing.is_private(other):
            return False
        if path in self.search.policy.cuda:
            return True
        return self.catalog.display_name(other) == self.catalog.display_name(path)

    def needs_launcher(self, link: Link) -> bool:
        return True

    def advice_on_host_copy(self, link: Link) -> str:
        return ""

    def minimum_host(self, scopes: Sequence[Scope]) -> dict[str, str]:
        newest = {demand.family: demand for demand in sorted(self.host_version_needs(scopes))}
        minimum = {}
        if "GLIBC" in newest:
            minimum["glibc"] = ".".join(map(str, newest["GLIBC"].version))
        if "GLIBCXX" in newest:
            minimum["libstdc++"] = newest["GLIBCXX"].name
        return minimum

    def host_version_needs(self, scopes: Sequence[Scope]) -> Iterator[HostVersionNeed]:
        """Yield each numbered symbol version that a locked file needs from the host."""
        for scope in scopes:
            for path in scope.new_locked_members:
                symbols = self.tables.read(path)
                if not symbols:
                    continue
                for library, name in symbols.needed_versions.values():
                    provider = scope.loaded.get(library)
                    numbered = known_hosts.parse_symbol_version(name)
                    if numbered and (provider is None or provider in scope.host_files):
                        family, version = numbered
                        yield HostVersionNeed(family, version, library, path, name)


def read_interpreter_symbols(
    python: str | None, search: Search, tables: SymbolTables[Symbols]
) -> Symbols | None:
    """Return the C API of the checked interpreter, as its executable or its libpython exports it.

    The result is None if there is no interpreter, or if it is only a script that starts one.
    """
    if python is None:
        return None
    program = disk.realpath(python)
    library_names = [name for name in search.needed(program) if name.startswith("libpython")]
    host_search = search
    expand = search.host.expand_rpath
    if search.host.is_sealed or not expand:
        # The interpreter is on this machine, so look for its libpython there.
        host_search = search.with_host(
            glibc_host.this_machine("", program)._replace(expand_rpath=expand)
        )
    libraries = [
        host_search.link((program,), name, thorough=False).loader_path for name in library_names
    ]
    for path in (program, *libraries):
        symbols = tables.read(path) if path else None
        if symbols and symbols.defines(b"Py_Initialize"):
            return symbols
    return None
