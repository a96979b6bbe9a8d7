"""Implements `Binding` for Windows.

Unlike under glibc, each imported symbol names the one DLL that must export it. Windows also has
the Visual C++ runtime, of which wheels may bring their own copies.
"""

from __future__ import annotations

import filecmp
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchld.formats.pe_symbols import DllSymbols, Symbol, format_symbol
from torchld.graph import knowledge
from torchld.graph.file_contents import SymbolTables
from torchld.graph.scopes import Scope
from torchld.graph.systems.interface import LoadOrderConflict, UnresolvedSymbol
from torchld.runtime import disk
from torchld.runtime.formats.names import is_extension_name
from torchld.runtime.model.links import Link
from torchld.runtime.model.search import Search
from torchld.sources.catalog import Catalog
from torchld.targets.target import Target

_MAX_FORWARDS = 32
_VC_RUNTIME = re.compile(r"(?:vcruntime|msvcp|msvcr|vcomp|concrt|mfc)(1\d)0u?(_\w+)?\.dll")


@dataclass(frozen=True)
class WindowsBinding:
    """The `Binding` for PE files. That protocol documents the methods."""

    search: Search
    catalog: Catalog
    target: Target
    tables: SymbolTables[DllSymbols]

    def is_extension(self, path: str) -> bool:
        return is_extension_name(path)

    def defines(self, path: str, symbol: str) -> bool:
        symbols = self.tables.read(path)
        return bool(symbols and os.fsencode(symbol) in symbols.exports)

    def opens_libraries(self, path: str) -> bool:
        return self._imports_symbol_starting(path, b"LoadLibrary")

    def imports_modules(self, path: str) -> bool:
        return self._imports_symbol_starting(path, b"PyImport_ImportModule")

    def driver_functions(self, path: str) -> list[str]:
        symbols = self.tables.read(path)
        if not symbols:
            return []
        return [
            os.fsdecode(format_symbol(name))
            for dll, names in symbols.imports
            if dll.library == "nvcuda.dll"
            for name in names
        ]

    def _imports_symbol_starting(self, path: str, prefix: bytes) -> bool:
        symbols = self.tables.read(path)
        if not symbols:
            return False
        return any(
            format_symbol(name).startswith(prefix) for _, names in symbols.imports for name in names
        )

    def find_load_order_conflicts(self, scopes: Sequence[Scope]) -> Iterator[LoadOrderConflict]:
        """Yield a conflict where one wheel's copy of the C++ runtime is too old for another wheel.

        The runtime must be at least as new as the tools that built each file which uses it.
        """
        linker_versions = {}
        for scope in scopes:
            for path in scope.new_locked_members:
                if symbols := self.tables.read(path):
                    linker_versions[path] = symbols.linker_version
        for runtime, has in linker_versions.items():
            name = os.path.basename(runtime).lower()
            if not (name.startswith("msvcp") and _VC_RUNTIME.fullmatch(name)):
                continue
            for path, needs in sorted(
                linker_versions.items(), key=lambda item: item[1], reverse=True
            ):
                if name not in self.search.needed(path):
                    continue
                is_other_wheel = self.catalog.find_owner(path) != self.catalog.find_owner(runtime)
                if is_other_wheel and has[0] == needs[0] and has < needs:
                    facts = {"has": "{}.{}".format(*has), "needs": "{}.{}".format(*needs)}
                    yield LoadOrderConflict("import-order/runtime", runtime, path, name, (), facts)

    def symbol_table_error(self, path: str) -> str | None:
        return self.tables.read_error(path)

    def unresolved(self, scope: Scope, path: str) -> Iterator[UnresolvedSymbol]:
        symbols = self.tables.read(path)
        if not symbols:
            return
        providers = {need.link.name: need.provider for need in scope.dependencies} | dict(
            scope.loaded
        )
        for entry, names in symbols.imports:
            provider = providers.get(entry.library)
            if not provider:
                continue
            for name in names:
                if missing := self._find_missing_export(scope, provider, name):
                    dll, description = missing
                    yield UnresolvedSymbol(description, dll, is_delayed=entry.is_delayed)

    def _find_missing_export(
        self, scope: Scope, dll: str, name: Symbol
    ) -> tuple[str, bytes] | None:
        """Look a symbol up in a DLL, and follow it if that DLL forwards it to another.

        Return None if the symbol is found. Otherwise return the DLL at which the search has ended,
        and a description of what that DLL lacks.
        """
        for _ in range(_MAX_FORWARDS):
            symbols = self.tables.read(dll)
            if symbols is None:
                return None  # Another rule reports the DLL as damaged.
            if name not in symbols.exports:
                return dll, format_symbol(name)
            forwarded = symbols.exports[name]
            if forwarded is None:
                return None
            library, next_name = forwarded
            link = self.search.link((dll, scope.root), library, thorough=False)
            next_dll = scope.loaded.get(library) or link.loader_path or link.locked_path
            if next_dll is None:
                if self.target.supplies(library):
                    return None
                note = f" (forwarded to {library}, which is missing)"
                return dll, format_symbol(name) + os.fsencode(note)
            dll = next_dll
            name = next_name
        return dll, format_symbol(name) + b" (forwarded in a circle)"

    def other_cxx_abi(self, scope: Scope, names: Sequence[bytes]) -> int | None:
        return None

    def duplicates_conflict(self, path: str, other: str) -> bool:
        """Tell whether two DLLs of one name differ, and are not known to be interchangeable.

        A process loads only one DLL of each name, even if each wheel has vendored its own copy.
        """
        name = os.path.basename(path).lower()
        is_harmless = name in self.search.policy.host or knowledge.is_interchangeable(name)
        return not (is_harmless or filecmp.cmp(path, other, shallow=False))

    def needs_launcher(self, link: Link) -> bool:
        """Tell whether the DLL is in another wheel than the file that needs it.

        Packages add their own folders to the search for DLLs, which no header shows.
        """
        return self.catalog.find_owner(str(link.locked_path)) != self.catalog.find_owner(
            link.needed_by
        )

    def advice_on_host_copy(self, link: Link) -> str:
        if link.by_name:
            return ""
        search_path = os.environ.get("PATH", "") if self.target.inspects_host_files else ""
        for folder in self.target.system.host(search_path, None).library_path:
            if disk.isfile(self.search.path_in(folder, link.name)):
                return f" It is in {folder}, on PATH, but Python does not look there."
        return " A copy on PATH does not help, since Python does not look there."

    def minimum_host(self, scopes: Sequence[Scope]) -> dict[str, str]:
        """Return the oldest Visual C++ Redistributable that will do, for each major version.

        It must be at least as new as the tools that built any file which uses it.
        """
        newest: dict[int, tuple[int, ...]] = {}
        paths = (path for scope in scopes for path in scope.new_members)
        for path in paths:
            symbols = self.tables.read(path)
            if not symbols:
                continue
            for entry, _ in symbols.imports:
                if match := _VC_RUNTIME.fullmatch(entry.library):
                    major = int(match[1])
                    floor = knowledge.first_vc_runtime(entry.library) or (major, 0)
                    built = symbols.linker_version if symbols.linker_version[0] == major else floor
                    newest[major] = max(newest.get(major, floor), floor, built)
        versions = ["{}.{}".format(*version) for version in sorted(newest.values(), reverse=True)]
        return {"vc_runtime": " and ".join(versions)} if versions else {}
