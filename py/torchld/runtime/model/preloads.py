"""Decides which libraries one plan preloads, and in what order.

Once a library is loaded, the loader gives it to any file that needs its SONAME, and does not
search. So opening the locked library by its path first makes every later load get that copy.
"""

from __future__ import annotations

from torchld.runtime import disk
from torchld.runtime.model.links import Chain, Link
from torchld.runtime.model.search import Search
from torchld.runtime.model.walk import soname, walk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torchld.runtime.model.walk import Loaded


class Preloads:
    """Collects the preloads of one plan.

    Call `add_load` and `add_late` for what will be loaded. Then read `order`, `unreachable` and
    `unlocked`.
    """

    def __init__(self, search: Search, loaded: Loaded) -> None:
        self.order: list[Link] = []  # The libraries to preload, each after its own dependencies.
        # The loader would miss the locked copy of these, and a preload cannot change that.
        self.unreachable: list[Link] = []
        self.unlocked: list[Link] = []  # No wheel has these, and not every host supplies them.
        self._search = search
        self._in_process = loaded
        self._preloaded: dict[str, str] = {}  # The files that the preloads bring in, by name.
        # The first file that was chosen for each name. A process loads only one file under a name,
        # so every later request must agree with it.
        self._chosen: dict[str, str] = {}
        self._loading: set[str] = set()  # The files of the load that is about to happen.
        self._in_progress: set[str] = set()  # The files that `_add_linked` is working on.
        self._seen: set[str] = set()  # The files that `_add_requested` has followed.
        self._openers: list[Chain] = []  # The files whose `dlopen` calls are yet to be examined.

    def add_load(self, path: str) -> None:
        """Prepare for a `dlopen` of this file, and for what it will then open by name."""
        self._add_linked(path)
        self._loading.update(chain[0] for chain in self._openers)
        self._add_opened()

    def add_late(self, link: Link, *, is_certain: bool) -> None:
        """Prepare for a dependency of a file that native code may open later.

        Unless `is_certain` says that the file will be opened, the dependency is preloaded only if
        that cannot change which copy any other file gets.
        """
        link = self.choose(link)
        if link.needed_by in self._loading or self.loaded(link.name):
            return
        if is_certain or not self._could_displace(link):
            self._add_requested(link)
            self._add_opened()

    def loaded(self, name: str) -> str | None:
        """Return the file that will be loaded under a name after the preloads so far."""
        return self._preloaded.get(name) or self._in_process(name)

    def _add_linked(self, path: str) -> None:
        """Prepare for the libraries that a file links, directly or indirectly."""
        self._openers.append((path,))
        self._in_progress.add(path)
        links = list(walk(self._search, path, self.loaded, self._chosen_path))
        for link in map(self.choose, links):
            if (
                not self.loaded(link.name)
                and not self._add_preload_if_needed(link)
                and link.locked_path
            ):
                self._openers.append((link.locked_path, *link.chain))
        self._in_progress.remove(path)

    def _add_opened(self) -> None:
        """Prepare for the libraries that the files found so far will open by name."""
        while self._openers:
            for link in map(self.choose, self._search.opened_links(self._openers.pop(0))):
                if not self.loaded(link.name):
                    self._add_requested(link)

    def _add_requested(self, link: Link) -> None:
        """Prepare for one library that will be requested later, and for its dependencies."""
        is_preloaded = self._add_preload_if_needed(link)
        if is_preloaded or link.on_search_path:
            return  # A library on the search path is not followed until it is asked for.
        path = link.locked_path
        if path and path not in self._seen:
            self._seen.add(path)
            self._add_linked(path)

    def _add_preload_if_needed(self, link: Link) -> bool:
        """Plan a preload of a dependency, or note why it has none. Return whether it has one."""
        search = self._search
        path = link.wanted_path
        if not link.locked_path and link.name not in search.policy.host:
            self.unlocked.append(link)
        if not (path and link.needs_preload and search.header(path)):
            return False
        # A preload helps only if the library is asked for by its SONAME. It also needs all its own
        # dependencies first, which is impossible in a cycle.
        if soname(search, path) != link.name or path in self._in_progress:
            self.unreachable.append(link)
            return False
        unreachable_before = len(self.unreachable)
        self._add_linked(path)
        if any(
            missed.wanted_path in self._loading for missed in self.unreachable[unreachable_before:]
        ):
            # The preload would load another file under a name that the coming load needs.
            self.unreachable.append(link)
            return False
        if not self.loaded(link.name):
            brought = [link, *walk(search, path, self.loaded)]
            for dependency in brought:
                if wanted := dependency.wanted_path:
                    self._preloaded[dependency.name] = wanted
            # A preloaded file is the first to ask for the host's libraries. If a relative entry of
            # its RPATH would find one of them in the current directory, open that one by name
            # first.
            for dependency in brought:
                if not dependency.wanted_path and search.is_from_current_directory(dependency):
                    self.order.append(dependency)
            self.order.append(link)
        return True

    def _could_displace(self, link: Link) -> bool:
        """Return whether a preload would load a library of which there is another copy.

        Any file that later needs that name would get the preloaded copy in place of its own.
        """
        search = self._search
        policy = search.policy
        if not link.wanted_path:
            return False
        links = [link, *walk(search, link.wanted_path, self.loaded)]
        if not any(dependency.needs_preload for dependency in links):
            return False
        for dependency in links:
            path = dependency.locked_path or dependency.loader_path
            if not path or dependency.name in policy.cuda or dependency.name in policy.host:
                continue
            if (
                dependency.needs_repair
                and dependency.loader_path
                and not search.sharing.is_shared(path)
            ):
                return True
            names = (dependency.name, soname(search, path) or dependency.name)
            copies = (copy for name in names for copy in search.roots.libraries.get(name, ()))
            if not all(disk.same_file(copy, path) for copy in copies):
                return True
        return False

    def choose(self, link: Link) -> Link:
        """Return the link, with its locked file changed to the first one chosen for its name.

        The first choice must be kept, because a file that is preloaded does not inherit the RPATH
        that led to that choice.
        """
        path = self._chosen_path(link)
        is_same = not path or path == (link.locked_path or link.loader_path)
        return link if is_same else link._replace(locked_path=path)

    def _chosen_path(self, link: Link) -> str | None:
        """Return the file that was first chosen for a name, and choose one if there is none.

        A file of the host's can be chosen only for the coming load itself, and not for a later one.
        """
        is_later_load = bool(self._loading)
        path = link.locked_path if is_later_load else self._search.provider(link)
        if path:
            self._chosen.setdefault(link.name, path)
        return self._chosen.get(link.name)
