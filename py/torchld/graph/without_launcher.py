"""Predicts which libraries a package finds by its own means, if no launcher helps it."""

from __future__ import annotations

import os
from dataclasses import dataclass

from torchld.graph.imports.packages import Packages
from torchld.graph.requirements import TargetRequirements
from torchld.runtime.formats.names import is_library_name
from torchld.runtime.model.links import Link
from torchld.runtime.model.search import Search
from torchld.sources.catalog import Catalog
from torchld.sources.install import Install
from torchld.sources.native_files import NativeFiles


@dataclass(frozen=True)
class WithoutLauncher:
    """Predicts which libraries a package loads for itself, though the loader would miss them."""

    install: Install
    search: Search
    catalog: Catalog
    packages: Packages
    files: NativeFiles
    requirements: TargetRequirements

    def loads_without_launcher(self, link: Link) -> bool:
        """Tell whether a file gets the locked copy of a library even if there is no launcher.

        That is so if the wheels will be merged into one folder where the loader finds the library.
        A package is also assumed to open its own libraries by path, and those libraries of other
        wheels that its Python names.
        """
        path = str(link.locked_path)
        folder = os.path.dirname(path)
        if self.install.is_merged and folder in self.search.locked_folders(link.chain):
            return True
        library_owner = self.catalog.find_owner(path)
        root_header = self.search.header(link.chain[-1])
        if root_header and root_header.is_program:
            return False
        if library_owner and library_owner == self.catalog.find_owner(link.needed_by):
            return True
        owners = dict.fromkeys([*map(self.catalog.find_owner, link.chain), library_owner])
        # The library also comes along with a neighbour that links it, as cuBLASLt does with cuBLAS.
        names = [link.name]
        for neighbour in filter(is_library_name, self.search.roots.names_in(folder)):
            if link.name in self.search.needed(os.path.join(folder, neighbour)):
                names.append(neighbour)
        return any(
            self.packages.preloads(owner, name) for owner in owners if owner for name in names
        )

    def find_by_soname(self, link: Link) -> str | None:
        """Return a file that has a needed library's name as its SONAME, but not as its file name.

        The loader cannot find such a file, but uses it if Python has opened it first. The file must
        be in the wheel of the scope's root or in a wheel that it requires, and one of those two
        wheels must use `ctypes` or cffi.
        """
        root_owner = self.catalog.find_owner(link.chain[-1])
        if root_owner is None:
            return None
        for wheel in (root_owner, *self.requirements.all_dependencies(root_owner)):
            for path in self.files.owned_by(wheel):
                header = self.files.headers.get(path)
                if not header or header.soname != link.name or os.path.basename(path) == link.name:
                    continue
                if self.packages.uses_ffi(wheel) or self.packages.uses_ffi(root_owner):
                    return path
        return None
