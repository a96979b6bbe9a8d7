"""Answers two questions for each library that a file needs.

Which file will the system's loader take? And which is the locked one? Where the two differ, the
launcher has something to repair. `glibc` and `windows` each add their loader's rules.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod

from torchld import disk
from torchld.binaries.file import File, Header, Unloadable, parse
from torchld.binaries.names import folded
from torchld.loader import trust
from torchld.loader.offers import Offers
from torchld.loader.policy import Policy, is_pattern
from torchld.loader.roots import Roots
from torchld.standins import Record, cache, matches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterable, Iterator, Mapping

# A file, the file that linked it, and so on up to the one that the program asked for.
Chain = tuple[str, ...]


class Host(Record):
    """The part of the loader's search that does not come from the wheels."""

    library_path: tuple[str, ...] = ()  # LD_LIBRARY_PATH, or on Windows PATH.
    interpreter: str | None = None  # Its RPATH, or on Windows its folder, serves every library.
    system_folders: Callable[[str], Iterable[str]] = lambda name: ()  # For a library's name.
    is_sealed: bool = False  # Nothing outside the locked files may be looked at.
    # What the folders that the launcher has put ahead of the library path hold, by name.
    offered: Mapping[str, str] = {}
    # For an image: where on this machine an RPATH entry of a file leads.
    expand: Callable[[str, str], str] | None = None
    # Whether a plan goes on into the host's own library of this name, as only a check's does.
    is_followed: Callable[[str], bool] = lambda name: False
    # The packages that have been imported. On Windows a framework's import adds to the search.
    imported: Container[str] = ()


class Step(Record):
    """One folder in a search, and what put it there."""

    source: str
    folder: str
    is_rpath: bool = False  # A file's own RPATH or RUNPATH names it.


class Link(Record):
    """One need of one file."""

    chain: Chain
    name: str
    locked_path: str | None
    loader_path: str | None  # What the loader takes if nobody steps in.
    by_name: bool = False  # Asked for while the program runs, as through `dlopen`.
    # A locked copy that was passed over, and the folder above it that other users can write.
    distrusted: tuple[str, str] | None = None
    offered_path: str | None = None  # What the loader finds first in the launcher's folders.

    @property
    def needer(self) -> str:
        return self.chain[0]

    @property
    def needs_repair(self) -> bool:
        """Whether the loader would miss the locked file, or take another in its place."""
        locked, taken = self.locked_path, self.loader_path
        return bool(locked and not (taken and disk.same_file(taken, locked)))

    @property
    def taken_path(self) -> str | None:
        """What the loader takes if nothing is preloaded."""
        return self.offered_path or self.loader_path

    @property
    def needs_preload(self) -> bool:
        """Reached through a link in another folder, a file would lose its `$ORIGIN`."""
        if self.offered_path and self.locked_path:
            return not disk.same_file(*map(os.path.dirname, (self.offered_path, self.locked_path)))
        return self.needs_repair

    @property
    def is_hidden(self) -> bool:
        """Whether the loader would find the locked file, but for the launcher's folders."""
        return self.needs_preload and not self.needs_repair


