"""Works out which locked libraries to open first, so that a load ends up with no others."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator

from torchld import disk
from torchld.loader.roots import is_extension_name, is_library_name
from torchld.loader.search import Chain, Link, Search

# Gives the file that a process has loaded under a name, if any.
Loaded = Callable[[str], "str | None"]


def nothing_loaded(name: str) -> None:
    return None


def walk(
    search: Search,
    path: str,
    loaded: Loaded,
    follow: Callable[[Link], str | None] = lambda link: link.meant,
    *,
    thorough: bool = True,
) -> Iterator[Link]:
    """Yield the needs that loading `path` has to search for, breadth first as the loaders do.

    A name is searched for once: after that it is loaded, as is the SONAME of what was found.
    `follow` says which file a need ends up with.
    """
    names: set[str | None] = set()
    files = {disk.identity(path)}
    pending: deque[Chain] = deque([(path,)])
    if header := search.header(path):
        names.add(header.soname)
    while pending:
        chain = pending.popleft()
        header = search.header(chain[0])
        for name in header.needed if header else ():
            if name in names or loaded(name):
                continue
            names.add(name)
            link = search.link(chain, name, thorough=thorough)
            yield link
            provider = follow(link)
            if provider and (real := disk.identity(provider)) not in files:
                files.add(real)
                pending.append((provider, *chain))
                if provider_header := search.header(provider):
                    names.add(provider_header.soname)


class Plan:
    """The preloads for one process. Add what will be loaded, then read the attributes."""

    def __init__(self, search: Search, loaded: Loaded = nothing_loaded) -> None:
        self.preloads: list[Link] = []  # Open each `meant` in this order.
        self.beyond_repair: list[Link] = []  # Astray, but no preload can help.
        self.unlocked: list[Link] = []  # No wheel has it, and it is not the host's to supply.
        self._search = search
        self._process = loaded
        self._preloaded: dict[str, str] = {}
        self._chosen: dict[str, str] = {}
        self._served: set[str] = set()  # Those that a load which is about to happen brings in.
        self._under_way: set[str] = set()
        self._opened: set[str] = set()
        self._callers: deque[Chain] = deque()

    def add(self, path: str) -> None:
        """Prepare for a `dlopen` of this file, and for what it will then open by name."""
        self._add_linked(path)
        self._served.update(chain[0] for chain in self._callers)
        self._add_opened()

    def add_late(self, path: str, *, thorough: bool = False) -> None:
        """Prepare for a `dlopen` that native code may make, unseen, of a file in its package."""
        roots, policy = self._search.roots, self._search.policy
        place, header = roots.locate(path), self._search.header(path)
        if not (place and header) or path in self._served:
            return
        links_torch = any(name in policy.torch for name in header.needed)
        thorough = thorough or links_torch or place.relative in policy.required

        def is_left_to_package(link: Link) -> bool:
            if link.name in policy.torch and place.package != "torch":
                return True
            other = roots.locate(link.meant) if link.meant else None
            is_own = other is not None and other.package_folder == place.package_folder
            return is_own and not (link.found and link.astray)

        self._add_linked(path, is_left_to_package, thorough)
        self._add_opened()

    def _add_linked(
        self, path: str, leave: Callable[[Link], bool] = lambda link: False, thorough: bool = True
    ) -> None:
        def follow(link: Link) -> str | None:
            return None if leave(link) else self._choose(link).meant

        self._callers.append((path,))
        self._under_way.add(path)
        links = list(walk(self._search, path, self._loaded, follow, thorough=thorough))
        for link in links:
            if leave(link) or self._loaded(link.name):
                continue
            link = self._choose(link)
            if not self._settle(link) and link.meant:
                self._callers.append((link.meant, *link.chain))
        self._under_way.remove(path)

    def _add_opened(self) -> None:
        while self._callers:
            for link in map(self._choose, self._search.opened_links(self._callers.popleft())):
                if self._loaded(link.name) or self._settle(link):
                    continue
                if link.meant and link.meant not in self._opened:
                    self._opened.add(link.meant)
                    self._add_linked(link.meant)

    def _settle(self, link: Link) -> bool:
        """Record what a need calls for. True if that is a preload."""
        if link.meant is None:
            if link.name not in self._search.policy.host:
                self.unlocked.append(link)
            return False
        header = self._search.header(link.meant)
        if not (link.astray and header):
            return False
        # A preloaded file answers only to its SONAME, and needs all its own libraries first.
        if header.soname != link.name or link.meant in self._under_way:
            self.beyond_repair.append(link)
            return False
        known = len(self.beyond_repair)
        self._add_linked(link.meant)
        if any(each.meant in self._served for each in self.beyond_repair[known:]):
            self.beyond_repair.append(link)  # It would take a name from the load that is at hand.
            return False
        if not self._loaded(link.name):
            brought = [link, *walk(self._search, link.meant, self._loaded)]
            self._preloaded.update((each.name, each.meant) for each in brought if each.meant)
            self.preloads.append(link)
        return True

    def _choose(self, link: Link) -> Link:
        """Keep the first choice for a name: a preloaded file loses the RPATH that led to it."""
        if link.name in self._chosen:
            return link._replace(meant=self._chosen[link.name])
        if link.meant:
            self._chosen[link.name] = link.meant
        return link

    def _loaded(self, name: str) -> str | None:
        return self._preloaded.get(name) or self._process(name)


def unseen_files(search: Search, package_folder: str) -> tuple[list[str], list[str]]:
    """The libraries and the programs that a package's native code may use without Python."""
    libraries: list[str] = []
    programs: list[str] = []
    for path in search.roots.native_files(package_folder):
        name = os.path.basename(path)
        if is_extension_name(name) or search.policy.is_dispensable(search.roots.relative(path)):
            continue
        if header := search.header(path):
            if is_library_name(name):
                libraries.append(path)
            elif header.is_program:
                programs.append(path)
    return libraries, programs
