"""Tells which locked libraries a program gets with no launcher, though the loader misses them."""

from __future__ import annotations

import os
from dataclasses import dataclass

from torchld.graph.imports.packages import Packages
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
        return any(self.packages.preloads(owner, link.name) for owner in owners)
