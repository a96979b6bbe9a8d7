"""Plays the launcher's plan for one load through glibc's rules, to see what comes of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchld.loader.plan import Plan, unseen_files, walk
from torchld.loader.search import Link, Search


class Outcome(NamedTuple):
    preloads: Sequence[Link] = ()
    taken: Mapping[str, str] = {}  # The file that each name ends up with.
    lost: Sequence[Link] = ()  # Needs whose locked file glibc misses all the same.


def play(search: Search, root: str, before: Mapping[str, str]) -> Outcome:
    plan = Plan(search, before.get)
    plan.add(root)
    outcome = _outcome(search, plan, root, before)
    if outcome.lost and (place := search.roots.locate(root)):
        # What the launcher preloads for the rest of the package may bring a lost file along.
        for sibling in unseen_files(search, place.package_folder)[0]:
            plan.add_late(sibling)
        wider = _outcome(search, plan, root, before)
        if not {link.name for link in wider.lost} & {link.name for link in outcome.lost}:
            return wider._replace(lost=())
    return outcome


def _outcome(search: Search, plan: Plan, root: str, before: Mapping[str, str]) -> Outcome:
    taken, lost = dict(before), [link for link in plan.beyond_repair if link.by_name]

    def take(name: str | None, path: str) -> None:
        header = search.header(path)
        for each in filter(None, (name, header and header.soname)):
            taken.setdefault(each, path)

    def provider(link: Link) -> str | None:
        is_locked = link.found and (search.roots.holds(link.found) or not link.astray)
        return link.meant and (link.found if is_locked else link.meant)

    for first in (*(str(link.meant) for link in plan.preloads), root):
        take(None, first)
        for link in walk(search, first, taken.get, provider):
            if path := provider(link):
                take(link.name, path)
                lost += [link] if path != link.found else []
    return Outcome(tuple(plan.preloads), taken, lost)
