"""Tells which locked libraries a program gets with no launcher, though the loader misses them."""

from __future__ import annotations

import os
from dataclasses import dataclass

from torchld.graph.imports.packages import Packages
from torchld.runtime.formats.names import is_library_name
from torchld.runtime.model.links import Link
from torchld.runtime.model.search import Search
from torchld.sources.catalog import Catalog
from torchld.sources.install import Install


@dataclass(frozen=True)
class Unaided:
    install: Install
    search: Search
    catalog: Catalog
    packages: Packages

    def is_found(self, link: Link) -> bool:
        """A package opens its own libraries by path, and those of others that its Python names."""
        path = str(link.locked_path)
        folders = self.search.locked_folders(link.chain) if self.install.is_merged else ()
        if os.path.dirname(path) in folders:
            return True
        holder, root = self.catalog.owner(path), self.search.header(link.chain[-1])
        if root and root.is_program:
            return False
        if holder and holder == self.catalog.owner(link.needer):
            return True
        owners = dict.fromkeys(filter(None, (*map(self.catalog.owner, link.chain), holder)))
        # It also comes along with a neighbour that links it, as cuBLASLt does with cuBLAS.
        folder = os.path.dirname(path)
        beside = filter(is_library_name, self.search.roots.names_in(folder))
        users = [x for x in beside if link.name in self.search.needed(os.path.join(folder, x))]
        return any(self.packages.preloads(x, name) for x in owners for name in (link.name, *users))
