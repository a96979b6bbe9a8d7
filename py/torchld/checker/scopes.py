"""Loads every native file on paper, with the launcher's own search.

A file is judged in the scope of whatever loads it, never alone: it may rely on the RPATH of the
file above it, on that file's symbols, or on what `import torch` has loaded.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torchld import disk
from torchld.checker import rehearsal
from torchld.checker.findings import SEVERITIES, Severity, mildest
from torchld.checker.inventory import Inventory
from torchld.loader.plan import walk
from torchld.loader.roots import folded
from torchld.loader.search import Link

# What `import torch` opens, in order. The first is opened RTLD_GLOBAL.
_TORCH_GLOBAL = "torch/lib/libtorch_global_deps.so"
_TORCH_OPENS = (_TORCH_GLOBAL, "torch/lib/*.dll", "torch/_C.*")


@dataclass(frozen=True)
class Need:
    link: Link
    provider: str | None  # The file that it ends up with. None if missing, or left to the host.
    severity: Severity


@dataclass(frozen=True)
class Scope:
    """One `dlopen`, or one helper program."""

    root: str
    severity: Severity  # Of a failure to load it.
    opened_by: Link | None
    needs: tuple[Need, ...]  # Those that were searched for, as nothing loaded had met them.
    loaded: Mapping[str, str]  # The files in the process afterwards, by each of their names.
    members: tuple[str, ...]  # The root and all that it links.
    shared: tuple[str, ...]  # Files whose symbols are global.
    new: tuple[str, ...]  # The members that no earlier scope has. They are judged in this one.
    after_torch: bool
    beyond_repair: tuple[Link, ...]
    # Each preload, in order, with all that it links: those see no other member's symbols.
    preloads: tuple[tuple[Link, tuple[str, ...]], ...]


def of(inventory: Inventory) -> list[Scope]:
    """The scopes that cover all loadable files, the most severe first."""
    return list(_Loader(inventory).scopes())


class _Loader:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._search = inventory.search
        self._can_only_preload = (
            inventory.launcher
            and inventory.settings.strategy == "preload"
            and not inventory.is_windows
        )
        self._covered: set[str] = set()
        self._torch: Mapping[str, str] = {}
        self._shared: tuple[str, ...] = ()

    def scopes(self) -> Iterator[Scope]:
        inventory = self._inventory
        headers = {
            path: header
            for path in inventory.files
            if (header := self._search.header(path))
            and header.machine == inventory.baseline.machine
        }
        entries: list[Scope] = []
        for glob in _TORCH_OPENS:
            paths = [path for path in headers if fnmatchcase(inventory.name(path), glob)]
            for path in paths if glob.endswith(".dll") else paths[:1]:
                entries.append(self._load(path, severity_of(inventory, path), self._torch, True))
                self._torch = entries[-1].loaded
                if glob == _TORCH_GLOBAL:
                    self._shared = entries[-1].members
        for scope in entries:
            yield from self._with_opened(scope)

        linked = {name for header in headers.values() for name in header.needed}
        links_torch = {path: self._links_torch(path) for path in headers}
        severities = {path: severity_of(inventory, path, links_torch[path]) for path in headers}
        for path in sorted(
            headers, key=lambda p: (SEVERITIES.index(severities[p]), os.path.basename(p) in linked)
        ):
            if disk.realpath(path) not in self._covered:
                in_torch = inventory.name(path).startswith("torch/")
                after_torch = (links_torch[path] or in_torch) and not headers[path].is_program
                before = self._torch if after_torch else {}
                yield from self._with_opened(
                    self._load(path, severities[path], before, after_torch)
                )

    def _links_torch(self, path: str) -> bool:
        policy = self._inventory.policy
        # The host's libraries lead nowhere, so they need no search.
        links = walk(self._search, path, lambda name: name if name in policy.host else None)
        return any(link.name in policy.torch for link in links)

    def _with_opened(self, first: Scope) -> Iterator[Scope]:
        pending = deque([first])
        while pending:
            yield (scope := pending.popleft())
            loaded = scope.loaded  # Each library that is opened stays for the next.
            for need in scope.needs:
                path = need.provider
                if need.link.by_name and path and disk.realpath(path) not in self._covered:
                    is_optional = self._inventory.name(path) in self._inventory.optional
                    severity = "note" if is_optional else scope.severity
                    if self._is_delayed(need.link):
                        severity = mildest(severity, need.severity)
                    pending.append(self._load(path, severity, loaded, scope.after_torch, need.link))
                    loaded = pending[-1].loaded

    def _load(
        self,
        root: str,
        severity: Severity,
        before: Mapping[str, str],
        after_torch: bool,
        opened_by: Link | None = None,
    ) -> Scope:
        outcome, header = rehearsal.Outcome(), self._search.header(root)
        if self._can_only_preload and header and not header.is_program:
            outcome = rehearsal.play(self._search, root, before)
        taken = outcome.taken

        def provider(link: Link) -> str | None:
            return taken.get(link.name) or self._provider(link)

        links = list(walk(self._search, root, before.get, provider))
        needs = [Need(link, provider(link), severity) for link in links]
        chains = [(root,), *((n.provider, *n.link.chain) for n in needs if n.provider)]
        loaded = {**before, **{need.link.name: need.provider for need in needs if need.provider}}
        for path, *_ in chains:
            if (header := self._search.header(path)) and header.soname:
                loaded.setdefault(header.soname, path)
        loaded.update((name, taken[name]) for name in taken.keys() & loaded.keys())
        members = self._members(root, loaded)
        new = [path for path in members if disk.realpath(path) not in self._covered]
        self._covered.update(map(disk.realpath, new))
        for chain in chains:
            if chain[0] in new:
                needs += self._opened_needs(chain, loaded, severity)
        return Scope(
            root,
            severity,
            opened_by,
            tuple(needs),
            loaded,
            members,
            shared=self._shared if after_torch else (),
            new=tuple(new),
            after_torch=after_torch,
            beyond_repair=tuple(outcome.lost),
            preloads=tuple((p, self._members(str(p.meant), loaded)) for p in outcome.preloads),
        )

    def _opened_needs(
        self, chain: tuple[str, ...], loaded: Mapping[str, str], severity: Severity
    ) -> Iterator[Need]:
        certain = [*map(folded, self._inventory.policy.opened_by(self._inventory.name(chain[0])))]
        for link in self._search.opened_links(chain):
            if link.name not in loaded:
                floor: Severity = "error" if link.name in certain else "note"
                if floor == "note" and self._is_delayed(link):
                    floor = "warning"  # Linkers are told to delay what a program can do without.
                yield Need(link, self._provider(link), mildest(severity, floor))

    def _is_delayed(self, link: Link) -> bool:
        header = self._search.header(link.needer)
        return bool(header and link.name in header.delayed)

    def _provider(self, link: Link) -> str | None:
        if self._inventory.launcher:
            return link.meant
        if self._inventory.is_windows and link.name in self._inventory.policy.host:
            return link.meant  # The baseline stands for Windows' own DLLs.
        if link.found or not link.meant:
            return link.found
        # With no RPATH to a library of its own, a package opens it by path first.
        owner = self._inventory.catalog.owner
        return link.meant if owner(link.meant) and owner(link.meant) == owner(link.needer) else None

    def _members(self, root: str, loaded: Mapping[str, str]) -> tuple[str, ...]:
        members = [root]
        for path in members:
            header = self._search.header(path)
            for name in header.needed if header else ():
                if name in loaded and loaded[name] not in members:
                    members.append(loaded[name])
        return tuple(members)


def severity_of(inventory: Inventory, path: str, links_torch: bool = False) -> Severity:
    """How bad it is if this file does not load."""
    name = inventory.name(path)
    if name in inventory.optional:
        return "note"
    if name in inventory.required:
        return "error"
    if inventory.policy.is_dispensable(name):
        return "note"
    header = inventory.search.header(path)
    if name in inventory.policy.required:
        return "error"
    needed = header.needed if header else ()
    if links_torch or any(library in inventory.policy.torch for library in needed):
        return "note" if header and header.is_program else "error"
    return "warning" if inventory.is_extension(path) else "note"
