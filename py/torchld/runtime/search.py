"""Answers two questions for each library that a file needs.

Which file will glibc find? And which did the wheels mean? Where the two differ, the launcher has
something to repair.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from torchld.runtime import elf
from torchld.runtime.policy import Policy, is_pattern
from torchld.runtime.roots import Roots, is_extension_name, listdir, same_file

# A file, the file that linked it, and so on up to the one that was given to `dlopen`.
Chain = tuple[str, ...]


class Host(NamedTuple):
    """The part of glibc's search that does not come from the wheels."""

    library_path: tuple[str, ...] = ()
    interpreter: str | None = None  # Its RPATH is searched on behalf of every library.
    # The folders that ld.so.cache and the defaults offer for a name. The launcher leaves this
    # out: whatever is found there, it is not the locked file.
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
    found: str | None  # What glibc takes if nobody steps in.
    by_name: bool = False  # Asked for through `dlopen`, not DT_NEEDED.

    @property
    def needer(self) -> str:
        return self.chain[0]

    @property
    def astray(self) -> bool:
        """Whether glibc would miss the locked file, or take another in its place."""
        return bool(self.meant and not (self.found and same_file(self.found, self.meant)))


class Search:
    def __init__(self, roots: Roots, policy: Policy, host: Host) -> None:
        self.roots = roots
        self.policy = policy
        self._host = host
        self._headers: dict[str, elf.Header | None] = {}
        self._folders: dict[str, tuple[list[str], list[str]]] = {}

    def header(self, path: str) -> elf.Header | None:
        if path not in self._headers:
            try:
                self._headers[path] = elf.read(path)
            except elf.Unloadable:
                self._headers[path] = None
        return self._headers[path]

    def link(self, chain: Chain, name: str, *, thorough: bool, by_name: bool = False) -> Link:
        """Resolve one need. Only a `thorough` search may walk packages unrelated to the needer."""
        if "/" in name:
            path = _expand(name, chain[0])
            locked = path if os.path.isfile(path) and self.roots.holds(path) else None
            found = path if locked or (not self._host.is_sealed and os.path.isfile(path)) else None
            return Link(chain, name, locked, found, by_name)
        steps = self.glibc_steps(chain, name)
        found = self._first((os.path.join(step.folder, name) for step in steps), chain)
        if name in self.policy.host:
            meant = found if found and self.roots.holds(found) else None
        else:
            meant = self._first(self._candidates(chain, name, thorough), chain)
        return Link(chain, name, meant, found, by_name)

    def opened_links(self, chain: Chain) -> Iterator[Link]:
        """The needs that, by the policy, a file asks `dlopen` for."""
        names: dict[str, None] = {}
        for name in self.policy.opened_by(self.roots.relative(chain[0])):
            names.update(dict.fromkeys(self._matching(chain, name) if is_pattern(name) else [name]))
        for name in names:
            yield self.link(chain, name, thorough=True, by_name=True)

    def glibc_steps(self, chain: Chain, name: str) -> Iterator[Step]:
        """The folders that glibc tries, in its order."""
        host = self._host
        header = self.header(chain[0])
        if not (header and header.runpath):
            for loader in (*chain, *([host.interpreter] if host.interpreter else [])):
                if (loader_header := self.header(loader)) and loader_header.rpath:
                    source = f"RPATH of {os.path.basename(loader)}"
                    yield from (Step(source, folder) for folder in self._own_folders(loader)[0])
        yield from (Step("LD_LIBRARY_PATH", folder) for folder in host.library_path)
        if header and header.runpath:
            source = f"RUNPATH of {os.path.basename(chain[0])}"
            yield from (Step(source, folder) for folder in self._own_folders(chain[0])[0])
        yield from (
            Step("ld.so.cache and default folders", folder) for folder in host.system_folders(name)
        )

    def meant_folders(self, chain: Chain) -> Iterator[str]:
        """Where the chain's RPATHs and RUNPATHs would lead if the roots were merged."""
        for loader in chain:
            yield from self._own_folders(loader)[1]

    def is_public(self, path: str) -> bool:
        """Whether a library may be offered to a package whose RPATH does not lead to it."""
        place = self.roots.locate(path)
        if place is None:
            return True
        if place.relative in self.policy.private:
            return place.package == "torch" and path in self.policy.torch
        return not (path in self.policy.cuda and _is_among_modules(place.root, place.relative))

    def _candidates(self, chain: Chain, name: str, thorough: bool) -> Iterator[str]:
        """Paths where the locked file may be, the cheapest and likeliest first."""
        yield from (os.path.join(folder, name) for folder in self.meant_folders(chain))
        if self._host.interpreter:  # Conda's has an RPATH to the prefix's own libraries.
            folders = self._own_folders(self._host.interpreter)[0]
            yield from (os.path.join(f, name) for f in folders if f in self.roots.data_folders)
        if name in self.policy.torch:
            yield from self.roots.merged(f"torch/lib/{name}")
        yield from (path for path in self._nearby(chain) if os.path.basename(path) == name)
        if thorough or name in self.policy.cuda:
            yield from filter(self.is_public, self.roots.libraries.get(name, ()))

    def _nearby(self, chain: Chain) -> Iterator[str]:
        """The files of the needer's own top-level package, in all roots."""
        if place := self.roots.locate(chain[0]):
            for folder in dict.fromkeys([place.package_folder, *self.roots.merged(place.package)]):
                yield from self.roots.native_files(folder)

    def _matching(self, chain: Chain, glob: str) -> list[str]:
        names = [name for folder in self.meant_folders(chain) for name in listdir(folder)]
        return [name for name in names if fnmatchcase(name, glob)] or [
            name for name in map(os.path.basename, self._nearby(chain)) if fnmatchcase(name, glob)
        ]

    def _first(self, paths: Iterable[str], chain: Chain) -> str | None:
        """As glibc does, pass over a file for another machine but stop at a damaged one."""
        needer = self.header(chain[0])
        for path in filter(os.path.isfile, paths):
            header = self.header(path)
            if not (header and needer) or header.machine == needer.machine:
                return path
        return None

    def _own_folders(self, path: str) -> tuple[list[str], list[str]]:
        """A file's RPATH or RUNPATH: as glibc reads it, and as its wheel meant it."""
        if path not in self._folders:
            literal: list[str] = []
            meant: list[str] = []
            header = self.header(path)
            # A library's $ORIGIN is where it was opened, a program's where it really is.
            origin = os.path.realpath(path) if header and header.is_program else path
            for entry in (header.runpath or header.rpath) if header else ():
                folder = _tidy(_expand(entry, origin))
                is_locked = entry.startswith(_ORIGINS) or (
                    os.path.isabs(entry) and self.roots.holds(os.path.join(folder, "_"))
                )
                literal += [folder] if is_locked or not self._host.is_sealed else []
                meant += [folder, *self._if_merged(entry, path)] if is_locked else []
            self._folders[path] = literal, list(filter(os.path.isdir, dict.fromkeys(meant)))
        return self._folders[path]

    def _if_merged(self, entry: str, path: str) -> list[str]:
        place = self.roots.locate(path)
        if not (place and entry.startswith(_ORIGINS)):
            return []
        folder = os.path.normpath(_expand(entry, os.path.join(os.curdir, place.relative)))
        if folder.startswith(os.pardir):
            return []
        return self.roots.merged("" if folder == os.curdir else folder)


_ORIGINS = ("$ORIGIN", "${ORIGIN}")


def _expand(entry: str, path: str) -> str:
    # Split first: a folder's own name may contain the token.
    return os.path.dirname(path).join(entry.replace("${ORIGIN}", "$ORIGIN").split("$ORIGIN"))


def _tidy(folder: str) -> str:
    """The same folder without `..`, which below a symlink does not mean what it reads as."""
    plain = os.path.abspath(folder)  # An empty entry means the current directory.
    if os.pardir not in folder:
        return plain
    if not os.path.isdir(folder):
        return folder if os.path.isdir(plain) else plain
    if os.path.isdir(plain) and os.path.samefile(plain, folder):
        return plain
    return os.path.realpath(folder)


def _is_among_modules(root: str, relative: str) -> bool:
    """Whether a file is in a package with code of its own, and not in a wheel of libraries."""
    while relative := os.path.dirname(relative):
        for name in listdir(os.path.join(root, relative)):
            if is_extension_name(name) or (name.endswith(".py") and not name.startswith("_")):
                return True
    return False