class Search(ABC):
    """It remembers what it has read, so it is good for one check, or for one load."""

    # Whether a running process can add folders to its loader's search.
    can_add_folders: bool

    def __init__(self, roots: Roots, policy: Policy, host: Host) -> None:
        self.roots, self.policy, self.host = roots, policy, host
        self.offers = Offers(roots, policy)
        self._headers: dict[str, Header | Unloadable] = {}
        self._listdir, self._isfile = cache(disk.listdir), cache(disk.isfile)
        self._links: dict[object, Link] = {}
        self.siblings: dict[str, list[str]] = {}  # What `siblings.libraries` has found.

    @staticmethod
    @abstractmethod
    def read(file: File) -> Header:
        """Raises `Unloadable`."""

    @abstractmethod
    def steps(self, chain: Chain, name: str) -> Iterator[Step]:
        """The folders that the loader tries, in its order."""

    @abstractmethod
    def locked_folders(self, chain: Chain) -> Iterator[str]:
        """Where the chain's files expect their libraries."""

    def path_in(self, folder: str, name: str) -> str:
        return os.path.join(folder, name)

    def may_open_siblings(self, path: str) -> bool:
        """Whether a file may open others whose needs only a preload can serve."""
        return False

    def is_from_current_directory(self, link: Link) -> bool:
        """Whether a relative entry in the search leads the loader to its file."""
        return False

    def on(self, host: Host) -> Search:
        """The same search on another host. No header is read twice."""
        other = type(self)(self.roots, self.policy, host)
        other._headers = self._headers
        return other

    def header(self, path: str) -> Header | None:
        header = self._headers.get(path) or self.header_or_error(path)
        return None if isinstance(header, Unloadable) else header

    def header_or_error(self, path: str) -> Header | Unloadable:
        if path not in self._headers:
            try:
                self._headers[path] = parse(path, self.read)
            except Unloadable as error:
                self._headers[path] = Unloadable(str(error))  # Without its frames.
        return self._headers[path]

    def needed(self, path: str) -> tuple[str, ...]:
        header = self.header(path)
        return header.needed if header else ()

    def link(self, chain: Chain, name: str, *, thorough: bool, caller: str | None = None) -> Link:
        """Resolve one need. Only a `thorough` search may walk packages unrelated to the needer.

        `caller` is the Python file that asks, if the need comes through `ctypes`.
        """
        for is_thorough in (False, True)[: 1 + thorough]:
            key = (chain, name, is_thorough, caller)
            if key not in self._links:
                self._links[key] = self._resolve(chain, name, is_thorough, caller)
            link = self._links[key]
            if link.locked_path or name in self.policy.host:
                break
        return link

    def opened_links(self, chain: Chain) -> Iterator[Link]:
        """The needs that a file asks for later: its delay imports, and those in the policy."""
        header = self.header(chain[0])
        names = dict.fromkeys(header.delayed if header else ())
        for name in map(folded, self.policy.opened_by(self.roots.relative(chain[0]))):
            names.update(dict.fromkeys(self._matching(chain, name) if is_pattern(name) else [name]))
        for name in {**names, **dict.fromkeys(self._hidden_by_launcher(chain[0]))}:
            yield self.link(chain, name, thorough=True)._replace(by_name=True)

    def _hidden_by_launcher(self, path: str) -> Iterable[str]:
        """The names that a file may open, and for which the launcher's folders hide its own."""
        return ()

    def _resolve(self, chain: Chain, name: str, thorough: bool, caller: str | None) -> Link:
        tried = (self.path_in(step.folder, name) for step in self.steps(chain, name))
        taken = next(self._loadable(tried, chain), None)
        if name in self.policy.host:
            return Link(chain, name, taken if taken and self.roots.holds(taken) else None, taken)
        distrusted = None
        for path in self._loadable(self._candidates(chain, name, thorough, caller, taken), chain):
            folder = path != taken and trust.exposed_folder(self.roots, path, chain[0])
            if not folder:
                return Link(chain, name, path, taken, False, None)
            distrusted = distrusted or (path, folder)
        return Link(chain, name, None, taken, False, distrusted)

    def _candidates(
        self, chain: Chain, name: str, thorough: bool, caller: str | None, taken: str | None
    ) -> Iterator[str]:
        """Paths where the locked file may be, the cheapest and likeliest first."""
        yield from (self.path_in(folder, name) for folder in self.locked_folders(chain))
        if framework := self.policy.framework_offering(name):
            yield from (self.path_in(each, name) for each in self.roots.merged(framework.folder))
        askers = (*chain, caller) if caller else chain
        for path in self._by_file_name(chain, name, thorough, askers):
            if taken in (None, path) or self._beats(path, str(taken), chain, askers):
                yield path

    def _beats(self, path: str, taken: str, chain: Chain, askers: Chain) -> bool:
        """Whether a file that only its name leads to should replace one that the loader finds."""
        if not self.offers.is_offered(path, askers):
            return False
        folder, name = os.path.split(taken)
        is_named = any(s.is_rpath and s.folder == folder for s in self.steps(chain, name))
        return not is_named or self.offers.is_installed(path) or path in self.policy.cuda

    def _by_file_name(
        self, chain: Chain, name: str, thorough: bool, askers: Chain
    ) -> Iterator[str]:
        yield from (path for path in self._nearby(chain) if folded(os.path.basename(path)) == name)
        if thorough or name in self.policy.cuda:
            yield from self.offers.copies(name, askers)

    def _nearby(self, chain: Chain) -> Iterator[str]:
        """The files of the needer's own top-level package, in all roots."""
        if place := self.roots.locate(chain[0]):
            for folder in dict.fromkeys([place.package_folder, *self.roots.merged(place.package)]):
                yield from self.roots.listing(folder).files

    def _matching(self, chain: Chain, glob: str) -> list[str]:
        def among(names: Iterable[str]) -> list[str]:
            return [n for n in map(folded, names) if n.startswith(start) and matches(n, glob)]

        start = glob.replace("?", "*").replace("[", "*").partition("*")[0]
        folders = dict.fromkeys(self.locked_folders(chain))
        expected = (name for folder in folders for name in self._listdir(folder))
        nearby = map(os.path.basename, self._nearby(chain))
        return among(expected) or among(self.host.offered) or among(nearby)

    def _loadable(self, paths: Iterable[str], chain: Chain) -> Iterator[str]:
        """As the loaders do, pass over a file for another machine but not over a damaged one."""
        needer = self.header(chain[0])
        for path in filter(self._isfile, paths):
            header = self.header(path)
            if not (header and needer) or header.machine == needer.machine:
                yield path
