"""Where glibc looks for a library, and where the RPATHs would lead if the wheels were merged."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cache

from torchld import disk
from torchld.binaries import elf
from torchld.loader.policy import Policy
from torchld.loader.roots import Roots
from torchld.loader.search import Chain, Host, Link, Search, Step

_ORIGINS = ("$ORIGIN", "${ORIGIN}")


class GlibcSearch(Search):
    read = staticmethod(elf.read)

    def __init__(self, roots: Roots, policy: Policy, host: Host) -> None:
        super().__init__(roots, policy, host)
        self._folders: dict[object, tuple[list[str], list[str]]] = {}
        self._isdir = cache(disk.isdir)

    def _link(self, chain: Chain, name: str, thorough: bool, by_name: bool) -> Link:
        if "/" not in name:
            return super()._link(chain, name, thorough, by_name)
        path = _expand(name, chain[0])
        locked = path if disk.isfile(path) and self.roots.holds(path) else None
        found = path if locked or (not self._host.is_sealed and disk.isfile(path)) else None
        return Link(chain, name, locked, found, by_name)

    def steps(self, chain: Chain, name: str) -> Iterator[Step]:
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
        if self._host.interpreter:  # Conda's has an RPATH to the prefix's own libraries.
            folders = self._own_folders(self._host.interpreter)[0]
            yield from (folder for folder in folders if folder in self.roots.data_folders)

    def _own_folders(self, path: str) -> tuple[list[str], list[str]]:
        """A file's RPATH or RUNPATH: as glibc reads it, and as its wheel meant it."""
        header = self.header(path)
        entries = (header.runpath or header.rpath) if header else ()
        # A library's $ORIGIN is where it was opened, a program's where it really is.
        origin = disk.realpath(path) if header and header.is_program else path
        key = (os.path.dirname(origin), os.path.dirname(path), entries)  # Neighbours often agree.
        if key not in self._folders:
            literal: list[str] = []
            meant: list[str] = []
            for entry in entries:
                folder = _tidy(_expand(entry, origin))
                is_locked = entry.startswith(_ORIGINS) or (
                    os.path.isabs(entry) and self.roots.holds(os.path.join(folder, "_"))
                )
                literal += [folder] if is_locked or not self._host.is_sealed else []
                meant += [folder, *self._if_merged(entry, path)] if is_locked else []
            self._folders[key] = literal, list(filter(self._isdir, dict.fromkeys(meant)))
        return self._folders[key]

    def _if_merged(self, entry: str, path: str) -> list[str]:
        place = self.roots.locate(path)
        if not (place and entry.startswith(_ORIGINS)):
            return []
        folder = os.path.normpath(_expand(entry, os.path.join(os.curdir, place.relative)))
        if folder.startswith(os.pardir):
            return []
        return self.roots.merged("" if folder == os.curdir else folder)


def _expand(entry: str, path: str) -> str:
    # Split first: a folder's own name may contain the token.
    return os.path.dirname(path).join(entry.replace("${ORIGIN}", "$ORIGIN").split("$ORIGIN"))


def _tidy(folder: str) -> str:
    """The same folder without `..`, which below a symlink does not mean what it reads as."""
    plain = os.path.abspath(folder)  # An empty entry means the current directory.
    if os.pardir not in folder:
        return plain
    if not disk.isdir(folder):
        return folder if disk.isdir(plain) else plain
    if disk.isdir(plain) and disk.same_file(plain, folder):
        return plain
    return disk.realpath(folder)
