"""Binds the symbols of ELF files on paper. A reference may be met by any file in the scope."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchld.binaries.elf_symbols import Reference, Symbols
from torchld.checker import framework_builds
from torchld.checker.scopes import Scope
from torchld.checker.symbol_tables import SymbolTables
from torchld.checker.systems.interface import Unresolved
from torchld.inputs.catalog import Catalog
from torchld.inputs.native_files import NativeFiles
from torchld.loader.search import Search
from torchld.targets import known_hosts
from torchld.targets.target import Target

_SHORTEST_FAMILY_PREFIX = 4


@dataclass(frozen=True)
class ElfBinding:
    search: Search
    catalog: Catalog
    files: NativeFiles
    target: Target
    tables: SymbolTables[Symbols]

    def unresolved(self, scope: Scope, path: str) -> Iterator[Unresolved]:
        symbols, severity, framework = self.tables.of(path), scope.severity, scope.framework
        if symbols is None:
            return
        unread = self._unread_libraries(scope)
        references = self._lacking(symbols, (*scope.members, *scope.shared), unread)
        named = {each.version for each in references}
        for version in symbols.needed_versions.values():
            provider = scope.loaded.get(version.library)
            theirs = self.tables.of(provider) if provider else None
            offered = theirs.defined_versions.values() if theirs else ()
            if offered and version.name not in offered and version not in named:
                yield Unresolved(os.fsencode(f"version {version.name}"), severity, provider)
        unknown = [name for name in unread if not known_hosts.exports_are_known(name)]
        for reference in references:
            name = reference.name
            if reference.version:
                yield Unresolved(name, severity, scope.loaded.get(reference.version.library))
            elif framework and framework_builds.exports(framework, name):
                if not any(library in framework.libraries for library in unknown):
                    yield Unresolved(name, severity, None, is_frameworks=True)
            elif not (
                unknown
                or known_hosts.supplies_symbol(name, unread)
                or self._own_supplier(scope, path, reference)
            ):
                yield Unresolved(name, severity, self._likeliest_source(scope, path, name))

    def borrowed_at_load(self, scope: Scope, linked: Sequence[str], path: str) -> list[str]:
        """What a file cannot load without, and gets from the scope but not from the `linked`."""
        symbols, unread = self.tables.of(path), self._unread_libraries(scope)
        if symbols is None:
            return []
        lacking = self._lacking(symbols, (*linked, *scope.shared), unread)
        borrowed = {each for each in lacking if not known_hosts.supplies_symbol(each.name, unread)}
        if borrowed:
            borrowed -= set(self._lacking(symbols, (*scope.members, *scope.shared), unread))
        at_load = (each for each in borrowed if each.version or each.name in symbols.bound_at_load)
        return [each.name.decode(errors="replace") for each in at_load]

    def assumed_global(self, scope: Scope) -> list[str]:
        """The libraries that the root's package is taken to have opened RTLD_GLOBAL before it."""
        symbols, unread = self.tables.of(scope.root), self._unread_libraries(scope)
        lacking = self._lacking(symbols, (*scope.members, *scope.shared), unread) if symbols else []
        suppliers = (
            self._own_supplier(scope, scope.root, reference)
            for reference in lacking
            if not known_hosts.supplies_symbol(reference.name, unread)
        )
        return list(dict.fromkeys(filter(None, suppliers)))

    def _unread_libraries(self, scope: Scope) -> set[str]:
        """The libraries in a scope whose symbols are not at hand: missing, damaged, the host's."""
        names = {name for path in scope.members for name in self.search.needed(path)}
        return {n for n in names if n not in scope.loaded or not self.tables.of(scope.loaded[n])}

    def _lacking(self, symbols: Symbols, files: Sequence[str], unread: set[str]) -> list[Reference]:
        references = [
            r for r in symbols.references if not r.version or r.version.library not in unread
        ]
        for table in filter(None, map(self.tables.of, files)):
            if references and table is not symbols:
                references = table.lacking(references)
        return references

    def _own_supplier(self, scope: Scope, path: str, wanted: Reference) -> str | None:
        """Packages often open a library of their own RTLD_GLOBAL first, which no header shows."""
        siblings = self.files.of(self.catalog.owner(path)) if scope.severity != "error" else ()
        tables = ((each, self.tables.of(each)) for each in siblings)
        return next((each for each, table in tables if table and not table.lacking([wanted])), None)

    def _likeliest_source(self, scope: Scope, path: str, name: bytes) -> str | None:
        """The linked library with the most names of this one's family, as `nccl` is."""
        linked = filter(None, map(scope.loaded.get, self.search.needed(path)))
        # A mangled name's family is its namespace, after a prefix that all such names share.
        family = name[: _SHORTEST_FAMILY_PREFIX * (2 if name.startswith(b"_Z") else 1)]
        counts = {
            each: sum(defined.startswith(family) for defined in table.definitions)
            + os.fsencode(os.path.basename(each)).removeprefix(b"lib").startswith(family)
            for each in linked
            if not self.target.supplies(os.path.basename(each)) and (table := self.tables.of(each))
        }
        best = max(counts, key=counts.__getitem__, default=None)
        return best if best and (counts[best] or len(counts) == 1) else None
