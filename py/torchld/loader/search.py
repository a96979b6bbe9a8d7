"""Answers two questions for each library that a file needs.

Which file will the system's loader find? And which did the wheels mean? Where the two differ, the
launcher has something to repair. `glibc` and `windows` each add their loader's rules.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from torchld import disk
from torchld.binaries.file import File, Header, Unloadable, opened
from torchld.loader import trust
from torchld.loader.policy import Policy, is_pattern, matches
from torchld.loader.roots import Roots, folded, has_modules

# A file, the file that linked it, and so on up to the one that the program asked for.
Chain = tuple[str, ...]


class Host(NamedTuple):
    """The part of the loader's search that does not come from the wheels."""

    library_path: tuple[str, ...] = ()  # LD_LIBRARY_PATH, or on Windows PATH.
    interpreter: str | None = None  # Its RPATH, or on Windows its folder, serves every library.
    # The folders that the system offers for a name. The launcher on Linux leaves this out:
    # whatever is found there, it is not the locked file.
    system_folders: Callable[[str], Iterable[str]] = lambda name: ()
    is_sealed: bool = False  # Nothing outside the locked files may be looked at.


class Step(NamedTuple):
    """One folder in a search, and what put it there."""

    source: str
    folder: str


class Link(NamedTuple):
    chain: Chain
    name: str
    meant: str | None  # The locked file, if there is one.
    found: str | None  # What the loader takes if nobody steps in.
    by_name: bool = False  # Asked for while the program runs, as through `dlopen`.

    @property
    def needer(self) -> str:
        return self.chain[0]

    @property
    def astray(self) -> bool:
        """Whether the loader would miss the locked file, or take another in its place."""
        return bool(self.meant and not (self.found and disk.same_file(self.found, self.meant)))


class Search(ABC):
    def __init__(self, roots: Roots, policy: Policy, host: Host) -> None:
        self.roots = roots
        self.policy = policy
        self.unloadable: dict[str, str] = {}  # The files that had no header, and why.
        self.passed_over: dict[str, str] = {}  # Files, and the folder above that others can write.
        self._host = host
        self._headers: dict[str, Header | None] = {}
        self._listdir, self._isfile = cache(disk.listdir), cache(disk.isfile)
        self._links: dict[object, Link] = {}

    @staticmethod
    @abstractmethod
    def read(file: File) -> Header:
        """Raises `Unloadable`."""

    @abstractmethod
    def steps(self, chain: Chain, name: str) -> Iterator[Step]:
        """The folders that the loader tries, in its order."""

    @abstractmethod
    def meant_folders(self, chain: Chain) -> Iterator[str]:
        """Where the chain's files expect their libraries."""

    def header(self, path: str) -> Header | None:
        if path not in self._headers:
            try:
                with opened(path) as file:
                    self._headers[path] = self.read(file)
            except Unloadable as error:
                self._headers[path], self.unloadable[path] = None, str(error)
        return self._headers[path]

    def path_in(self, folder: str, name: str) -> str:
        return os.path.join(folder, name)

    def link(self, chain: Chain, name: str, *, thorough: bool, by_name: bool = False) -> Link:
        """Resolve one need. Only a `thorough` search may walk packages unrelated to the needer."""
        key = (chain, name, thorough, by_name)
        if key not in self._links:
            self._links[key] = self._link(chain, name, thorough, by_name)
        return self._links[key]

    def _link(self, chain: Chain, name: str, thorough: bool, by_name: bool) -> Link:
        steps = self.steps(chain, name)
        found = self._first((self.path_in(step.folder, name) for step in steps), chain)
        if name in self.policy.host:
            meant = found if found and self.roots.holds(found) else None
        else:
            candidates = filter(self._isfile, self._candidates(chain, name, thorough))
            safe = (path for path in candidates if path == found or self.is_safe(path, chain[0]))
            meant = self._first(safe, chain)
        return Link(chain, name, meant, found, by_name)

    def opened_links(self, chain: Chain) -> Iterator[Link]:
        """The needs that a file asks for later: its delay imports, and those in the policy."""
        header = self.header(chain[0])
        names = dict.fromkeys(header.delayed if header else ())
        for name in map(folded, self.policy.opened_by(self.roots.relative(chain[0]))):
            names.update(dict.fromkeys(self._matching(chain, name) if is_pattern(name) else [name]))
        for name in names:
            yield self.link(chain, name, thorough=True, by_name=True)

    def is_safe(self, path: str, needer: str | None) -> bool:
        if folder := trust.exposed_folder(self.roots, path, needer):
            self.passed_over[path] = folder
        return not folder

    def is_public(self, path: str) -> bool:
        """Whether a library may be offered to a package whose RPATH does not lead to it."""
        place = self.roots.locate(path)
        if place is None:
            return True
        if place.relative in self.policy.private:
            return place.package == "torch" and path in self.policy.torch
        return not (path in self.policy.cuda and _is_among_modules(place.root, place.relative))

    def public_copies(self, name: str) -> list[str]:
        # CUDA inside a package with code is private, so there is no need to walk those.
        index = self.roots.bare_libraries if name in self.policy.cuda else self.roots.libraries
        return list(filter(self.is_public, index.get(name, ())))

    def _candidates(self, chain: Chain, name: str, thorough: bool) -> Iterator[str]:
        """Paths where the locked file may be, the cheapest and likeliest first."""
        yield from (self.path_in(folder, name) for folder in self.meant_folders(chain))
        if name in self.policy.torch:
            yield from (self.path_in(folder, name) for folder in self.roots.merged("torch/lib"))
        yield from (path for path in self._nearby(chain) if folded(os.path.basename(path)) == name)
        yield from self._anywhere(chain, name, thorough)

    def _anywhere(self, chain: Chain, name: str, thorough: bool) -> Iterator[str]:
        if thorough or name in self.policy.cuda:
            yield from self.public_copies(name)

    def _nearby(self, chain: Chain) -> Iterator[str]:
        """The files of the needer's own top-level package, in all roots."""
        if place := self.roots.locate(chain[0]):
            for folder in dict.fromkeys([place.package_folder, *self.roots.merged(place.package)]):
                yield from self.roots.native_files(folder)

    def _matching(self, chain: Chain, glob: str) -> list[str]:
        def among(names: Iterable[str]) -> list[str]:
            return [name for name in map(folded, names) if matches(name, glob)]

        folders = dict.fromkeys(self.meant_folders(chain))
        expected = (name for folder in folders for name in self._listdir(folder))
        return among(expected) or among(map(os.path.basename, self._nearby(chain)))

    def _first(self, paths: Iterable[str], chain: Chain) -> str | None:
        """As the loaders do, pass over a file for another machine but stop at a damaged one."""
        needer = self.header(chain[0])
        for path in filter(self._isfile, paths):
            header = self.header(path)
            if not (header and needer) or header.machine == needer.machine:
                return path
        return None


def _is_among_modules(root: str, relative: str) -> bool:
    """Whether a file is in a package with code of its own, and not in a wheel of libraries."""
    while relative := os.path.dirname(relative):
        if has_modules(disk.listdir(os.path.normpath(os.path.join(root, relative)))):
            return True
    return False
