"""`torchld why`: who needs a library, which copy they get, and each place that was tried."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from torchld.checker import knowledge
from torchld.checker.inventory import Inventory
from torchld.checker.scopes import Need, Scope
from torchld.errors import InputError
from torchld.loader.search import Link
from torchld.reports.text import printable


def render(inventory: Inventory, scopes: Sequence[Scope], library: str) -> str:
    """One explanation for each outcome: most libraries have one, however many files need them."""
    needs = [(scope, need) for scope in scopes for need in scope.needs]
    matching = [case for case in needs if case[1].link.name == library] or [
        case
        for case in needs
        if _loosely(case[1].link.name).startswith(_loosely(library) + ".")
        or _loosely(library) in (_loosely(case[1].link.name), knowledge.stem(case[1].link.name))
    ]
    outcomes: dict[tuple[str, str | None], tuple[Scope, Need]] = {}
    for scope, need in matching:
        outcomes.setdefault((need.link.name, need.provider), (scope, need))
    by_root = {scope.root: scope for scope in scopes}
    blocks = [list(_explain(inventory, by_root, *case)) for case in outcomes.values()]
    if not blocks:
        copies = [path for path in inventory.files if _loosely(path) == _loosely(library)]
        if not copies:
            raise InputError(f"{library}: no file has that name, and none needs it")
        blocks = [[f"Nothing links {inventory.describe(path)}." for path in copies]]
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks) + "\n"


def _loosely(name: str) -> str:
    return os.path.basename(name).lower().removeprefix("lib")


def _explain(
    inventory: Inventory, by_root: dict[str, Scope], scope: Scope, need: Need
) -> Iterator[str]:
    link = need.link
    if need.provider:
        whose = "" if inventory.is_judged(need.provider) else "the host's "
        yield f"{link.name} is {whose}{inventory.describe(need.provider)}"
        yield f"  at {need.provider}"
    else:
        fate = "left to the host" if inventory.is_from_host(link.name) else "missing"
        yield f"{link.name} is {fate}"
    yield "Needed through:"
    for depth, step in enumerate(_chain(inventory, by_root, scope, link)):
        yield f"  {'  ' * depth}{step}"
    yield "Tried, in order:"
    yield from (f"  {line}" for line in _tried(inventory, need))
    losers = [p for p in inventory.roots.libraries.get(link.name, ()) if p != need.provider]
    for path in losers:
        kind = "Another" if inventory.search.is_public(path) else "A private"
        yield f"{kind} copy, not used here: {inventory.describe(path)}"


def _chain(inventory: Inventory, by_root: dict[str, Scope], scope: Scope, link: Link) -> list[str]:
    root, *linked = reversed(link.chain)
    if scope.opened_by:
        opener = by_root[scope.opened_by.chain[-1]]
        above = _chain(inventory, by_root, opener, scope.opened_by)
    else:
        above = [inventory.describe(root)]
    last = f"{'opens' if link.by_name else 'links'} {link.name}"
    return [*above, *(f"links {inventory.describe(path)}" for path in linked), last]


def _tried(inventory: Inventory, need: Need) -> Iterator[str]:
    link, source, seen = need.link, None, set()
    for step in inventory.search.steps(link.chain, link.name):
        if step.folder in seen:
            continue
        seen.add(step.folder)
        if step.source != source:
            yield f"{(source := step.source)}:"
        is_hit = inventory.search.path_in(step.folder, link.name) == link.found
        yield f"  {'found' if is_hit else 'no   '} {step.folder}"
        if is_hit and not (link.astray and inventory.launcher):
            return
    if inventory.is_from_host(link.name):
        yield "the host, which may supply it"
    elif inventory.launcher:
        if inventory.is_windows:
            yield "the launcher, beside the files above:"
        else:
            yield "the launcher, in the same folders under every import root:"
        for folder in dict.fromkeys(inventory.search.meant_folders(link.chain)):
            if inventory.search.path_in(folder, link.name) == need.provider:
                yield f"  found {folder}"
                return
            if folder not in seen:
                yield f"  no    {folder}"
        yield f"the launcher, by file name in all {len(inventory.roots.folders)} import roots:"
        yield f"  found {os.path.dirname(need.provider)}" if need.provider else "  no"
