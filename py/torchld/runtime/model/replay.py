"""Runs the preloads of one plan, and then its load, in the model and by the loader's rules."""

from __future__ import annotations

from torchld.runtime import disk
from torchld.runtime.model.links import Link
from torchld.runtime.model.preloads import Preloads
from torchld.runtime.model.search import Search
from torchld.runtime.model.walk import soname, walk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

    from torchld.runtime.model.walk import Loaded


class Replay:
    def __init__(self, search: Search, loaded: Loaded, preloads: Preloads) -> None:
        self.taken: dict[str, str] = {}  # The file that each name ends up with.
        self.kept: list[Link] = []  # The preloads that get all their own locked libraries.
        self.stubs: list[Link] = []  # Those needs that they leave unmet, and a stub can meet.
        self._search, self._loaded, self._preloads = search, loaded, preloads
        self._missed: list[Link] = []  # By the load itself, or by what it opens by name.
        self._causes: list[Link] = []  # Missed by the preloads that are not kept.

    def run(self, root: str) -> None:
        unaided = self._unaided(root)
        for link in self._preloads.order:
            taken = dict(self.taken)
            if missed := self._open(link.wanted_path, taken) if link.wanted_path else []:
                self._causes += missed
                self._missed += [link] if link.by_name else []
            elif link.by_name or not _differ(taken, unaided):
                self.taken = taken
                self.kept.append(link)
        self._missed += (link for link in self._preloads.unreachable if link.by_name)
        self._missed += self._open(root, self.taken)
        # A stub for a name also serves a file that links it, so that need must count on one.
        served = {(x.name, x.wanted_path) for x in self._missed if self._can_have_stub(x)}
        self.stubs = [x for x in self._missed if (x.name, x.wanted_path) in served]
        self._missed = [link for link in self._missed if link not in self.stubs]

    def unreachable(self, names: Container[str]) -> tuple[Link, ...]:
        """The needs, among those of these names, to blame for a locked file that is missed."""
        missed = [link for link in self._missed if link.name in names]
        causes = [link for link in self._causes if link.name in names]
        return tuple(causes if missed and causes else missed)

    def _can_have_stub(self, link: Link) -> bool:
        """Only where the loader would take another file, and give no error.

        A file that is only opened by name must not take a name from the load.
        """
        if not link.by_name:
            return link.is_hidden
        path = str(link.wanted_path)
        holder = self.taken.get(soname(self._search, path) or "", path)
        return bool(link.taken_path) and holder == path

    def _unaided(self, root: str) -> dict[str, str]:
        """What a load takes, if it works without the launcher. No preload may change that."""
        links = list(walk(self._search, root, self._loaded))
        if any(link.needs_repair for link in links):
            return {}
        return {link.name: link.locked_path for link in links if link.locked_path}

    def _open(self, path: str, taken: dict[str, str]) -> list[Link]:
        """Add what a `dlopen` takes, and return the needs whose locked file it misses."""
        search, missed = self._search, []

        def loaded(name: str) -> str | None:
            return taken.get(name) or self._loaded(name)

        def take(file: str, *names: str) -> None:
            for name in filter(None, (*names, soname(search, file))):
                if not loaded(name):
                    taken[name] = file

        take(path)
        for found in walk(search, path, loaded, lambda each: self._provider(self._settled(each))):
            link = self._settled(found)
            chosen = link if link.wanted_path else self._preloads.choose(link)
            if link.taken_path and chosen is not link:
                missed.append(chosen)  # The host's file takes a name that was to be another's.
            elif file := self._provider(link):
                take(file, link.name)
                missed += [link] if link.needs_preload and file != link.taken_path else []
        return missed

    def _settled(self, link: Link) -> Link:
        """A file that would have the host's copy gets the locked one, if another asks first."""
        chosen = link if link.locked_path else self._preloads.choose(link)
        return chosen if chosen.locked_path == link.on_search_path else link

    def _provider(self, link: Link) -> str | None:
        """The locked file, unless the loader gets to another wheel's first."""
        other = link.taken_path if link.needs_preload and not link.is_hidden else None
        return (
            other
            if other and self._search.roots.holds(other)
            else self._search.provider(link) or link.wanted_path
        )


def _differ(one: dict[str, str], other: dict[str, str]) -> bool:
    return any(not disk.same_file(one[name], other[name]) for name in one.keys() & other.keys())
