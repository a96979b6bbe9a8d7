"""Predicts which symbols of ELF files stay unresolved.

Under glibc, any file in the scope may define a symbol. So unless a reference has a version, nothing
says which library should have defined it, and this module has to infer that.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchld.formats.elf_symbols import Reference, Symbols, Version
from torchld.graph.file_contents import EmbeddedStrings, SymbolTables
from torchld.graph.framework_builds import is_framework_symbol
from torchld.graph.imports.packages import Packages
from torchld.graph.requirements import TargetRequirements
from torchld.graph.roles import Role
from torchld.graph.scopes import Scope
from torchld.graph.systems.interface import INTERPRETER, UnresolvedSymbol
from torchld.runtime.model.search import Search
from torchld.sources.catalog import Catalog
from torchld.sources.distributions import Distribution
from torchld.sources.native_files import NativeFiles
from torchld.targets import host_exports, known_hosts
from torchld.targets.target import Target

# Symbols that share this many first characters, such as "nccl", probably come from one library.
_PREFIX_LENGTH = 4
_C_API_PREFIXES = (b"Py", b"_Py")


@dataclass(frozen=True)
class ElfBinding:
    """The part of `GlibcBinding` that resolves symbols."""

    search: Search
    catalog: Catalog
    files: NativeFiles
    target: Target
    tables: SymbolTables[Symbols]
    packages: Packages
    strings: EmbeddedStrings
    requirements: TargetRequirements
    interpreter: Symbols | None  # Python's C API. If it is None, any `Py*` symbol is assumed there.

    def unresolved(self, scope: Scope, path: str) -> Iterator[UnresolvedSymbol]:
        """Yield the symbols and symbol versions that a file needs, and will not get."""
        symbols = self.tables.read(path)
        if symbols is None:
            return
        framework = scope.framework
        unread = self._unread_libraries(scope)
        references = self._undefined_references(
            symbols, (*scope.members, *scope.global_files), unread
        )
        too_new = self.too_new_for_host(scope, path)  # Another rule reports these versions.
        references = [reference for reference in references if reference.version not in too_new]

        # The loader refuses a library that lacks a needed version, even if no symbol is missing.
        reported_versions = {*too_new, *(reference.version for reference in references)}
        for version in symbols.needed_versions.values():
            provider = scope.loaded.get(version.library)
            provider_symbols = self.tables.read(provider) if provider else None
            defined = provider_symbols.defined_versions.values() if provider_symbols else ()
            if defined and version.name not in defined and version not in reported_versions:
                yield UnresolvedSymbol(os.fsencode(f"version {version.name}"), provider)

        unknown_libraries = [name for name in unread if not host_exports.has_known_symbols(name)]
        for reference in references:
            name = reference.name
            if reference.version:
                yield UnresolvedSymbol(name, scope.loaded.get(reference.version.library))
            elif name.startswith(_C_API_PREFIXES):
                if self._should_come_from_python(scope, path, name):
                    yield UnresolvedSymbol(name, INTERPRETER)
            elif framework and is_framework_symbol(framework, name):
                if not any(library in framework.libraries for library in unknown_libraries):
                    yield UnresolvedSymbol(name, None, is_framework_symbol=True)
            elif host_exports.defines_symbol(name, unread):
                continue
            elif unknown_libraries:
                yield UnresolvedSymbol(name, None, is_unchecked=True)
            elif not self._find_global_supplier(scope, path, reference):
                yield self._blame_likeliest_library(scope, path, name)
            elif scope.role <= Role.USED:
                yield UnresolvedSymbol(name, None, is_assumed=True)
        yield from self._missing_from_tuned_copies(scope, path, symbols)

    def too_new_for_host(self, scope: Scope, path: str) -> list[Version]:
        """Return the versions, such as GLIBC_2.34, that a locked file needs and the host lacks.

        The result is empty unless the target is a real host, such as an image.
        """
        if not self.target.host or path in scope.host_files:
            return []
        symbols = self.tables.read(path)
        if not symbols:
            return []
        too_new = []
        for version in symbols.needed_versions.values():
            provider = scope.loaded.get(version.library)
            if provider not in scope.host_files or not known_hosts.parse_symbol_version(
                version.name
            ):
                continue
            provider_symbols = self.tables.read(str(provider))
            defined = provider_symbols.defined_versions.values() if provider_symbols else ()
            if defined and version.name not in defined:
                too_new.append(version)
        return too_new

    def _should_come_from_python(self, scope: Scope, path: str, name: bytes) -> bool:
        """Tell whether to report a `Py*` symbol that the interpreter does not define.

        A module for another release of Python has a fault of its own, or is never loaded.
        """
        tag = re.search(r"\.cpython-(\d+t?)", os.path.basename(scope.root))
        if tag and tag[1] != self.target.python_abi:
            return False
        return not self._find_global_supplier(scope, path, Reference(name, None))

    def _missing_from_tuned_copies(
        self, scope: Scope, path: str, symbols: Symbols
    ) -> Iterator[UnresolvedSymbol]:
        """Yield the symbols that a file gets from a library, but not from a tuned copy of it.

        A tuned copy is one in a folder such as `glibc-hwcaps/x86-64-v3`, listed in
        `files.hwcaps_copies`. The loader prefers it on the processors that it was built for.
        """
        for needed in self.search.needed(path):
            library = scope.loaded.get(needed)
            if not library:
                continue
            for copy in self.files.hwcaps_copies.get(library, ()):
                others = [file for file in (*scope.members, *scope.global_files) if file != library]
                lost = set(self._undefined_references(symbols, (*others, copy), set()))
                lost -= set(self._undefined_references(symbols, (*others, library), set()))
                for name in sorted(reference.name for reference in lost):
                    yield UnresolvedSymbol(name, copy)

    def borrowed_at_load(self, scope: Scope, linked: Sequence[str], path: str) -> list[str]:
        """Return the symbols that a file gets from its scope, but not from the files in `linked`.

        Only the symbols without which the file cannot load count, not those that are bound lazily.
        """
        symbols = self.tables.read(path)
        unread = self._unread_libraries(scope)
        if symbols is None:
            return []
        borrowed = {
            reference
            for reference in self._undefined_references(
                symbols, (*linked, *scope.global_files), unread
            )
            if not host_exports.defines_symbol(reference.name, unread)
        }
        if borrowed:
            whole_scope = (*scope.members, *scope.global_files)
            borrowed -= set(self._undefined_references(symbols, whole_scope, unread))
        return [
            reference.name.decode(errors="replace")
            for reference in borrowed
            if reference.version or reference.name in symbols.bound_at_load
        ]

    def _unread_libraries(self, scope: Scope) -> set[str]:
        """Return the names of a scope's libraries whose symbols are not available.

        Such a library is missing or damaged, or is left to a host that the check cannot read.
        """
        names = {
            name
            for path in (*scope.members, *scope.global_files)
            for name in self.search.needed(path)
        }
        return {
            name
            for name in names
            if name not in scope.loaded or not self.tables.read(scope.loaded[name])
        }

    def _undefined_references(
        self, symbols: Symbols, files: Sequence[str], unread: set[str]
    ) -> list[Reference]:
        """Return the references in `symbols` that neither `files` nor the interpreter define.

        A versioned reference to one of the `unread` libraries is assumed to be defined.
        """
        references = []
        for reference in symbols.references:
            name, version = reference
            if version:
                if version.library not in unread:
                    references.append(reference)
            elif not (name.startswith(_C_API_PREFIXES) and self._is_defined_by_python(name)):
                references.append(reference)
        for file in files:
            table = self.tables.read(file)
            if table and references and table is not symbols:
                references = table.find_unsatisfied(references)
        return references

    def _is_defined_by_python(self, name: bytes) -> bool:
        """Tell whether the interpreter defines a function or a variable of Python's C API."""
        return self.interpreter is None or self.interpreter.defines(name)

    def _find_global_supplier(self, scope: Scope, path: str, reference: Reference) -> str | None:
        """Return a file outside the scope that defines a symbol, and may be loaded before `path`.

        Packages often open a library with RTLD_GLOBAL first, which no header shows. The candidates
        are the files of the same wheel, of its direct dependencies and of the symbol's framework.
        """
        owner = self.catalog.find_owner(path)
        if owner is None or self.search.policy.framework_holding(self.catalog.display_name(path)):
            return None  # The policy says what a framework makes global.
        wheels = [owner, *self.requirements.direct_dependencies(owner)]
        for framework in self.search.policy.frameworks:
            locked = self.catalog.find_distribution(framework.package)
            if locked and is_framework_symbol(framework, reference.name):
                wheels.append(locked)
        for wheel in wheels:
            for file in self.files.owned_by(wheel):
                if os.path.basename(file) in scope.loaded:
                    continue  # The process already has a library of this name.
                table = self.tables.read(file)
                if table and not table.find_unsatisfied([reference]):
                    # A plugin gets the symbols of whatever opens it.
                    if wheel == owner and scope.role > Role.USED:
                        return file
                    if self._may_be_global(file, owner, wheel):
                        return file
        return None

    def _may_be_global(self, file: str, dependent: Distribution, file_owner: Distribution) -> bool:
        """Tell whether there is a sign that a file is made global before `dependent` needs it.

        The signs are the name RTLD_GLOBAL in the code of either wheel, and native code in the same
        wheel that opens libraries and contains the file's name.
        """
        if any(
            self.strings.contains(path, "RTLD_GLOBAL") for path in self.files.owned_by(dependent)
        ):
            return True
        is_in_framework = self.search.policy.framework_holding(self.catalog.display_name(file))
        wheels = [dependent] if is_in_framework else [dependent, file_owner]
        if any(self.packages.uses_name(wheel, "RTLD_GLOBAL") for wheel in wheels):
            return True
        if dependent != file_owner:
            return False
        openers = filter(self.search.may_open_siblings, self.files.owned_by(dependent))
        stem = os.path.basename(file).partition(".so")[0].removeprefix("lib")
        return any(opener != file and self.strings.contains(opener, stem) for opener in openers)

    def _blame_likeliest_library(self, scope: Scope, path: str, name: bytes) -> UnresolvedSymbol:
        """Attribute a missing symbol to the linked library that most likely should define it.

        That is the library with the most symbols of the same prefix, as NCCL has for
        `ncclCommSplit`. If no library has any, guess by elimination.
        """
        # A mangled C++ name needs a longer prefix, since its namespace follows a common start.
        prefix = name[: _PREFIX_LENGTH * (2 if name.startswith(b"_Z") else 1)]
        scores: dict[str, int] = {}
        for needed in self.search.needed(path):
            library = scope.loaded.get(needed)
            if not library:
                continue
            file_name = os.path.basename(library)
            if library in self.search.policy.host or self.target.supplies(file_name):
                continue
            if table := self.tables.read(library):
                scores[library] = table.count_with_prefix(prefix)
                if os.fsencode(file_name).removeprefix(b"lib").startswith(prefix):
                    scores[library] += 1
        best = max(scores, key=lambda library: scores[library], default=None)
        if best and scores[best]:
            return UnresolvedSymbol(name, best)
        owners = set(map(self.catalog.find_owner, scores))
        are_all_of_one_other_wheel = (
            len(owners) == 1 and self.catalog.find_owner(path) not in owners
        )
        has_one_suspect = len(scores) == 1 or are_all_of_one_other_wheel
        return UnresolvedSymbol(name, best if has_one_suspect else None, is_guess=True)
